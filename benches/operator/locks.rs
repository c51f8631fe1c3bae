//! Making many locks and pods, and reading back who holds them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dlock::api::DistributedLock;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::support::{Namespace, pods};

const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(20 * 60);

pub async fn create(namespace: &Namespace, name: &str, spec: Value) {
    let lock = DistributedLock::new(name, serde_json::from_value(spec).unwrap());
    namespace.api::<DistributedLock>().create(&Default::default(), &lock).await.unwrap();
}

pub async fn many(count: usize, make: impl AsyncFn(String)) {
    stream::iter(0..count)
        .for_each_concurrent(AT_ONCE, |index| make(format!("lock-{index}")))
        .await;
}

/// Locks that each elect among pods of their own.
pub async fn create_elected(namespace: &Namespace, count: usize, candidates: usize) {
    many(count, async |name| {
        for candidate in 0..candidates {
            pods::start(namespace, &format!("{name}-{candidate}"), &[("app", &name)]).await;
        }
        create(namespace, &name, json!({"podSelector": {"matchLabels": {"app": name}}})).await;
    })
    .await;
}

pub fn is_acquired(lock: &DistributedLock) -> bool {
    let mut conditions = lock.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|condition| condition.type_ == "Acquired" && condition.status == "True")
}

/// The token and the count of transitions of each lock that is acquired.
pub async fn acquired(namespace: &Namespace) -> BTreeMap<String, (u64, u64)> {
    let locks = namespace.api::<DistributedLock>().list(&Default::default()).await.unwrap();
    let grant = |lock: &DistributedLock| {
        let status = lock.status.as_ref()?;
        Some((lock.name_any(), (status.holders.first()?.fencing_token, status.transitions)))
    };
    locks.iter().filter(|lock| is_acquired(lock)).filter_map(grant).collect()
}

pub async fn all_acquired(namespace: &Namespace, count: usize) -> BTreeMap<String, (u64, u64)> {
    let started = Instant::now();
    loop {
        let found = acquired(namespace).await;
        if found.len() == count {
            return found;
        }
        eprintln!("{} of {count} locks are acquired", found.len());
        assert!(started.elapsed() < PATIENCE, "the locks did not settle");
        // A long list is costly, and would slow down what it waits for.
        tokio::time::sleep(Duration::from_millis(500 + 3 * count as u64)).await;
    }
}
