//! Users' text stays text.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;

use super::fixture::*;
use crate::Error;
use crate::lock::{Key, MAX_NAME_BYTES, MAX_TAG_BYTES};

pub async fn similar_keys_are_distinct_locks(fixture: Fixture) {
    let backend = fixture.process();
    let longest_name = "n".repeat(MAX_NAME_BYTES - fixture.namespace.len() - 1);
    let longest_tag = "é".repeat(MAX_TAG_BYTES / 2);
    let plain = [
        "cafe",
        "Cafe",
        "café",
        "cafe\u{301}",
        "cafe ",
        "a/b",
        "a%2Fb",
        "a//b/",
        "a",
        ".",
        "..",
        "{a}",
        "{}a",
        "a_",
        "a%",
        "a*",
        "a\\",
        "'; DROP TABLE x; --",
        "\"",
        "锁",
        "🔒",
        "ab",
    ];
    let tagged = [
        ("a", "b"),
        ("a", "B"),
        ("a", "b "),
        ("a", "\n\u{1b}[2J\u{1f}/"),
        (&longest_name, &longest_tag),
    ];
    let parts = plain
        .map(|name| (name, None))
        .into_iter()
        .chain(tagged.map(|(name, tag)| (name, Some(tag))));
    let keys: BTreeSet<Key> =
        parts.map(|(name, tag)| Key::new(Some(&fixture.namespace), name, tag).unwrap()).collect();
    let hostile = "'\"\\\u{1b}[0m\n锁";
    let holder = request_with("any", |request| request.holder = hostile.into());
    for key in &keys {
        // One id serves for all, so two keys that were one would show in the listing.
        hold(&backend, key, &holder).await;
    }

    let list = async |prefix: &str| {
        let listing = backend.list(&format!("{}/{prefix}", fixture.namespace));
        let checked = listing.map_ok(|(key, record)| {
            assert_eq!(record.unwrap().holders()[0].request.holder, hostile);
            key
        });
        checked.try_collect::<BTreeSet<_>>().await.unwrap()
    };
    assert_eq!(list("").await, keys);
    for prefix in ["a_", "a*", "a\\", "Cafe", "{a"] {
        assert_eq!(
            list(prefix).await,
            [keys.iter().find(|key| key.name().contains(&format!("/{prefix}"))).unwrap().clone()]
                .into()
        );
    }
    for key in &keys {
        release(&backend, key, &holder).await;
    }
    assert_eq!(list("").await, BTreeSet::new());
}

pub async fn bad_requests_are_refused_with_the_cause(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("lock"));
    let health = backend.health().await.unwrap();
    assert_eq!(
        (health.paused_for, &health.storage_id),
        (None, &fixture.process().health().await.unwrap().storage_id)
    );
    for (bad, cause) in [
        (request("short", Duration::from_millis(999)), "minimum"),
        (request("long", health.max_lease + Duration::from_secs(1)), "limit"),
        (request_with("none", |request| request.permits = 0), "permits"),
        (request_with("wordy", |request| request.holder = "h".repeat(254).into()), "holder name"),
    ] {
        let answer = backend.claim(&key, &bad, NOW).await;
        assert!(
            matches!(&answer, Err(Error::Invalid(message)) if message.contains(cause)),
            "{answer:?}"
        );
    }
    assert_eq!(names(&backend, &key).await, [""; 0]);
}
