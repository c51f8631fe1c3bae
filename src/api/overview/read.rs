//! Reading keys and their tags from a backend. It writes nothing.

use std::collections::{BTreeMap, HashMap};
use std::future::ready;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::{ClaimDetails, RecordDetails};
use crate::lock::{Claim, Ending, Key, Record, Result, WallTime, detail};
use crate::store::Backend;

pub struct Reader<'a> {
    backend: &'a dyn Backend,
    /// The names of DistributedLocks, by UID.
    objects: HashMap<String, String>,
    /// Each heartbeat that has been read, or None if it could not be.
    heartbeats: HashMap<Key, Option<Arc<Record>>>,
}

impl<'a> Reader<'a> {
    /// `objects` gives the UID and name of each DistributedLock that claims may be traced to.
    pub fn new(
        backend: &'a dyn Backend,
        objects: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        Self { backend, objects: objects.into_iter().collect(), heartbeats: HashMap::new() }
    }

    /// The records of `key` and of at most `max_tags` of its tags. The untagged record is first.
    pub async fn key(&mut self, key: &Key, max_tags: usize) -> Result<Vec<RecordDetails>> {
        let listing = self.backend.list(key.name());
        let tags = listing
            .try_filter(|(found, _)| ready(found.name() == key.name() && found.tag().is_some()));
        let mut listed: BTreeMap<_, _> = tags.take(max_tags).try_collect().await?;
        // The key is read directly, since a listing leaves it out if only a foreign lock is held.
        let own = self.backend.inspect(key).await;
        if !own.as_ref().is_ok_and(|record| record.claims.is_empty()) {
            listed.insert(key.clone(), own);
        }
        let mut records = Vec::new();
        for (found, record) in listed {
            records.push(self.describe(&found, record).await);
        }
        Ok(records)
    }

    /// The records of each key in use that starts with `prefix` and is `wanted`, by the key's name.
    pub async fn keys(
        &mut self,
        prefix: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, Vec<RecordDetails>>> {
        let listing = self.backend.list(prefix);
        let listing =
            listing.try_filter(|(key, _)| ready(!key.is_heartbeat() && wanted(key.name())));
        let listed: BTreeMap<_, _> = listing.try_collect().await?;
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        for (key, record) in listed {
            let record = self.describe(&key, record).await;
            keys.entry(key.name().to_owned()).or_default().push(record);
        }
        Ok(keys)
    }

    async fn describe(&mut self, key: &Key, record: Result<Arc<Record>>) -> RecordDetails {
        let empty = RecordDetails { tag: key.tag().map(str::to_owned), ..Default::default() };
        let record = match record {
            Ok(record) => record,
            Err(error) => return RecordDetails { error: Some(error.to_string()), ..empty },
        };
        for heartbeat in record.claims.iter().filter_map(|claim| claim.request.heartbeat.as_ref()) {
            if !self.heartbeats.contains_key(&heartbeat.key) {
                let read = self.backend.inspect(&heartbeat.key).await.ok();
                self.heartbeats.insert(heartbeat.key.clone(), read);
            }
        }
        let now = Timestamp::now().into();
        let waiter = |(position, claim)| ClaimDetails {
            position: Some(position),
            ..self.describe_claim(claim, now)
        };
        RecordDetails {
            holders: record.holders().iter().map(|claim| self.describe_claim(claim, now)).collect(),
            waiters: (1..).zip(record.waiters()).map(waiter).collect(),
            ..empty
        }
    }

    fn describe_claim(&self, claim: &Claim, now: WallTime) -> ClaimDetails {
        let request = &claim.request;
        // A claim with a heartbeat is not renewed itself.
        let renewed = match &request.heartbeat {
            Some(heartbeat) => self.heartbeats[&heartbeat.key]
                .as_ref()
                .and_then(|lives| lives.find(heartbeat.claim_id())),
            None => Some(claim),
        };
        let (revoked, kept_until) = match claim.ending() {
            Some(Ending::Revoked(reason)) => (Some(reason.clone()), None),
            Some(Ending::KeptUntil(until)) => (None, Some(until.timestamp())),
            None => (None, None),
        };
        ClaimDetails {
            name: request.holder.to_string(),
            mode: request.mode.into(),
            priority: Some(request.priority),
            position: None,
            fencing_token: claim.token(),
            slot: claim.holding.as_ref().and(claim.slot),
            since: claim.holding.as_ref().map(|holding| holding.since.timestamp()),
            renewed_at: renewed.map(|claim| claim.renewed_at.timestamp()),
            cluster: request.detail(detail::CLUSTER).map(str::to_owned),
            pod: request.detail(detail::POD).map(str::to_owned),
            object: request.detail(detail::LOCK_UID).and_then(|uid| self.objects.get(uid)).cloned(),
            overdue: renewed.is_some_and(|claim| claim.looks_dead(now)),
            revoked,
            kept_until,
            held_until: claim.detached_until().map(WallTime::timestamp),
        }
    }
}
