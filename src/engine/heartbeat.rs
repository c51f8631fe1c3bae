//! Renewing a heartbeat. It is stored as an ordinary lock, whose one grant every replica renews.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::call::LaneCommand;
use super::core::Core;
use super::renewal;
use crate::lock::{
    BackOff, ClaimStatus, Deadline, Grant, HeartbeatRef, Instant, Key, Request, Result, Ticket,
};
use crate::store::{Heartbeat, HeartbeatRenewal, Wait, heartbeat_with_task};

const RETRY: BackOff = BackOff::new(Duration::from_millis(20), Duration::from_secs(1));

pub fn start(core: &Arc<Core>, key: Key, owner: &str, lease: Duration) -> Heartbeat {
    *core.heartbeats.lock().entry(key.clone()).or_default() += 1;
    core.lanes.broadcast(|| LaneCommand::HeartbeatsChanged);
    let heartbeat_task = HeartbeatTask { core: core.clone(), key, owner: owner.to_owned(), lease };
    let (heartbeat, task) =
        heartbeat_with_task(async move |renewals| heartbeat_task.run(&renewals).await);
    core.spawn(task);
    heartbeat
}

struct HeartbeatTask {
    core: Arc<Core>,
    key: Key,
    owner: String,
    lease: Duration,
}

impl Drop for HeartbeatTask {
    fn drop(&mut self) {
        let mut heartbeats = self.core.heartbeats.lock();
        heartbeats.entry(self.key.clone()).and_modify(|task_count| *task_count -= 1);
        heartbeats.retain(|_, task_count| *task_count > 0);
    }
}

impl HeartbeatTask {
    async fn run(&self, renewals: &watch::Sender<Option<HeartbeatRenewal>>) {
        let mut failures = 0;
        loop {
            match self.resume_or_begin().await {
                Ok(Some((ticket, sent, grant))) => {
                    self.keep(&ticket, sent, grant, renewals).await;
                    failures = 0;
                }
                Ok(None) => {}
                Err(error) => tracing::debug!(key = %self.key, %error, "no heartbeat yet"),
            }
            self.core.host.sleep(RETRY.delay(failures)).await;
            failures += 1;
        }
    }

    /// Renews the existing heartbeat, or begins a new one. Returns `None` if another replica has
    /// just begun one, or if grants are paused.
    async fn resume_or_begin(&self) -> Result<Option<(Ticket, Instant, Grant)>> {
        let record = self.core.read(&self.key).await?;
        let sent = self.core.host.now();
        if let Some(claim) = record.holders().first() {
            let (ticket, token) = (&claim.request.ticket, claim.token().unwrap_or_default());
            let grant = self.core.renew(&self.key, ticket, token, true).await?;
            return Ok(Some((ticket.clone(), sent, grant)));
        }
        let request = Arc::new(Request::new(&self.core.host.new_id(), &self.owner, self.lease));
        match self.core.claim(&self.key, &request, Wait::ThenGiveUp(Duration::ZERO)).await? {
            ClaimStatus::Held(grant) => Ok(Some((request.ticket.clone(), sent, grant))),
            ClaimStatus::Waiting(_) | ClaimStatus::Busy(_) => Ok(None),
        }
    }

    async fn keep(
        &self,
        ticket: &Ticket,
        sent: Instant,
        grant: Grant,
        renewals: &watch::Sender<Option<HeartbeatRenewal>>,
    ) {
        let publish = |deadline| {
            let id = self.core.heartbeat_id(&ticket.id).into();
            let reference = HeartbeatRef { key: self.key.clone(), id, lease: self.lease };
            renewals.send_replace(Some(HeartbeatRenewal { reference, deadline }));
        };
        publish(Deadline::new(sent, &grant));
        let renew = || self.core.renew(&self.key, ticket, grant.token, true);
        let loss =
            renewal::keep(&*self.core.host, (sent, grant), &Notify::new(), renew, publish).await;
        tracing::warn!(key = %self.key, error = %loss.error, "a heartbeat stopped");
        renewals.send_replace(None);
    }
}
