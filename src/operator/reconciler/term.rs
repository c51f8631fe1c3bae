//! One term of this replica as the reconciler: which locks need planning, and the calls under way.
//!
//! Dropping a term stops its calls. The next term starts from what is stored.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use compact_str::CompactString;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::calls::{self, CallOutput};
use super::cluster_state::{ClusterState, Synced};
use super::inbox::{Input, TermUpdate};
use super::location::{LockId, LockLocation};
use super::pod_writes::PodWrites;
use super::sweep;
use super::tracked_lock::{LockWork, Role, version};
use super::write_limiter::{WriteClass, WriteLimiter};
use crate::catalog::LockName;
use crate::lock::{Instant, Key, Record};
use crate::operator::cause::Cause;
use crate::operator::events::Event;
use crate::operator::leadership::replica_name;
use crate::operator::nodes::Nodes;
use crate::operator::pods::{Pod, PodChange, PodPresence, split_shard_name};
use crate::operator::spec::{LockKind, LockSpec, parse_priority};
use crate::operator::status::Failure;
use crate::operator::topics::{Topic, TopicIndex};
use crate::store::Pace;

/// Beyond this many unsent Events, the oldest are dropped.
const MAX_UNSENT_EVENTS: usize = 2000;

#[derive(Default)]
pub struct Term {
    /// Tells this term's updates apart from those of an earlier term.
    pub number: u64,
    /// Boxed, because the ids only rise, which leaves the tree's nodes half empty.
    pub(super) work: BTreeMap<LockId, Box<LockWork>>,
    pub(super) interested: TopicIndex<LockId>,
    pub(super) timers: BTreeSet<(Instant, LockId)>,
    /// The locks whose grant is held back, each with the conflicting lock that it waits for.
    pub(super) held_up: BTreeMap<LockId, LockId>,
    pub(super) limiter: WriteLimiter,
    pub(super) pod_writes: PodWrites,
    pub(super) nodes: Nodes,
    pub(super) node_leases: NodeLeases,
    pub(super) tasks: JoinSet<()>,
    pub(super) stale: BTreeSet<LockId>,
    /// The objects whose shards are to be balanced in this round.
    pub(super) unbalanced: BTreeSet<LockId>,
    /// By pod, the names of the elections that have chosen it and not marked it yet.
    pub(super) successors: TopicIndex<CompactString>,
    events: VecDeque<Event>,
    sweeps: HashMap<usize, AbortOnDropHandle<()>>,
    /// The UID and name of each lock whose claims are being checked, to see whether they are
    /// orphaned. The shards of one object share its UID.
    suspects: HashSet<(CompactString, CompactString)>,
}

impl Term {
    pub fn begin(number: u64, state: &mut ClusterState, now: Instant) -> Self {
        let mut term = Self { number, ..Self::default() };
        term.sweep_backends(state);
        for id in state.tracked_locks.keys() {
            term.take_on(*id, state, now);
        }
        for pod in state.pods.all().cloned().collect::<Vec<_>>() {
            term.pod_changed(&PodChange { old: None, new: Some(pod) }, state, now);
        }
        term
    }

    fn take_on(&mut self, id: LockId, state: &ClusterState, now: Instant) {
        let tracked = &state.tracked_locks[&id];
        let mut work = LockWork::new(tracked, now);
        if let Some(location) = &tracked.location {
            let (inbox, term) = (state.inbox.clone(), self.number);
            let listener = move |_: &Key, record| {
                inbox.send(Input::Term(term, TermUpdate::Record(id, record)))
            };
            work.following =
                Some(location.backend.follow(&location.key, Pace::Relaxed, Arc::new(listener)));
        }
        if let Some(Err(note)) = tracked.object().map(|object| parse_priority(&object.annotations))
            && tracked.spec.shard().is_none()
        {
            self.queue_event(Event::lock_warning(&tracked.spec, "InvalidPriority", &note));
        }
        // Index the lock by name and key at once, because other locks may look for it before it is
        // first planned.
        work.topics.push(Topic::lock(&tracked.spec.namespace, &tracked.spec.name));
        work.topics.extend(tracked.location.iter().map(|location| Topic::key(&location.key)));
        self.interested.insert(work.topics.iter().copied(), &id);
        self.work.insert(id, Box::new(work));
        self.stale.insert(id);
    }

