//! One task that serves its share of the keys, a batch at a time.

use std::sync::Arc;
use std::time::Duration;

use itertools::izip;
use tokio::sync::mpsc::UnboundedReceiver;

use super::alarm::Alarm;
use super::call::{KeyCommand, LaneCommand};
use super::core::Core;
use super::key::{Batch, BatchContext, KeyState};
use super::monitor::HeartbeatMonitors;
use super::scheduler::{KeyScheduler, KeySlot};
use super::timeout::{TimeoutEstimator, USUAL_TRY, no_answer};
use crate::lock::{Error, Instant, Key, Result};
use crate::store::{ExchangeResult, Interest};

/// An exchange may take the shortest lease that depends on it, divided by this number.
const TRIES_PER_LEASE: u32 = 5;
const SHORTEST_TRY: Duration = Duration::from_millis(250);
const SLOW_BATCH: Duration = Duration::from_millis(200);
const TIME_TO_CALL_AGAIN: Duration = Duration::from_millis(2);

pub struct Lane {
    core: Arc<Core>,
    monitors: Arc<HeartbeatMonitors>,
    index: usize,
    inbox: UnboundedReceiver<LaneCommand>,
    /// Commands that came during an exchange.
    arrivals: Vec<LaneCommand>,
    scheduler: KeyScheduler,
    alarm: Alarm,
    batch: Batch,
    /// The keys in the batch, each with the number of its steps.
    keys: Vec<(KeySlot, usize)>,
    timeouts: TimeoutEstimator,
    failed_last: bool,
}

impl Lane {
    pub fn new(
        core: Arc<Core>,
        monitors: Arc<HeartbeatMonitors>,
        index: usize,
        inbox: UnboundedReceiver<LaneCommand>,
    ) -> Self {
        Self {
            scheduler: KeyScheduler::new(core.host.random()),
            alarm: Alarm::new(&*core.host),
            core,
            monitors,
            index,
            inbox,
            arrivals: Vec::new(),
            batch: Batch::default(),
            keys: Vec::new(),
            timeouts: TimeoutEstimator::default(),
            failed_last: false,
        }
    }

