//! One key's state in a lane. It does no I/O: it plans steps, and the lane passes back their
//! outcomes.
//!
//! A claim holds the lock when the entries ahead of it leave room, so its grant needs no write. But
//! at that moment another process may be about to take the same entry out of its position: to send
//! it behind a higher priority, or to withdraw it because the same caller gave up through that
//! process. One rule prevents both from happening.
//!
//! **A process tells a waiter that it holds, or takes the waiter out of its position, only on a
//! version of the entry that this same process wrote.** Before a grant, a read from the front of
//! the queue must show that version admitted. Before the waiter is taken out, such a read must show
//! it still waiting, and the write is conditional on that version. So the process that wrote last
//! wins, and the other must first write the entry again. Flagging a waiter to go to the back counts
//! as taking it out, so any process may move a flagged entry.
//!
//! Every other answer is based on an exchange that began after the call arrived.

mod calls;
mod context;
mod expiry;
mod order;
mod outcomes;
mod preemption;
mod queue;
mod queue_order;
mod read_state;
mod reads;
mod slots;
mod timing;
mod waiters;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub use self::context::{BatchContext, HeartbeatMonitor, HeartbeatTracker};
pub use self::queue::record_of;
use self::queue::{KnownQueue, TrackedClaim};
use self::queue_order::QueueOrder;
use self::read_state::Reads;
use super::call::{Follower, KeyCommand, Op, WaitingCall};
use crate::lock::{Error, Instant, Key, Record, Request, Result, StoredClaim, Token};
use crate::store::{Action, Epoch, Interest, Lifetime, Notify, Step, Value};

/// A key with more entries than this is read only in parts.
const SHORT_QUEUE: usize = 16;

/// A lane's next exchange.
#[derive(Default)]
pub struct Batch {
    pub steps: Vec<Step>,
    /// What each step is for.
    pub purposes: Vec<StepPurpose>,
    /// The batch is reserved for renewals, so other writes wait for the next one.
    pub only_renewals: bool,
}

pub enum StepPurpose {
    /// Appends this claim for this call. With a position, the step also reads the entries between
    /// that position and the new entry.
    Append(StoredClaim, WaitingCall, Option<Token>),
    /// Writes the claim to the entry at this position, or removes the entry if there is no claim.
    /// The `Op` is the call that asked for the write, if one did.
    Write(Token, Option<StoredClaim>, Option<Op>),
    /// Reads entries.
    Read,
}

struct PendingOp {
    op: Op,
    /// The whole key was read after the call arrived, so the call may be answered without a write.
    confirmed: bool,
}

pub struct KeyState {
    pub key: Key,
    queue: KnownQueue,
    /// The key had more than [`SHORT_QUEUE`] entries when it was last read whole, or since.
    is_long: bool,
    /// The epoch that the last successful exchange reported.
    epoch: Option<Epoch>,
    /// Why the key cannot be used, until a read of all of it succeeds.
    corruption: Option<Error>,
    calls: Vec<PendingOp>,
    /// Calls to `claim` whose entry is in the queue, by its position.
    waiters: BTreeMap<Token, Vec<WaitingCall>>,
    /// The claims whose entries others have moved, and may move again. A repeated join looks for
    /// such a claim first, since an append would only make a duplicate.
    displaced: Vec<Arc<Request>>,
    /// The positions of waiters to reconsider after the next exchange.
    undecided: Vec<Token>,
    /// The positions of the entries that block this process's first waiter.
    blockers: Option<RangeInclusive<Token>>,
    followers: Vec<Follower>,
    /// When to check the entry at each position for expiry, and to reconsider its waiters. Timers
    /// are not cancelled, so some are stale.
    timers: BinaryHeap<Reverse<(Instant, Token)>>,
    /// The positions of entries to remove.
    expired: Vec<Token>,
    reads: Reads,
    order: QueueOrder,
    /// This process leaves the slots of other processes' entries to them until this time.
    slot_help_at: Instant,
    joins_go_first: bool,
    /// The interest that was last declared to the store.
    interest: Interest,
    /// The lease of the claim that this process wrote last.
    last_lease: Option<Duration>,
    /// The longest lease that this process has seen on the key.
    longest_lease: Duration,
    /// When the key was last used. A key that was only inspected has `None`, and is never written.
    used_at: Option<Instant>,
    retry_at: Instant,
}

/// The steps that one key adds to a batch.
struct KeyPlan<'a> {
    batch: &'a mut Batch,
    context: &'a BatchContext<'a>,
    /// How many more writes fit in the batch.
    writes_left: usize,
    /// How many of those writes may give an entry a new position.
    positions_left: usize,
}

impl KeyState {
    pub fn new(key: Key) -> Self {
        Self {
            key,
            // Most keys have one claim and one call at a time, and an operator keeps tens of
            // thousands of keys. Left to grow, each list would make room for four.
            queue: KnownQueue { claims: VecDeque::with_capacity(1), complete_up_to: 0 },
            is_long: false,
            epoch: None,
            corruption: None,
            calls: Vec::with_capacity(1),
            waiters: BTreeMap::new(),
            displaced: Vec::new(),
            undecided: Vec::new(),
            blockers: None,
            followers: Vec::new(),
            timers: BinaryHeap::new(),
            expired: Vec::new(),
            reads: Reads::default(),
            order: QueueOrder::default(),
            slot_help_at: Instant::default(),
            joins_go_first: false,
            interest: Interest::None,
            last_lease: None,
            longest_lease: Duration::ZERO,
            used_at: None,
            retry_at: Instant::default(),
        }
    }

