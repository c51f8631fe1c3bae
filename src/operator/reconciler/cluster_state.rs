//! What every replica keeps up to date: the locks with their heartbeats, and the pods.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::heartbeats::{Heartbeats, shared_lease};
use super::inbox::Inbox;
use super::location::{LockId, LockLocation};
use super::tracked_lock::{Role, TrackedLock, version};
use crate::catalog::{Catalog, LockName, LockObject, Reason};
use crate::operator::cause::Cause;
use crate::operator::pods::{Pods, shard_name};
use crate::operator::spec::{LockKind, LockSpec};

pub struct ClusterState {
    pub catalog: Arc<Catalog>,
    pub inbox: Inbox,
    pub pods: Pods,
    pub tracked_locks: BTreeMap<LockId, TrackedLock>,
    /// The tracked lock that serves each existing object, and each of its shards.
    pub open: HashMap<LockName, LockId>,
    pub heartbeats: Heartbeats,
    last_id: LockId,
}

/// The tracked lock that [`ClusterState::sync`] closed for a name, and the one that serves it.
#[derive(Default)]
pub struct Synced {
    pub closed: Option<LockId>,
    pub open: Option<LockId>,
}

impl ClusterState {
    pub fn new(catalog: Arc<Catalog>, inbox: Inbox) -> Self {
        let (pods, tracked_locks, open, heartbeats) = Default::default();
        Self { catalog, inbox, pods, tracked_locks, open, heartbeats, last_id: 0 }
    }

    /// Brings a lock and its shards up to date with the catalog.
    pub fn sync(&mut self, name: &LockName) -> Vec<Synced> {
        let object = self.catalog.lock(name);
        let mut new = object.clone().map(|object| self.resolve(object));
        let old = self.open.get(name).and_then(|id| self.tracked_locks.get(id));
        let served = object.as_ref().map_or(0, |object| self.catalog.served_shards(object));
        let is_same_object = old.zip(object).is_some_and(|(old, new)| old.spec.uid == new.uid);
        let cause = if is_same_object { Cause::LockChanged } else { Cause::LockDeleted };

        let mut synced = Vec::new();
        for shard in 0..served.max(old.map_or(0, |old| old.shards.len() as u32)) {
            let name = LockName::new(&name.namespace, &shard_name(&name.name, shard));
            let tracked = new.as_ref().filter(|_| shard < served).map(|new| new.for_shard(shard));
            let is_removed = is_same_object && tracked.is_none();
            let cause = if is_removed { Cause::ShardsChanged } else { cause };
            synced.push(self.replace(&name, tracked, cause));
        }
        if let Some(new) = &mut new {
            new.shards = synced.iter().filter_map(|synced| synced.open).collect();
        }
        synced.push(self.replace(name, new, cause));
        synced
    }

    /// Makes `new` serve this name. A tracked lock is for one set of claims. So when the object
    /// changes its backend, key or kind of lock, the old tracked lock closes for `cause`, and a new
    /// one opens.
    fn replace(&mut self, name: &LockName, mut new: Option<TrackedLock>, cause: Cause) -> Synced {
        let mut synced = Synced::default();
        if let Some(id) = self.open.remove(name)
            && let Some(old) = self.tracked_locks.get_mut(&id)
        {
            let is_same_object = new.as_ref().is_some_and(|new| new.spec.uid == old.spec.uid);
            if let Some(new) = new.as_mut().filter(|_| is_same_object) {
                new.arrival = old.arrival;
                // The answer to a status write can be ahead of the watch, so keep the newer object.
                if let (Some(known), Some(cached)) = (old.object(), new.object())
                    && version(known) > version(cached)
                {
                    new.role = Role::Open(known.clone());
                }
            }
            match new.take_if(|new| old.has_claims_of(&new.spec, new.location.as_ref())) {
                Some(mut new) => {
                    new.succeed(old);
                    (*old, synced.open) = (new, Some(id));
                }
                None => (old.role, synced.closed) = (Role::Closing(cause), Some(id)),
            }
        }
        synced.open = synced.open.or(new.map(|tracked| self.insert(tracked)));
        self.open.extend(synced.open.map(|id| (name.clone(), id)));
        synced
    }

    /// Adds a tracked lock whose only job is to end the claims and marks that an object left
    /// behind.
    pub fn insert_closing(
        &mut self,
        spec: LockSpec,
        location: Option<LockLocation>,
        cause: Cause,
    ) -> LockId {
        let mut tracked = TrackedLock::closing(spec, location, cause);
        self.start_heartbeat(&mut tracked);
        self.insert(tracked)
    }

    fn insert(&mut self, tracked: TrackedLock) -> LockId {
        self.last_id += 1;
        self.tracked_locks.insert(self.last_id, tracked);
        self.last_id
    }

    fn resolve(&mut self, object: Arc<LockObject>) -> TrackedLock {
        let mut spec = LockSpec::from(&*object);
        let (place, refusal) = (self.catalog.locate(&object), self.catalog.resolve(&object).err());
        if refusal.as_ref().is_some_and(|refusal| refusal.reason == Reason::TooManyHeartbeats) {
            spec.lease = shared_lease(spec.lease);
        }
        if let Ok(place) = &place {
            // A lease above the backend's limit stops new claims, but existing holders stay, on a
            // heartbeat with the longest lease allowed.
            spec.lease = spec.lease.min(place.max_lease);
        }
        let mut tracked = TrackedLock {
            spec,
            accepts_claims: refusal.is_none(),
            not_ready: refusal.or_else(|| place.as_ref().ok()?.failure.clone()),
            location: place.ok().map(|place| LockLocation {
                backend: place.backend,
                name: object.backend_name().into(),
                key: place.key,
            }),
            heartbeat: None,
            earlier_heartbeat_ends: None,
            arrival: (object.created, version(&object)),
            role: Role::Open(object),
            shards: Vec::new(),
        };
        self.start_heartbeat(&mut tracked);
        tracked
    }

    fn start_heartbeat(&mut self, tracked: &mut TrackedLock) {
        let location =
            tracked.location.as_ref().filter(|_| !matches!(tracked.spec.kind, LockKind::Claimed));
        tracked.heartbeat =
            location.map(|at| self.heartbeats.get(at, &tracked.spec, &self.catalog, &self.inbox));
    }
}