    pub async fn run(mut self) {
        let (core, monitors) = (self.core.clone(), self.monitors.clone());
        loop {
            collect(&mut self.inbox, &mut self.arrivals);
            let context = context(&core, &monitors);
            for command in self.arrivals.drain(..) {
                accept(&mut self.scheduler, command, &context);
            }
            self.prepare_batch(&context);
            if !self.keys.is_empty() {
                let answer = self.exchange().await;
                self.complete_batch(answer, context.now, &self::context(&core, &monitors));
                collect(&mut self.inbox, &mut self.arrivals);
            }
            if self.arrivals.is_empty() && !self.scheduler.has_backlog() {
                self.wait_for_work().await;
            } else if core.host.now() - context.now > SLOW_BATCH {
                // A grant that came this late may be due for renewal already. That renewal must not
                // wait behind another slow batch, so its caller gets a moment to send it.
                core.host.sleep(TIME_TO_CALL_AGAIN).await;
            } else {
                // Callers that were just answered may call again at once. Yielding lets those calls
                // share the next batch.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn wait_for_work(&mut self) {
        let arriving = self.inbox.recv_many(&mut self.arrivals, usize::MAX);
        match self.scheduler.next_timer() {
            Some(time) => self.alarm.before(&*self.core.host, time, arriving).await,
            None => Some(arriving.await),
        };
    }

    fn prepare_batch(&mut self, context: &BatchContext) {
        self.scheduler.fire_timers(context.now);
        // A batch is as slow as its slowest step, so on a slow store every other batch is reserved
        // for renewals.
        let is_slow = self.timeouts.least() > SHORTEST_TRY;
        let only_renewals = is_slow && !self.batch.only_renewals && self.scheduler.has_urgent();
        self.batch.only_renewals = only_renewals;
        while self.batch.steps.len() < self.core.capabilities.max_batch
            && let Some(slot) = self.scheduler.pop_due(only_renewals)
        {
            let before = self.batch.steps.len();
            self.scheduler.state(slot).prepare(&mut self.batch, context);
            match self.batch.steps.len() - before {
                0 => self.schedule(slot, false, context),
                steps => self.keys.push((slot, steps)),
            }
        }
    }

    /// Runs the exchange. Gives up on it early enough that the leases which depend on it have time
    /// for another try.
    async fn exchange(&mut self) -> Result<ExchangeResult> {
        let Self { core, batch: Batch { steps, .. }, scheduler, inbox, arrivals, timeouts, .. } =
            self;
        let (started, least) = (core.host.now(), timeouts.least());
        let allowance = |key: &Key| {
            let lease = scheduler.get(key).and_then(KeyState::lease);
            let part = lease.map_or(USUAL_TRY, |lease| lease / TRIES_PER_LEASE);
            part.clamp(SHORTEST_TRY, USUAL_TRY).max(least)
        };
        let mut exchange = core.store.exchange(self.index, steps);
        let mut allowed = SHORTEST_TRY.max(least);
        let outcomes = loop {
            let answer = self.alarm.before(&*core.host, started + allowed, &mut exchange).await;
            if answer.is_some() {
                break answer;
            }
            // The real time limit costs work to compute, so that is done only once the exchange has
            // turned out to be slow.
            collect(inbox, arrivals);
            let held_up = arrivals.iter().filter_map(|command| match command {
                LaneCommand::Key(key, KeyCommand::Call(_)) => Some(key),
                _ => None,
            });
            let keys =
                steps.iter().map(|step| &step.key).chain(scheduler.urgent_keys()).chain(held_up);
            let limit = keys.map(allowance).min().unwrap_or(USUAL_TRY);
            if limit <= allowed {
                break None;
            }
            allowed = limit.min(allowed + SHORTEST_TRY);
        };
        timeouts.note(core.host.now() - started, matches!(outcomes, Some(Ok(_))));
        outcomes.unwrap_or_else(|| Err(no_answer(allowed)))
    }

    fn complete_batch(
        &mut self,
        answer: Result<ExchangeResult>,
        sent: Instant,
        context: &BatchContext,
    ) {
        let failure = answer.as_ref().err().cloned();
        let (epoch, outcomes) = answer.map_or((None, Vec::new()), |a| (Some(a.epoch), a.outcomes));
        let missing = || Error::Unreachable("the store left a step unanswered".into());
        let missing = std::iter::repeat_with(|| Err(failure.clone().unwrap_or_else(missing)));
        let (mut batch, mut keys) =
            (std::mem::take(&mut self.batch), std::mem::take(&mut self.keys));
        let outcomes = outcomes.into_iter().chain(missing);
        let mut steps = izip!(batch.steps.drain(..), batch.purposes.drain(..), outcomes);
        for (slot, count) in keys.drain(..) {
            self.scheduler.state(slot).complete(steps.by_ref().take(count), epoch, sent, context);
            self.schedule(slot, true, context);
        }
        drop(steps);
        (self.batch, self.keys) = (batch, keys);
        let failed_before = std::mem::replace(&mut self.failed_last, failure.is_some());
        // The second failure in a row was on a fresh connection. Fail the queued calls too, so that
        // they need not wait for their turn to get the same error.
        if let Some(error) = failure.filter(|_| failed_before) {
            self.scheduler.due_keys().for_each(|state| state.fail(&error, context));
        }
    }

    /// Sets the key's timer, or forgets a key that has nothing left to do.
    fn schedule(&mut self, slot: KeySlot, took_steps: bool, context: &BatchContext) {
        let state = self.scheduler.state(slot);
        let Some(time) = state.next_wake(context) else {
            if state.has_interest() {
                self.core.store.set_interest(&state.key, Interest::None);
            }
            self.core.store.forget(&state.key);
            return self.scheduler.remove(slot);
        };
        if let Some(interest) = state.changed_interest() {
            self.core.store.set_interest(&state.key, interest);
        }
        if time > context.now {
            self.scheduler.make_due_by(slot, time);
        } else if !took_steps {
            // A key that found no step to take must not have another turn in this batch.
            self.scheduler.make_due_by(slot, context.now + Duration::from_nanos(1));
        } else if state.has_renewal() {
            self.scheduler.make_urgent(slot);
        } else {
            self.scheduler.make_due(slot);
        }
    }
}

fn context<'a>(core: &'a Core, monitors: &'a HeartbeatMonitors) -> BatchContext<'a> {
    BatchContext {
        now: core.host.now(),
        wall: core.host.wall(),
        random: core.host.random(),
        capabilities: &core.capabilities,
        serves_cluster: core.serves_cluster,
        heartbeats: monitors,
    }
}

fn collect(inbox: &mut UnboundedReceiver<LaneCommand>, arrivals: &mut Vec<LaneCommand>) {
    while !inbox.is_empty()
        && let Ok(command) = inbox.try_recv()
    {
        arrivals.push(command);
    }
}

fn accept(scheduler: &mut KeyScheduler, command: LaneCommand, context: &BatchContext) {
    let slot = match command {
        LaneCommand::Key(key, command) => {
            let slot = scheduler.find_or_add(key);
            if matches!(&command, KeyCommand::Call(op) if op.is_renewal()) {
                scheduler.make_urgent(slot);
            }
            scheduler.state(slot).accept(command, context);
            slot
        }
        LaneCommand::Change(change) => {
            let Some(key) = change.key() else {
                return scheduler.make_all_due(|state| state.handle_change(&change, context));
            };
            let Some(slot) = scheduler.find(key) else { return };
            scheduler.state(slot).handle_change(&change, context);
            slot
        }
        LaneCommand::HeartbeatsChanged => {
            return scheduler.make_all_due(|state| state.review_heartbeats(context));
        }
    };
    scheduler.make_due(slot);
}
