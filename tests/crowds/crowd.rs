//! Many waiters on one key, with default settings.

use std::sync::Arc;

use dlock::client::{DEFAULT_LEASE, Progress};
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::site::{PATIENCE, Site, outlast};
use crate::support::Store;

const LOCK: &str = "crowded";
/// The shared PostgreSQL allows 300 connections, and other tests need a few.
const MOST_ON_POSTGRES: usize = 280;

fn waiters(store: Store) -> usize {
    let parse = |text: String| text.parse().expect("DLOCK_WAITERS must be a whole number");
    let wanted = std::env::var("DLOCK_WAITERS").map_or(100, parse);
    if store == Store::Postgres { wanted.min(MOST_ON_POSTGRES) } else { wanted }
}

pub async fn a_holder_outlasts_a_crowd_that_is_served_in_order(site: Site) {
    let holder = site.client(site.near().await).lock(LOCK).holder("the holder");
    let holder = holder.acquire().await.unwrap();
    let (served, mut crowd) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
    let count = waiters(site.store);
    for index in 0..count {
        let (client, served) = (site.client(site.near().await), served.clone());
        let joined = Arc::new(Notify::new());
        let lock = client.lock(LOCK).holder(&format!("waiter {index}")).on_progress({
            let joined = joined.clone();
            move |progress| {
                if let Progress::Waiting(_) = progress {
                    joined.notify_one();
                }
            }
        });
        crowd.spawn(async move {
            let guard = lock.acquire().await.unwrap();
            served.lock().push((index, guard.token()));
            guard.release().await.unwrap();
            client.flush().await;
        });
        // Only this gives the crowd a known order of arrival.
        let joining = timeout(PATIENCE, joined.notified()).await;
        joining.unwrap_or_else(|_| panic!("waiter {index} never joined the queue"));
    }

    outlast(&holder, DEFAULT_LEASE).await;
    assert_eq!(*served.lock(), [], "these were served beside the holder");
    let first_token = holder.token();
    holder.release().await.unwrap();
    crowd.join_all().await;

    let (order, tokens): (Vec<_>, Vec<_>) = served.lock().iter().copied().unzip();
    assert_eq!(order, (0..count).collect_vec());
    assert!([first_token].iter().chain(&tokens).is_sorted_by(|a, b| a < b), "{tokens:?}");
}