    pub(super) fn finish(&mut self, id: LockId, state: &mut ClusterState) {
        let tracked = state.tracked_locks.remove(&id);
        self.held_up.remove(&id);
        if let Some(work) = self.work.remove(&id) {
            if let Some(tracked) = tracked {
                self.successors.remove(work.successors, &tracked.spec.name);
            }
            self.follow_nodes(&work.nodes, &[]);
            self.interested.remove(work.topics, &id);
            self.timers.remove(&(work.wake_at.unwrap_or_default(), id));
        }
    }

    pub fn lock_changed(&mut self, synced: &[Synced], state: &mut ClusterState, now: Instant) {
        synced.iter().for_each(|synced| self.follow_sync(synced, state, now));
    }

    fn follow_sync(&mut self, synced: &Synced, state: &mut ClusterState, now: Instant) {
        if let Some(tracked) = synced.closed.and_then(|id| state.tracked_locks.get(&id))
            && let (Role::Closing(Cause::LockDeleted), LockKind::Claimed) =
                (&tracked.role, &tracked.spec.kind)
            && let Some(location) = &tracked.location
        {
            self.tasks.spawn(sweep::revoke_tagged(location.clone(), tracked.spec.uid.to_string()));
        }
        self.stale.extend(synced.closed.iter().chain(&synced.open));
        if let Some(id) = synced.open.filter(|id| !self.work.contains_key(id)) {
            // If the object returns to a backend and key where its old claims are still being
            // ended, it takes those claims over from the closing lock.
            let tracked = &state.tracked_locks[&id];
            self.wake(Topic::lock(&tracked.spec.namespace, &tracked.spec.name));
            if let Some(earlier) =
                self.tracked_lock_for(&tracked.spec, tracked.location.as_ref(), state)
            {
                self.finish(earlier, state);
            }
            self.take_on(id, state, now);
        }
    }

    pub fn found_orphan(
        &mut self,
        spec: LockSpec,
        location: LockLocation,
        cause: Cause,
        state: &mut ClusterState,
        now: Instant,
    ) {
        if self.tracked_lock_for(&spec, Some(&location), state).is_none() {
            let id = state.insert_closing(spec, Some(location), cause);
            self.take_on(id, state, now);
        }
    }

    /// Checks whether the holders or the first waiter in `record` are orphaned. A failover or a
    /// late join can bring back the claim of a deleted lock, and the waiters behind it should not
    /// have to wait for the next sweep.
    fn look_for_orphans(&mut self, id: LockId, record: &Record, state: &ClusterState) {
        let Some(location) =
            state.tracked_locks.get(&id).and_then(|tracked| tracked.location.as_ref())
        else {
            return;
        };
        let Some(next) = record.waiters().first() else { return };
        for claim in record.holders().iter().chain([next]) {
            if let Some(spec) = sweep::spec_of(&claim.request, location, &state.catalog)
                && self.tracked_lock_for(&spec, Some(location), state).is_none()
                && self.suspects.insert((spec.uid.clone(), spec.name.clone()))
            {
                let (location, catalog) = (location.clone(), state.catalog.clone());
                let (inbox, term) = (state.inbox.clone(), self.number);
                self.tasks.spawn(async move {
                    sweep::examine(&spec, &location, &catalog, &inbox).await;
                    inbox.send(Input::Term(term, TermUpdate::Examined((spec.uid, spec.name))));
                });
            }
        }
    }

    fn tracked_lock_for(
        &self,
        spec: &LockSpec,
        location: Option<&LockLocation>,
        state: &ClusterState,
    ) -> Option<LockId> {
        let mut namesakes = self.interested.get(Topic::lock(&spec.namespace, &spec.name)).copied();
        namesakes.find(|id| state.tracked_locks[id].has_claims_of(spec, location))
    }

