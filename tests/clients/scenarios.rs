//! What every client must do, wherever it takes its locks.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::driver::{Answer, Driver, Language};
use crate::site::{Access, Lock, PATIENCE, Site};
use crate::support::{Process, Proxy, Store};

const LONG_LEASE: Duration = Duration::from_secs(15);
/// For the scenarios that wait for a lease to end.
const SHORT_LEASE: Duration = Duration::from_secs(3);
const TRY: &str = "timeout=0";
const NOT_ACQUIRED_STATUS: i32 = 75;

macro_rules! on_backends {
    ($module:ident, $language:expr, $($test:ident: $store:ident),*) => {
        mod $module {
            use super::*;

            #[tokio::test]
            async fn through_the_operator() {
                run_all($language, Site::through_operator().await).await;
            }

            $(#[tokio::test]
            async fn $test() {
                run_all($language, Site::on_backend(Store::$store).await).await;
            })*
        }
    };
}

on_backends!(go, Language::Go,);
on_backends!(python, Language::Python,
    on_kubernetes: Kubernetes, on_postgres: Postgres, on_mysql: MySql, on_redis: Redis, on_zookeeper: ZooKeeper);
on_backends!(java, Language::Java,
    on_kubernetes: Kubernetes, on_postgres: Postgres, on_mysql: MySql, on_redis: Redis, on_zookeeper: ZooKeeper);

/// The scenarios share their drivers, which cost more to start than most scenarios do to run.
async fn run_all(language: Language, site: Site) {
    let start = async |name| User::start(name, language, &site).await;
    let (mut ann, mut bob) = (start("ann").await, start("bob").await);
    let (site, ann, bob) = (&site, &mut ann, &mut bob);
    let (abandoned, _holder) = abandon_a_lock(site).await;
    holders_take_turns_with_rising_tokens(site, ann, bob).await;
    a_wait_ends_at_its_time_out_and_leaves_the_queue(site, ann, bob).await;
    tags_are_independent_locks(site, ann, bob).await;
    shared_holders_exclude_only_an_exclusive_one(site, ann, bob).await;
    a_semaphore_admits_its_permits(site, ann, bob).await;
    bad_input_is_named(site, ann).await;
    a_revoked_holder_is_told(site, ann, bob).await;
    a_frozen_holder_knows_at_once_and_frees_nothing(site, ann, bob).await;
    renewals_keep_a_lock_until_the_holder_is_cut_off(site, ann, bob).await;
    one_try_replaces_a_holder_that_died_long_ago(&abandoned, bob).await;
}

async fn holders_take_turns_with_rising_tokens(site: &Site, ann: &mut User, bob: &mut User) {
    let lock = site.lock(LONG_LEASE, 1).await;
    let first = ann.acquire(&lock, &[]).await.token();
    assert!(ann.holds().await);
    let message = bob.acquire(&lock, &[TRY]).await.expect_error("not-acquired");
    assert!(message.contains("ann"), "{message}");
    assert_eq!(site.dlock(&["run", "-n", &lock.name, "true"]).await, Some(NOT_ACQUIRED_STATUS));

    bob.begin_to_acquire(&lock, &[]).await;
    bob.stays_silent_for(Duration::from_millis(300)).await;
    ann.release().await;
    let second = bob.answer().await.token();
    assert!(0 < first && first < second && second < 1 << 53, "{first}, then {second}");
    bob.release().await;
}

async fn a_wait_ends_at_its_time_out_and_leaves_the_queue(
    site: &Site,
    ann: &mut User,
    bob: &mut User,
) {
    let lock = site.lock(LONG_LEASE, 1).await;
    ann.acquire(&lock, &[]).await.token();
    let asked = Instant::now();
    let message = bob.acquire(&lock, &["timeout=1000"]).await.expect_error("not-acquired");
    assert!(asked.elapsed() >= Duration::from_secs(1) && message.contains("ann"), "{message}");
    ann.release().await;
    ann.acquire(&lock, &["timeout=5000"]).await.token();
    ann.release().await;
}

