//! The rules for changing the marker. Nothing here does I/O.

use std::time::Duration;

use super::{Delay, FORMAT, LEASE_LIMIT_MS, Marker, OLD_FORMAT};
use crate::lock::{Instant, Version};
use crate::store::PauseTimer;
use crate::store::failover::FencingEvidence;
use crate::store::redis::survey::Survey;

/// What this process knows and wants, from which [`Marker::due`] works out the next marker.
pub struct MarkerInput<'a> {
    /// The last marker that this process accepted, from any server.
    pub remembered: Option<&'a Marker>,
    pub highest_version: Version,
    pub wanted_max_lease: Option<Duration>,
    /// The user has run `dlock init`, which declares that nobody holds a lock.
    pub init: bool,
    /// This process has converted every record of format 1 since the surveyed marker was written.
    pub has_converted: bool,
    pub takes_locks: bool,
    pub evidence: &'a FencingEvidence,
    /// Whether, given a marker, promoting a replica would stop this process's renewals on the old
    /// primary.
    pub is_synchronous: &'a dyn Fn(&Marker) -> bool,
    /// A fresh id, for any new delay or storage id.
    pub new_id: &'a str,
    pub timer: &'a PauseTimer,
    pub now: Instant,
}

impl Marker {
    /// The lowest value that the version counter may have once this marker replaces the surveyed
    /// one.
    pub fn version_floor(&self, survey: &Survey) -> Version {
        // Redis eventually forgets a promotion, which then looks like a first replica attaching.
        // The old primary's leases have run out by then, but its tokens may be higher than this
        // server's. So any new replication id lifts the version to the server's clock.
        let is_same =
            survey.marker.as_ref().is_some_and(|m| m.replication_id == self.replication_id);
        if is_same { self.epoch_start } else { self.epoch_start.max(survey.clock_micros) }
    }

    /// The marker that the server should have.
    pub fn due(survey: &Survey, view: &MarkerInput) -> Self {
        let resumes = |marker: &Self| {
            let mut lineage = marker.lineage.clone();
            lineage.update(&survey.server.run_id, "", view.evidence);
            marker.lineage.stops_work() && !lineage.stops_work()
                || view.evidence.deposed_token.is_some()
        };
        // A new epoch also starts when this server comes back into use, or another primary has just
        // been deposed: the other server may have given out leases and tokens meanwhile.
        let current =
            survey.marker.as_ref().filter(|m| m.belongs_to(&survey.server) && !resumes(m));
        let mut marker = match current {
            Some(marker) => Self {
                format: FORMAT,
                upgrading: marker.upgrading && !view.has_converted,
                ..marker.clone()
            },
            None => Self::new_epoch(survey, view),
        };
        marker.replication_id.clone_from(&survey.server.replication_id);
        let has_new_replica = marker.replicas < survey.server.online_replicas;
        marker.replicas = marker.replicas.max(survey.server.online_replicas);
        let had_moved = marker.lineage.has_moved;
        marker.lineage.update(&survey.server.run_id, "", view.evidence);
        // After a move to this storage, the epoch must start above every token that the previous
        // storage gave out.
        if had_moved && !marker.lineage.has_moved || view.evidence.floor() > marker.epoch_start {
            marker.epoch_start =
                view.evidence.floor().max(survey.clock_micros).max(survey.version) + 1;
        }
        if let Some(pause) = view.evidence.pause() {
            let unfinished = marker.pause.as_ref().map_or(0, |pause| pause.ms);
            let ms = (pause.as_millis() as u64).clamp(unfinished, LEASE_LIMIT_MS);
            marker.pause = Some(Delay { id: format!("{}-move", view.new_id), ms });
            marker.first_use = false;
        }
        // Replication counts as synchronous only if it is so for every client. A client for which
        // it is not clears the flag. If the flag is set afresh, that changes the marker, so every
        // client reads it again and can clear it again.
        let is_synchronous = (view.is_synchronous)(&marker);
        if current.is_none_or(|old| old.format == OLD_FORMAT) || has_new_replica || view.init {
            marker.lineage.synchronous = is_synchronous;
        } else if view.takes_locks {
            marker.lineage.synchronous &= is_synchronous;
        }
        let wanted_ms = view.wanted_max_lease.map(|wanted| wanted.as_millis() as u64);
        if view.init && (marker.first_use || survey.marker.is_none()) {
            marker.pause = None;
            marker.lowering = None;
            marker.max_lease_ms = wanted_ms.unwrap_or(marker.max_lease_ms);
            marker.promised_ms = marker.max_lease_ms;
        }
        if let Some(wanted_ms) = wanted_ms.filter(|&ms| ms != marker.max_lease_ms) {
            marker.max_lease_ms = wanted_ms;
            marker.promised_ms = marker.promised_ms.max(wanted_ms);
            marker.lowering = None;
        }
        let is_over = |delay: &mut Delay| delay.ends(view.timer, view.now) <= view.now;
        if marker.pause_ends(view.timer, view.now).is_some_and(|at| at <= view.now) {
            marker.pause = None;
        }
        if marker.lowering.take_if(is_over).is_some() {
            marker.promised_ms = marker.max_lease_ms;
        }
        if marker.lowering.is_none() && marker.promised_ms > marker.max_lease_ms {
            let id = format!("{}-lowering", view.new_id);
            marker.lowering = Some(Delay { id, ms: marker.promised_ms });
        }
        marker.first_use &= marker.pause.is_some() && view.remembered.is_none_or(|m| m.first_use);
        marker
    }

