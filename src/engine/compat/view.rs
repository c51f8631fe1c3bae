//! Adjusting a record to take the foreign lock into account.

use std::time::Duration;

use crate::lock::{Claim, Ending, HolderInfo, Holding, QueueStatus, Record, WallTime, printable};
use crate::store::{Compatibility, ForeignHolder};

/// Whether the claim whose turn it is has the foreign lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForeignLockState {
    Pending,
    Taken,
    /// The claim had the foreign lock, and lost it for this reason.
    Lost(String),
}

/// Whether the record shows that the claim has taken the foreign lock. A claim with a heartbeat
/// joins as not ready, and is made ready once it has that lock. So a new follower can tell a lock
/// that is yet to be taken from one that was lost.
pub fn is_known_taken(claim: &Claim) -> bool {
    claim.request.heartbeat.is_some() && claim.holding.as_ref().is_some_and(|held| held.ready)
}

pub fn show(record: &Record, hold: &ForeignLockState, foreign: Option<Claim>) -> Record {
    let mut claims = record.claims.clone();
    if let Some(claim) = claims.first_mut()
        && claim.ending().is_none()
    {
        match hold {
            ForeignLockState::Taken
                if claim.request.heartbeat.is_none() || is_known_taken(claim) => {}
            ForeignLockState::Taken | ForeignLockState::Pending => claim.holding = None,
            ForeignLockState::Lost(why) => {
                if let Some(holding) = &mut claim.holding {
                    holding.ending = Some(Ending::Revoked(why.clone()));
                }
            }
        }
    }
    Record { claims: foreign.into_iter().chain(claims).collect() }
}

pub fn claim_of(kind: Compatibility, foreign_holder: &ForeignHolder, now: WallTime) -> Claim {
    let since = foreign_holder.since.unwrap_or(now);
    let holding = Some(Box::new(Holding { token: 0, since, ready: true, ending: None }));
    Claim { holding, ..Claim::foreign(&describe(kind, foreign_holder), since) }
}

/// The queue as the claim whose turn it is sees it.
pub fn first_in_queue(
    kind: Compatibility,
    foreign_holder: Option<&ForeignHolder>,
    lease: Duration,
    now: WallTime,
) -> QueueStatus {
    QueueStatus {
        position: 1,
        holders: foreign_holder
            .iter()
            .map(|found| HolderInfo::from(&claim_of(kind, found, now)))
            .collect(),
        lease,
        paused_for: None,
        worth_watching: foreign_holder.and_then(|found| found.worth_watching),
    }
}

pub fn why_lost(kind: Compatibility, foreign_holder: Option<&ForeignHolder>) -> String {
    let successor = foreign_holder.map(|found| format!("; {} has it now", describe(kind, found)));
    format!(
        "its {kind} lock expired, or another program removed it without checking the owner{}",
        successor.unwrap_or_default()
    )
}

fn describe(kind: Compatibility, foreign_holder: &ForeignHolder) -> String {
    if foreign_holder.is_dlock {
        return format!("{kind} (another claim of dlock's)");
    }
    // On Redis anyone who knows the whole value can release the lock, so only its start is shown.
    let shown = if kind == Compatibility::SetNX { 16 } else { 100 };
    let owner_value: String = foreign_holder.owner_value.chars().take(shown).collect();
    let since = if kind == Compatibility::LockTable { "since " } else { "" };
    format!("{kind} ({since}{})", printable(&owner_value))
}
