//! One task that serves its share of the keys, a batch at a time.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::FixedState;
use tokio::sync::mpsc::UnboundedReceiver;

use super::call::{Command, KeyCommand};
use super::core::{Core, LONGEST_TRY, no_answer};
use super::slot::{Flight, Moment, Slot};
use crate::lock::{Beat, Error, Instant, Key, Result};
use crate::store::{Change, Outcome, Step};

/// How long an exchange may take, as a part of the shortest lease that depends on it.
const TRIES_PER_LEASE: u32 = 5;
const SHORTEST_TRY: Duration = Duration::from_millis(250);
const USUAL_TRY: Duration = Duration::from_secs(3);

pub struct Lane {
    core: Arc<Core>,
    index: usize,
    beat: Beat,
    entries: HashMap<Key, Entry, FixedState>,
    timers: BTreeSet<(Instant, Key)>,
    /// Keys with something to do, renewals first. A key may be listed after its turn has passed.
    urgent: VecDeque<Key>,
    due: VecDeque<Key>,
    /// The least time to allow an exchange, so that a slow backend is not mistaken for a dead one.
    patience: Duration,
    failed_last: bool,
}

#[derive(Default)]
struct Entry {
    slot: Box<Slot>,
    timer: Option<Instant>,
    is_due: bool,
    interested: bool,
}

impl Lane {
    pub fn new(core: Arc<Core>, index: usize) -> Self {
        Self {
            // Fewer bits keep records short, and are plenty to tell a key's writers apart.
            beat: Beat { writer: core.host.random() >> 15, count: 0 },
            // Seeded by the host, so that a simulation replays exactly.
            entries: HashMap::with_hasher(FixedState::with_seed(core.host.random())),
            core,
            index,
            timers: BTreeSet::new(),
            urgent: VecDeque::new(),
            due: VecDeque::new(),
            patience: Duration::ZERO,
            failed_last: false,
        }
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Command>) {
        let core = self.core.clone();
        let mut arrivals = Vec::new();
        loop {
            arrivals.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            let moment = self.moment(&core);
            for command in arrivals.drain(..) {
                self.accept(command, &moment);
            }
            let (steps, flights) = self.next_batch(&moment);
            if steps.is_empty() {
                let alarm = self.timers.first().map(|(time, _)| *time);
                arrivals.extend(match alarm {
                    Some(time) => core.host.before(time, inbox.recv()).await.flatten(),
                    None => inbox.recv().await,
                });
                continue;
            }
            let outcomes = self.exchange(&steps, &mut inbox, &mut arrivals).await;
            arrivals.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            let moment = self.moment(&core);
            // A slot must know that its record was deleted by hand before it finds it gone.
            let vanished = |c: &mut Command| matches!(c, Command::Change(Change::Vanished(..)));
            for command in arrivals.extract_if(.., vanished) {
                self.accept(command, &moment);
            }
            self.land(&steps, flights, outcomes, &moment);
            // Those who were just answered may ask again at once, and then share the next batch.
            tokio::task::yield_now().await;
        }
    }

