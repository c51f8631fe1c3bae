//! Watches every change to a namespace's pods, and checks one lock's marks at each.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::WatchEvent;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::site::{PATIENCE, Site, token_on};

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub marked: BTreeMap<String, u64>,
    pub most_marked: usize,
    /// Each time that a pod was marked, in order.
    pub tokens: Vec<u64>,
}

pub struct Witness {
    seen: watch::Receiver<Seen>,
    _watching: AbortOnDropHandle<()>,
}

impl Witness {
    /// No pod may be marked yet.
    pub async fn start(site: &Site, lock: &str) -> Self {
        let (pods, lock) = (site.namespace().api::<Pod>(), Arc::<str>::from(lock));
        let listed = pods.list(&Default::default()).await.unwrap();
        let mut version = listed.metadata.resource_version.unwrap();
        let (publish, seen) = watch::channel(Seen::default());
        let watching = tokio::spawn(async move {
            loop {
                let mut events = pods.watch(&Default::default(), &version).await.unwrap().boxed();
                while let Ok(Some(event)) = events.try_next().await {
                    let (token, pod) = match event {
                        WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                            (token_on(&pod, &lock), pod)
                        }
                        WatchEvent::Deleted(pod) => (None, pod),
                        WatchEvent::Bookmark(_) => continue,
                        WatchEvent::Error(error) => panic!("the watch missed changes: {error:?}"),
                    };
                    version = pod.resource_version().unwrap();
                    publish.send_modify(|seen| seen.note(pod.name_any(), token));
                }
            }
        });
        Self { seen, _watching: AbortOnDropHandle::new(watching) }
    }

    /// Waits for a holder whose token is above `token`.
    pub async fn holder_after(&mut self, token: u64) -> (String, u64) {
        let later = |seen: &Seen| seen.marked.clone().into_iter().find(|(_, t)| *t > token);
        let waiting = tokio::time::timeout(PATIENCE, self.seen.wait_for(|s| later(s).is_some()));
        let found = waiting.await.ok().map(|seen| later(&seen.expect("a running watch")));
        found.flatten().unwrap_or_else(|| panic!("no successor: {:?}", *self.seen.borrow()))
    }

    /// Checks all that happened up to the mark with `last_token`: never too many pods marked,
    /// and tokens that only rose. Returns how many marks were made.
    pub async fn verify(mut self, permits: usize, last_token: u64) -> usize {
        self.holder_after(last_token - 1).await;
        let seen = self.seen.borrow().clone();
        assert!(seen.most_marked <= permits, "{seen:?}");
        assert!(permits > 1 || seen.tokens.is_sorted(), "{seen:?}");
        seen.tokens.len()
    }
}

impl Seen {
    fn note(&mut self, pod: String, token: Option<u64>) {
        match token {
            Some(token) if self.marked.insert(pod.clone(), token) != Some(token) => {
                self.tokens.push(token)
            }
            Some(_) => {}
            None => drop(self.marked.remove(&pod)),
        }
        self.most_marked = self.most_marked.max(self.marked.len());
    }
}
