//! One suite that every backend passes, on its real server.

#[path = "../support/mod.rs"]
mod support;

mod damage;
mod heartbeats;
mod holding;
mod keys;
mod site;
mod waiting;

use site::Site;
use support::env;

macro_rules! cases {
    ($site:expr; $($module:ident: $($case:ident),+;)+) => {$($(
        #[tokio::test]
        async fn $case() {
            let limit = std::time::Duration::from_secs(120);
            let case = crate::$module::$case($site.await);
            tokio::time::timeout(limit, case).await.expect("the case hung");
        }
    )+)+};
}

macro_rules! conforms {
    ($backend:ident, $site:expr) => {
        mod $backend {
            use super::*;

            cases! { $site;
                holding:
                    contenders_never_overlap_and_tokens_rise,
                    a_repeated_join_is_one_claim_and_a_late_release_spares_the_next,
                    only_the_owner_renews_or_releases_and_from_any_process,
                    a_silent_holder_is_replaced_and_never_comes_back,
                    a_guard_renews_until_it_is_revoked,
                    a_semaphore_admits_its_smallest_permits,
                    a_finished_lock_stays_taken_for_its_minimum;
                waiting:
                    waiters_are_served_by_priority_then_arrival,
                    a_writer_gets_its_turn_among_readers,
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
        }
    };
}

conforms!(kubernetes, Site::kubernetes());
conforms!(postgres, Site::at(env::postgres_url()));
conforms!(pgbouncer, Site::at(env::pgbouncer_url()));
conforms!(mysql, Site::at(env::mysql_url()));
conforms!(mariadb, Site::at(env::mariadb_url()));
conforms!(redis, Site::at(env::redis_url()));
conforms!(valkey, Site::at(env::valkey_url()));
conforms!(zookeeper, Site::at(env::zookeeper_url()));
