//! One task that serves its share of the keys, a batch at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::agenda::{Agenda, Entry, Place};
use super::alarm::Alarm;
use super::call::{Command, KeyCommand};
use super::core::{Core, LONGEST_TRY, no_answer};
use super::slot::{Flight, Moment, Slot};
use crate::lock::{Beat, Error, Key, Result};
use crate::store::{Change, Outcome, Step};

/// How long an exchange may take, as a part of the shortest lease that depends on it.
const TRIES_PER_LEASE: u32 = 5;
const SHORTEST_TRY: Duration = Duration::from_millis(250);
const USUAL_TRY: Duration = Duration::from_secs(3);

pub struct Lane {
    core: Arc<Core>,
    index: usize,
    inbox: UnboundedReceiver<Command>,
    /// Commands that came during an exchange.
    arrivals: Vec<Command>,
    beat: Beat,
    agenda: Agenda,
    alarm: Alarm,
    /// The batch, and what depends on each of its steps.
    steps: Vec<Step>,
    flights: Vec<(Place, Flight)>,
    /// The least time to allow an exchange, so that a slow backend is not mistaken for a dead one.
    patience: Duration,
    failed_last: bool,
}

impl Lane {
    pub fn new(core: Arc<Core>, index: usize, inbox: UnboundedReceiver<Command>) -> Self {
        Self {
            // Fewer bits keep records short, and are plenty to tell a key's writers apart.
            beat: Beat { writer: core.host.random() >> 15, count: 0 },
            agenda: Agenda::new(core.host.random()),
            alarm: Alarm::new(&*core.host),
            core,
            index,
            inbox,
            arrivals: Vec::new(),
            steps: Vec::new(),
            flights: Vec::new(),
            patience: Duration::ZERO,
            failed_last: false,
        }
    }

    pub async fn run(mut self) {
        let core = self.core.clone();
        loop {
            collect(&mut self.inbox, &mut self.arrivals);
            let moment = self.moment(&core);
            self.accept_arrivals(&moment, |_| true);
            self.prepare_batch(&moment);
            if !self.steps.is_empty() {
                let outcomes = self.exchange().await;
                collect(&mut self.inbox, &mut self.arrivals);
                let moment = self.moment(&core);
                // A slot must know that its record was deleted by hand before it finds it gone.
                self.accept_arrivals(&moment, |c| {
                    matches!(c, Command::Change(Change::Vanished(..)))
                });
                self.land(outcomes, &moment);
            }
            if self.arrivals.is_empty() && self.agenda.backlog() == 0 {
                self.wait_for_work().await;
            } else {
                // Those who were just answered may ask again at once, and then share the next batch.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn wait_for_work(&mut self) {
        let arriving = self.inbox.recv_many(&mut self.arrivals, usize::MAX);
        match self.agenda.next_timer() {
            Some(time) => self.alarm.before(&*self.core.host, time, arriving).await,
            None => Some(arriving.await),
        };
    }

    fn moment<'a>(&mut self, core: &'a Arc<Core>) -> Moment<'a> {
        self.beat.count += 1;
        Moment { core, now: core.host.now(), wall: core.host.wall(), beat: self.beat }
    }

    fn accept_arrivals(&mut self, moment: &Moment, wanted: impl Fn(&Command) -> bool) {
        for command in self.arrivals.extract_if(.., |command| wanted(command)) {
            accept(&mut self.agenda, command, moment);
        }
    }

    fn prepare_batch(&mut self, moment: &Moment) {
        self.agenda.ring_timers(moment.now);
        while self.steps.len() < self.core.shape.max_batch
            && let Some(place) = self.agenda.pop_due()
        {
            let Entry { key, slot, .. } = self.agenda.entry(place);
            match slot.prepare(key, moment) {
                Some((step, flight)) => {
                    self.steps.push(step);
                    self.flights.push((place, flight));
                }
                None => self.schedule(place, moment),
            }
        }
    }

