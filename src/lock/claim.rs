//! A claim: one request for a lock, and its grant once it has one.
//!
//! These types are the stored format: changing a field needs a new version in `codec`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::input::check_text;
use super::mode::ClaimMode;
use super::token::{Slot, Token};
use super::{Error, Key, Result, WallTime, text};

/// The shortest lease.
pub const MIN_LEASE: Duration = Duration::from_secs(1);
/// The longest claim id.
pub const MAX_ID_BYTES: usize = 128;
/// The longest holder name.
pub const MAX_HOLDER_BYTES: usize = 253;
/// The most bytes that a claim's details and owner may take up together.
pub const MAX_DETAILS_BYTES: usize = 16 * 1024;
/// The most claims, holders and waiters together, on one key.
pub const MAX_CLAIMS: usize = 4096;
/// The lease shown for a foreign lock. dlock never counts such a lock as expired.
const FOREIGN_LEASE: Duration = Duration::from_secs(u32::MAX as u64);

/// Names in [`Request::details`] that more than one part of dlock reads.
pub mod detail {
    /// The cluster whose operator made the claim.
    pub const CLUSTER: &str = "cluster";
    /// `<namespace>/<name>` of the pod that the claim is for.
    pub const POD: &str = "pod";
    /// The UID of that pod.
    pub const POD_UID: &str = "podUid";
    /// The UID of the `DistributedLock` that the claim was made through.
    pub const LOCK_UID: &str = "lockUid";
}

/// Names a claim, and says whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// Used for one acquisition only, so that a late release cannot end a newer grant.
    pub id: CompactString,
    /// The caller that the operator authenticated. If it is empty, knowing the id is the only proof
    /// of ownership.
    pub owner: CompactString,
}

/// What a claim asks for. Only its heartbeat and `hold_for` can change once the claim has joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The claim's id and owner.
    pub ticket: Ticket,
    /// The name that people see.
    pub holder: CompactString,
    /// Exclusive or shared.
    pub mode: ClaimMode,
    /// How many claims may hold the lock at once. Where claims disagree, the smallest number
    /// counts.
    pub permits: u32,
    /// Waiters with a higher priority are served first.
    pub priority: i32,
    /// How long the claim outlives its last renewal.
    pub lease: Duration,
    /// If this is set, the claim needs no renewals of its own, and lasts as long as the heartbeat.
    pub heartbeat: Option<HeartbeatRef>,
    /// Once granted, the claim outlasts its heartbeat by this long. [`Duration::MAX`] is for ever.
    /// A claim with no heartbeat lasts this long after its last renewal, in place of a lease.
    pub hold_for: Option<Duration>,
    /// Once the claim has waited this long, holders with a lower priority are revoked to make room.
    pub preempt_after: Option<Duration>,
    /// Whether the holder is ready to serve as soon as it is granted. If not, it reports that it is
    /// ready in a later renewal.
    pub ready: bool,
    /// Where the claim comes from; see [`detail`].
    pub details: BTreeMap<CompactString, CompactString>,
}

impl Request {
    /// An exclusive claim with no owner, on a lock of one permit.
    pub fn new(id: &str, holder: &str, lease: Duration) -> Self {
        Self {
            ticket: Ticket { id: id.into(), owner: CompactString::default() },
            holder: holder.into(),
            mode: ClaimMode::Exclusive,
            permits: 1,
            priority: 0,
            lease,
            heartbeat: None,
            hold_for: None,
            preempt_after: None,
            ready: true,
            details: BTreeMap::new(),
        }
    }

