//! A session: a connection to the primary, and the marker that was checked on that connection.
//!
//! A session must notice whenever the server may have lost writes. A restart breaks the connection,
//! and a flush removes the marker's stamp. A promotion does neither, so wherever there are
//! replicas, each batch also checks the replication id in INFO.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::batch::RedisBatch;
use super::connection::{Connection, refused, unreachable};
use super::locate::witness::{self, Witness};
use super::locate::{LocatedPrimary, OtherHosts, in_time};
use super::marker::{Marker, MarkerInput};
use super::safety::{self, PrimaryProof};
use super::server_info::ServerInfo;
use super::shared::Shared;
use super::survey::Survey;
use super::upgrade;
use crate::host::now;
use crate::lock::{Error, Instant, Result, Token};
use crate::store::failover::{DEPOSED, FencingEvidence, UNFENCED};
use crate::store::{Epoch, ExchangeResult, Health, Move, Step, needs_upgrade};

/// How often a server without replicas is checked for a new one. dlock assumes that no replica can
/// attach, synchronize and be promoted within twice this time.
const LONE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait before trying again to raise the lease limit. Each try changes the marker,
/// which every other connection must then read again.
const RAISE_INTERVAL: Duration = Duration::from_secs(5);
/// How often to try an operation that depends on the marker. A try is repeated only when the marker
/// or the replication state has just changed.
const TRIES: usize = 8;
/// Lua's numbers, and JSON's, are exact below 2^53. This leaves room for 10^14 batches.
const MAX_EPOCH_START: u64 = (1 << 53) - 100_000_000_000_000;

pub struct Session {
    shared: Arc<Shared>,
    pub connection: Connection,
    witnesses: Vec<Witness>,
    server: ServerInfo,
    replication: String,
    stamp: String,
    marker: Marker,
    /// The stamp that the marker had while this session converted every record of format 1, if it
    /// did.
    converted_under: Option<String>,
    /// When this session began to connect.
    opened: Instant,
    /// When the last check that found the replication state unchanged was sent.
    checked: Instant,
    pause_ends: Option<Instant>,
    next_change: Option<Instant>,
}

impl Session {
    pub async fn open(shared: Arc<Shared>, init: bool) -> Result<Self> {
        let evidence = FencingEvidence::confirmed(init && shared.promoted);
        Self::open_with(shared, init, evidence).await
    }

    /// Records in the marker that the locks move to or from this storage. Returns the last version
    /// that was given out.
    pub async fn record_move(shared: Arc<Shared>, end: &Move) -> Result<Token> {
        let evidence =
            FencingEvidence { end_of_move: Some(end.clone()), ..FencingEvidence::default() };
        let mut session = Self::open_with(shared, false, evidence).await?;
        Ok(Survey::take(&mut session.connection).await?.version)
    }

    async fn open_with(
        shared: Arc<Shared>,
        init: bool,
        mut evidence: FencingEvidence,
    ) -> Result<Self> {
        let opened = now();
        let LocatedPrimary { connection, survey, witnesses, others } =
            shared.locator.search(evidence.confirmed).await?;
        depose_other_primaries(others, survey.generation(), &mut evidence).await;
        // The URL's `fencing` option is written only until this process has accepted a marker.
        // Otherwise two processes with different options would keep overwriting each other.
        let is_first = shared.remembered.lock().is_none();
        evidence.declared = shared.locator.target.external_fencing.filter(|_| is_first);
        let address = connection.address.clone();
        let mut session = Self {
            shared,
            connection,
            witnesses,
            server: ServerInfo::default(),
            replication: String::new(),
            stamp: String::new(),
            marker: Marker::default(),
            converted_under: None,
            opened,
            checked: opened,
            pause_ends: None,
            next_change: None,
        };
        in_time(&address, session.settle(survey, init, &evidence)).await?;
        session.finish_upgrade().await?;
        Ok(session)
    }

    /// Whether the session must be replaced: it is too old, or a server closed one of its
    /// connections while it was idle, as Redis's `timeout` setting does.
    pub fn is_over(&mut self) -> bool {
        self.is_too_old()
            || self.connection.was_closed()
            || self.witnesses.iter_mut().any(|w| w.connection.was_closed())
    }

    fn is_too_old(&self) -> bool {
        self.marker.connection_age().is_some_and(|age| self.opened + age <= now())
    }

    pub async fn exchange(&mut self, steps: &[Step]) -> Result<ExchangeResult> {
        if self.next_change.is_some_and(|due| due <= now()) {
            self.review().await?;
        }
        for _ in 0..TRIES {
            if let Some(answer) = self.try_batch(steps).await? {
                return Ok(answer);
            }
            self.review().await?;
        }
        Err(self.unsettled())
    }

    async fn review(&mut self) -> Result<()> {
        self.refresh_marker().await?;
        self.finish_upgrade().await
    }

    /// Reads the marker afresh, and brings it up to date.
    async fn refresh_marker(&mut self) -> Result<()> {
        let survey = Survey::take(&mut self.connection).await?;
        witness::confirm(&mut self.witnesses).await?;
        self.settle(survey, false, &FencingEvidence::default()).await
    }

