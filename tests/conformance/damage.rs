//! Data that is damaged, or from a newer release, stops its one key and is never read as free.

use std::sync::Arc;

use dlock::Error;
use dlock::lock::Key;
use dlock::store::{
    self, Action, Backend, BackendKind, Config, Content, Entry, Lifetime, Notify, Outcome, Read,
    Step, Store, Value,
};
use futures::TryStreamExt;

use crate::site::{LONG, NOW, PATIENCE, Site, hold, names, release, request};
use crate::support::{Cluster, eventually};

pub async fn unreadable_data_stops_its_key_alone(site: Site) {
    let (key, other, holder) = (site.key("damaged"), site.key("other"), request("holder", LONG));
    let backend = site.process().await;
    let grant = hold(&backend, &key, &holder).await;
    let raw = Raw::open(&site, &key).await;
    let good = raw.read().await;

    let (mut flipped, mut newer) = (good.clone(), good[..good.len() - 4].to_vec());
    flipped[good.len() / 2] ^= 1;
    newer[0] = 3;
    newer.extend(crc32fast::hash(&newer).to_le_bytes());
    let cut = good[..good.len() / 2].to_vec();
    for (data, cause) in [(flipped, "damaged"), (cut, "damaged"), (newer, "newer dlock")] {
        raw.write(&data).await;
        let newcomer = site.process().await;
        refused(cause, async || newcomer.release(&key, &holder.ticket, None).await).await;
        for backend in [&newcomer, &backend] {
            let late = request("late", LONG);
            refused(cause, async || backend.inspect(&key).await).await;
            refused(cause, async || backend.renew(&key, &holder.ticket, grant.token, true).await)
                .await;
            refused(cause, async || backend.claim(&key, &late, NOW).await).await;
            hold(backend, &other, &late).await;
            assert_eq!(listed(backend, &site).await, [(key.clone(), false), (other.clone(), true)]);
            release(backend, &other, &late).await;
        }
        assert_eq!(raw.read().await, data, "it was overwritten");
    }

    raw.write(&good).await;
    eventually("the key to be mended", PATIENCE, async || backend.inspect(&key).await).await;
    assert!(!names(&backend, &key).await.contains(&"late".to_owned()));
    release(&backend, &key, &holder).await;
}

async fn refused<T: std::fmt::Debug>(cause: &str, call: impl AsyncFn() -> dlock::Result<T>) {
    let answered = async || Some(call().await).filter(|a| !matches!(a, Err(Error::Unreachable(_))));
    let answer = eventually("an answer", PATIENCE, answered).await;
    assert!(matches!(&answer, Err(Error::Corrupt(why)) if why.contains(cause)), "{answer:?}");
}

/// Each key, and whether it can be read.
async fn listed(backend: &Arc<dyn Backend>, site: &Site) -> Vec<(Key, bool)> {
    let list = async || {
        let keys = backend.list(&format!("{}/", site.namespace));
        let mut keys: Vec<_> =
            keys.map_ok(|(key, read)| (key, read.is_ok())).try_collect().await.ok()?;
        keys.sort();
        (keys.len() > 1).then_some(keys)
    };
    eventually("a listing of both keys", PATIENCE, list).await
}

/// The stored bytes of one key's only claim.
struct Raw(Arc<dyn Store>, Key);

impl Raw {
    async fn open(site: &Site, key: &Key) -> Self {
        let config = Config::new(site.url.parse().unwrap());
        let store = match config.url.kind() {
            BackendKind::Kubernetes => {
                store::kubernetes::open(&config, Cluster::shared().await.config())
            }
            BackendKind::Postgres => store::postgres::open(&config),
            BackendKind::MySql => store::mysql::open(&config),
            BackendKind::Redis => store::redis::open(&config),
            BackendKind::ZooKeeper => store::zookeeper::open(&config),
        };
        let store = store.unwrap();
        store.report_to(Arc::new(drop));
        Self(store, key.clone())
    }

    async fn entry(&self) -> Entry {
        match self.take(Action::Read(Read::ALL)).await {
            Outcome::Read(mut entries) if entries.len() == 1 => entries.remove(0),
            other => panic!("{other:?}"),
        }
    }

    async fn read(&self) -> Vec<u8> {
        match self.entry().await.content {
            Ok(Content::Claim(bytes)) => bytes.into(),
            other => panic!("{other:?}"),
        }
    }

    async fn write(&self, data: &[u8]) {
        let (bytes, request) = (data.to_vec().into(), request("holder", LONG));
        let value = Value { bytes, request, lifetime: Lifetime::Unchanged };
        while self.take(Action::Update(self.entry().await.id, value.clone())).await
            == Outcome::Missed
        {}
    }

    async fn take(&self, action: Action) -> Outcome {
        let steps = [Step { key: self.1.clone(), action, notify: Notify::Always }];
        let exchange = async || self.0.exchange(0, &steps).await;
        eventually("the store's answer", PATIENCE, exchange).await.outcomes.remove(0).unwrap()
    }
}