    fn new_epoch(survey: &Survey, view: &MarkerInput) -> Self {
        let latest = survey.marker.as_ref().or(view.remembered);
        let max_lease_ms = latest.map_or(LEASE_LIMIT_MS, |marker| marker.max_lease_ms);
        let known = || survey.marker.iter().chain(view.remembered);
        let promised_ms = known().map(|marker| marker.promised_ms).fold(max_lease_ms, u64::max);
        // A promoted replica's marker has the right pause, because replicas learn of a higher lease
        // limit before it is used. A marker from a snapshot may be of any age, so every other case
        // gets the longest pause.
        let pause_ms = match &survey.marker {
            Some(marker) if survey.server.has_replicated == Some(true) => {
                promised_ms.max(marker.pause.as_ref().map_or(0, |unfinished| unfinished.ms))
            }
            _ => LEASE_LIMIT_MS,
        };
        // A restarted server keeps its count of replicas. Otherwise a deposed primary could restart
        // and then confirm renewals without any replica.
        let restarted =
            survey.marker.as_ref().filter(|_| survey.server.has_replicated == Some(false));
        // This server's clock may be behind the previous primary's, so the epoch skips ahead of the
        // versions that may have been lost. It skips one for each microsecond of the pause, so that
        // a correct clock is ahead of the versions again when the pause ends.
        let pause_may_be_skipped = view.init && survey.marker.is_none();
        let was_granting = latest.is_some_and(|marker| marker.pause.is_none());
        let room = if was_granting && !pause_may_be_skipped { pause_ms * 1000 } else { 0 };
        let last_version =
            survey.version.max(view.highest_version).max(view.evidence.deposed_token.unwrap_or(0));
        // A hash that has lost only its marker may be in either format, so it is upgraded to be
        // safe.
        let has_remains = survey.version > 0 || !survey.stamp.is_empty();
        let mut lineage = latest.map(|marker| marker.lineage.clone()).unwrap_or_default();
        match &survey.marker {
            Some(marker) if survey.is_promoted() => lineage.promote(&marker.run_id),
            _ => lineage.generation = lineage.generation.max(survey.generation()),
        }
        Self {
            format: FORMAT,
            lineage,
            upgrading: survey.marker.as_ref().map_or(has_remains, |marker| marker.upgrading),
            storage_id: latest.map_or(view.new_id, |marker| &marker.storage_id).into(),
            run_id: survey.server.run_id.clone(),
            replication_id: survey.server.replication_id.clone(),
            epoch_start: survey.clock_micros.max(last_version + room) + 1,
            first_use: latest.is_none_or(|marker| marker.first_use),
            pause: Some(Delay { id: view.new_id.into(), ms: pause_ms }),
            max_lease_ms,
            promised_ms,
            lowering: None,
            replicas: restarted.map_or(0, |marker| marker.replicas),
        }
    }
}
