//! One claim of an election, and what becomes of it.

use super::own_claim::OwnClaim;
use crate::operator::cause::Cause;
use crate::operator::pods::{PodPresence, PodRef};

/// One of the lock's own claims, with its pod and what this plan does with it.
pub(super) struct ElectedPod<'a> {
    pub own: &'a mut OwnClaim,
    pub id: PodRef,
    pub pod: PodPresence<'a>,
    pub disposition: Disposition,
}

impl ElectedPod<'_> {
    /// Whether its pod cannot be chosen for a free permit.
    pub fn is_taken(&self) -> bool {
        self.own.holds() || self.disposition != Disposition::Stays
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disposition {
    Stays,
    /// The pod is unmarked and its claim released. The cause is `None` if an earlier reconciler
    /// began this.
    Leaves(Option<Cause>),
    /// The pod's second claim, which has more permits and will replace its first.
    Replaces,
    /// A duplicate claim that the pod's marks do not depend on, so it is released at once.
    Spare,
}
