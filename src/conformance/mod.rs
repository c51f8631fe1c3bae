//! The tests that every store passes. [`conformance_tests!`](crate::conformance_tests) declares
//! them.

#[doc(hidden)]
pub mod damage;
#[doc(hidden)]
pub mod entries;
mod fixture;
#[doc(hidden)]
pub mod heartbeats;
#[doc(hidden)]
pub mod holding;
#[doc(hidden)]
pub mod keys;
mod raw;
#[doc(hidden)]
pub mod waiting;

use std::time::Duration;

pub use self::fixture::Fixture;

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Declares one `#[test]` for each case of the conformance suite.
///
/// The argument is an expression that gives a [`Fixture`](crate::conformance::Fixture). Each test
/// evaluates it inside a Tokio runtime of its own, so it may use `.await`.
#[macro_export]
macro_rules! conformance_tests {
    (@cases $fixture:expr; $($module:ident: $($case:ident),+;)+) => {$($(
        #[test]
        fn $case() {
            $crate::conformance::run(async { $fixture }, $crate::conformance::$module::$case);
        }
    )+)+};
    ($fixture:expr) => {
        $crate::conformance_tests! { @cases $fixture;
            entries:
                each_write_gives_a_new_version_and_a_write_to_an_old_one_misses;
            holding:
                contenders_never_overlap_and_tokens_rise,
                a_repeated_join_is_one_claim_and_a_late_release_spares_the_next,
                only_the_owner_renews_or_releases_and_from_any_process,
                a_silent_holder_is_replaced_and_never_comes_back,
                a_guard_renews_until_it_is_revoked,
                a_semaphore_admits_its_smallest_permits,
                each_holder_of_a_semaphore_keeps_a_slot_of_its_own,
                a_finished_lock_stays_taken_for_its_minimum;
            waiting:
                waiters_are_served_by_priority_then_arrival,
                a_writer_gets_its_turn_among_readers,
                a_higher_priority_preempts_one_holder_after_its_wait,
                giving_up_leaves_nothing_behind,
                a_waiter_that_stops_asking_is_dropped,
                a_follower_hears_each_change;
            keys:
                similar_keys_are_distinct_locks,
                bad_requests_are_refused_with_the_cause;
            damage:
                unreadable_data_stops_its_key_alone;
            heartbeats:
                claims_live_as_long_as_any_replica_keeps_the_heartbeat;
        }
    };
}

/// Prepares the fixture's storage, and runs one case on it.
#[doc(hidden)]
pub fn run(fixture: impl Future<Output = Fixture>, case: impl AsyncFnOnce(Fixture)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.expect("a runtime").block_on(async {
        let fixture = fixture.await;
        fixture.process().init().await.expect("the storage to be prepared");
        tokio::time::timeout(TIME_LIMIT, case(fixture)).await.expect("the case hung");
    });
}
