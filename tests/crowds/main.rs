//! No crowd and no distance costs a healthy client its lock or its place, on each real backend.
//!
//! `DLOCK_WAITERS` sets the size of the crowd.

#[path = "../support/mod.rs"]
mod support;

mod crowd;
mod distance;
mod site;

macro_rules! cases {
    ($store:ident; $($module:ident: $($case:ident),+;)+) => {$($(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $case() {
            let limit = std::time::Duration::from_secs(300);
            let site = crate::site::Site::new(crate::support::Store::$store).await;
            tokio::time::timeout(limit, crate::$module::$case(site)).await.expect("the case hung");
        }
    )+)+};
}

macro_rules! on {
    ($($backend:ident: $store:ident),+) => {$(
        mod $backend {
            cases! { $store;
                crowd:
                    a_holder_outlasts_a_crowd_that_is_served_in_order;
                distance:
                    far_holders_outlast_near_callers_that_keep_giving_up,
                    a_far_holder_outlasts_a_lost_answer_while_the_queue_is_reordered,
                    a_far_waiter_takes_its_turn_while_the_queue_behind_it_is_reordered,
                    a_far_waiter_that_keeps_being_passed_is_told_that_the_lock_is_busy,
                    far_readers_outlast_near_readers_that_come_and_go,
                    a_far_caller_joins_within_three_round_trips;
            }
        }
    )+};
}

on!(kubernetes: Kubernetes, postgres: Postgres, mysql: MySql, redis: Redis, zookeeper: ZooKeeper);
