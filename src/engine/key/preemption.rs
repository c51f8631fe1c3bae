//! Revoking holders for a waiter with a higher priority, once it has waited for its `preempt_after`.
//!
//! Only the waiter's own process does this, and it counts the wait on its own clock. So a waiter
//! that has died preempts nobody. A revoked holder keeps others out until it has stopped.

use tokio::sync::oneshot;

use super::{BatchContext, KeyState};
use crate::engine::call::Op;
use crate::lock::{self, Instant, Token};

impl KeyState {
    /// When the first waiter may preempt, and the positions of the holders that it would revoke.
    fn preemption(&self, context: &BatchContext) -> Option<(Instant, Vec<Token>)> {
        let admitted = self.is_awaited().then(|| self.queue.admitted())?;
        let waiter = self.queue.claims.get(admitted)?;
        let after = waiter.request().preempt_after?;
        let epoch = self.epoch();
        let ahead = self.queue.claims.range(..admitted);
        let may_preempt = self.is_awaited_at(admitted, context)
            && self.corruption.is_none()
            && epoch.allows_grants()
            && !self.order.is_unfair_to(waiter.position())
            && ahead.clone().all(|entry| entry.admitted && entry.holds_if_admitted(&epoch));
        if !may_preempt {
            return None;
        }
        let holders: Vec<_> = ahead.map(|entry| entry.claim()).collect();
        let preempted = lock::preempted(&holders, waiter.request());
        let positions: Vec<_> = preempted.into_iter().map(|at| self.at(at).position()).collect();
        (!positions.is_empty()).then(|| (waiter.known_since + after, positions))
    }

    /// When this process next has a holder to preempt.
    pub(super) fn preemption_due_at(&self, context: &BatchContext) -> Option<Instant> {
        Some(self.preemption(context)?.0.max(context.now))
    }

    /// Starts the revocation that is due, if there is one.
    pub(super) fn preempt(&mut self, context: &BatchContext) {
        let Some((due_at, positions)) = self.preemption(context) else { return };
        let is_revoking = self.calls.iter().any(|call| matches!(call.op, Op::Revoke { .. }));
        if context.now < due_at || is_revoking {
            return;
        }
        let waiter = self.at(self.queue.admitted()).request();
        // A holder's name can be nearly as long as a reason may be.
        let name = &waiter.holder[..waiter.holder.floor_char_boundary(128)];
        let reason = format!("preempted by {name}, which has priority {}", waiter.priority);
        let (holder, positions, reply) = (String::new(), Some(positions), oneshot::channel().0);
        self.call(Op::Revoke { holder, reason, positions, reply });
    }
}