async fn tags_are_independent_locks(site: &Site, ann: &mut User, bob: &mut User) {
    let (lock, tag) = (site.lock(LONG_LEASE, 1).await, "Zoë + 1=2/%41&?#");
    let tagged = format!("tag={tag}");
    ann.acquire(&lock, &[&tagged]).await.token();
    for other in [&[TRY][..], &[TRY, "tag=other"]] {
        bob.acquire(&lock, other).await.token();
        bob.release().await;
    }
    bob.acquire(&lock, &[TRY, &tagged]).await.expect_error("not-acquired");
    let status = site.dlock(&["run", "-n", "--tag", tag, &lock.name, "true"]).await;
    assert_eq!(status, Some(NOT_ACQUIRED_STATUS));
    ann.release().await;
}

async fn shared_holders_exclude_only_an_exclusive_one(site: &Site, ann: &mut User, bob: &mut User) {
    let lock = site.lock(LONG_LEASE, 1).await;
    ann.acquire(&lock, &["shared"]).await.token();
    bob.acquire(&lock, &["shared", TRY]).await.token();
    assert!(ann.holds().await && bob.holds().await);
    ann.release().await;
    ann.acquire(&lock, &[TRY]).await.expect_error("not-acquired");
    bob.release().await;
    ann.acquire(&lock, &[TRY]).await.token();
    bob.acquire(&lock, &["shared", TRY]).await.expect_error("not-acquired");
    ann.release().await;
}

async fn a_semaphore_admits_its_permits(site: &Site, ann: &mut User, bob: &mut User) {
    let lock = site.lock(LONG_LEASE, 2).await;
    ann.acquire(&lock, &[]).await.token();
    bob.acquire(&lock, &[TRY]).await.token();
    let third = ["run", "-n", "--permits", "2", &lock.name, "true"];
    assert_eq!(site.dlock(&third).await, Some(NOT_ACQUIRED_STATUS));
    ann.release().await;
    assert_eq!(site.dlock(&third).await, Some(0));
    bob.release().await;
}

async fn bad_input_is_named(site: &Site, ann: &mut User) {
    let (lock, long_tag) = (site.lock(LONG_LEASE, 1).await, format!("tag={}", "x".repeat(300)));
    let message = ann.acquire(&lock, &[&long_tag]).await.expect_error("invalid");
    assert!(message.contains("tag"), "{message}");
    ann.ask(&["acquire", ""]).await.expect_error("invalid");
    if site.is_through_operator() {
        let message = ann.ask(&["acquire", "missing"]).await.expect_error("refused");
        assert!(message.contains("missing"), "{message}");
    }
}

async fn a_revoked_holder_is_told(site: &Site, ann: &mut User, bob: &mut User) {
    let lock = site.lock(SHORT_LEASE, 1).await;
    let first = ann.acquire(&lock, &[]).await.token();
    let revoke = ["revoke", &lock.name, "--holder", "ann", "--reason", "it is stuck"];
    assert_eq!(site.dlock(&revoke).await, Some(0));
    let message = ann.ask(&["await-loss"]).await.expect_error("revoked");
    assert!(message.contains("it is stuck") && !ann.holds().await, "{message}");
    ann.release_lost().await;
    assert!(bob.acquire(&lock, &[]).await.token() > first);
    bob.release().await;
}

async fn a_frozen_holder_knows_at_once_and_frees_nothing(
    site: &Site,
    ann: &mut User,
    bob: &mut User,
) {
    let lock = site.lock(SHORT_LEASE, 1).await;
    let first = ann.acquire(&lock, &[]).await.token();
    ann.driver.process.freeze();
    assert!(bob.acquire(&lock, &[]).await.token() > first);
    ann.driver.send(&["check"]).await;
    ann.driver.process.thaw();
    assert_eq!(ann.answer().await, Answer::No);
    ann.ask(&["await-loss"]).await.expect_error("lost");
    ann.release_lost().await;
    ann.acquire(&lock, &[TRY]).await.expect_error("not-acquired");
    assert!(bob.holds().await);
    bob.release().await;
}

