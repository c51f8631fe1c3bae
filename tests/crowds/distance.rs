//! Clients 40 and 150 ms from the backend, beside near ones that cycle flat out.

use std::sync::Arc;
use std::time::Duration;

use dlock::client::Lock;
use dlock::lock::{Key, Request};
use dlock::store::Wait;
use dlock::{DEFAULT_LEASE, Error, Guard, Progress};
use futures::future::join_all;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::site::{PATIENCE, Site, outlast};
use crate::support::{Direction, eventually, unique};

const FAR: Duration = Duration::from_millis(150);
const DISTANCES: [Duration; 2] = [Duration::from_millis(40), FAR];
/// Shorter than the default, which gives a far holder fewer tries and keeps the test short.
const LEASE: Duration = Duration::from_secs(8);
const JOINS: usize = 5;

/// Near callers that claim one lock over and over, until they are dropped.
struct Cyclers {
    /// How many claims they have made and ended.
    cycles: watch::Sender<u64>,
    tasks: JoinSet<()>,
}

impl Cyclers {
    /// Each waits for the lock for at most `limit`, and releases it at once.
    async fn start(
        site: &Site,
        name: &str,
        count: usize,
        mode: fn(Lock) -> Lock,
        limit: Duration,
    ) -> Self {
        let mut cyclers = Self { cycles: watch::Sender::new(0), tasks: JoinSet::new() };
        for _ in 0..count {
            let (client, name) = (site.client(site.near().await), name.to_owned());
            let cycles = cyclers.cycles.clone();
            cyclers.tasks.spawn(async move {
                loop {
                    match mode(client.lock(&name).lease(LEASE)).acquire_within(limit).await {
                        Ok(guard) => drop(guard.release().await),
                        Err(Error::NotAcquired(_)) => {}
                        Err(Error::Unreachable(_)) => continue,
                        Err(error) => panic!("a near caller failed: {error}"),
                    }
                    cycles.send_modify(|cycles| *cycles += 1);
                }
            });
        }
        cyclers.expect_cycles().await;
        cyclers
    }

    /// A far client that is left in peace proves nothing.
    async fn expect_cycles(&mut self) {
        let mut cycles = self.cycles.subscribe();
        let enough = *cycles.borrow() + 4;
        let cycling = timeout(PATIENCE, cycles.wait_for(|&cycles| cycles >= enough)).await.is_ok();
        let ended = self.tasks.try_join_next();
        assert!(cycling && ended.is_none(), "the near callers stopped: {ended:?}");
    }
}

pub async fn far_holders_outlast_near_callers_that_keep_giving_up(site: Site) {
    let hold = async |distance: Duration| {
        let (name, (backend, _proxy)) = (unique("held"), site.far(distance).await);
        let lock = site.client(backend).lock(&name).holder(&format!("{distance:?} away"));
        let guard = lock.lease(LEASE).acquire().await.unwrap();
        let mut near =
            Cyclers::start(&site, &name, 1, |lock| lock, Duration::from_millis(100)).await;
        outlast(&guard, LEASE).await;
        near.expect_cycles().await;
        guard.release().await.unwrap();
    };
    join_all(DISTANCES.map(hold)).await;
}

/// Near waiters, whom near callers with a higher priority send to the back over and over.
async fn keep_reordering(site: &Site, name: &str) -> (Cyclers, JoinSet<dlock::Result<Guard>>) {
    let mut waiters = JoinSet::new();
    for _ in 0..4 {
        waiters.spawn(site.client(site.near().await).lock(name).lease(LEASE).acquire());
    }
    let urgent = |lock: Lock| lock.priority(5);
    (Cyclers::start(site, name, 2, urgent, Duration::from_millis(100)).await, waiters)
}

pub async fn a_far_holder_outlasts_a_lost_answer_while_the_queue_is_reordered(site: Site) {
    const LOCK: &str = "reordered";
    let (backend, proxy) = site.far(FAR).await;
    let guard = site.client(backend).lock(LOCK).acquire().await.unwrap();
    let granted = Instant::now();
    // The first renewal lands unanswered, so the next must read the entry before it can write.
    let lose_answer = async {
        sleep_until(granted + DEFAULT_LEASE / 3 - Duration::from_secs(1)).await;
        proxy.black_hole_one_way(Direction::ToClient);
        sleep(Duration::from_secs(2)).await;
        proxy.disconnect();
        proxy.heal();
    };
    let ((mut near, _waiters), (), ()) =
        tokio::join!(keep_reordering(&site, LOCK), lose_answer, outlast(&guard, DEFAULT_LEASE));
    near.expect_cycles().await;
}