    /// Converts the records of format 1, if the marker says that some may be left.
    async fn finish_upgrade(&mut self) -> Result<()> {
        for _ in 0..TRIES {
            if !self.marker.upgrading {
                return Ok(());
            }
            let is_done = upgrade::convert_records(&mut self.connection, &self.stamp).await?;
            self.converted_under = is_done.then(|| self.stamp.clone());
            in_time(&self.connection.address.clone(), self.refresh_marker()).await?;
        }
        Err(self.unsettled())
    }

    pub async fn health(&mut self) -> Result<Health> {
        self.review().await?;
        self.exchange(&[]).await?;
        let target = &self.shared.locator.target;
        let mut warnings = Vec::from_iter(safety::warning(target, &self.marker));
        if self.shared.wanted_max_lease(&self.marker).is_some() {
            warnings.push(format!(
                "maxLeaseDuration is not raised until {} replicas acknowledge it",
                target.replicas.unwrap_or(self.marker.replicas)
            ));
        }
        Ok(Health {
            server_version: self.server.name.clone(),
            storage_id: self.marker.storage_id.clone(),
            max_lease: self.marker.max_lease(),
            paused_for: self.pause_ends.map(|ends| ends - now()),
            has_moved: self.marker.lineage.has_moved,
            warnings,
        })
    }

    /// Runs one batch, and then checks that the server was still the primary. Returns `None`, with
    /// nothing written, if the marker or the replication state has changed.
    async fn try_batch(&mut self, steps: &[Step]) -> Result<Option<ExchangeResult>> {
        let target = &self.shared.locator.target;
        let proof = safety::proof(target, self.witnesses.len(), &self.marker);
        let sent = now();
        let check = proof != PrimaryProof::Unneeded
            || self.marker.replicas > 0
            // A server that hides INFO from scripts is behind a proxy, which keeps the connection
            // open through a restart.
            || self.connection.keeps_info_from_scripts
            || sent - self.checked > LONE_CHECK_INTERVAL;
        let replicas = if let PrimaryProof::Replicas(needed) = proof { needed } else { 0 };
        // With too few replicas the write could never be confirmed, so it is not made.
        if self.server.online_replicas < replicas {
            let online = Survey::take(&mut self.connection).await?.server.online_replicas;
            return if online < replicas { Err(self.short_of(online, replicas)) } else { Ok(None) };
        }
        let batch = RedisBatch {
            steps,
            stamp: Some(&self.stamp),
            replication: if check { &self.replication } else { "" },
            replicas,
            channel_prefix: &self.shared.feed.channel_prefix,
        };
        let Some(reply) = batch.send(&mut self.connection).await? else { return Ok(None) };
        self.shared.highest_version.fetch_max(reply.last_version, Ordering::Relaxed);
        if reply.acks < replicas {
            return Err(self.short_of(reply.acks, replicas));
        }
        // The witnesses are asked after the batch, not in parallel with it. Otherwise they could
        // answer just before a failover, and the batch then read from the deposed primary.
        if !self.witnesses.is_empty() {
            witness::confirm(&mut self.witnesses).await?;
        }
        if check {
            self.checked = sent;
        } else if now() - self.checked > 2 * LONE_CHECK_INTERVAL {
            self.check_after_stall().await?;
        }
        let epoch = Epoch {
            start: self.marker.epoch_start,
            paused_for: self.pause_ends.map(|ends| ends - sent),
            max_lease: self.marker.max_lease(),
            has_moved: self.marker.lineage.has_moved,
        };
        Ok(Some(ExchangeResult { epoch, outcomes: reply.outcomes }))
    }

    /// Checks the replication state after a batch that skipped that check and was then delayed.
    /// During the delay, the server may have gained a replica or been replaced.
    async fn check_after_stall(&mut self) -> Result<()> {
        let server = Survey::take(&mut self.connection).await?.server;
        if server.is_primary && server.replication_state() == self.replication {
            return Ok(());
        }
        Err(unreachable(&self.connection.address, "changed its replication during a write"))
    }

    async fn settle(
        &mut self,
        mut survey: Survey,
        init: bool,
        evidence: &FencingEvidence,
    ) -> Result<()> {
        for _ in 0..TRIES {
            safety::check(&self.connection.address, &survey.server)?;
            if survey.is_deposed() && !evidence.confirmed {
                return Err(unreachable(
                    &self.connection.address,
                    format!("is not used: {DEPOSED}"),
                ));
            }
            let due = self.due_marker(&survey, init, evidence)?;
            if let Some(marker) = self.install(&mut survey, due).await? {
                if marker.lineage.is_unfenced() {
                    return Err(Error::Unreachable(UNFENCED.into()));
                }
                let (timer, now) = (&self.shared.timer, now());
                self.pause_ends = marker.pause_ends(timer, now);
                self.next_change = marker.next_change(timer, now);
                self.shared.remember(&marker);
                self.replication = survey.server.replication_state();
                (self.server, self.stamp, self.marker) = (survey.server, survey.stamp, marker);
                return Ok(());
            }
            survey = Survey::take(&mut self.connection).await?;
        }
        Err(self.unsettled())
    }