    /// Makes the exchange, and gives it up when a lease that waits for it needs another try.
    async fn exchange(&mut self) -> Result<Vec<Result<Outcome>>> {
        let Self { core, steps, agenda, inbox, arrivals, patience, .. } = self;
        let started = core.host.now();
        let allowance = |key: &Key| {
            let lease = agenda.slot(key).and_then(Slot::shortest_lease);
            let part = lease.map_or(USUAL_TRY, |lease| lease / TRIES_PER_LEASE);
            part.clamp(SHORTEST_TRY, USUAL_TRY).max(*patience)
        };
        let mut exchange = core.store.exchange(self.index, steps);
        let mut allowed = SHORTEST_TRY.max(*patience);
        let outcomes = loop {
            let answer = self.alarm.before(&*core.host, started + allowed, &mut exchange).await;
            if answer.is_some() {
                break answer;
            }
            // Only a slow exchange pays for working out how long it may really take.
            collect(inbox, arrivals);
            let held_up = arrivals.iter().filter_map(|command| match command {
                Command::Key(key, KeyCommand::Call(_)) => Some(key),
                _ => None,
            });
            let keys = steps.iter().map(Step::key).chain(agenda.urgent_keys()).chain(held_up);
            let limit = keys.map(allowance).min().unwrap_or(USUAL_TRY);
            if limit <= allowed {
                break None;
            }
            allowed = limit.min(allowed + SHORTEST_TRY);
        };
        *patience = ((core.host.now() - started) * 2).min(LONGEST_TRY);
        outcomes.unwrap_or_else(|| Err(no_answer(allowed)))
    }

    fn land(&mut self, outcomes: Result<Vec<Result<Outcome>>>, moment: &Moment) {
        let failure = outcomes.as_ref().err().cloned();
        let mut outcomes = outcomes.unwrap_or_default().into_iter();
        let missing = || Error::Unreachable("the store left a step unanswered".into());
        self.steps.clear();
        let mut flights = std::mem::take(&mut self.flights);
        for (place, flight) in flights.drain(..) {
            let outcome =
                outcomes.next().unwrap_or_else(|| Err(failure.clone().unwrap_or_else(missing)));
            let Entry { key, slot, .. } = self.agenda.entry(place);
            slot.complete(key, flight, outcome, moment);
            self.schedule(place, moment);
        }
        self.flights = flights;
        let failed_before = std::mem::replace(&mut self.failed_last, failure.is_some());
        // A fresh connection did not help, so those still queued need not wait to find out.
        if let Some(error) = failure.filter(|_| failed_before) {
            for Entry { key, slot, .. } in self.agenda.due_entries() {
                slot.fail(key, &error, moment);
            }
        }
    }

    /// Sets the slot's timer, or drops a slot that has nothing left to do.
    fn schedule(&mut self, place: Place, moment: &Moment) {
        let Entry { key, slot, interested, .. } = self.agenda.entry(place);
        let wake = slot.next_wake(moment);
        // Interest lasts as long as the slot, since a busy key's waiters come and go.
        let wants_news = wake.is_some() && (*interested || slot.is_awaited());
        if std::mem::replace(interested, wants_news) != wants_news {
            self.core.store.set_interest(key, wants_news);
        }
        match wake {
            None => self.agenda.remove(place),
            Some(time) if time > moment.now => self.agenda.make_due_by(place, time),
            Some(_) if slot.has_renewal() => self.agenda.make_urgent(place),
            Some(_) if slot.has_calls() => self.agenda.make_due(place),
            Some(time) => self.agenda.make_due_by(place, time),
        }
    }
}

fn collect(inbox: &mut UnboundedReceiver<Command>, arrivals: &mut Vec<Command>) {
    while !inbox.is_empty()
        && let Ok(command) = inbox.try_recv()
    {
        arrivals.push(command);
    }
}

fn accept(agenda: &mut Agenda, command: Command, moment: &Moment) {
    let place = match command {
        Command::Key(key, command) => {
            let place = agenda.find_or_add(key);
            if matches!(&command, KeyCommand::Call(call) if call.is_renewal()) {
                agenda.make_urgent(place);
            }
            agenda.entry(place).slot.accept(command, moment);
            place
        }
        Command::Change(Change::Vanished(key, last)) => {
            let place = agenda.find_or_add(key);
            agenda.entry(place).slot.honour(&last, moment);
            place
        }
        Command::Change(Change::Written(key, version, value)) => {
            let Some(place) = agenda.find(&key) else { return };
            agenda.entry(place).slot.hear(&key, version, value, moment);
            place
        }
        Command::Change(Change::Touched(key)) => {
            let Some(place) = agenda.find(&key) else { return };
            agenda.entry(place).slot.doubt();
            place
        }
        Command::Change(Change::Resync) => return agenda.make_all_due(Slot::doubt),
        Command::HeartbeatEnded => return agenda.make_all_due(|_| {}),
    };
    agenda.make_due(place);
}