pub async fn a_far_waiter_takes_its_turn_while_the_queue_behind_it_is_reordered(site: Site) {
    const LOCK: &str = "reordered";
    let holder = site.client(site.near().await).lock(LOCK).acquire().await.unwrap();
    let ((backend, _proxy), joined) = (site.far(FAR).await, Arc::new(Notify::new()));
    let lock = site.client(backend).lock(LOCK).priority(9).on_progress({
        let joined = joined.clone();
        move |progress| {
            if let Progress::Waiting(_) = progress {
                joined.notify_one();
            }
        }
    });
    let far = tokio::spawn(lock.acquire_within(PATIENCE));
    joined.notified().await;
    let (mut near, _waiters) = keep_reordering(&site, LOCK).await;
    // The far waiter renews once meanwhile, and so learns that the order needs a check.
    sleep(DEFAULT_LEASE / 3).await;
    holder.release().await.unwrap();
    let _guard = far.await.unwrap().unwrap();
    near.expect_cycles().await;
}

pub async fn a_far_waiter_that_keeps_being_passed_is_told_that_the_lock_is_busy(site: Site) {
    const LOCK: &str = "reordered";
    let _holder = site.client(site.near().await).lock(LOCK).acquire().await.unwrap();
    let (backend, _proxy) = site.far(FAR).await;
    let client = site.client(backend);
    // On a busy machine an answer can be late for other reasons, so the waiter may try again.
    let wait = async || match client.lock(LOCK).acquire_within(Duration::from_secs(8)).await {
        Err(Error::NotAcquired(_)) => Ok(()),
        other => Err(format!("{other:?}")),
    };
    tokio::join!(keep_reordering(&site, LOCK), eventually("a busy lock", PATIENCE, wait));
}

pub async fn far_readers_outlast_near_readers_that_come_and_go(site: Site) {
    const LOCK: &str = "read";
    let mut near = Cyclers::start(&site, LOCK, 2, Lock::shared, PATIENCE).await;
    let read = async |distance: Duration| {
        let (backend, _proxy) = site.far(distance).await;
        let lock = site.client(backend).lock(LOCK).holder(&format!("{distance:?} away"));
        let guard = lock.lease(LEASE).shared().acquire_within(PATIENCE).await.unwrap();
        outlast(&guard, LEASE).await;
        guard.release().await.unwrap();
    };
    join_all(DISTANCES.map(read)).await;
    near.expect_cycles().await;
}

pub async fn a_far_caller_joins_within_three_round_trips(site: Site) {
    const LOCK: &str = "wanted";
    let mut near = Cyclers::start(&site, LOCK, 2, |lock| lock, PATIENCE).await;
    let (far, proxy) = site.far(FAR).await;
    let key = Key::new(Some(&site.namespace), LOCK, None).unwrap();
    let join_and_leave = async || {
        let request = Arc::new(Request::new(&unique("far"), "far", LEASE));
        let before = proxy.round_trips();
        let joined = far.claim(&key, &request, Wait::ThenStay(Duration::ZERO)).await;
        let round_trips = proxy.round_trips() - before;
        let leave = async || far.release(&key, &request.ticket, None).await;
        eventually("the far caller to leave", PATIENCE, leave).await;
        joined.map(|_| round_trips)
    };
    eventually("the far caller to connect", PATIENCE, join_and_leave).await;

    let mut joins = Vec::new();
    for _ in 0..JOINS {
        near.expect_cycles().await;
        // What is left of its last claim's traffic must not count.
        sleep(FAR * 3).await;
        joins.push(join_and_leave().await);
    }
    // The proxy also counts a ping, or a new connection after a busy machine timed a try out.
    let prompt = joins.iter().filter(|join| matches!(join, Ok(1..=3))).count();
    assert!(prompt >= JOINS - 1, "the joins took these round trips: {joins:?}");
}
