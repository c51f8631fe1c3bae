//! What one plan of a lock leaves for the next.

use std::sync::Arc;
use std::time::Duration;

use super::orphans::OrphanedPods;
use super::own_claim::{OwnClaim, Verification};
use crate::lock::{Claim, Instant, Record, Request, Token};
use crate::operator::pods::PodRef;

/// What one plan leaves for the next.
#[derive(Debug, Default)]
pub struct PlanMemory {
    pub(super) own_claims: Vec<OwnClaim>,
    /// Claims that were asked for and are not in the record yet.
    pub(super) joining: Vec<Arc<Request>>,
    /// The results of verifying grants, kept until the next plan because the record may not have
    /// shown those grants yet.
    pub(super) verified: Vec<(Token, Verification)>,
    pub(super) orphans: OrphanedPods,
    /// When pods were last marked for claims made through the API, and with which tokens.
    pub(super) marking: Option<(Instant, Vec<Token>)>,
    /// When this reconciler first saw `Acquired` true without having read the record, and how old
    /// the condition was then.
    pub(super) acquired_at: Option<(Instant, Duration)>,
    pub(super) has_read_record: bool,
}

impl PlanMemory {
    /// The pods whose changes matter to the lock, whatever their labels.
    pub fn pods(&self) -> impl Iterator<Item = PodRef> {
        self.own_claims
            .iter()
            .filter_map(|own| PodRef::of(&own.claim.request))
            .chain(self.orphans.pods().cloned())
    }

    pub fn note_verification(&mut self, token: Token, outcome: Verification) {
        self.verified.push((token, outcome));
    }

    pub fn has_claims(&self) -> bool {
        !self.own_claims.is_empty() || !self.joining.is_empty()
    }

    /// Whether one of an election's pods may still be at work, although `record` has no grant for
    /// it.
    pub fn may_outlast(&self, record: &Record) -> bool {
        let is_gone = |own: &OwnClaim| {
            own.holds() && record.find(own.claim.id()).and_then(Claim::token) != own.claim.token()
        };
        !self.orphans.are_ruled_out() || self.own_claims.iter().any(is_gone)
    }
}
