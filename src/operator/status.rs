//! What a lock's status says. Nothing here does I/O or reads a clock.

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::cause::Cause;
use super::plan::{AcquiredState, Plan, ShownStatus, Spread};
use super::spec::LockKind;
use crate::api::condition::{self, ACQUIRED, READY};
use crate::api::{DistributedLockStatus, ShardsStatus};
use crate::catalog::LockObject;
use crate::lock::{Claim, Ending, HolderInfo, Key, Record, WallTime, printable};

/// How many holders a message names.
const NAMED: usize = 3;
/// How many holders `status.holders` lists, to keep the object small.
const LISTED: usize = 256;

/// The reason of `Acquired` when nobody holds a lock that is claimed through the API.
const FREE: &str = "Free";

/// Why `Ready` is false.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

pub struct StatusBuilder<'a> {
    pub object: &'a LockObject,
    pub kind: &'a LockKind,
    pub key: Option<&'a Key>,
    pub record: Option<&'a Record>,
    pub plan: &'a Plan,
    /// For a lock with shards, how they are spread, once that is known.
    pub spread: Option<&'a Spread>,
    pub failure: Option<&'a Failure>,
    pub transitions: u64,
    pub wall: WallTime,
}

fn acquired(status: &DistributedLockStatus) -> Option<&Condition> {
    status.conditions.iter().find(|condition| condition.type_ == ACQUIRED)
}

/// Whether `Acquired` is true.
pub fn is_acquired(status: &DistributedLockStatus) -> bool {
    acquired(status).is_some_and(|condition| condition.status == "True")
}

/// When `Acquired` became true, rounded down to a second. `None` if it is not true.
pub fn acquired_at(status: &DistributedLockStatus) -> Option<WallTime> {
    acquired(status).filter(|_| is_acquired(status)).map(|c| c.last_transition_time.0.into())
}

pub fn shown(status: &DistributedLockStatus) -> ShownStatus {
    let reason = acquired(status).map(|condition| condition.reason.as_str());
    match [Cause::Lost, Cause::Expired].into_iter().find(|end| Some(end.name()) == reason) {
        Some(end) => ShownStatus::Ended(end),
        None if is_acquired(status) => ShownStatus::Acquired(status.fencing_token),
        None => ShownStatus::Nothing,
    }
}

/// What the status says of the object's own grant or, for a shard, of that shard's. It does not say
/// which shards are held, so each counts as held if any is.
pub fn shown_for(status: &DistributedLockStatus, shard: Option<u32>) -> ShownStatus {
    let total = status.shards.as_ref().map_or(0, |shards| shards.total);
    match shard {
        Some(shard) if shard as usize >= total => ShownStatus::Nothing,
        _ => shown(status),
    }
}

/// The claims that the plan does not hide from the status.
pub fn visible<'a>(claims: &'a [Claim], plan: &'a Plan) -> impl Iterator<Item = &'a Claim> {
    claims.iter().filter(|claim| !plan.hidden.iter().any(|id| id == claim.id()))
}

