//! Keeping a heartbeat alive. It is an ordinary lock whose one grant every replica renews.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::call::Command;
use super::core::Core;
use super::renewal;
use crate::lock::{Deadline, Grant, HeartbeatRef, Instant, Key, Request, Result, Standing, Ticket};
use crate::store::{Heartbeat, Pulse, Wait, kept_by};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

pub fn start(core: &Arc<Core>, key: Key, owner: &str, lease: Duration) -> Heartbeat {
    *core.heartbeats.lock().entry(key.clone()).or_default() += 1;
    core.lanes.broadcast(|| Command::HeartbeatsChanged);
    let keeper = Keeper { core: core.clone(), key, owner: owner.to_owned(), lease };
    let (heartbeat, task) = kept_by(async move |pulses| keeper.run(&pulses).await);
    core.spawn(task);
    heartbeat
}

struct Keeper {
    core: Arc<Core>,
    key: Key,
    owner: String,
    lease: Duration,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut heartbeats = self.core.heartbeats.lock();
        heartbeats.entry(self.key.clone()).and_modify(|keepers| *keepers -= 1);
        heartbeats.retain(|_, keepers| *keepers > 0);
    }
}

impl Keeper {
    async fn run(&self, pulses: &watch::Sender<Option<Pulse>>) {
        let mut retry = FIRST_RETRY;
        loop {
            match self.resume_or_begin().await {
                Ok(Some((ticket, sent, grant))) => {
                    self.keep(&ticket, sent, grant, pulses).await;
                    retry = FIRST_RETRY;
                }
                Ok(None) => {}
                Err(error) => tracing::debug!(key = %self.key, %error, "no heartbeat yet"),
            }
            self.core.host.sleep(retry).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    /// None when another replica has just begun one, or grants are paused.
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
            Standing::Held(grant) => Ok(Some((request.ticket.clone(), sent, grant))),
            Standing::Waiting(_) | Standing::Busy(_) => Ok(None),
        }
    }

    async fn keep(
        &self,
        ticket: &Ticket,
        sent: Instant,
        grant: Grant,
        pulses: &watch::Sender<Option<Pulse>>,
    ) {
        let publish = |deadline| {
            let id = self.core.heartbeat_id(&ticket.id).into();
            let reference = HeartbeatRef { key: self.key.clone(), id, lease: self.lease };
            pulses.send_replace(Some(Pulse { reference, deadline }));
        };
        publish(Deadline::new(sent, &grant));
        let renew = || self.core.renew(&self.key, ticket, grant.token, true);
        let loss =
            renewal::keep(&*self.core.host, (sent, grant), &Notify::new(), renew, publish).await;
        tracing::warn!(key = %self.key, error = %loss.error, "a heartbeat stopped");
        pulses.send_replace(None);
    }
}
