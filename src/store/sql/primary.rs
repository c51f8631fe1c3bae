//! Finding the primary, and bringing its marker up to date.

use std::sync::OnceLock;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::epoch::{Amendment, Epochs, Knowledge, Memory};
use super::survey::create_schema;
use super::{Connection, Dialect, Fault, Marker, Survey, hex};
use crate::host::now;
use crate::lock::{Error, Instant, Result, Version};
use crate::store::{Change, ChangeSink};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one host has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(150);
/// Each further try follows another process's success, so few are ever needed.
pub(super) const TRIES: usize = 16;

/// A connection to the primary, and the survey that its statements check.
pub struct Session {
    pub link: Box<dyn Connection>,
    pub survey: Survey,
    host: usize,
}

/// Where the primary was last found.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub host: usize,
    pub marker: Marker,
}

/// What one process knows of a backend's primary.
pub struct Primary {
    pub dialect: Box<dyn Dialect>,
    pub(super) epochs: Epochs,
    pub(super) sink: OnceLock<ChangeSink>,
    pub sighting: watch::Sender<Option<Sighting>>,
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
    pub fn new(dialect: impl Dialect, max_lease: Option<Duration>) -> Self {
        Self {
            dialect: Box::new(dialect),
            epochs: Epochs::new(max_lease),
            sink: OnceLock::new(),
            sighting: watch::Sender::new(None),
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
        self.sighting.borrow().as_ref().map(|sighting| sighting.marker.clone())
    }

    /// Whether no later epoch than the session's has been seen.
    pub(super) fn is_current(&self, session: &Session) -> bool {
        let start = session.survey.marker.epoch_start;
        self.sighting.borrow().as_ref().is_none_or(|seen| seen.marker.epoch_start <= start)
    }

    pub(super) fn wrote(&self, version: Version) {
        let mut history = self.history.lock();
        history.highest = history.highest.max(version);
        history.wrote_at = Some(now());
    }

    /// Connects to whichever host is the primary, trying first the one that last was.
    pub(super) async fn connect(&self, knowledge: Knowledge) -> Result<Session> {
        let hosts = self.dialect.hosts();
        let first = self.sighting.borrow().as_ref().map_or(0, |sighting| sighting.host);
        let mut untried = (0..hosts.len()).map(|offset| (first + offset) % hosts.len());
        let (mut tries, mut errors) = (FuturesUnordered::new(), Vec::new());
        loop {
            tries.extend(untried.next().map(|host| async move {
                let silent = || Fault::Gone(format!("no answer in {CONNECT_TIMEOUT:?}"));
                let session = timeout(CONNECT_TIMEOUT, self.connect_to(host, knowledge)).await;
                (host, session.unwrap_or_else(|_| Err(silent())))
            }));
            tokio::select! {
                tried = tries.next() => match tried {
                    Some((_, Ok(session))) => return Ok(session),
                    Some((host, Err(fault))) => errors.push((host, Error::from(fault))),
                    None => break,
                },
                () = sleep(HEAD_START), if untried.len() > 0 => {}
            }
        }
        errors.sort_by_key(|(host, _)| *host);
        let causes = errors.iter().map(|(host, error)| format!("{}: {error}", hosts[*host]));
        let message = causes.collect::<Vec<_>>().join("; ");
        Err(match errors.iter().find(|(_, error)| !matches!(error, Error::Unreachable(_))) {
            None => Error::Unreachable(message),
            Some((_, Error::Corrupt(_))) => Error::Corrupt(message),
            Some(_) => Error::Refused(message),
        })
    }

    async fn connect_to(&self, host: usize, knowledge: Knowledge) -> Result<Session, Fault> {
        let (mut creation, mut tries) = (None, 0);
        loop {
            let link = self.dialect.connect(host).await?;
            let mut session = Session { link, survey: Survey::default(), host };
            tries += 1;
            match self.settle(&mut session, knowledge).await {
                Err(Fault::Again(_)) if tries < TRIES => {}
                // A failure counts only after another look: a user with more rights may have won.
                Err(Fault::Missing(why)) => match creation {
                    Some(created) => return Result::and(created, Err(Fault::Missing(why))),
                    None => {
                        let mut link = self.dialect.connect(host).await?;
                        creation = Some(create_schema(&*self.dialect, &mut *link).await);
                    }
                },
                result => return result.map(|()| session),
            }
        }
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
            marker.revision = rand::random_range(1..i64::MAX);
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
        let mut new_epoch = false;
        self.sighting.send_if_modified(|sighting| {
            let known = sighting.as_ref().map(|known| (known.marker.epoch_start, known.host));
            if known.is_none_or(|(start, _)| start <= marker.epoch_start) {
                new_epoch = known.is_some_and(|(start, _)| start < marker.epoch_start);
                *sighting = Some(Sighting { host: session.host, marker: marker.clone() });
            }
            new_epoch || known.is_none_or(|(_, host)| host != session.host)
        });
        if new_epoch {
            self.report(Change::Resync);
        }
        Ok(())
    }
}