    fn due_marker(
        &self,
        survey: &Survey,
        init: bool,
        evidence: &FencingEvidence,
    ) -> Result<Marker> {
        let shared = &self.shared;
        let remembered = shared.remembered.lock().clone();
        let current = survey.marker.as_ref().filter(|marker| marker.belongs_to(&survey.server));
        let view = MarkerInput {
            remembered: remembered.as_ref(),
            highest_version: shared.highest_version.load(Ordering::Relaxed),
            wanted_max_lease: match current {
                Some(_) if now() < *shared.next_raise.lock() => None,
                Some(marker) if !init => shared.wanted_max_lease(marker),
                _ => shared.configured_max_lease,
            },
            init,
            has_converted: self.converted_under.as_ref() == Some(&survey.stamp),
            takes_locks: shared.upgrades,
            evidence,
            is_synchronous: &|marker| {
                safety::is_synchronous(&shared.locator.target, self.witnesses.len(), marker)
            },
            new_id: &new_id(),
            timer: &shared.timer,
            now: now(),
        };
        let marker = Marker::due(survey, &view);
        if marker.upgrading && !shared.upgrades {
            return Err(needs_upgrade());
        }
        if marker.version_floor(survey) > MAX_EPOCH_START {
            return Err(refused(&self.connection.address, "has a clock that is centuries ahead"));
        }
        Ok(marker)
    }

    /// Writes `due` if it differs from the surveyed marker. Returns the marker that is then in
    /// force, or `None` if another process changed the marker first.
    async fn install(&mut self, survey: &mut Survey, due: Marker) -> Result<Option<Marker>> {
        if survey.marker.as_ref() == Some(&due) {
            return Ok(Some(due));
        }
        // A promoted replica must pause for the longest lease that was granted. So the lease limit
        // is raised in two writes: the first lengthens only the pause, and the second, once the
        // replicas have acknowledged the first, allows the longer leases.
        let replicas = self.shared.locator.target.replicas.unwrap_or(due.replicas);
        let present_ms = survey.marker.as_ref().map_or(u64::MAX, |marker| marker.max_lease_ms);
        if replicas > 0 && due.max_lease_ms > present_ms {
            let mut announced = due.clone();
            announced.max_lease_ms = present_ms;
            let awaited = replicas.min(survey.server.online_replicas);
            match self.swap(survey, &announced, awaited).await? {
                None => return Ok(None),
                Some(acks) if acks < replicas => {
                    *self.shared.next_raise.lock() = now() + RAISE_INTERVAL;
                    return Ok(Some(announced));
                }
                Some(_) => {}
            }
        }
        Ok(self.swap(survey, &due, 0).await?.map(|_| due))
    }

    /// Replaces the marker. Returns how many replicas acknowledged the new one, or `None` if the
    /// stamp had changed and nothing was written.
    async fn swap(
        &mut self,
        survey: &mut Survey,
        new: &Marker,
        replicas: u32,
    ) -> Result<Option<u32>> {
        let stamp = new_id();
        let command = survey.swap(new, &stamp);
        let (answer, acks) = self.connection.call_and_wait(&command, replicas).await?;
        let swapped: bool = self.connection.parse(answer)?;
        if swapped {
            survey.stamp = stamp;
        }
        Ok(swapped.then_some(acks))
    }

    fn short_of(&self, have: u32, needed: u32) -> Error {
        let what = format!(
            "reaches {have} of the {needed} replicas that it needs, so it may have been deposed; \
             if they are gone for good, add ?replicas={have} to the URL, or ?fencing=external if a \
             failover always stops the old primary first"
        );
        unreachable(&self.connection.address, what)
    }

    fn unsettled(&self) -> Error {
        unreachable(&self.connection.address, "keeps changing its marker or its replicas")
    }
}

/// Records in each other primary's marker that it is deposed. That stops all work there, because
/// the write changes the stamp that every batch checks.
async fn depose_other_primaries(
    OtherHosts { stopped, other_primaries }: OtherHosts,
    successor: u32,
    evidence: &mut FencingEvidence,
) {
    evidence.stopped = stopped;
    for (mut connection, survey) in other_primaries {
        let Some(mut marker) = survey.marker.clone().filter(|_| !survey.is_promoted()) else {
            continue;
        };
        let was_in_use = marker.belongs_to(&survey.server)
            && !marker.lineage.synchronous
            && marker.lineage.deposed_by.is_none();
        marker.lineage.deposed_by = Some(successor);
        let (address, swap) = (connection.address.clone(), survey.swap(&marker, &new_id()));
        let answer = in_time(&address, connection.call_on_key(&swap, None)).await;
        if answer.and_then(|answer| connection.parse(answer)) == Ok(true) {
            evidence.note_deposed(address, marker.run_id, was_in_use.then_some(survey.version));
        }
    }
}

fn new_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}
