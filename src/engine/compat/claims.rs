//! Taking, extending and releasing the foreign lock along with a claim.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::foreign_lock::{Compat, POLL, name};
use super::view;
use crate::engine::timeout::with_timeout;
use crate::lock::{
    Claim, ClaimMode, ClaimStatus, Deadline, Ending, Error, Grant, Key, QueueStatus, Request,
    Result, Ticket, Token,
};
use crate::store::{Backend, Claims, ForeignOutcome, Wait};

#[async_trait]
impl Claims for Compat {
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus> {
        if request.mode == ClaimMode::Shared || request.permits > 1 {
            return Err(Error::Invalid(format!(
                "shared mode and permits above 1 cannot be used with {} compatibility: \
                 its lock has one owner",
                self.kind
            )));
        }
        if request.heartbeat.is_some() {
            return self.join_by_heartbeat(key, request, wait).await;
        }
        if request.hold_for.is_some() {
            return Err(Error::Invalid(format!(
                "with {} compatibility, a lock needs a process that renews it: use dlock run",
                self.kind
            )));
        }
        let status = self.wait_for_both(key, request, wait).await;
        if let Err(Error::Invalid(_) | Error::Refused(_)) = &status {
            // The claim may already be first in dlock's own queue, where it would block others
            // until its lease ran out.
            let _ = self.inner.release(key, &request.ticket, None).await;
        }
        status
    }

    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        let grant = self.inner.renew(key, ticket, token, ready).await?;
        // The extension is sent after the renewal and lasts as long, so the foreign lock is safe
        // for as long as the grant is.
        self.extend(key, &self.owner_value(key, ticket), &grant).await?;
        Ok(grant)
    }

    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        let record = self.inner.inspect(key).await?;
        let claim = record.claims.iter().find(|claim| claim.request.ticket == *ticket);
        let owner_value = self.owner_value(key, ticket);
        // The foreign lock is released first, so that the next claim finds it free.
        match self.release_foreign(key, &owner_value, claim, keep_for).await {
            Err(error @ Error::Unreachable(_)) => Err(error),
            Err(Error::Invalid(_)) => self.inner.release(key, ticket, None).await,
            Err(error) => self.inner.release(key, ticket, keep_for).await.and(Err(error)),
            Ok(keep_for) => self.inner.release(key, ticket, keep_for).await,
        }?;
        if let Some(token) = claim.and_then(Claim::token) {
            self.acquisition_times.forget(&owner_value, token);
        }
        Ok(())
    }

    async fn flush(&self) {
        tokio::join!(self.inner.flush(), self.foreign.flush());
    }
}

impl Compat {
    async fn wait_for_both(
        &self,
        key: &Key,
        request: &Arc<Request>,
        wait: Wait,
    ) -> Result<ClaimStatus> {
        let (arrived, owner_value) = (self.host.now(), self.owner_value(key, &request.ticket));
        let end = arrived + wait.duration();
        let gives_up = matches!(wait, Wait::ThenGiveUp(_));
        loop {
            let sent = self.host.now();
            let left = if gives_up { Wait::ThenGiveUp } else { Wait::ThenStay }(end - sent);
            let grant = match self.inner.claim(key, request, left).await? {
                ClaimStatus::Held(grant) => grant,
                ClaimStatus::Waiting(queue) => {
                    return Ok(ClaimStatus::Waiting(self.name_holder(key, queue).await));
                }
                ClaimStatus::Busy(queue) => {
                    return Ok(ClaimStatus::Busy(self.name_holder(key, queue).await));
                }
            };
            let renew_at = Deadline::new(sent, &grant).renew_at;
            loop {
                let asked = self.host.now();
                let ForeignOutcome::Missed(foreign_holder) =
                    self.take(key, &owner_value, &grant).await?
                else {
                    let valid_until = (sent + grant.valid_for).min(asked + grant.lease);
                    return Ok(ClaimStatus::Held(Grant {
                        valid_for: valid_until - arrived,
                        ..grant
                    }));
                };
                let now = self.host.now();
                if now >= end {
                    let wall = self.host.wall();
                    let queue =
                        view::first_in_queue(self.kind, foreign_holder.as_ref(), grant.lease, wall);
                    if !gives_up {
                        return Ok(ClaimStatus::Waiting(queue));
                    }
                    self.inner.release(key, &request.ticket, None).await?;
                    return Ok(ClaimStatus::Busy(queue));
                }
                self.host.sleep_until(end.min(now + POLL)).await;
                if self.host.now() >= renew_at {
                    break;
                }
            }
        }
    }