    /// Refuses a request that no backend would accept, or whose lease is above `max_lease`.
    pub fn check(&self, max_lease: Duration) -> Result<()> {
        check_text("claim id", &self.ticket.id, MAX_ID_BYTES)?;
        check_text("holder name", &self.holder, MAX_HOLDER_BYTES)?;
        let lease = self.lease;
        let details = self.details.iter().map(|(name, value)| name.len() + value.len());
        let fault = if details.sum::<usize>() + self.ticket.owner.len() > MAX_DETAILS_BYTES {
            format!("the claim's details are above the limit of {MAX_DETAILS_BYTES} bytes")
        } else if self.permits == 0 {
            "permits must be at least 1".to_owned()
        } else if self.preempt_after.is_some_and(|wait| wait < MIN_LEASE) {
            format!("the wait before preempting must be at least {MIN_LEASE:?}")
        } else if lease < MIN_LEASE {
            format!("the lease of {lease:?} is below the minimum of {MIN_LEASE:?}")
        } else if lease > max_lease {
            format!(
                "the lease of {lease:?} is above the backend's limit of {max_lease:?}: \
                 shorten it, or raise the backend's maxLeaseDuration"
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }

    /// The value of one of the request's details, such as its pod. [`detail`] lists the names.
    pub fn detail(&self, name: &str) -> Option<&str> {
        self.details.get(name).map(CompactString::as_str)
    }
}

/// Identifies a heartbeat. A heartbeat that ends is started again under a new id, so claims that
/// refer to the old id cannot come back to life.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HeartbeatRef {
    /// The key under which the heartbeat is stored.
    pub key: Key,
    /// Tells this heartbeat from earlier and later ones on the same key. It is never used again.
    pub id: CompactString,
    /// How long the heartbeat lasts after its last renewal.
    pub lease: Duration,
}

impl HeartbeatRef {
    /// The id of the heartbeat's own claim. In a store whose claims end with a session, `id` is
    /// this followed by `@` and the session.
    pub fn claim_id(&self) -> &str {
        self.id.split_once('@').map_or(&self.id, |(claim_id, _)| claim_id)
    }
}

/// A request in a queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// What the claim asks for.
    pub request: Arc<Request>,
    /// When the claim was last renewed, by the writer's clock. Each renewal changes this.
    pub renewed_at: WallTime,
    /// The claim's grant, or `None` while it waits.
    pub holding: Option<Box<Holding>>,
    /// The claim's number among the holders of a semaphore. It is written before the grant, and
    /// never changes while the entry keeps its position.
    pub slot: Option<Slot>,
}

/// A grant, as others see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    /// The fencing token, or 0 for the holder of a foreign lock.
    pub token: Token,
    /// When the lock was granted.
    pub since: WallTime,
    /// Whether the holder is ready to serve.
    pub ready: bool,
    /// Set when the grant can no longer be renewed, but still keeps others out.
    pub ending: Option<Ending>,
}

/// Why a grant can no longer be renewed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The grant was revoked for this reason. The claim stays until its owner releases it or its
    /// lease runs out.
    Revoked(String),
    /// The holder has released the lock, but asked for it to stay taken until this time.
    KeptUntil(WallTime),
}

impl Claim {
    /// A claim that has just joined the queue.
    pub fn new(request: Arc<Request>, renewed_at: WallTime) -> Self {
        Self { request, renewed_at, holding: None, slot: None }
    }

    /// A claim that stands for another program's request for the lock. It has no grant yet.
    pub fn foreign(holder: &str, since: WallTime) -> Self {
        // No claim of dlock's has an empty id.
        Self::new(Arc::new(Request::new("", holder, FOREIGN_LEASE)), since)
    }

    /// Whether this claim stands for another program; see [`Claim::foreign`].
    pub fn is_foreign(&self) -> bool {
        self.id().is_empty()
    }

    /// How long the claim lasts after its heartbeat has ended. Only a claim with `hold_for` and a
    /// grant that is not ending outlasts its heartbeat.
    pub fn outlasts_heartbeat_by(&self) -> Option<Duration> {
        self.request.hold_for.filter(|_| self.holding.is_some() && self.ending().is_none())
    }

    /// When a grant ends that no process renews, as after `dlock acquire`.
    pub fn detached_until(&self) -> Option<WallTime> {
        let hold_for = self.outlasts_heartbeat_by().filter(|_| self.request.heartbeat.is_none())?;
        Some(self.renewed_at + hold_for)
    }

    /// Whether the claim cannot hold until it has been given a slot. A holder that was granted
    /// under stored format 1 keeps its grant, and has no slot.
    pub fn lacks_slot(&self) -> bool {
        self.request.permits > 1 && self.slot.is_none() && self.holding.is_none()
    }

    /// The claim's id.
    pub fn id(&self) -> &str {
        &self.request.ticket.id
    }

    /// The claim's fencing token, once it holds the lock.
    pub fn token(&self) -> Option<Token> {
        Some(self.holding.as_ref()?.token)
    }

    /// Why the claim's grant is ending, if it is.
    pub fn ending(&self) -> Option<&Ending> {
        self.holding.as_ref()?.ending.as_ref()
    }

    /// Fails if the claim's grant was revoked or released.
    pub fn check_live(&self) -> Result<()> {
        match self.ending() {
            None => Ok(()),
            Some(Ending::Revoked(reason)) => Err(Error::Revoked(text::printable(reason).into())),
            Some(Ending::KeptUntil(_)) => Err(Error::Lost("it was released".into())),
        }
    }

    /// Whether the wall clock suggests that the claim has expired. This is only a hint, since
    /// clocks differ: the proof is to see its entry stay unchanged for a whole lease.
    pub fn looks_dead(&self, now: WallTime) -> bool {
        match self.ending() {
            Some(Ending::KeptUntil(until)) => now >= *until,
            _ if self.outlasts_heartbeat_by().is_some() => {
                self.detached_until().is_some_and(|until| now >= until)
            }
            _ => now > self.renewed_at + self.request.lease,
        }
    }
}
