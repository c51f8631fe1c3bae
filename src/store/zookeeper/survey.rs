//! Reading keys without tending them, and sweeping the claims that no session takes away.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::fault::{Try, if_present};
use super::heartbeat;
use super::keys::Keys;
use super::layout::{self, name};
use super::session::Session;
use super::slot::Slot;
use crate::lock::{Error, Key, Record, Result};

const READS_AT_ONCE: usize = 64;
const OPERATOR_INTERVAL: Duration = Duration::from_secs(60);
/// Programs are many, and need to sweep only where no operator does.
const PROGRAM_INTERVAL: Duration = Duration::from_secs(30 * 60);

/// Reads keys, and each heartbeat that their claims live by once.
pub struct Survey {
    keys: Arc<Keys>,
    heartbeats: Mutex<HashMap<Key, Record>>,
}

impl Survey {
    pub fn new(keys: &Arc<Keys>) -> Self {
        Self { keys: keys.clone(), heartbeats: Mutex::default() }
    }

    pub async fn inspect(&self, key: &Key) -> Result<Arc<Record>> {
        let slot = Slot::new(key.clone(), &self.keys.link.layout.parent(key)?);
        self.keys
            .persist(None, |session| async move { Ok(session.client.sync("/").await?) })
            .await?;
        self.with_last_renewals(self.read(&slot).await?).await
    }

    async fn read(&self, slot: &Slot) -> Result<Record> {
        self.keys.persist(None, |session| async move { slot.look(&session).await }).await?;
        Ok(slot.state.lock().line.record())
    }

    /// Shows a claim that lives by a heartbeat as renewed when that was.
    pub async fn with_last_renewals(&self, mut record: Record) -> Result<Arc<Record>> {
        for claim in &mut record.claims {
            let reference = claim.request.heartbeat.as_ref();
            let Some(reference) = reference.filter(|_| claim.ending().is_none()) else { continue };
            let key = &reference.key;
            if !self.heartbeats.lock().contains_key(key) {
                let slot = Slot::new(key.clone(), &self.keys.link.layout.parent(key)?);
                let read = self.read(&slot).await?;
                self.heartbeats.lock().insert(key.clone(), read);
            }
            if let Some(life) = self.heartbeats.lock()[key].find(heartbeat::life(reference)) {
                claim.renewed_at = life.renewed_at;
            }
        }
        Ok(Arc::new(record))
    }

    pub fn list(self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
        let (survey, prefix) = (Arc::new(self), Arc::<str>::from(prefix));
        let listing = async move {
            let find = |session| parents(session, &prefix);
            let found = survey.keys.persist(None, find).await?;
            let entries = stream::iter(found).map(move |(key, parent)| {
                survey.clone().entry(Slot::new(key, &parent), prefix.clone())
            });
            Ok::<_, Error>(
                entries.buffered(READS_AT_ONCE).try_filter_map(|entry| async { Ok(entry) }),
            )
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn entry(
        self: Arc<Self>,
        slot: Slot,
        prefix: Arc<str>,
    ) -> Result<Option<(Key, Result<Arc<Record>>)>> {
        let record = match self.read(&slot).await {
            Ok(record) if record.claims.is_empty() => return Ok(None),
            Ok(record) => self.with_last_renewals(record).await,
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(error) => Err(error),
        };
        let written = slot.state.lock().line.nodes().iter().find_map(|node| node.key.clone());
        let key = written.unwrap_or(slot.key);
        Ok(key.as_stored().starts_with(&*prefix).then_some((key, record)))
    }
}

/// The parents whose keys may start with `prefix`, each with the key that its path spells.
async fn parents(session: Arc<Session>, prefix: &str) -> Try<Vec<(Key, String)>> {
    let layout = &session.layout;
    session.client.sync("/").await?;
    let mut found = escaped_parents(&session, &layout.heartbeats(), prefix).await?;
    if !layout.curator {
        found.extend(escaped_parents(&session, &layout.root, prefix).await?);
        return Ok(found);
    }
    // A path shows neither a leading slash nor where the tag starts.
    let wanted = Key::from_stored(prefix);
    let wanted = wanted.name().trim_start_matches('/');
    let mut level = children(&session, &layout.root).await?;
    level.retain(|name| layout.may_be_lock(name));
    while !level.is_empty() {
        level.retain(|path| path.starts_with(wanted) || wanted.starts_with(path.as_str()));
        let paths: Vec<_> = level.iter().map(|path| format!("{}/{path}", layout.root)).collect();
        let reads: Vec<_> = paths.iter().map(|path| children(&session, path)).collect();
        let below = futures::future::try_join_all(reads).await?;
        for ((relative, path), names) in std::mem::take(&mut level).iter().zip(paths).zip(below) {
            if names.iter().any(|child| name::is_ours(child) || name::is_sequential(child)) {
                found.push((Key::from_stored(relative), path));
            }
            let deeper = names.iter().filter(|child| !name::is_ours(child));
            level.extend(deeper.map(|child| format!("{relative}/{child}")));
        }
    }
    Ok(found)
}

async fn escaped_parents(session: &Session, path: &str, prefix: &str) -> Try<Vec<(Key, String)>> {
    let names = children(session, path).await?;
    let locks = names.iter().filter(|name| session.layout.may_be_lock(name));
    let parents = locks.map(|name| (layout::unescape(name), format!("{path}/{name}")));
    Ok(parents.filter(|(key, _)| key.as_stored().starts_with(prefix)).collect())
}

async fn children(session: &Session, path: &str) -> Try<Vec<String>> {
    match session.client.list_children(if path.is_empty() { "/" } else { path }).await {
        // Beside Curator, the tree may have parts that are none of dlock's business.
        Err(zookeeper_client::Error::NoAuth) if session.layout.curator => Ok(Vec::new()),
        answer => Ok(if_present(answer)?.unwrap_or_default()),
    }
}

/// The wall clock only picks the keys. Their claims go when they are seen to expire, as ever.
pub async fn sweep(keys: Arc<Keys>, serves_cluster: bool) {
    let interval = if serves_cluster { OPERATOR_INTERVAL } else { PROGRAM_INTERVAL };
    loop {
        let jitter = interval / 1024 * (keys.host.random() % 256) as u32;
        keys.host.sleep(interval + jitter).await;
        let started = keys.host.wall();
        let mut entries = Survey::new(&keys).list("");
        while let Some(Ok((key, record))) = entries.next().await {
            if record.is_ok_and(|record| record.claims.iter().any(|c| c.looks_dead(started)))
                && let Ok(slot) = keys.slot(&key)
            {
                slot.state.lock().in_doubt = true;
                slot.wake.notify_one();
            }
        }
    }
}