    pub fn pod_changed(&mut self, change: &PodChange, state: &mut ClusterState, now: Instant) {
        for pod in change.old.iter().chain(&change.new) {
            let by_name = Topic::pod(&pod.id.namespace, &pod.id.name);
            pod.topics().chain([by_name]).for_each(|topic| self.wake(topic));
        }
        let Some(pod) = &change.new else { return };
        let old = change.old.as_deref().filter(|old| old.id == pod.id);
        if let Some(note) = &pod.bad_priority
            && old.is_none_or(|old| old.bad_priority != pod.bad_priority)
        {
            self.queue_event(Event::pod_warning(&pod.id, "InvalidPriority", note));
        }
        if pod.has_stopped_for_good() && old.is_some_and(|old| !old.has_stopped_for_good()) {
            self.release_tagged(pod, state);
        }
        for mark in pod.marks.iter().filter(|mark| mark.is_set()) {
            let (namespace, name) = (pod.id.namespace.clone(), mark.lock.clone());
            let (object, shard) = split_shard_name(&mark.lock);
            if self.interested.count(Topic::lock(&namespace, &name)) == 0
                && state.catalog.lock(&LockName::new(&namespace, object)).is_none_or(|lock| {
                    shard.is_some_and(|shard| shard >= state.catalog.served_shards(&lock))
                })
            {
                let spec = LockSpec { namespace, name, ..LockSpec::default() };
                let id = state.insert_closing(spec, None, Cause::LockDeleted);
                self.take_on(id, state, now);
            }
        }
    }

    /// Releases the tagged claims of a pod that has stopped for good. Tags can only be found by
    /// listing, so this is done only for the lock that the pod's annotation names.
    fn release_tagged(&mut self, pod: &Pod, state: &ClusterState) {
        let name = pod.claims_lock.as_ref().map(|name| LockName::new(&pod.id.namespace, name));
        let tracked = name.and_then(|name| state.tracked_locks.get(state.open.get(&name)?));
        if let Some((location, spec)) = tracked.and_then(|t| Some((t.location.clone()?, &t.spec))) {
            let (lock, catalog) =
                (LockName::new(&spec.namespace, &spec.name), state.catalog.clone());
            self.tasks.spawn(sweep::release_tagged(
                location,
                pod.id.uid.to_string(),
                lock,
                catalog,
            ));
        }
    }

    pub fn wake(&mut self, topic: Topic) {
        self.stale.extend(self.interested.get(topic));
    }

    pub fn handle_update(&mut self, update: TermUpdate, state: &mut ClusterState, now: Instant) {
        match update {
            TermUpdate::Record(id, record) => {
                record.iter().for_each(|record| self.look_for_orphans(id, record, state));
                let Some(work) = self.work.get_mut(&id) else { return };
                let since = work.unreadable.take().map_or(now, |(_, since)| since);
                match record {
                    Ok(record) => work.record = Some(record),
                    Err(error) => work.unreadable = Some((error, since)),
                }
                self.stale.insert(id);
            }
            TermUpdate::Done(id, subject, class, outcome) => {
                class.into_iter().for_each(|class| self.limiter.leave(class));
                let failure = match outcome {
                    Ok(output) => self.apply_output(id, output, state, now),
                    Err(failure) => Some(failure),
                };
                if let Some(work) = self.work.get_mut(&id) {
                    if let Some(failure) = work.attempts.end(&subject, failure, now) {
                        let LockSpec { namespace, name, .. } = &state.tracked_locks[&id].spec;
                        tracing::warn!(lock = %format_args!("{namespace}/{name}"), "{}", failure.message);
                    }
                    self.stale.insert(id);
                }
            }
            TermUpdate::PodWriteEnded(pod) => self.pod_writes.note_end(&pod),
            TermUpdate::Node(node, update) => self.handle_node_update(&node, update, now),
            TermUpdate::Examined(lock) => drop(self.suspects.remove(&lock)),
            TermUpdate::EventSent => self.limiter.leave(WriteClass::Routine),
        }
    }

