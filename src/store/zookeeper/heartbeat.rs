//! Heartbeats: an ordinary lock on a persistent node, whose one grant every replica renews.
//!
//! The claims that live by one are persistent too, so they depend on no replica's session. Beside
//! Curator they must be ephemeral. There a reference also names the session, so that a replica
//! takes no claim as safe until it has adopted it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::claims::Call;
use super::keys::Keys;
use super::session::Session;
use crate::lock::{
    Deadline, Error, Grant, HeartbeatRef, Instant, Key, Request, Result, Standing, Ticket, Token,
};
use crate::store::{Heartbeat, Pulse, Wait, kept_by};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// The id of the heartbeat's own claim.
pub fn life(reference: &HeartbeatRef) -> &str {
    reference.id.split_once('@').map_or(&reference.id, |(life, _)| life)
}

fn reference_id(life: &str, session: &Session) -> String {
    match session.layout.curator {
        true => format!("{life}@{:x}", session.id()),
        false => life.to_owned(),
    }
}

/// Refuses a reference whose pulses say nothing of a node made through this session.
pub fn check_usable(session: &Session, reference: Option<&HeartbeatRef>) -> Result<()> {
    match reference {
        Some(reference) if reference.id != reference_id(life(reference), session) => {
            Err(Error::Unreachable("the heartbeat's ZooKeeper session has ended".into()))
        }
        _ => Ok(()),
    }
}

pub fn start(keys: &Arc<Keys>, key: Key, owner: &str, lease: Duration) -> Heartbeat {
    let keeper = Keeper { keys: keys.clone(), key, owner: owner.to_owned(), lease };
    let (heartbeat, task) = kept_by(async move |pulses| keeper.run(&pulses).await);
    keys.spawn(task);
    heartbeat
}

struct Keeper {
    keys: Arc<Keys>,
    key: Key,
    owner: String,
    lease: Duration,
}

impl Keeper {
    async fn run(&self, pulses: &watch::Sender<Option<Pulse>>) {
        let (host, mut held, mut retry) = (&self.keys.host, None, FIRST_RETRY);
        loop {
            let last = pulses.borrow().as_ref().map(|pulse| pulse.deadline);
            let limit = last.map_or(Instant(Duration::MAX), |deadline| deadline.warn_at);
            let beat = host.before(limit, self.beat(&mut held)).await;
            match beat.unwrap_or_else(|| Err(Error::Lost("it was not renewed in time".into()))) {
                Ok(pulse) => {
                    let renew_at = pulse.deadline.renew_at;
                    pulses.send_replace(Some(pulse));
                    retry = FIRST_RETRY;
                    host.sleep_until(renew_at).await;
                    continue;
                }
                Err(error) if matches!(error, Error::Lost(_)) || host.now() >= limit => {
                    tracing::warn!(key = %self.key, %error, "a heartbeat stopped");
                    held = None;
                    pulses.send_if_modified(|pulse| pulse.take().is_some());
                }
                Err(error) => tracing::debug!(key = %self.key, %error, "a heartbeat failed"),
            }
            host.sleep(retry.min(self.lease / 10)).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    async fn beat(&self, held: &mut Option<(Ticket, Token)>) -> Result<Pulse> {
        let call = Call { keys: &self.keys, slot: self.keys.slot(&self.key)? };
        let session = self.keys.link.session().await?;
        let (ticket, token) = match held {
            Some(held) => held,
            None => held.insert(self.resume_or_begin(&call, &session).await?),
        };
        let sent = self.keys.host.now();
        let grant = call.renew(ticket, *token, true).await?;
        if session.over.is_cancelled() {
            return Err(super::session::ended().into());
        }
        let id = reference_id(&ticket.id, &session).into();
        let reference = HeartbeatRef { key: self.key.clone(), id, lease: self.lease };
        Ok(Pulse { reference, deadline: Deadline::new(sent, &grant) })
    }

    async fn resume_or_begin(&self, call: &Call<'_>, session: &Session) -> Result<(Ticket, Token)> {
        session.during(call.slot.look_afresh(session)).await?;
        let holder = call.slot.state.lock().line.holders().first().cloned();
        if let Some(node) = holder {
            return Ok((node.request().ticket.clone(), node.place.unwrap_or_default()));
        }
        let request = Arc::new(Request::new(&self.keys.host.new_id(), &self.owner, self.lease));
        match call.claim(&request, Wait::ThenGiveUp(Duration::ZERO)).await? {
            Standing::Held(Grant { token, .. }) => Ok((request.ticket.clone(), token)),
            _ => Err(Error::Unreachable("another replica has just begun it".into())),
        }
    }
}
