//! What a process is told, and what it does about a Lease that somebody deletes.

use dlock::lock::Key;
use dlock::store::{Action, Change, EntryId, Interest, Notify, Read, Step, Store};
use futures::StreamExt;

use crate::site::{PATIENCE, Site, append, holders};
use crate::support::eventually;

#[tokio::test]
async fn a_waiter_hears_only_of_the_entries_that_it_waits_for() {
    let site = Site::new().await;
    let (others, waiter, key) = (site.process(), site.process(), &site.key);
    let (mut far, seen) = (others.append("far").await, others.append("near").await);
    let near = others.renew(&seen, "near").await;
    waiter.store.set_interest(key, Interest::Entries(vec![seen]));
    let missed = Change::Written(key.clone(), near.position, Some(near.version));
    waiter.hears(missed.clone()).await;
    for _ in 0..3 {
        far = others.renew(&far, "far").await;
    }
    others.remove(&near).await;
    let removed = Change::Removed(key.clone(), near.position);
    waiter.hears(removed.clone()).await;
    assert_eq!(*waiter.changes.lock(), [missed, removed]);
}

#[tokio::test]
async fn a_lease_that_is_deleted_by_hand_is_put_back_and_never_read_as_gone() {
    let site = Site::new().await;
    let (owner, key) = (site.process(), &site.key);
    let (first, second) = (owner.append("first").await, owner.append("second").await);
    for (watcher, interest) in [
        (site.operator(), Interest::None),
        (site.process(), Interest::Key),
        (site.process(), Interest::Entries(vec![first.clone(), second.clone()])),
    ] {
        watcher.store.set_interest(key, interest);
        watcher.read(Read { fresh: false, ..Read::ALL }).await;
        // A report of each entry shows that it is watched.
        for (index, holder) in ["first", "second"].into_iter().enumerate() {
            let is_reported = async || {
                let id = owner.renew(&owner.read(Read::ALL).await[index].id, holder).await;
                let is_about = |change: &Change| matches!(change, Change::Written(_, at, _) if *at == id.position);
                watcher.changes.lock().iter().any(is_about)
            };
            eventually("the watch to begin", PATIENCE, is_reported).await;
        }
        for id in [&first, &second] {
            site.leases().delete(&id.handle, &Default::default()).await.unwrap();
            for fresh in [true, false] {
                let entries = watcher.read(Read { fresh, ..Read::ALL }).await;
                assert_eq!(holders(&entries), ["first", "second"]);
                assert_eq!(entries[0].id.position, first.position);
            }
        }
        assert!(!watcher.changes.lock().iter().any(|change| matches!(change, Change::Removed(..))));
    }
}

#[tokio::test]
async fn a_lease_that_cannot_be_put_back_is_read_as_gone() {
    let site = Site::new().await;
    let operator = site.operator();
    let (holder, waiter) = (operator.append("holder").await, operator.append("waiter").await);
    let without_create =
        r#"[{"op": "replace", "path": "/rules/0/verbs", "value": ["get", "list", "watch"]}]"#;
    let patch = ["patch", "role", "locks", "--type=json", "--patch", without_create];
    site.namespace.kubectl(&patch, "").await.unwrap();
    let stale = Action::Remove(EntryId { version: 1, ..holder });
    eventually("the role to change", PATIENCE, async || {
        operator.step(stale.clone()).await.is_err()
    })
    .await;
    site.leases().delete(&waiter.handle, &Default::default()).await.unwrap();
    assert_eq!(holders(&operator.read(Read::ALL).await), ["holder"]);
}

#[tokio::test]
async fn among_many_keys_a_fresh_read_writes_an_empty_lease_in_place_of_a_list() {
    let site = Site::new().await;
    let other = site.process();
    let hold_tag = async |tag: usize| {
        let key = Key::new(Some(site.namespace.name()), "tags", Some(&tag.to_string())).unwrap();
        let step = Step { key, action: append("tag"), notify: Notify::No };
        other.store.exchange(0, &[step]).await.unwrap().outcomes.remove(0).unwrap();
    };
    futures::stream::iter(0..1001).for_each_concurrent(8, hold_tag).await;

    // The empty Lease stays only if its writer is dropped within a second.
    eventually("an empty Lease", PATIENCE, async || {
        let operator = site.operator();
        operator.try_read(Read::ALL).await.unwrap();
        let (id, before) = (other.append("new").await, site.all_leases().await.len());
        let entries = operator.try_read(Read { fresh: true, ..Read::ALL }).await.unwrap();
        drop(operator);
        assert_eq!(entries.last().map(|entry| entry.id.position), Some(id.position));
        site.all_leases().await.len() > before
    })
    .await;
}
