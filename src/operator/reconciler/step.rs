//! Reconciling one lock: gather the facts, plan, start the calls, report.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use compact_str::format_compact;

use super::attempts::CallSubject;
use super::calls::{self, CallResult};
use super::cluster_state::ClusterState;
use super::inbox::{Input, TermUpdate};
use super::location::LockId;
use super::pod_writes::MarkBatch;
use super::reporting::StatusDue;
use super::term::Term;
use super::tracked_lock::{LockWork, Role, TrackedLock, version};
use super::write_limiter::WriteClass;
use crate::catalog::LockName;
use crate::lock::{Instant, WallTime, detail};
use crate::operator::cause::Cause;
use crate::operator::events::Event;
use crate::operator::plan::{self, AcquiredState, Call, Liveness, LockFacts, Plan, ShownStatus};
use crate::operator::pods::{Marking, Pod, split_shard_name};
use crate::operator::spec::LockKind;
use crate::operator::status::{self, StatusBuilder};
use crate::operator::topics::Topic;

/// The longest that an object waits for older objects with its key to join first, in case one of
/// them is stuck.
const LONGEST_JOIN_DELAY: Duration = Duration::from_secs(5);
/// When a closing lock's backend has been away this long, its claims are left to a later sweep.
const LONGEST_LAPSE: Duration = Duration::from_secs(60);

/// The lock that is being reconciled.
struct ReconcileStep<'a> {
    id: LockId,
    tracked: &'a TrackedLock,
    work: Box<LockWork>,
    /// The class of write for which the limiter has just taken this lock from its queue, if any.
    turn: Option<WriteClass>,
    state: &'a ClusterState,
    now: Instant,
    wall: WallTime,
    wake_at: Vec<Instant>,
    wanted: Vec<CallSubject>,
}

impl Term {
    pub(super) fn step(
        &mut self,
        id: LockId,
        turn: Option<WriteClass>,
        state: &mut ClusterState,
        now: Instant,
    ) {
        let (Some(tracked), Some(work)) = (state.tracked_locks.get(&id), self.work.remove(&id))
        else {
            return;
        };
        let wall = state.catalog.host().wall();
        let (wake_at, wanted) = Default::default();
        let mut step = ReconcileStep { id, tracked, work, turn, state, now, wall, wake_at, wanted };
        let (liveness, changes_at) = tracked.liveness(&step.work, now);
        step.wake_at.extend(changes_at);
        let mut plan = self.plan(&mut step, &liveness);
        if tracked.spec.has_shards() && tracked.object().is_some() {
            step.wake_at.extend(step.work.speak_for_shards(&mut plan, now));
            self.unbalanced.insert(id);
        } else {
            step.work.group = None;
        }
        self.note_successors(&mut step, &plan);
        self.follow_nodes(&step.work.nodes, &plan.nodes);
        step.work.nodes = std::mem::take(&mut plan.nodes);
        for call in std::mem::take(&mut plan.calls) {
            self.call(&mut step, call);
        }
        // A closing lock is not finished while its plan has a timer. Its pod may still be stopping,
        // and other locks with its key wait for that only while it is tracked.
        let is_waiting = plan.wake_at.is_some();
        self.report(&mut step, &liveness, plan);
        let wanted = |subject: &CallSubject| step.wanted.contains(subject);
        step.wake_at.extend(step.work.attempts.prune(wanted, now));
        let is_finished = step.is_finished(&liveness) && !is_waiting;
        self.subscribe(&mut step);
        self.work.insert(id, step.work);
        if is_finished {
            self.finish(id, state);
        }
    }

