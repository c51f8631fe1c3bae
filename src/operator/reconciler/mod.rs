//! The loop that owns every lock's state.
//!
//! It never waits for a backend or the API server: calls run in tasks, and come back as inputs.
//! So an idle lock costs no task, and a slow one delays no other.

mod attempts;
mod calls;
mod cluster_state;
mod conflicts;
mod heartbeats;
mod history;
mod inbox;
mod location;
mod node_leases;
mod pod_writes;
mod reporting;
mod shards;
mod step;
mod sweep;
mod term;
mod tracked_lock;
mod write_limiter;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, Stream, StreamExt, stream};
use kube::runtime::watcher::{self, Event};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::cluster_state::ClusterState;
use self::inbox::{Inbox, Input, TermUpdate};
use self::term::Term;
use super::leadership::Leadership;
use super::measures;
use super::pods::WirePod;
use super::topics::Topic;
use crate::Guard;
use crate::catalog::Catalog;
use crate::lock::{Instant, Result};

/// How many inputs are taken before the locks that they concern are planned.
const BATCH: usize = 512;
const POD_PAGE: u32 = 250;
/// A watch whose server hangs is noticed only when it should have timed out, so this is short.
const WATCH_SECONDS: u32 = 60;
const WATCH_RETRY: Duration = Duration::from_millis(500);
const HOUSEKEEPING: Duration = Duration::from_secs(10);
const BACKEND_CHECK: Duration = Duration::from_millis(200);
const LONGEST_RESIGNATION: Duration = Duration::from_secs(2);

struct Reconciler {
    state: ClusterState,
    /// The term comes first so that it is dropped first. Its calls then stop before the guard lets
    /// another replica take over.
    leading: Option<(Term, Guard)>,
    terms: u64,
    has_listed_pods: bool,
}

/// Renews the heartbeats of every lock, and reconciles whenever this replica is elected to.
pub async fn run(catalog: Arc<Catalog>, shutdown: CancellationToken) -> anyhow::Result<()> {
    let host = catalog.host().clone();
    let (inbox, mut received) = mpsc::unbounded_channel();
    let reports = stream::poll_fn(move |context| received.poll_recv(context));
    let (locks, others) =
        (catalog.changes().map(Input::Lock), stream::select(reports, watch_pods(&catalog)));
    // Changes to locks are taken first, so that all locks that share a key are known before any of
    // them learns of its grant.
    let inputs = stream::select_with_strategy(locks, others, |(): &mut ()| stream::PollNext::Left);
    let mut inputs = pin!(inputs.ready_chunks(BATCH));
    let state = ClusterState::new(catalog.clone(), Inbox(inbox));
    let mut reconciler = Reconciler { state, leading: None, terms: 0, has_listed_pods: false };
    let leadership = Leadership::follow(&catalog)?;
    let mut campaign: Option<BoxFuture<Result<Guard>>> = None;
    let [mut housekeeping, mut backend_check] = [HOUSEKEEPING, BACKEND_CHECK].map(|period| {
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        ticks
    });
    measures::LEADER.set(0);
    loop {
        let wake_at = reconciler.reconcile(host.now());
        if reconciler.leading.is_none() && reconciler.has_listed_pods && campaign.is_none() {
            // Check the backends first, or a replica that has just started would tell the election
            // that it can use backends that it has yet to reach.
            reconciler.check_backends(&leadership, host.now());
            campaign = Some(leadership.win().boxed());
        }
        let lost = reconciler.leading.as_ref().map(|(_, guard)| guard.lost());
        // Inputs are polled after the branches above them, so that a flood of inputs cannot starve
        // those.
        tokio::select! {
            biased;
            () = shutdown.cancelled() => break,
            Some(guard) = OptionFuture::from(campaign.as_mut()) => {
                campaign = None;
                reconciler.begin_term(guard?, host.now());
            }
            Some(_) = OptionFuture::from(lost) => {}
            _ = housekeeping.tick() => reconciler.housekeeping(host.now()),
            _ = backend_check.tick() => reconciler.check_backends(&leadership, host.now()),
            Some(batch) = inputs.next() => {
                batch.into_iter().for_each(|input| reconciler.take(input, host.now()));
            }
            Some(()) = OptionFuture::from(wake_at.map(|at| host.sleep_until(at))) => {}
        }
    }
    if let Some(guard) = reconciler.end_term() {
        // If the release fails, the next reconciler waits for the lease to run out instead.
        let _ = tokio::time::timeout(LONGEST_RESIGNATION, guard.release()).await;
    }
    Ok(())
}