    fn moment<'a>(&mut self, core: &'a Arc<Core>) -> Moment<'a> {
        self.beat.count += 1;
        Moment { core, now: core.host.now(), wall: core.host.wall(), beat: self.beat }
    }

    fn accept(&mut self, command: Command, moment: &Moment) {
        match command {
            Command::Key(key, command) => {
                if matches!(&command, KeyCommand::Call(call) if call.is_renewal()) {
                    self.urgent.push_back(key.clone());
                }
                self.entries.entry(key.clone()).or_default().slot.accept(command, moment);
                self.make_due(key);
            }
            Command::Change(Change::Vanished(key, last)) => {
                self.entries.entry(key.clone()).or_default().slot.honour(&last, moment);
                self.make_due(key);
            }
            Command::Change(Change::Written(key, version, value)) => {
                let Some(entry) = self.entries.get_mut(&key) else { return };
                entry.slot.hear(&key, version, value, moment);
                self.make_due(key);
            }
            Command::Change(Change::Touched(key)) => {
                let Some(entry) = self.entries.get_mut(&key) else { return };
                entry.slot.doubt();
                self.make_due(key);
            }
            Command::Change(Change::Resync) => {
                self.entries.values_mut().for_each(|entry| entry.slot.doubt());
                self.make_all_due();
            }
            Command::HeartbeatEnded => self.make_all_due(),
        }
    }

    fn make_due(&mut self, key: Key) {
        if self.entries.get_mut(&key).is_some_and(|e| !std::mem::replace(&mut e.is_due, true)) {
            self.due.push_back(key);
        }
    }

    fn make_all_due(&mut self) {
        for (key, entry) in &mut self.entries {
            if !std::mem::replace(&mut entry.is_due, true) {
                self.due.push_back(key.clone());
            }
        }
    }

    fn pop_due(&mut self) -> Option<Key> {
        loop {
            let key = self.urgent.pop_front().or_else(|| self.due.pop_front())?;
            if self.entries.get_mut(&key).is_some_and(|e| std::mem::take(&mut e.is_due)) {
                return Some(key);
            }
        }
    }

    fn next_batch(&mut self, moment: &Moment) -> (Vec<Step>, Vec<Flight>) {
        while self.timers.first().is_some_and(|(time, _)| *time <= moment.now) {
            if let Some((_, key)) = self.timers.pop_first() {
                self.entries.entry(key.clone()).and_modify(|entry| entry.timer = None);
                self.make_due(key);
            }
        }
        let (mut steps, mut flights) = (Vec::new(), Vec::new());
        while steps.len() < self.core.shape.max_batch
            && let Some(key) = self.pop_due()
        {
            match self.entries.get_mut(&key).and_then(|entry| entry.slot.prepare(&key, moment)) {
                Some((step, flight)) => {
                    steps.push(step);
                    flights.push(flight);
                }
                None => self.schedule(&key, moment),
            }
        }
        (steps, flights)
    }

    /// Makes the exchange, and gives it up when a lease that waits for it needs another try.
    async fn exchange(
        &mut self,
        steps: &[Step],
        inbox: &mut UnboundedReceiver<Command>,
        arrivals: &mut Vec<Command>,
    ) -> Result<Vec<Result<Outcome>>> {
        let host = &self.core.host;
        let started = host.now();
        let allowance = |key: &Key| {
            let lease = self.entries.get(key).and_then(|entry| entry.slot.shortest_lease());
            let part = lease.map_or(USUAL_TRY, |lease| lease / TRIES_PER_LEASE);
            part.clamp(SHORTEST_TRY, USUAL_TRY).max(self.patience)
        };
        let mut exchange = self.core.store.exchange(self.index, steps);
        let mut allowed = SHORTEST_TRY.max(self.patience);
        let outcomes = loop {
            if let Some(outcomes) = host.before(started + allowed, &mut exchange).await {
                break Some(outcomes);
            }
            // Only a slow exchange pays for working out how long it may really take.
            arrivals.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            let held_up = arrivals.iter().filter_map(|command| match command {
                Command::Key(key, KeyCommand::Call(_)) => Some(key),
                _ => None,
            });
            let keys = steps.iter().map(Step::key).chain(&self.urgent).chain(held_up);
            let limit = keys.map(allowance).min().unwrap_or(USUAL_TRY);
            if limit <= allowed {
                break None;
            }
            allowed = limit.min(allowed + SHORTEST_TRY);
        };
        self.patience = ((host.now() - started) * 2).min(LONGEST_TRY);
        outcomes.unwrap_or_else(|| Err(no_answer(allowed)))
    }

    fn land(
        &mut self,
        steps: &[Step],
        flights: Vec<Flight>,
        outcomes: Result<Vec<Result<Outcome>>>,
        moment: &Moment,
    ) {
        let failure = outcomes.as_ref().err().cloned();
        let mut outcomes = outcomes.unwrap_or_default().into_iter();
        let missing = || Error::Unreachable("the store left a step unanswered".into());
        for (step, flight) in steps.iter().zip(flights) {
            let outcome =
                outcomes.next().unwrap_or_else(|| Err(failure.clone().unwrap_or_else(missing)));
            if let Some(entry) = self.entries.get_mut(step.key()) {
                entry.slot.complete(step.key(), flight, outcome, moment);
            }
            self.schedule(step.key(), moment);
        }
        let failed_before = std::mem::replace(&mut self.failed_last, failure.is_some());
        // A fresh connection did not help, so those still queued need not wait to find out.
        if let Some(error) = failure.filter(|_| failed_before) {
            for key in self.due.iter().chain(&self.urgent) {
                if let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.is_due) {
                    entry.slot.fail(key, &error, moment);
                }
            }
        }
    }

    /// Sets the slot's timer, or drops a slot that has nothing left to do.
    fn schedule(&mut self, key: &Key, moment: &Moment) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let wake = entry.slot.next_wake(moment);
        // Interest lasts as long as the slot, since a busy key's waiters come and go.
        let interested = wake.is_some() && (entry.interested || entry.slot.is_awaited());
        if std::mem::replace(&mut entry.interested, interested) != interested {
            self.core.store.set_interest(key, interested);
        }
        match wake {
            None => {
                if let Some(time) = self.entries.remove(key).and_then(|entry| entry.timer) {
                    self.timers.remove(&(time, key.clone()));
                }
            }
            Some(_) if entry.slot.has_calls() => {
                if entry.slot.has_renewal() {
                    self.urgent.push_back(key.clone());
                }
                self.make_due(key.clone());
            }
            // Waking early is harmless, and cheaper than moving the timer at every renewal.
            Some(time) if entry.timer.is_some_and(|set| set <= time) => {}
            Some(time) => {
                if let Some(set) = entry.timer.replace(time) {
                    self.timers.remove(&(set, key.clone()));
                }
                self.timers.insert((time, key.clone()));
            }
        }
    }
}