async fn renewals_keep_a_lock_until_the_holder_is_cut_off(
    site: &Site,
    ann: &mut User,
    bob: &mut User,
) {
    let lock = site.lock(SHORT_LEASE, 1).await;
    let before: Vec<_> = ann.access.paths.iter().map(Proxy::round_trips).collect();
    let first = ann.acquire(&lock, &[]).await.token();
    bob.begin_to_acquire(&lock, &[]).await;
    if site.is_through_operator() {
        // The replica that it uses hangs, so it must find the other.
        let mut paths = ann.access.paths.iter().zip(before);
        let (used, _) = paths.find(|(path, before)| path.round_trips() > *before).unwrap();
        used.black_hole();
    }
    bob.stays_silent_for(SHORT_LEASE * 4 / 3).await;
    assert!(ann.holds().await);

    ann.access.paths.iter().for_each(Proxy::black_hole);
    assert!(bob.answer().await.token() > first);
    assert!(!ann.holds().await);
    ann.ask(&["await-loss"]).await.expect_error("lost");
    ann.access.paths.iter().for_each(Proxy::heal);
    ann.release_lost().await;
    bob.release().await;

    ann.access.paths.iter().for_each(Proxy::cut);
    ann.acquire(&lock, &["timeout=200"]).await.expect_error("unreachable");
    // A wait without a limit lasts through the outage.
    ann.begin_to_acquire(&lock, &[]).await;
    ann.stays_silent_for(Duration::from_millis(300)).await;
    ann.access.paths.iter().for_each(Proxy::heal);
    ann.answer().await.token();
    ann.release().await;
}

/// Gives a lock whose holder has stopped renewing, and which nobody watches.
async fn abandon_a_lock(site: &Site) -> (Lock, Process) {
    let (lock, lease) = (site.lock(SHORT_LEASE, 1).await, format!("{}s", SHORT_LEASE.as_secs()));
    let run = ["run", "--lease", &lease, &lock.name, "sh", "-c", "echo at work; sleep 600"];
    let holder = site.spawn_dlock(&run);
    holder.wait_for_output("at work", PATIENCE).await;
    holder.freeze_tree();
    (lock, holder)
}

async fn one_try_replaces_a_holder_that_died_long_ago(abandoned: &Lock, bob: &mut User) {
    bob.acquire(abandoned, &[TRY]).await.token();
    bob.release().await;
}

/// A driver that is connected, with a holder's name and paths of its own.
struct User {
    name: &'static str,
    driver: Driver,
    access: Access,
}

impl User {
    async fn start(name: &'static str, language: Language, site: &Site) -> Self {
        let access = site.access().await;
        let (driver, url) =
            (Driver::spawn(name, access.command(&language.driver())), access.url.clone());
        let mut user = Self { name, driver, access };
        let connect: Vec<_> = ["connect"].into_iter().chain(url.as_deref()).collect();
        assert_eq!(user.ask(&connect).await, Answer::Ok);
        user
    }

    async fn answer(&mut self) -> Answer {
        let answer = timeout(PATIENCE, self.driver.next_answer()).await;
        answer.expect("the driver did not answer").expect("the driver ended")
    }

    async fn ask(&mut self, fields: &[&str]) -> Answer {
        self.driver.send(fields).await;
        self.answer().await
    }

    async fn stays_silent_for(&mut self, duration: Duration) {
        let answer = timeout(duration, self.driver.next_answer()).await;
        assert!(answer.is_err(), "{} should still wait, but answered {answer:?}", self.name);
    }

    async fn begin_to_acquire(&mut self, lock: &Lock, options: &[&str]) {
        let holder = format!("holder={}", self.name);
        let mut fields = [&["acquire", &lock.name, &holder], options].concat();
        fields.extend(lock.options.iter().map(String::as_str));
        self.driver.send(&fields).await;
    }

    async fn acquire(&mut self, lock: &Lock, options: &[&str]) -> Answer {
        self.begin_to_acquire(lock, options).await;
        self.answer().await
    }

    async fn holds(&mut self) -> bool {
        let answer = self.ask(&["check"]).await;
        assert!(matches!(answer, Answer::Yes | Answer::No), "{answer:?}");
        answer == Answer::Yes
    }

    async fn release(&mut self) {
        assert_eq!(self.ask(&["release"]).await, Answer::Ok);
    }

    async fn release_lost(&mut self) {
        let answer = self.ask(&["release"]).await;
        assert!(matches!(answer.error_kind(), None | Some("lost" | "revoked")), "{answer:?}");
    }
}
