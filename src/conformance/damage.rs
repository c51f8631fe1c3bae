//! Data that is damaged, or from a newer release, stops its one key and is never read as free.

use std::sync::Arc;

use futures::TryStreamExt;

use super::fixture::*;
use super::raw::RawKey;
use crate::Error;
use crate::lock::Key;
use crate::store::Backend;

pub async fn unreadable_data_stops_its_key_alone(fixture: Fixture) {
    let (key, other, holder) =
        (fixture.key("damaged"), fixture.key("other"), request("holder", LONG));
    let backend = fixture.process();
    let grant = hold(&backend, &key, &holder).await;
    let raw = RawKey::open(&fixture, &key);
    let good = raw.read().await;

    let (mut flipped, mut newer) = (good.clone(), good[..good.len() - 4].to_vec());
    flipped[good.len() / 2] ^= 1;
    newer[0] = 3;
    newer.extend(crc32fast::hash(&newer).to_le_bytes());
    let cut = good[..good.len() / 2].to_vec();
    for (data, cause) in [(flipped, "damaged"), (cut, "damaged"), (newer, "newer dlock")] {
        raw.write(&data).await;
        let newcomer = fixture.process();
        refused(cause, async || newcomer.release(&key, &holder.ticket, None).await).await;
        for backend in [&newcomer, &backend] {
            let late = request("late", LONG);
            refused(cause, async || backend.inspect(&key).await).await;
            refused(cause, async || backend.renew(&key, &holder.ticket, grant.token, true).await)
                .await;
            refused(cause, async || backend.claim(&key, &late, NOW).await).await;
            hold(backend, &other, &late).await;
            assert_eq!(
                listed(backend, &fixture).await,
                [(key.clone(), false), (other.clone(), true)]
            );
            release(backend, &other, &late).await;
        }
        assert_eq!(raw.read().await, data, "it was overwritten");
    }

    raw.write(&good).await;
    eventually("the key to be mended", async || backend.inspect(&key).await.ok()).await;
    assert!(!names(&backend, &key).await.contains(&"late".to_owned()));
    release(&backend, &key, &holder).await;
}

async fn refused<T: std::fmt::Debug>(cause: &str, call: impl AsyncFn() -> crate::Result<T>) {
    let answer = answer(call).await;
    assert!(matches!(&answer, Err(Error::Corrupt(why)) if why.contains(cause)), "{answer:?}");
}

/// Each key, and whether it can be read.
async fn listed(backend: &Arc<dyn Backend>, fixture: &Fixture) -> Vec<(Key, bool)> {
    let list = async || {
        let keys = backend.list(&format!("{}/", fixture.namespace));
        let mut keys: Vec<_> =
            keys.map_ok(|(key, read)| (key, read.is_ok())).try_collect().await.ok()?;
        keys.sort();
        (keys.len() > 1).then_some(keys)
    };
    eventually("a listing of both keys", list).await
}