    fn apply_output(
        &mut self,
        id: LockId,
        output: CallOutput,
        state: &mut ClusterState,
        now: Instant,
    ) -> Option<Failure> {
        let change = match output {
            CallOutput::Nothing => return None,
            CallOutput::Verified(token, outcome) => {
                self.work.get_mut(&id)?.memory.note_verification(token, outcome);
                return None;
            }
            CallOutput::Released(claim) => {
                // A deleted backend still takes releases, but its records cannot be followed. So
                // the released claim is removed from our copy of the record here.
                let work = self.work.get_mut(&id).filter(|work| work.unreadable.is_some())?;
                Arc::make_mut(work.record.as_mut()?).claims.retain(|other| other.id() != claim);
                return None;
            }
            CallOutput::Lock(written) => {
                if let Role::Open(object) = &mut state.tracked_locks.get_mut(&id)?.role
                    && version(&written) > version(object)
                {
                    *object = written.into();
                }
                return None;
            }
            CallOutput::Pod(pod) if matches!(state.pods.find(&pod.id), PodPresence::Unknown) => {
                let message = format!("the operator's watch has yet to report pod {}", pod.id.name);
                return Some(Failure { reason: "PodNotSeen", message });
            }
            CallOutput::Pod(pod) => state.pods.refresh(&pod, now),
            CallOutput::PodGone(pod) => state.pods.remove(&pod, None, now),
        };
        self.pod_changed(&change, state, now);
        None
    }

    pub(super) fn queue_event(&mut self, event: Event) {
        if self.events.len() == MAX_UNSENT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Plans every lock that needs it, and says when one next will.
    pub fn reconcile(&mut self, state: &mut ClusterState, now: Instant) -> Option<Instant> {
        while self.tasks.try_join_next().is_some() {}
        let due = self.timers.iter().take_while(|(at, _)| *at <= now);
        self.stale.extend(due.map(|(_, id)| *id));
        for id in std::mem::take(&mut self.stale) {
            self.step(id, None, state, now);
        }
        for id in self.freed_by_conflicts(state) {
            self.step(id, None, state, now);
        }
        for class in WriteLimiter::ALL {
            while let Some(id) = self.limiter.call_next(class, now) {
                self.step(id, Some(class), state, now);
            }
        }
        self.balance_groups(state);
        self.send_pod_writes(state, now);
        self.update_node_watches(state);
        let next_read = self.read_node_leases(state, now);
        while let Some(event) = self.events.pop_front_if(|_| self.limiter.enter_last(now)) {
            let (catalog, inbox, term) = (state.catalog.clone(), state.inbox.clone(), self.number);
            self.tasks.spawn(async move {
                let replica = replica_name(&catalog);
                let sending = event.send(catalog.client(), &replica);
                if let Err(failure) = calls::ask("", "cannot record an Event", sending).await {
                    tracing::debug!("{}", failure.message);
                }
                inbox.send(Input::Term(term, TermUpdate::EventSent));
            });
        }
        let next_timer = self.timers.first().map(|(at, _)| *at);
        let next_round = (!self.stale.is_empty()).then_some(now);
        [next_round, next_timer, next_read, self.limiter.opens_at(now)].into_iter().flatten().min()
    }

    /// Runs a sweep for orphaned claims on every backend, even one that no lock uses. If a `holder`
    /// lock was deleted without the reconciler noticing, its claim does not end with its heartbeat.
    pub fn sweep_backends(&mut self, state: &ClusterState) {
        let mut earlier = std::mem::take(&mut self.sweeps);
        for (name, backend) in state.catalog.connected_backends() {
            let address = Arc::as_ptr(&backend).addr();
            let sweep = earlier.remove(&address).unwrap_or_else(|| {
                let (catalog, inbox) = (state.catalog.clone(), state.inbox.clone());
                let sweep = sweep::find_orphans(name.into(), backend, catalog, inbox);
                AbortOnDropHandle::new(tokio::spawn(sweep))
            });
            self.sweeps.insert(address, sweep);
        }
    }
}

#[derive(Default)]
pub struct NodeLeases {
    /// The running watches, by the node that each selects. The key of the watch of all nodes is
    /// `None`.
    pub(super) watches: BTreeMap<Option<CompactString>, AbortOnDropHandle<()>>,
    /// Whether the followed nodes have changed since the watches were started.
    pub(super) are_outdated: bool,
    pub(super) reads_in_flight: usize,
    pub(super) not_before: Instant,
}
