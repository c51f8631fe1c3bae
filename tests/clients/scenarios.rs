//! What every client must do, wherever it takes its locks.

use std::time::{Duration, Instant};

use crate::driver::{Answer, Language};
use crate::site::{Lock, PATIENCE, Site};
use crate::support::{Process, Proxy, Store};
use crate::user::{TRY, User};

const LONG_LEASE: Duration = Duration::from_secs(15);
/// For the scenarios that wait for a lease to end.
const SHORT_LEASE: Duration = Duration::from_secs(3);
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
    holders_have_different_slots_and_a_free_one_is_used_again(site, ann, bob).await;
    several_locks_are_held_all_or_none(site, ann, bob).await;
    losing_one_of_several_locks_loses_the_guard(site, ann, bob).await;
    if !site.is_through_operator() {
        a_higher_priority_preempts_after_its_wait(site, ann, bob).await;
    }
    if language != Language::Go {
        shards_are_split_and_move_even_if_their_guards_are_forgotten(site, ann, bob).await;
    }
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

async fn holders_have_different_slots_and_a_free_one_is_used_again(
    site: &Site,
    ann: &mut User,
    bob: &mut User,
) {
    let lock = site.lock(LONG_LEASE, 2).await;
    let first = ann.acquire(&lock, &[]).await.token();
    bob.acquire(&lock, &[]).await.token();
    assert_eq!([ann.numbers("slot").await, bob.numbers("slot").await], [[0], [1]]);
    ann.release().await;
    assert!(ann.acquire(&lock, &[]).await.token() > first);
    assert_eq!([ann.numbers("slot").await, bob.numbers("slot").await], [[0], [1]]);
    ann.release().await;
    bob.release().await;
}

async fn several_locks_are_held_all_or_none(site: &Site, ann: &mut User, bob: &mut User) {
    let (one, other) = (site.lock(LONG_LEASE, 1).await, site.lock(LONG_LEASE, 1).await);
    for (taken, free) in [(&one, &other), (&other, &one)] {
        bob.acquire(taken, &[]).await.token();
        for limit in [TRY, "timeout=1000"] {
            let answer = ann.acquire_all(&[(&one, &[limit]), (&other, &[])]).await;
            let message = answer.expect_error("not-acquired");
            assert!(message.contains("bob"), "{message}");
            assert_eq!(site.dlock(&["run", "-n", &free.name, "true"]).await, Some(0));
        }
        bob.release().await;
    }

    // The tags are named against the order in which they are taken, and one is named twice.
    let tags: [&[&str]; 3] = [&["tag=b"], &["tag=b"], &["tag=a"]];
    let first = ann.acquire_all(&tags.map(|tag| (&one, tag))).await.token();
    let tokens = ann.numbers("tokens").await;
    assert_eq!((tokens.len(), tokens[0], tokens[1]), (3, first, first));
    for (tag, token) in [("b", tokens[1]), ("a", tokens[2])] {
        assert_eq!(site.holders_tokens(&one, tag).await, [token]);
    }
    ann.release().await;
    bob.acquire_all(&[(&one, &["tag=a", TRY]), (&one, &["tag=b"])]).await.token();
    bob.release().await;
}

async fn losing_one_of_several_locks_loses_the_guard(site: &Site, ann: &mut User, bob: &mut User) {
    let (kept, revoked) = (site.lock(LONG_LEASE, 1).await, site.lock(SHORT_LEASE, 1).await);
    ann.acquire_all(&[(&kept, &[]), (&revoked, &[])]).await.token();
    assert_eq!(site.dlock(&["revoke", &revoked.name, "--holder", "ann"]).await, Some(0));
    let message = ann.ask(&["await-loss"]).await.expect_error("revoked");
    assert!(message.contains(&revoked.name) && !ann.holds().await, "{message}");
    // The work may not have stopped yet, so the other lock stays taken until the release.
    bob.acquire(&kept, &[TRY]).await.expect_error("not-acquired");
    ann.release_lost().await;
    bob.acquire(&kept, &["timeout=5000"]).await.token();
    bob.release().await;
}

async fn a_higher_priority_preempts_after_its_wait(site: &Site, ann: &mut User, bob: &mut User) {
    let lock = site.lock(SHORT_LEASE, 1).await;
    let first = ann.acquire(&lock, &[]).await.token();
    let asked = Instant::now();
    bob.begin_to_acquire(&lock, &["priority=1", "preempt-after=2000"]).await;
    ann.ask(&["await-loss"]).await.expect_error("revoked");
    assert!(asked.elapsed() >= Duration::from_secs(2));
    ann.release_lost().await;
    assert!(bob.answer().await.token() > first);
    bob.release().await;
}

async fn shards_are_split_and_move_even_if_their_guards_are_forgotten(
    site: &Site,
    ann: &mut User,
    bob: &mut User,
) {
    let (lock, lease) = (site.lock(SHORT_LEASE, 1).await, SHORT_LEASE.as_millis().to_string());
    let join = ["join", &lock.name, "2", &lease];
    let mut tokens = [0; 2];
    let mut next_shard = async |user: &mut User| {
        let [shard, token] = user.numbers("next-shard").await[..] else { panic!("two numbers") };
        assert!(token > std::mem::replace(&mut tokens[shard as usize], token));
        shard
    };
    assert_eq!(ann.ask(&join).await, Answer::Ok);
    assert_ne!(next_shard(ann).await, next_shard(ann).await);
    assert_eq!(bob.ask(&join).await, Answer::Ok);
    let moved = next_shard(bob).await;
    assert_eq!(ann.ask(&["leave"]).await, Answer::Ok);
    assert_ne!(next_shard(bob).await, moved);
    assert_eq!(bob.ask(&["leave"]).await, Answer::Ok);
}

async fn bad_input_is_named(site: &Site, ann: &mut User) {
    let (lock, long_tag) = (site.lock(LONG_LEASE, 1).await, format!("tag={}", "x".repeat(300)));
    let message = ann.acquire(&lock, &[&long_tag]).await.expect_error("invalid");
    assert!(message.contains("tag"), "{message}");
    ann.ask(&["acquire", ""]).await.expect_error("invalid");
    let tags: Vec<_> = (0..33).map(|tag| format!("tag={tag}")).collect();
    let options: Vec<_> = tags.iter().map(|tag| [tag.as_str()]).collect();
    let too_many: Vec<_> = options.iter().map(|options| (&lock, &options[..])).collect();
    let message = ann.acquire_all(&too_many).await.expect_error("invalid");
    assert!(message.contains("at most 32"), "{message}");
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