    fn plan(&mut self, step: &mut ReconcileStep, liveness: &Liveness) -> Plan {
        let ReconcileStep { id, tracked, state, now, wall, .. } = *step;
        let may_join = tracked.accepts_claims && self.has_turn(step);
        let open = state.open.get(&LockName::new(&tracked.spec.namespace, &tracked.spec.name));
        let namesake = open.and_then(|open| state.tracked_locks.get(open)?.object());
        let object = namesake.filter(|object| object.uid == tracked.spec.uid);
        let shown = object.map(|object| status::shown_for(&object.status, tracked.spec.shard()));
        let shown = shown.unwrap_or_default();
        let (record, conflicting_lock) = (step.work.record.as_deref(), OnceCell::new());
        let name_conflict = || {
            let conflicting_lock =
                (*conflicting_lock.get_or_init(|| self.find_conflict(id, record?, state)))?;
            let spec = &state.tracked_locks[&conflicting_lock].spec;
            Some(format_compact!("{}/{}", spec.namespace, spec.object_name()))
        };
        let is_named = matches!(tracked.spec.kind, LockKind::Named(_));
        let facts = LockFacts {
            spec: &tracked.spec,
            shown: &shown,
            acquired_at: tracked.object().and_then(|object| status::acquired_at(&object.status)),
            record,
            liveness: liveness.clone(),
            backend_is_gone: tracked.not_ready.as_ref().is_some_and(|why| why.reason.ends_claims()),
            closing: match tracked.role {
                // With shards, the object's own plan only ends what it elected before it had them.
                Role::Open(_) => tracked.spec.has_shards().then_some(Cause::ShardsChanged),
                Role::Closing(_) if is_named && object.is_none() => Some(Cause::LockDeleted),
                Role::Closing(cause) => Some(cause),
            },
            owns_name: open.is_none_or(|open| *open == id),
            may_join,
            may_forget: tracked.location.as_ref().is_some_and(|at| !at.is_built_in(&state.catalog)),
            conflicting_lock: &name_conflict,
            assignment: step.work.shard.as_ref().map(|shard| &shard.assignment),
            other_locks: &|pod| self.count_other_locks(pod, &tracked.spec.name),
            pods: &state.pods,
            nodes: &self.nodes,
            cluster: state.catalog.cluster(),
            now,
            wall,
            new_id: &|| state.catalog.host().new_id(),
        };
        let plan = plan::plan(&facts, &mut step.work.memory);
        let is_known = facts.assignment.is_some() && *liveness != Liveness::Pending;
        let report = is_known.then(|| plan::report_shard(&facts, &step.work.memory, &plan));
        if let Some(shard) = &mut step.work.shard {
            shard.report = report;
        }
        step.wake_at.extend(plan.wake_at);
        self.held_up.remove(&id);
        self.held_up.extend(
            conflicting_lock.into_inner().flatten().map(|conflicting_lock| (id, conflicting_lock)),
        );
        plan
    }

    /// Counts the locks besides `own` that the pod is marked for or has been chosen for. Shards are
    /// left out, since they are spread evenly anyway.
    fn count_other_locks(&self, pod: &Pod, own: &str) -> usize {
        let held = pod.marks.iter().filter(|mark| mark.is_set()).map(|mark| &mark.lock);
        let chosen = self.successors.get(Topic::pod(&pod.id.namespace, &pod.id.name));
        let locks = held.chain(chosen.filter(|lock| !pod.is_marked(lock)));
        locks.filter(|lock| lock.as_str() != own && split_shard_name(lock).1.is_none()).count()
    }

    /// Records the pods that the plan has chosen, so that elections that are planned before those
    /// pods are marked can choose others.
    fn note_successors(&mut self, step: &mut ReconcileStep, plan: &Plan) {
        let name = &step.tracked.spec.name;
        let pods = plan.successors.iter().map(|pod| Topic::pod(&pod.namespace, &pod.name));
        self.successors.remove(std::mem::replace(&mut step.work.successors, pods.collect()), name);
        self.successors.insert(step.work.successors.iter().copied(), name);
    }

    /// Whether this lock may join yet. `holder` locks with the same key join in the order in which
    /// they were created.
    fn has_turn(&self, step: &mut ReconcileStep) -> bool {
        let (Some(location), Some(record)) = (&step.tracked.location, &step.work.record) else {
            return true;
        };
        let is_outside = |tracked: &TrackedLock| {
            matches!(tracked.spec.kind, LockKind::Named(_))
                && tracked.accepts_claims
                && tracked
                    .object()
                    .is_some_and(|o| status::shown(&o.status) == ShownStatus::Nothing)
                && record.find(&tracked.spec.uid).is_none()
        };
        let join_by = step.work.began + LONGEST_JOIN_DELAY;
        let others =
            self.interested.get(Topic::key(&location.key)).map(|id| &step.state.tracked_locks[id]);
        let mut earlier = others.filter(|other| other.arrival < step.tracked.arrival);
        let waits = step.now < join_by
            && is_outside(step.tracked)
            && earlier.any(|other| other.location == step.tracked.location && is_outside(other));
        step.wake_at.extend(waits.then(|| step.now + LONGEST_JOIN_DELAY / 20));
        !waits
    }

