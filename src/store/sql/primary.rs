//! Finding the primary, and bringing its marker up to date.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use super::epoch::{Amendment, Epochs, Knowledge, Memory};
use super::{Connection, Dialect, Fault, Marker, Survey, hex, schema};
use crate::host::now;
use crate::lock::{Error, Instant, Result, Version};
use crate::store::{Change, ChangeSink, Config, needs_upgrade};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one host has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(150);
/// Each further try follows another process's success, so few are ever needed.
pub(super) const TRIES: usize = 16;

/// A connection to the primary, and the survey that its statements check.
pub struct Session {
    pub link: Box<dyn Connection>,
    pub survey: Survey,
    /// Set once the session listens for notifications. It tells the listener of the session's end.
    pub listening: Option<DropGuard>,
    /// It is known to have no pooler in the way.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only PostgreSQL asks"))]
    pub is_direct: bool,
    host: usize,
}

/// Where the primary was last found.
#[derive(Clone, Debug)]
struct Sighting {
    host: usize,
    marker: Marker,
}

/// What one process knows of a backend's primary.
pub struct Primary {
    pub dialect: Box<dyn Dialect>,
    pub(super) epochs: Epochs,
    pub(super) sink: OnceLock<ChangeSink>,
    /// The last append that read its key found others there, so the next probably will too.
    pub(super) met_queue: AtomicBool,
    upgrades: bool,
    sighting: Mutex<Option<Sighting>>,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    highest: Version,
    wrote_at: Option<Instant>,
    /// A server that still took writes after another had taken its place.
    deposed: Option<String>,
}

impl Primary {
    pub fn new(dialect: impl Dialect, config: &Config) -> Self {
        Self {
            dialect: Box::new(dialect),
            epochs: Epochs::new(config.max_lease),
            sink: OnceLock::new(),
            met_queue: AtomicBool::new(false),
            upgrades: config.upgrades,
            sighting: Mutex::default(),
            history: Mutex::default(),
        }
    }

    pub fn report(&self, change: Change) {
        if let Some(sink) = self.sink.get() {
            sink(change);
        }
    }

    /// The marker as last seen.
    pub fn marker(&self) -> Option<Marker> {
        self.sighting.lock().as_ref().map(|sighting| sighting.marker.clone())
    }

    /// Whether no later epoch than the session's has been seen.
    pub(super) fn is_current(&self, session: &Session) -> bool {
        let start = session.survey.marker.epoch_start;
        self.sighting.lock().as_ref().is_none_or(|seen| seen.marker.epoch_start <= start)
    }

    pub(super) fn wrote(&self, version: Version) {
        let mut history = self.history.lock();
        history.highest = history.highest.max(version);
        history.wrote_at = Some(now());
    }

    /// Connects to whichever host is the primary, trying first the one that last was.
    pub(super) async fn connect(&self, knowledge: Knowledge) -> Result<Session, Fault> {
        let hosts = self.dialect.hosts();
        let first = self.sighting.lock().as_ref().map_or(0, |sighting| sighting.host);
        let mut untried = (0..hosts.len()).map(|offset| (first + offset) % hosts.len());
        let (mut tries, mut errors) = (FuturesUnordered::new(), Vec::new());
        let mut is_full = false;
        loop {
            tries.extend(untried.next().map(|host| async move {
                let silent = || Fault::Gone(format!("no answer in {CONNECT_TIMEOUT:?}"));
                let session = timeout(CONNECT_TIMEOUT, self.connect_to(host, knowledge)).await;
                (host, session.unwrap_or_else(|_| Err(silent())))
            }));
            tokio::select! {
                tried = tries.next() => match tried {
                    Some((_, Ok(session))) => return Ok(session),
                    Some((_, Err(Fault::Other(error)))) if error == needs_upgrade() => return Err(error.into()),
                    Some((host, Err(fault))) => {
                        is_full |= matches!(fault, Fault::Full(_));
                        errors.push((host, Error::from(fault)));
                    }
                    None => break,
                },
                () = sleep(HEAD_START), if untried.len() > 0 => {}
            }
        }
        errors.sort_by_key(|(host, _)| *host);
        let causes = errors.iter().map(|(host, error)| format!("{}: {error}", hosts[*host]));
        let message = causes.collect::<Vec<_>>().join("; ");
        Err(match errors.iter().find(|(_, error)| !matches!(error, Error::Unreachable(_))) {
            None if is_full => Fault::Full(message),
            None => Error::Unreachable(message).into(),
            Some((_, Error::Corrupt(_))) => Error::Corrupt(message).into(),
            Some(_) => Error::Refused(message).into(),
        })
    }