    /// Joins the queue with a claim that uses a heartbeat. The process that follows the key takes
    /// and extends the foreign lock for such a claim.
    async fn join_by_heartbeat(
        &self,
        key: &Key,
        request: &Request,
        wait: Wait,
    ) -> Result<ClaimStatus> {
        if let Wait::ThenGiveUp(_) = wait {
            return Err(Error::Invalid(format!(
                "with {} compatibility, a claim that lives by a heartbeat must stay in the queue",
                self.kind
            )));
        }
        // This read fails if the key is not a valid name for a foreign lock.
        self.read_holder(key).await?;
        let request = Arc::new(Request { ready: false, ..request.clone() });
        let status = self.inner.claim(key, &request, wait).await?;
        let (record, id) = (self.inspect(key).await?, request.ticket.id.as_str());
        match (status, record.find(id).filter(|claim| claim.holding.is_some())) {
            (held @ ClaimStatus::Held(_), Some(claim)) => claim.check_live().map(|()| held),
            _ => Ok(ClaimStatus::Waiting(record.queue(id, request.lease, self.host.wall()))),
        }
    }

    async fn take(&self, key: &Key, owner_value: &str, grant: &Grant) -> Result<ForeignOutcome> {
        // If this grant has taken the foreign lock before, only extend it. Taking it again would
        // hide that another program may have had it in between.
        if self.acquisition_times.taken_at(owner_value, grant.token).is_some() {
            return self.extend(key, owner_value, grant).await.map(|()| ForeignOutcome::Ours);
        }
        let attempt =
            with_timeout(&*self.host, self.foreign.take(&name(key), owner_value, grant.lease))
                .await?;
        if let ForeignOutcome::Ours = attempt {
            self.acquisition_times.note(owner_value, grant.token, self.host.now(), grant.lease);
        }
        Ok(attempt)
    }

    async fn extend(&self, key: &Key, owner_value: &str, grant: &Grant) -> Result<()> {
        self.acquisition_times.keep(owner_value, grant.token, self.host.now(), grant.lease);
        match with_timeout(&*self.host, self.foreign.extend(&name(key), owner_value, grant.lease))
            .await?
        {
            ForeignOutcome::Ours => Ok(()),
            ForeignOutcome::Missed(found) => {
                Err(Error::Lost(view::why_lost(self.kind, found.as_ref())))
            }
        }
    }

    /// Releases the foreign lock, and returns the `keep_for` with which to release dlock's own
    /// claim. That is `None` if the claim does not have the foreign lock.
    async fn release_foreign(
        &self,
        key: &Key,
        owner_value: &str,
        claim: Option<&Claim>,
        keep_for: Option<Duration>,
    ) -> Result<Option<Duration>> {
        // A waiter has nothing to release, and a repeated release must not undo the first.
        if claim.is_some_and(|claim| {
            claim.holding.is_none() || matches!(claim.ending(), Some(Ending::KeptUntil(_)))
        }) {
            return Ok(None);
        }
        let token = claim.filter(|claim| claim.ending().is_none()).and_then(Claim::token);
        let mut after = Duration::ZERO;
        if let Some((keep_for, token)) = keep_for.zip(token) {
            let Some(ours) =
                self.read_holder(key).await?.filter(|found| found.owner_value == owner_value)
            else {
                return Ok(None);
            };
            // `keep_for` counts from when the foreign lock was taken. The grant in dlock's own
            // queue may be much older, if the claim had to wait for the foreign lock.
            let held_for = match self.acquisition_times.taken_at(owner_value, token) {
                Some(at) => self.host.now() - at,
                None => ours.since.map_or(Duration::ZERO, |since| self.host.wall() - since),
            };
            after = keep_for.saturating_sub(held_for);
        }
        with_timeout(&*self.host, self.foreign.release(&name(key), owner_value, after)).await?;
        Ok(keep_for)
    }

    /// If another program has the foreign lock, shows that program as the holder. The claim that
    /// dlock's own queue has granted then counts as a waiter.
    async fn name_holder(&self, key: &Key, queue: QueueStatus) -> QueueStatus {
        let Ok(Some(foreign_holder)) = self.read_holder(key).await else { return queue };
        if foreign_holder.is_dlock {
            return queue;
        }
        let first =
            view::first_in_queue(self.kind, Some(&foreign_holder), queue.lease, self.host.wall());
        QueueStatus {
            position: queue.position + queue.holders.len(),
            holders: first.holders,
            worth_watching: queue.worth_watching.max(first.worth_watching),
            ..queue
        }
    }
}