    fn call(&mut self, step: &mut ReconcileStep, call: Call) {
        let subject = CallSubject::from(&call);
        let class = match call {
            Call::Mark(pod, marking) => return self.mark(step, subject, pod, marking),
            Call::Find(_) => Some(WriteClass::Unmark),
            _ => None,
        };
        let (location, catalog) = (step.tracked.location.clone(), step.state.catalog.clone());
        self.start(
            step,
            subject,
            class,
            async move { calls::make(call, location, &catalog).await },
        );
    }

    fn mark(
        &mut self,
        step: &mut ReconcileStep,
        subject: CallSubject,
        pod: Arc<Pod>,
        marking: Marking,
    ) {
        // After a failure, this marking is sent on its own. If the API server refuses it, the
        // markings of other locks must not fail with it.
        let goes_alone = step.work.attempts.has_failed(&subject);
        if let Some(until) = self.pod_writes.busy_until(&pod, step.now).filter(|_| !goes_alone) {
            step.wanted.push(subject);
            return step.wake_at.push(until);
        }
        let class =
            if matches!(marking, Marking::Set(..)) { WriteClass::Mark } else { WriteClass::Unmark };
        // A marking that joins another's write is no further request, so the limiter is not asked.
        let joins = !goes_alone && self.pod_writes.can_join(&pod, &step.tracked.spec.name);
        let class = (!joins).then_some(class);
        if !self.admit(step, &subject, class) {
            return;
        }
        let markings = vec![(step.tracked.spec.name.clone(), marking)];
        let single = MarkBatch { pod, markings, callers: vec![(step.id, class)] };
        if let Some(single) = if goes_alone { Some(single) } else { self.pod_writes.add(single) } {
            self.send_batch(single, step.state);
        }
    }

    /// Counts a call as under way and returns true, unless it has to wait.
    fn admit(
        &mut self,
        step: &mut ReconcileStep,
        subject: &CallSubject,
        class: Option<WriteClass>,
    ) -> bool {
        let ReconcileStep { id, turn, now, .. } = *step;
        step.wanted.push(subject.clone());
        let lock = (&*step.tracked.spec.namespace, id);
        let starts = step.work.attempts.allows(subject, now)
            && class.is_none_or(|class| self.limiter.enter(class, lock, turn, now));
        if starts {
            step.work.attempts.begin(subject.clone());
        }
        starts
    }

    /// Starts a call and returns true, unless it has to wait.
    fn start(
        &mut self,
        step: &mut ReconcileStep,
        subject: CallSubject,
        class: Option<WriteClass>,
        call: impl Future<Output = CallResult> + Send + 'static,
    ) -> bool {
        let starts = self.admit(step, &subject, class);
        if starts {
            let (id, inbox, term) = (step.id, step.state.inbox.clone(), self.number);
            self.tasks.spawn(async move {
                inbox.send(Input::Term(term, TermUpdate::Done(id, subject, class, call.await)));
            });
        }
        starts
    }

    fn report(&mut self, step: &mut ReconcileStep, liveness: &Liveness, mut plan: Plan) {
        let ReconcileStep { tracked, now, wall, .. } = *step;
        for (pod, holder) in &plan.waiting {
            self.queue_event(Event::pod_waits(pod, &tracked.spec.name, holder));
        }
        super::history::note_changes(&plan.notes, tracked, &step.state.catalog);
        let failure = tracked.failure(&step.work, liveness);
        if let Some(shard) = &mut step.work.shard {
            shard.failure.clone_from(&failure);
            self.report_to_group(tracked, &mut plan.notes, step.state);
        }
        let LockWork { reporting, record, group, .. } = &mut *step.work;
        let spread = group.as_ref().map(|group| &group.spread);
        let backend = tracked.location.as_ref().map_or("", |location| &location.name);
        plan.notes.drain(..).for_each(|note| reporting.note(note, &tracked.spec, backend));
        let object = tracked.object().filter(|_| tracked.spec.shard().is_none());
        let Some(object) = object else { return reporting.stop_counting() };
        let (events, events_at) = reporting.events_due(&tracked.spec, now);
        events.into_iter().for_each(|event| self.queue_event(event));
        step.wake_at.extend(events_at);

        // Objects that share a key each count their own claims.
        let claims = record.iter().flat_map(|record| &record.claims);
        let own = claims.filter(|c| c.request.detail(detail::LOCK_UID) == Some(&tracked.spec.uid));
        let (holders, waiters) =
            own.fold((0, 0), |(holders, waiters), claim| match claim.holding {
                Some(_) => (holders + 1, waiters),
                None => (holders, waiters + 1),
            });
        let holders = holders + spread.map_or(0, |spread| spread.held());
        reporting.count(object.backend_name(), failure.is_none(), (holders, waiters));

        let is_joining =
            plan.acquired_state == AcquiredState::Unchanged && object.status.conditions.is_empty();
        if failure.is_none() && (is_joining || *liveness == Liveness::Pending) {
            return;
        }
        record.iter().for_each(|record| reporting.count_transitions(record, &plan));
        let report = StatusBuilder {
            object,
            kind: &tracked.spec.kind,
            key: tracked.location.as_ref().map(|location| &location.key),
            record: record.as_deref(),
            plan: &plan,
            spread,
            failure: failure.as_ref(),
            transitions: reporting.transitions,
            wall,
        };
        let status = report.status();
        match reporting.status_due(
            (&object.status, &status),
            (report.kind, &plan.acquired_state),
            now,
        ) {
            Some(StatusDue::Now(class)) => {
                let offer = status.fencing_token.map(|token| (version(object), token));
                let (object, client) = (object.clone(), step.state.catalog.client());
                let write = async move { calls::write_status(&object, status, client).await };
                if self.start(step, CallSubject::Status, Some(class), write) {
                    step.work.offer = offer.or(step.work.offer);
                    step.work.reporting.wrote_status(&tracked.spec.kind, now);
                }
            }
            Some(StatusDue::At(time)) => step.wake_at.push(time),
            None => {}
        }
    }