fn watch_pods(catalog: &Catalog) -> impl Stream<Item = Input> + use<> {
    let config = watcher::Config::default().page_size(POD_PAGE).timeout(WATCH_SECONDS);
    watcher::watcher(catalog.served::<WirePod>(), config).filter_map(|event| async {
        if let Err(error) = &event {
            tracing::warn!(
                kind = "Pod",
                error = error as &dyn std::error::Error,
                "cannot watch; will try again"
            );
            tokio::time::sleep(WATCH_RETRY).await;
        }
        event.ok().map(|event| Input::Pod(event.into()))
    })
}

impl Reconciler {
    fn begin_term(&mut self, guard: Guard, now: Instant) {
        tracing::info!("this replica now reconciles");
        measures::LEADER.set(1);
        self.terms += 1;
        let mut term = Term::begin(self.terms, &mut self.state, now);
        let catalog = self.state.catalog.clone();
        term.tasks.spawn(async move { catalog.report_backends().await });
        self.leading = Some((term, guard));
    }

    fn end_term(&mut self) -> Option<Guard> {
        let (_, guard) = self.leading.take()?;
        tracing::info!("this replica no longer reconciles");
        measures::LEADER.set(0);
        self.state.tracked_locks.retain(|_, tracked| tracked.object().is_some());
        Some(guard)
    }

    /// Plans the locks if this replica still leads, and returns when to do so again.
    ///
    /// Leadership is checked after the facts were read and before they are acted on. So the
    /// versions on which our writes are conditional are older than anything that a successor
    /// writes, and a late write of ours cannot overwrite the successor's.
    fn reconcile(&mut self, now: Instant) -> Option<Instant> {
        let (term, guard) = self.leading.as_mut()?;
        if guard.is_held() {
            return term.reconcile(&mut self.state, now);
        }
        self.end_term();
        None
    }

    fn take(&mut self, input: Input, now: Instant) {
        let (state, term) = (&mut self.state, self.leading.as_mut().map(|(term, _)| term));
        match (input, term) {
            (Input::Lock(name), Some(term)) => {
                term.lock_changed(&state.sync(&name), state, now);
                // Closing locks with this name also depend on the object's status, so wake them
                // too.
                term.wake(Topic::lock(&name.namespace, &name.name));
            }
            (Input::Lock(name), None) => {
                for id in state.sync(&name).into_iter().filter_map(|synced| synced.closed) {
                    state.tracked_locks.remove(&id);
                }
            }
            (Input::Pod(event), mut term) => {
                let changes = match *event {
                    Event::Apply(pod) | Event::InitApply(pod) => {
                        vec![state.pods.apply(pod.compact(now), now)]
                    }
                    Event::Delete(pod) => {
                        let pod = pod.compact(now);
                        vec![state.pods.remove(&pod.id.clone(), Some(pod), now)]
                    }
                    Event::Init => return state.pods.begin_listing(),
                    Event::InitDone => {
                        self.has_listed_pods = true;
                        state.pods.end_listing(now)
                    }
                };
                for change in &changes {
                    let mut leaving = state.catalog.leaving_pods.write();
                    change.old.iter().for_each(|old| drop(leaving.remove(&old.id.uid)));
                    let new =
                        change.new.iter().filter(|pod| pod.is_injected && pod.grace_end.is_some());
                    leaving.extend(
                        new.filter_map(|pod| Some((pod.id.uid.clone(), pod.claims_lock.clone()?))),
                    );
                    drop(leaving);
                    term.iter_mut().for_each(|term| term.pod_changed(change, state, now));
                }
            }
            (Input::Wake(topic), Some(term)) => term.wake(topic),
            (Input::Orphan(orphan, cause), Some(term)) => {
                term.found_orphan(orphan.0, orphan.1, cause, state, now);
            }
            (Input::Term(number, update), Some(term)) if number == term.number => {
                if let TermUpdate::Record(id, Ok(record)) = &update {
                    term.note_holders(*id, record, state);
                }
                term.handle_update(update, state, now);
            }
            _ => {}
        }
    }

    fn check_backends(&mut self, leadership: &Leadership, now: Instant) {
        let failing =
            self.state.tracked_locks.values().filter_map(|tracked| tracked.failing_backend(now));
        let guard = self.leading.as_ref().map(|(_, guard)| guard);
        if leadership.report(failing.map(Into::into).collect(), guard) {
            tracing::warn!("giving way to a standby that can use more of the backends");
            self.end_term();
        }
    }

    fn housekeeping(&mut self, now: Instant) {
        self.state.pods.forget_departed(now);
        self.state.heartbeats.forget_unused();
        if let Some((term, _)) = &mut self.leading {
            term.nodes.forget_unfollowed(now);
            term.sweep_backends(&self.state);
        }
    }
}