    pub fn accept(&mut self, command: KeyCommand, context: &BatchContext) {
        match command {
            KeyCommand::Call(op) => {
                if !matches!(op, Op::Inspect(_)) {
                    self.used_at = Some(context.now);
                }
                self.call(op);
            }
            KeyCommand::Follow(follower) => {
                self.followers.push(follower);
                self.reads.want_all();
            }
            KeyCommand::Unfollow(id) => self.followers.retain(|follower| follower.id != id),
            KeyCommand::Sweep => {
                self.used_at = Some(context.now);
                self.reads.want_all();
                self.reads.is_sweep = true;
            }
        }
    }

    /// Adds the key's next steps to the batch, if it has any.
    pub fn prepare(&mut self, batch: &mut Batch, context: &BatchContext) {
        self.fire_timers(context);
        self.review(context);
        if self.calls.is_empty() && context.now < self.retry_at {
            return;
        }
        self.preempt(context);
        let (capabilities, first) = (context.capabilities, batch.steps.len());
        let mut writes_left = capabilities.max_batch - first;
        if batch.only_renewals {
            writes_left =
                self.calls.iter().filter(|call| call.op.is_renewal()).take(writes_left).count();
        }
        let mut plan =
            KeyPlan { batch, context, writes_left, positions_left: capabilities.max_positions };
        let joins = self.plan_calls(&mut plan);
        if self.corruption.is_none() {
            self.plan_removals(&mut plan);
            // Moves could fill every exchange and starve new claims, so new claims go first in
            // every other exchange.
            self.joins_go_first = !joins.is_empty() && !self.joins_go_first;
            if !self.joins_go_first {
                self.plan_moves(&mut plan);
            }
            self.plan_slot(&mut plan);
            self.plan_grants(&mut plan);
        }
        self.plan_appends(joins, &mut plan);
        self.plan_reads(&mut plan);
    }

    fn call(&mut self, op: Op) {
        self.calls.push(PendingOp { op, confirmed: false });
    }

    fn epoch(&self) -> Epoch {
        self.epoch.unwrap_or_default()
    }

    fn at(&self, index: usize) -> &TrackedClaim {
        &self.queue.claims[index]
    }

    /// Whether this process wrote the entry last, or has a call that waits on it.
    fn is_own(&self, entry: &TrackedClaim) -> bool {
        entry.written_here || self.waiters.contains_key(&entry.position())
    }

    /// The value with which a claim's owner writes it.
    fn value(&self, stored: &StoredClaim) -> Value {
        let mut value = Value::new(stored);
        // Every replica renews a heartbeat, so its entry must not end with one replica's session.
        if self.key.is_heartbeat() {
            value.lifetime = Lifetime::Persistent;
        }
        value
    }

    /// Plans a write of `new` to the entry at `index`, or the entry's removal if `new` is `None`.
    /// With `moves`, the entry also goes to the back.
    fn write(
        &mut self,
        index: usize,
        new: Option<(StoredClaim, Value)>,
        moves: bool,
        op: Option<Op>,
        plan: &mut KeyPlan,
    ) {
        let entry = &mut self.queue.claims[index];
        // The write may take effect at any later time, so from here on no decision may rely on the
        // entry's current version.
        (entry.written_here, entry.version_unknown) = (false, true);
        let (id, old) = (entry.id.clone(), entry.claim());
        let (stored, value) = new.unzip();
        let claim = stored.as_ref().map(|stored| &stored.claim).filter(|_| !moves);
        let shown = |claim: &crate::lock::Claim| {
            let ready = claim.holding.as_ref().map_or(claim.request.ready, |held| held.ready);
            (ready, claim.ending().is_some(), claim.slot)
        };
        let has_changed = claim.is_none_or(|claim| shown(claim) != shown(old));
        let by_heartbeat = old.request.heartbeat.is_some();
        let notify = match claim {
            _ if by_heartbeat || self.others_show(has_changed, plan.context) => Notify::Always,
            Some(claim) if claim.holding.is_none() => Notify::No,
            // Waiters count a holder's lease from when they see its renewal. Notifying them of each
            // renewal lets them expire a dead holder on time.
            _ => Notify::IfQueued,
        };
        let position = id.position;
        let action = match value {
            Some(value) if moves => Action::MoveBack(id, value),
            Some(value) => Action::Update(id, value),
            None => {
                self.want_read_after_removal(position);
                Action::Remove(id)
            }
        };
        plan.writes_left -= 1;
        plan.positions_left -= usize::from(moves);
        plan.batch.steps.push(Step { key: self.key.clone(), action, notify });
        plan.batch.purposes.push(StepPurpose::Write(position, stored, op));
    }

    /// Whether other processes follow the key, and so should be notified of a write.
    fn others_show(&self, changes_record: bool, context: &BatchContext) -> bool {
        changes_record && context.serves_cluster && self.key.tag().is_none()
            || self.key.is_heartbeat()
    }

    fn record(&self) -> Arc<Record> {
        Arc::new(self.queue.record(&self.epoch()))
    }

    fn publish(&mut self, update: Result<Arc<Record>>) {
        for follower in &mut self.followers {
            if follower.last_notified.as_ref() != Some(&update) {
                follower.last_notified = Some(update.clone());
                (follower.listener)(&self.key, update.clone());
            }
        }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_renewal(&self) -> bool {
        self.calls.iter().any(|call| call.op.is_renewal())
    }

    fn is_awaited(&self) -> bool {
        !self.waiters.is_empty() || !self.followers.is_empty()
    }

    /// The shortest lease known to depend on this key's exchanges, which sets their time limit.
    pub fn lease(&self) -> Option<Duration> {
        let first = self.queue.claims.front().map(|claim| claim.request().lease);
        first.into_iter().chain(self.last_lease).min()
    }
}