    /// Connects, and prepares the storage if need be, all on that one connection.
    async fn connect_to(&self, host: usize, knowledge: Knowledge) -> Result<Session, Fault> {
        let dialect = &*self.dialect;
        let link = dialect.connect(host).await?;
        let mut session =
            Session { link, survey: Survey::default(), listening: None, is_direct: false, host };
        let (mut failure, mut created) = (None, false);
        for _ in 0..TRIES {
            let Err(fault) = self.settle(&mut session, knowledge).await else { return Ok(session) };
            // A failure counts only after another look: a user with more rights may have won.
            let prepared = match (fault, failure.take()) {
                (Fault::Outdated, _) if !self.upgrades => return Err(needs_upgrade().into()),
                (Fault::Missing(_) | Fault::Outdated, Some(failure)) => return Err(failure),
                (Fault::Missing(_), None) if !created => {
                    let creation = schema::create(dialect, &mut *session.link).await;
                    created = creation.is_ok();
                    creation
                }
                (Fault::Outdated, None) => schema::upgrade(dialect, &mut *session.link).await,
                (again @ Fault::Again(_), _) => Err(again),
                (fault, _) => return Err(fault),
            };
            match prepared {
                Ok(()) => continue,
                Err(Fault::Again(_)) => {}
                Err(refusal @ Fault::Other(Error::Refused(_))) => failure = Some(refusal),
                Err(fault) => return Err(fault),
            }
            session.link.run(dialect.roll_back()).await?;
        }
        Err(Fault::Gone("dlock's tables keep changing".into()))
    }

    /// Surveys the session's server afresh, and amends its marker until the two agree.
    pub(super) async fn settle(
        &self,
        session: &mut Session,
        mut knowledge: Knowledge,
    ) -> Result<(), Fault> {
        let mut memory = Memory { marker: self.marker(), highest: self.history.lock().highest };
        let mut amended = None;
        for _ in 0..TRIES {
            let survey = Survey::take(&*self.dialect, &mut *session.link).await?;
            if amended == Some(survey.marker.revision) {
                // What was remembered has had its effect.
                memory.marker = Some(survey.marker.clone());
                knowledge = Knowledge::Nothing;
            }
            if memory.outdates(&survey) {
                self.history.lock().deposed = Some(survey.facts.server.clone());
            }
            let Some(Amendment { mut marker, floor }) =
                self.epochs.amend(&survey, &memory, knowledge, now())
            else {
                session.survey = survey;
                return self.adopt(session);
            };
            marker.revision = Marker::new_revision();
            if marker.storage_id.is_empty() {
                let known = memory.marker.as_ref().map(|known| known.storage_id.clone());
                marker.storage_id = known.unwrap_or_else(|| hex(rand::random::<[u8; 16]>()));
            }
            amended = Some(marker.revision);
            session.link.run(self.dialect.replace_marker(&survey, &marker, floor)).await?;
        }
        let why =
            "dlock_state keeps changing: does the URL lead to several servers that take writes?";
        Err(Error::Unreachable(why.into()).into())
    }

    fn adopt(&self, session: &Session) -> Result<(), Fault> {
        let Survey { facts, marker, .. } = &session.survey;
        {
            // It may be the primary again, or may never have learned that it was replaced. So it
            // renews none of the leases that this process has from its successor.
            let mut history = self.history.lock();
            let leases_run = history.wrote_at.is_some_and(|at| now() < at + marker.longest_lease);
            history.deposed.take_if(|server| *server == facts.server && !leases_run);
            if history.deposed.as_ref() == Some(&facts.server) {
                return Err(Fault::Gone(
                    "another server has been the primary since this one".into(),
                ));
            }
        }
        let new_epoch = {
            let mut sighting = self.sighting.lock();
            let known = sighting.as_ref().map(|known| known.marker.epoch_start);
            if known.is_none_or(|start| start <= marker.epoch_start) {
                *sighting = Some(Sighting { host: session.host, marker: marker.clone() });
            }
            known.is_some_and(|start| start < marker.epoch_start)
        };
        if new_epoch {
            self.report(Change::Resync);
        }
        Ok(())
    }
}