impl StatusBuilder<'_> {
    pub fn status(&self) -> DistributedLockStatus {
        let (old, generation) = (&self.object.status, self.object.generation);
        let say = |type_, status, reason: &str, message: &str| {
            let update = condition::ConditionUpdate { type_, status, reason, message };
            update.after(&old.conditions, generation, self.wall.timestamp())
        };
        let ready = match self.failure {
            Some(failure) => say(READY, false, failure.reason, &failure.message),
            None => say(READY, true, "Ready", "the spec is usable and the backend answers"),
        };
        let unknown = Record::default();
        let record = self.record.filter(|_| self.plan.acquired_state != AcquiredState::Unavailable);
        let record = record.unwrap_or(&unknown);
        let holders: Vec<_> = visible(record.holders(), self.plan).map(HolderInfo::from).collect();
        let acquired = match self.acquired(record, &holders) {
            Some((status, reason, message)) => Some(say(ACQUIRED, status, reason, &message)),
            None => acquired(old).map(|c| say(ACQUIRED, is_acquired(old), &c.reason, &c.message)),
        };
        let is_unread =
            self.record.is_none() && self.plan.acquired_state == AcquiredState::Unchanged;
        let position = visible(record.waiters(), self.plan).position(|c| c.id() == self.object.uid);
        DistributedLockStatus {
            state: acquired.as_ref().map(|c| c.reason.clone()).filter(|reason| reason != FREE),
            position: position.and_then(|ahead| (ahead + 1).try_into().ok()),
            holders: match is_unread {
                true => old.holders.clone(),
                false => holders.iter().take(LISTED).map(Into::into).collect(),
            },
            fencing_token: match self.plan.acquired_state {
                AcquiredState::Acquired(token) => token,
                AcquiredState::Unchanged => old.fencing_token,
                _ => None,
            },
            shards: match self.spread {
                Some(spread) => Some(shards_status(spread)),
                None => old.shards.clone().filter(|_| self.object.shards() > 0),
            },
            waiters: visible(record.waiters(), self.plan).count().try_into().unwrap_or(u32::MAX),
            transitions: self.transitions,
            key: self.key.map(|key| key.name().to_owned()),
            backend: Some(self.object.backend_name().to_owned()),
            observed_generation: Some(generation),
            conditions: [ready].into_iter().chain(acquired).collect(),
        }
    }

    fn acquired(
        &self,
        record: &Record,
        holders: &[HolderInfo],
    ) -> Option<(bool, &'static str, String)> {
        let held_by = self.spread.map_or_else(|| held_by(holders), shards_held_by);
        let again = "this object never takes the lock again: delete it, and create a new one";
        let (reason, message) = match &self.plan.acquired_state {
            AcquiredState::Unchanged => return None,
            AcquiredState::Acquired(_) => return Some((true, "Acquired", held_by)),
            AcquiredState::Waiting if !holders.is_empty() => {
                ("Waiting", self.waiting(record, &held_by))
            }
            AcquiredState::Waiting | AcquiredState::Free if self.failure.is_some() => unavailable(),
            AcquiredState::Waiting if self.spread.is_some() => ("Waiting", held_by),
            AcquiredState::Waiting => {
                let pause = "if this lasts, see whether the backend has paused its grants";
                ("Waiting", format!("{held_by}, and the grant is under way; {pause}"))
            }
            AcquiredState::HandingOver(pod, cause) => {
                let why = cause.map(|cause| format!(" ({})", cause.explanation()));
                let (pod, why) = (printable(pod), why.unwrap_or_default());
                let until = "until its containers stop, or its lease and any grace period end";
                ("HandingOver", format!("pod {pod} is leaving{why}: the lock waits {until}"))
            }
            AcquiredState::Behind(conflicting_lock) => {
                let (conflicting_lock, advice) =
                    (printable(conflicting_lock), "if this lasts, see its status and Events");
                let what = "has this key, and its last holder is yet to be told or to stop";
                ("HandingOver", format!("DistributedLock {conflicting_lock} {what}: {advice}"))
            }
            AcquiredState::NoCandidates => {
                let advice = "check the pods' labels and readiness";
                ("NoCandidates", format!("no Ready pod matches podSelector: {advice}; {held_by}"))
            }
            AcquiredState::Free => (
                FREE,
                format!("{held_by}, leaving tags aside: claim it with dlock run, or the API"),
            ),
            AcquiredState::Unavailable => unavailable(),
            AcquiredState::Ended(cause) => {
                let reason = if *cause == Cause::Expired { Cause::Expired } else { Cause::Lost };
                let why = match record.find(&self.object.uid).and_then(Claim::ending) {
                    Some(Ending::Revoked(why)) if !why.is_empty() => {
                        format!(" ({})", printable(why))
                    }
                    _ => String::new(),
                };
                (reason.name(), format!("{}{why}, so stop the work; {again}", cause.explanation()))
            }
        };
        Some((false, reason, message))
    }

    fn waiting(&self, record: &Record, held_by: &str) -> String {
        match self.kind {
            LockKind::Named(_) => {
                let ahead = record.waiters().iter().take_while(|c| c.id() != self.object.uid);
                let place = ahead.count() + 1;
                format!("{held_by}; this object is number {place} in the queue: delete it to leave")
            }
            _ => format!("{held_by}; a pod is marked here when the lock is free"),
        }
    }
}

fn unavailable() -> (&'static str, String) {
    ("NotReady", "the lock cannot be used now: the Ready condition says why".to_owned())
}

fn shards_status(spread: &Spread) -> ShardsStatus {
    let by_pod = spread.by_pod.iter().take(LISTED).map(|(pod, count)| (pod.to_string(), *count));
    ShardsStatus { total: spread.total, held: spread.held(), by_pod: by_pod.collect() }
}

fn shards_held_by(spread: &Spread) -> String {
    let held = format!("pods hold {} of {} shards", spread.held(), spread.total);
    match &spread.first_unmarked {
        Some((shard, Some(holder))) => {
            format!("{held}; shard {shard} waits for {}", printable(holder))
        }
        Some((shard, None)) => format!("{held}; shard {shard} has no holder"),
        None => held,
    }
}

fn held_by(holders: &[HolderInfo]) -> String {
    let named = holders.iter().take(NAMED).join(", ");
    match holders.len() {
        0 => "nobody holds the lock".to_owned(),
        1..=NAMED => format!("held by {named}"),
        count => format!("held by {named} and {} more", count - NAMED),
    }
}
