//! Decides what to do about one lock. Nothing here does I/O or reads a clock.
//!
//! A plan lists the calls that are needed at this moment, and is made afresh whenever a fact
//! changes. Every step that safety rests on is recorded in the backend, on the pod or in the lock's
//! status. So a new reconciler can start with an empty [`PlanMemory`], and only has to wait longer.

mod assignment;
mod balance;
mod claimed;
mod decisions;
mod drain;
mod elected;
mod elected_pod;
mod facts;
mod grants;
mod memory;
mod named;
mod orphans;
mod own_claim;
mod shard;
mod silent_nodes;
mod successors;

#[cfg(test)]
mod scenario;
#[cfg(test)]
mod silent_node_tests;
#[cfg(test)]
mod slot_tests;
#[cfg(test)]
mod tests;

pub use self::assignment::{Assignment, ShardReport};
pub use self::balance::{Spread, balance, overdue_node};
pub use self::decisions::{AcquiredState, Call, HolderChange, Plan};
pub use self::facts::{
    CLUSTER_ID_DETAIL, LOCK_DETAIL, Liveness, LockFacts, ShownStatus, confirmation_grace,
};
pub use self::memory::PlanMemory;
pub use self::own_claim::Verification;
pub use self::shard::report as report_shard;
use super::spec::LockKind;

pub fn plan(facts: &LockFacts, memory: &mut PlanMemory) -> Plan {
    let mut plan = Plan::default();
    if let Some(record) = facts.record {
        grants::track(facts, record, memory, &mut plan);
    }
    if facts.liveness == Liveness::Pending {
        return plan;
    }
    match &facts.spec.kind {
        LockKind::Elected(election) => elected::plan(facts, election, memory, &mut plan),
        LockKind::Named(holder) => named::plan(facts, holder, memory, &mut plan),
        LockKind::Claimed => claimed::plan(facts, memory, &mut plan),
    }
    plan
}
