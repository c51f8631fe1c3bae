//! The grants that must come once the faults have ended: one to each worker, and one on each key.

use crate::history::Attempt;
use crate::holders::Holder;
use crate::journal::now;
use crate::locks::{ACCOUNT, COMMON, Claim, ELECTED, ELECTED_SHARDS, LockUse, PARTITIONS};
use crate::tenants::PIPELINES;

#[derive(Clone, Debug)]
pub enum Wish {
    Worker(String),
    Untagged(&'static str),
    Tagged { worker: String, lock: &'static str },
    Election,
    Shard(&'static str),
}

pub fn wishes(holders: &[Holder]) -> Vec<Wish> {
    let mut wishes = vec![Wish::Election, Wish::Shard(PARTITIONS), Wish::Shard(ELECTED_SHARDS)];
    wishes.extend(COMMON.map(Wish::Untagged));
    wishes.extend(PIPELINES.map(|name| Wish::Worker(name.into())));
    for Holder { name, way, .. } in holders {
        match way {
            LockUse::Library | LockUse::ClaimApi => {
                let locks = COMMON.into_iter().chain([ACCOUNT]);
                wishes.extend(locks.map(|lock| Wish::Tagged { worker: name.clone(), lock }));
            }
            _ => wishes.push(Wish::Worker(name.clone())),
        }
    }
    wishes
}

impl Wish {
    pub fn is_met_by(&self, claim: &Claim) -> bool {
        match self {
            Self::Worker(worker) => claim.worker == *worker,
            Self::Untagged(lock) => claim.lock == *lock && claim.tag.is_none(),
            Self::Tagged { worker, lock } => {
                claim.worker == *worker && claim.lock == *lock && claim.tag.is_some()
            }
            Self::Election => claim.way == LockUse::ElectedPod && claim.tag.is_none(),
            Self::Shard(lock) => claim.lock == *lock,
        }
    }

    pub fn unmet(&self) -> Attempt {
        let (worker, key) = match self {
            Self::Worker(worker) => (worker.as_str(), "any".into()),
            Self::Untagged(lock) => ("any", (*lock).into()),
            Self::Tagged { worker, lock } => (worker.as_str(), format!("{lock}, tagged")),
            Self::Election => ("any pod", ELECTED.into()),
            Self::Shard(lock) => ("any", format!("a shard of {lock}")),
        };
        Attempt {
            key,
            worker: worker.into(),
            asked: now(),
            must_succeed: true,
            ..Attempt::default()
        }
    }
}
