//! What each operation on a claim does. The meanings are those of [`crate::lock::Op`].

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::fault::{Fault, Try};
use super::heartbeat;
use super::keys::Keys;
use super::node::{FOREIGN_LEASE, Node, is_kept};
use super::session::Session;
use super::slot::Slot;
use super::survey::Survey;
use super::writer::Op;
use crate::lock::{
    Claim, Ending, Error, Grant, HeartbeatRef, Instant, MAX_CLAIMS, Queue, Record, Request, Result,
    Standing, Ticket, Token, printable,
};
use crate::store::Wait;

/// A reason goes into every revoked node, and a request that is too large breaks the connection.
const MAX_REASON_BYTES: usize = 1024;
const MAX_DETAILS_BYTES: usize = 16 * 1024;

/// What the last write bought a claim. One that lives by a heartbeat buys nothing of its own.
#[derive(Clone, Copy)]
struct Term {
    from: Instant,
    lease: Duration,
}

enum Joining {
    Done(Term),
    /// A node at the front would hold, so none is made for this much longer.
    Paused(Duration),
}

/// One call about one key.
pub struct Call<'a> {
    pub keys: &'a Arc<Keys>,
    pub slot: Arc<Slot>,
}

/// Has a call woken when its claim holds or is gone.
struct Alarm<'a> {
    slot: &'a Slot,
    id: &'a str,
    rings: watch::Receiver<()>,
}

impl<'a> Alarm<'a> {
    fn set(slot: &'a Slot, id: &'a str) -> Self {
        let rings = slot.state.lock().callers.entry(id.into()).or_default().subscribe();
        slot.wake.notify_one();
        Self { slot, id, rings }
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        let callers = &mut self.slot.state.lock().callers;
        // Swapping the receiver out under the lock keeps the count exact.
        self.rings = watch::channel(()).1;
        if callers.get(self.id).is_some_and(watch::Sender::is_closed) {
            callers.remove(self.id);
        }
    }
}