    /// Records which changes, and what time, should make the lock be planned again.
    fn subscribe(&mut self, step: &mut ReconcileStep) {
        let (id, spec, work) = (step.id, &step.tracked.spec, &mut step.work);
        let namespace = &spec.namespace;
        let mut topics = vec![Topic::lock(namespace, &spec.name), Topic::heartbeats(namespace)];
        topics.extend(step.tracked.location.iter().map(|location| Topic::key(&location.key)));
        topics.extend(work.memory.pods().map(|pod| Topic::pod(&pod.namespace, &pod.name)));
        topics.extend(work.nodes.iter().map(|node| Topic::node(node)));
        // A shard learns of other candidates through its assignment.
        if let (LockKind::Elected(election), None) = (&spec.kind, &work.shard) {
            topics.push(step.state.pods.topic_of(namespace, &election.selector));
        }
        if topics != work.topics {
            self.interested.remove(std::mem::replace(&mut work.topics, topics), &id);
            self.interested.insert(work.topics.iter().copied(), &id);
        }
        self.timers.remove(&(work.wake_at.unwrap_or_default(), id));
        work.wake_at = step.wake_at.iter().copied().min();
        self.timers.extend(work.wake_at.map(|at| (at, id)));
    }
}

impl ReconcileStep<'_> {
    /// Whether a closing lock has left nothing behind that it could still remove.
    fn is_finished(&mut self, liveness: &Liveness) -> bool {
        let Self { tracked, work, now, .. } = self;
        if tracked.object().is_some() || *liveness == Liveness::Pending {
            return false;
        }
        let is_lapsed = *liveness == Liveness::Lapsed;
        work.lapsed_since = work.lapsed_since.or(Some(*now)).filter(|_| is_lapsed);
        let gives_up_at = work.lapsed_since.map(|since| since + LONGEST_LAPSE);
        self.wake_at.extend(gives_up_at.filter(|at| *now < *at));
        let is_unmarked = !self.wanted.iter().any(|subject| matches!(subject, CallSubject::Pod(_)));
        let is_idle = !work.memory.has_claims() && work.attempts.is_empty();
        is_unmarked && (is_idle || gives_up_at.is_some_and(|at| at <= *now))
    }
}

impl Term {
    pub(super) fn send_pod_writes(&mut self, state: &ClusterState, now: Instant) {
        for batch in self.pod_writes.take_unsent(now) {
            self.send_batch(batch, state);
        }
    }

    pub(super) fn send_batch(&mut self, batch: MarkBatch, state: &ClusterState) {
        let (catalog, inbox, term) = (state.catalog.clone(), state.inbox.clone(), self.number);
        let MarkBatch { pod, markings, callers } = batch;
        self.tasks.spawn(async move {
            let outcomes = calls::mark(&pod, &markings, &catalog).await;
            for ((id, class), outcome) in callers.into_iter().zip(outcomes) {
                let subject = CallSubject::Pod(pod.id.uid.clone());
                inbox.send(Input::Term(term, TermUpdate::Done(id, subject, class, outcome)));
            }
            inbox.send(Input::Term(term, TermUpdate::PodWriteEnded(pod)));
        });
    }
}
