//! Writes to the journal for elected pods and `holder` objects, by watching what they are told.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use dlock::api::{DistributedLock, LockMode};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::journal::{Journal, now};
use crate::locks::{Claim, ELECTED, ELECTED_PAIR, ELECTED_SHARDS, LEASE, LockUse, permits};

/// The annotation in which an object's maker notes the time, in microseconds.
pub const ASKED: &str = "test.dlock.dev/asked";
/// The label of the pods and objects to watch.
pub const WATCHED: &str = "test.dlock.dev/watched";
const RETRY: Duration = Duration::from_millis(300);

/// A pod's or an object's name, a key and a token.
pub type Mark = (String, String, u64);

pub trait Marked: Resource + Clone + Debug + DeserializeOwned + Send + 'static {
    fn marks(&self) -> Vec<(Claim, u64)>;

    /// Whether Kubernetes counts it as working.
    fn is_well(&self) -> bool {
        true
    }
}

fn asked(object: &impl Resource) -> Option<Duration> {
    Some(Duration::from_micros(object.annotations().get(ASKED)?.parse().expect("a time")))
}

impl Marked for Pod {
    fn marks(&self) -> Vec<(Claim, u64)> {
        let claim = |lock| Claim {
            asked: asked(self).expect("a time"),
            ..Claim::new(&self.name_any(), LockUse::ElectedPod, lock)
        };
        let mark = |lock| {
            self.labels().get(&format!("held.dlock.dev/{lock}"))?;
            let token = &self.annotations()[&format!("token.dlock.dev/{lock}")];
            let slot = self.labels().get(&format!("slot.dlock.dev/{lock}"));
            let slot = slot.map(|slot| slot.parse().expect("a slot"));
            assert_eq!(slot.is_some(), permits(lock) > 1, "the slot label of {self:?}");
            Some((Claim { slot, ..claim(lock) }, token.parse().expect("a token")))
        };
        let shards = self.annotations().get(&format!("shards.dlock.dev/{ELECTED_SHARDS}"));
        let shards = shards.into_iter().flat_map(|text| {
            serde_json::from_str::<BTreeMap<u32, u64>>(text).expect("shards and their tokens")
        });
        let shards = shards
            .map(|(shard, token)| (Claim { tag: Some(shard), ..claim(ELECTED_SHARDS) }, token));
        [ELECTED, ELECTED_PAIR].into_iter().filter_map(mark).chain(shards).collect()
    }

    fn is_well(&self) -> bool {
        let mut conditions = self.status.iter().flat_map(|s| s.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }
}

impl Marked for DistributedLock {
    fn marks(&self) -> Vec<(Claim, u64)> {
        let mark = || {
            let (asked, status) = (asked(self)?, self.status.as_ref()?);
            status.conditions.iter().find(|c| c.type_ == "Acquired" && c.status == "True")?;
            let claim = Claim {
                shared: self.spec.mode == LockMode::Shared,
                asked,
                ..Claim::new(
                    self.spec.holder.as_ref()?,
                    LockUse::HolderObject,
                    self.spec.key.as_ref()?,
                )
            };
            Some((claim, status.fencing_token.expect("a token")))
        };
        mark().into_iter().collect()
    }
}

pub struct Witness {
    journal: Journal,
    pub marks: watch::Sender<BTreeMap<Mark, Claim>>,
    /// Pods that may run on unseen, and a time before Kubernetes gave each up.
    pub unproven: RefCell<BTreeMap<String, Duration>>,
}

impl Witness {
    pub fn new(journal: Journal) -> Self {
        Self { journal, marks: watch::Sender::default(), unproven: RefCell::default() }
    }

    /// One watch gives changes in their true order, however late.
    pub async fn follow<K: Marked>(&self, api: Api<K>) -> ! {
        let mut events = watcher(api, watcher::Config::default().labels(WATCHED)).boxed();
        let mut listed = Vec::new();
        loop {
            match events.next().await.expect("a watcher never ends") {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.push(object),
                Ok(Event::InitDone) => self.see(None, &listed),
                Ok(Event::Apply(object)) => self.see(Some(&object.name_any()), &[object]),
                Ok(Event::Delete(object)) => self.see::<K>(Some(&object.name_any()), &[]),
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }

    /// `objects` is all that there is with this name, or with any.
    fn see<K: Marked>(&self, name: Option<&str>, objects: &[K]) {
        let marks_of = |object: &K| {
            let name = object.name_any();
            let marks = object.marks().into_iter();
            marks.map(move |(claim, token)| ((name.clone(), claim.key(), token), claim))
        };
        let shown: BTreeMap<Mark, Claim> = objects.iter().flat_map(marks_of).collect();
        self.marks.send_modify(|marks| {
            let is_gone = |mark: &Mark, _: &mut Claim| {
                name.is_none_or(|name| name == mark.0) && !shown.contains_key(mark)
            };
            for ((owner, _, token), claim) in marks.extract_if(.., is_gone) {
                self.journal.write(&claim, token, now());
                // Without proof that it has stopped, a pod has a lease from its unmarking.
                if let Some(&since) = self.unproven.borrow().get(&owner)
                    && name.is_some()
                    && !objects.iter().any(K::is_well)
                {
                    self.journal.write(&claim, token, since + LEASE);
                }
            }
            for (mark, claim) in shown {
                self.journal.write(&claim, mark.2, now());
                marks.insert(mark, claim);
            }
        });
    }
}