impl Call<'_> {
    pub async fn claim(&self, request: &Arc<Request>, wait: Wait) -> Result<Standing> {
        let (keys, slot, ticket) = (self.keys, &*self.slot, &request.ticket);
        let arrived = keys.host.now();
        let until = arrived + wait.duration();
        let mut term = loop {
            let join = |session: Arc<Session>| async move { self.join(&session, request).await };
            match keys.persist(Some(slot), join).await? {
                Joining::Done(term) => break term,
                Joining::Paused(left) => match keys.host.now() {
                    now if now < until => keys.host.sleep_until(until.min(now + left)).await,
                    _ => return self.paused(request, wait, left),
                },
            }
        };
        // A prompt answer counts from the call's arrival, and so is valid for exactly a lease.
        if term.from - arrived <= term.lease / 10 {
            term.from = arrived;
        }
        let (mut alarm, mut has_slept) = (None, false);
        loop {
            let claim = self.known(ticket)?.ok_or_else(gone)?.granted_claim();
            claim.check_live()?;
            let (now, Term { from, lease }) = (keys.host.now(), term);
            let renew_at = (!lease.is_zero()).then(|| from + lease / 3);
            if let Some(token) = claim.token() {
                if lease.is_zero() || now < from + lease / 2 {
                    let valid_for = if lease.is_zero() { lease } else { from - arrived + lease };
                    return Ok(Standing::Held(Grant { token, valid_for, lease }));
                }
            } else if now >= until {
                let end = |s| self.end_wait(s, ticket, wait, lease, has_slept);
                match keys.persist(Some(slot), end).await? {
                    Some(standing) => return Ok(standing),
                    None => continue,
                }
            } else if renew_at.is_none_or(|renew_at| now < renew_at) {
                match &mut alarm {
                    // The claim is looked at once more, since it may have changed meanwhile.
                    None => alarm = Some(Alarm::set(slot, &ticket.id)),
                    Some(alarm) => {
                        let wake_at = renew_at.map_or(until, |renew_at| renew_at.min(until));
                        keys.host.before(wake_at, alarm.rings.changed()).await;
                        has_slept = true;
                    }
                }
                continue;
            }
            let stay = |session: Arc<Session>| async move {
                let node = self.known(ticket)?.ok_or_else(gone)?;
                self.stay(&session, &node, None, false).await
            };
            term = keys.persist(Some(slot), stay).await?;
        }
    }

    async fn join(&self, session: &Session, request: &Arc<Request>) -> Try<Joining> {
        check(session, request)?;
        if let Some(left) = session.paused_for() {
            return Ok(Joining::Paused(left));
        }
        if request.heartbeat.is_some() {
            // Such a claim is often there already, and no renewal will show how it stands.
            self.slot.look_afresh(session).await?;
        }
        let term = match self.known(&request.ticket)? {
            Some(node) => self.stay(session, &node, None, true).await?,
            None => self.enqueue(session, request).await?,
        };
        self.slot.restore_order(session).await?;
        Ok(Joining::Done(term))
    }

    fn paused(&self, request: &Request, wait: Wait, left: Duration) -> Result<Standing> {
        let empty = Record::default().queue("", request.lease, self.keys.host.wall());
        let queue = Queue { paused_for: Some(left), ..empty };
        match wait {
            Wait::ThenGiveUp(_) => Ok(Standing::Busy(queue)),
            // Told that it waits, such a claim would not ask again.
            _ if request.heartbeat.is_some() => Err(Error::Unreachable(queue.to_string())),
            Wait::ThenStay(_) => Ok(Standing::Waiting(queue)),
        }
    }

    /// Makes a node without looking first, which saves a round trip, and takes it back if wrong.
    async fn enqueue(&self, session: &Session, request: &Arc<Request>) -> Try<Term> {
        heartbeat::check_usable(session, request.heartbeat.as_ref())?;
        let (term, beat) = (self.term(session, request), self.keys.new_beat());
        let renewed_at = self.keys.host.wall();
        let claim = Claim { request: request.clone(), beat, renewed_at, holding: None };
        self.slot.append(session, claim).await?;

        let (undo, outcome) = {
            let line = &self.slot.state.lock().line;
            let nodes = line.nodes();
            let made = nodes.iter().find(|node| node.claim.beat == beat).ok_or(Fault::Raced)?;
            let earlier = nodes.iter().filter(|node| node.arrival < made.arrival).count();
            match line.find(&request.ticket) {
                Ok(Some(first)) if first.name != made.name => {
                    (self.slot.delete_copies(line, first), Fault::Raced)
                }
                Ok(_) if earlier < MAX_CLAIMS => return Ok(term),
                Ok(_) => {
                    let limit = format!("the limit is {MAX_CLAIMS} claims on one key");
                    let full = Error::Full(format!("the queue is full: {limit}"));
                    (vec![self.slot.delete(made)], full.into())
                }
                Err(error) => (vec![self.slot.delete(made)], error.into()),
            }
        };
        self.slot.commit(session, undo).await?;
        Err(outcome)
    }

    /// Renews a claim, here. It also writes down a grant, so that all agree on when it began.
    async fn stay(
        &self,
        session: &Session,
        node: &Node,
        ready: Option<bool>,
        then_look: bool,
    ) -> Try<Term> {
        let mut claim = node.granted_claim();
        claim.check_live()?;
        let term = self.term(session, node.request());
        if let Some((holding, ready)) = claim.holding.as_mut().zip(ready) {
            holding.ready = ready;
        }
        if claim.request.heartbeat.is_none() {
            self.stamp(&mut claim);
            self.slot.rewrite(session, node, claim, then_look).await?;
        } else if claim != node.claim {
            self.slot.set(session, node, claim, false).await?;
        }
        Ok(term)
    }

    /// None if the claim turns out to hold.
    async fn end_wait(
        &self,
        session: Arc<Session>,
        ticket: &Ticket,
        wait: Wait,
        lease: Duration,
        has_slept: bool,
    ) -> Try<Option<Standing>> {
        if has_slept {
            self.slot.look(&session).await?;
        }
        let (record, leave) = {
            let line = &self.slot.state.lock().line;
            let leave = match (line.find(ticket)?, wait) {
                (Some(node), _) if node.holds() => return Ok(None),
                (None, Wait::ThenStay(_)) => return Err(gone().into()),
                (Some(node), Wait::ThenGiveUp(_)) => {
                    // Otherwise a repeat of this call could be told that the claim holds.
                    let mut leave = self.slot.still_waiting(line, node);
                    leave.push(self.slot.delete(node));
                    Some(leave)
                }
                _ => None,
            };
            (line.record(), leave)
        };
        if let Some(leave) = leave {
            self.slot.commit(&session, leave).await?;
        }
        let record = Survey::new(self.keys).with_last_renewals(record).await?;
        let mut queue = record.queue(&ticket.id, lease, self.keys.host.wall());
        // Another program's claim has no lease to wait out.
        queue.worth_watching = queue.worth_watching.filter(|time| *time < FOREIGN_LEASE);
        Ok(Some(match wait {
            Wait::ThenStay(_) => Standing::Waiting(queue),
            Wait::ThenGiveUp(_) => Standing::Busy(queue),
        }))
    }

    pub async fn renew(&self, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        let is_grant = |node: &Node| node.holds() && node.place == Some(token);
        let renew = |session: Arc<Session>| async move {
            let trusted = |node: &Node| is_grant(node) && node.request().heartbeat.is_none();
            let node = self.find(&session, ticket, trusted).await?.ok_or_else(gone)?;
            if !is_grant(&node) {
                return Err(Error::Lost(format!("the grant with token {token} has ended")).into());
            }
            self.stay(&session, &node, Some(ready), false).await
        };
        let Term { lease, .. } = self.keys.persist(Some(&self.slot), renew).await?;
        Ok(Grant { token, valid_for: lease, lease })
    }

    pub async fn release(&self, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        let release = |session: Arc<Session>| async move {
            let trusted = |node: &Node| keep_for.is_none() || node.holds();
            let Some(node) = self.find(&session, ticket, trusted).await? else { return Ok(()) };
            let mut claim = node.granted_claim();
            if let Some(holding) = &mut claim.holding {
                match (&holding.ending, keep_for.map(|keep_for| holding.since + keep_for)) {
                    // A repeated release must not undo the first.
                    (Some(Ending::KeptUntil(_)), _) => return Ok(()),
                    (None, Some(until)) if until > self.keys.host.wall() => {
                        holding.ending = Some(Ending::KeptUntil(until));
                        self.stamp(&mut claim);
                        return self.slot.rewrite(&session, &node, claim, true).await;
                    }
                    _ => {}
                }
            }
            self.slot.remove(&session, &node).await
        };
        self.keys.persist(Some(&self.slot), release).await
    }

    pub async fn revoke(&self, holder: &str, reason: &str) -> Result<()> {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        let refused = |why: &str| Error::Invalid(format!("\"{}\" {why}", printable(holder))).into();
        let revoke = |session: Arc<Session>| async move {
            self.slot.look_afresh(&session).await?;
            let mut named = self.slot.state.lock().line.holders().to_vec();
            named.retain(|node| node.request().holder == holder);
            if named.is_empty() {
                return Err(refused("does not hold this lock"));
            }
            if named.iter().any(Node::is_foreign) {
                return Err(refused("is another program's lock, which dlock never breaks"));
            }
            let writes = named.iter().map(|node| self.revocation(node, reason));
            let sent: Vec<_> = writes.map(|op| session.write(self.slot.write(vec![op]))).collect();
            futures::future::try_join_all(sent).await?;
            self.slot.look_afresh(&session).await
        };
        self.keys.persist(Some(&self.slot), revoke).await
    }

    fn revocation(&self, node: &Node, reason: &str) -> Op {
        // A finished holder has no work to wait for.
        if is_kept(&node.claim) {
            return self.slot.delete(node);
        }
        let mut claim = node.granted_claim();
        if let Some(holding) = &mut claim.holding {
            holding.ending.get_or_insert_with(|| Ending::Revoked(reason.to_owned()));
        }
        let data = node.data(claim, node.same_place());
        Op::Set(self.slot.path(&node.name), data, Some(node.stamp.version))
    }

    pub async fn adopt(&self, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()> {
        let adopt = |session: Arc<Session>| async move {
            heartbeat::check_usable(&session, Some(heartbeat))?;
            let node = self.find(&session, ticket, |_| true).await?.ok_or_else(gone)?;
            let mut claim = node.granted_claim();
            claim.check_live()?;
            let request = Arc::make_mut(&mut claim.request);
            request.lease = heartbeat.lease;
            request.heartbeat = Some(heartbeat.clone());
            self.slot.rewrite(&session, &node, claim, false).await
        };
        self.keys.persist(Some(&self.slot), adopt).await
    }

    fn known(&self, ticket: &Ticket) -> Result<Option<Node>> {
        Ok(self.slot.state.lock().line.find(ticket)?.cloned())
    }

    /// The claim's node as it is known, if that is `trusted`; otherwise as it is now.
    async fn find(
        &self,
        session: &Session,
        ticket: &Ticket,
        trusted: impl Fn(&Node) -> bool,
    ) -> Try<Option<Node>> {
        if let Ok(Some(node)) = self.known(ticket)
            && trusted(&node)
        {
            return Ok(Some(node));
        }
        self.slot.look_afresh(session).await?;
        Ok(self.known(ticket)?)
    }

    /// What a write that is about to be sent will buy.
    fn term(&self, session: &Session, request: &Request) -> Term {
        let lease = match request.heartbeat {
            Some(_) => Duration::ZERO,
            None => session.validity(request.lease),
        };
        Term { from: self.keys.host.now(), lease }
    }

    fn stamp(&self, claim: &mut Claim) {
        claim.beat = self.keys.new_beat();
        claim.renewed_at = self.keys.host.wall();
    }
}

fn check(session: &Session, request: &Request) -> Result<()> {
    request.check(session.settings.lock().max_lease)?;
    let details = request.details.iter().map(|(name, value)| name.len() + value.len());
    let fault = if details.sum::<usize>() + request.ticket.owner.len() > MAX_DETAILS_BYTES {
        format!("the claim's details are above the limit of {MAX_DETAILS_BYTES} bytes")
    } else if session.layout.curator && request.priority != 0 {
        "a priority cannot be used with Curator compatibility: its queue is by arrival".into()
    } else {
        return Ok(());
    };
    Err(Error::Invalid(fault))
}

fn gone() -> Error {
    Error::Lost("its claim expired or was released".into())
}
