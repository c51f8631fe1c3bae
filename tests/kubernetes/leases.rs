//! How entries are kept in Leases.

use dlock::Error;
use dlock::lock::Key;
use dlock::store::kubernetes::{Leases, Scope, Watch};
use dlock::store::{Action, Outcome, Read, Store};
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::json;

use crate::site::{PATIENCE, Process, Site, append, holders, value};
use crate::support::eventually;

#[tokio::test]
async fn entries_keep_their_order_through_updates_moves_and_narrow_reads() {
    let site = Site::new().await;
    for process in [site.process(), site.operator()] {
        let (a, b) = (process.append("a").await, process.append("b").await);
        let (c, ahead) = process.write(append("c")).await;
        assert_eq!(holders(&ahead), ["a", "b"]);
        let renewed = process.renew(&b, "b").await;
        let again = process.renew(&renewed, "b").await;
        assert!(again.position == b.position && again.version != renewed.version);
        assert_eq!(process.step(Action::Remove(renewed)).await, Ok(Outcome::Missed));
        let (moved, _) = process.write(Action::MoveBack(a.clone(), value("a"))).await;

        for (reader, fresh) in [(&process, false), (&process, true), (&site.process(), false)] {
            let all = Read { fresh, ..Read::ALL };
            let known = Some(vec![a.clone(), b.clone(), c.clone()]);
            for (read, expected) in [
                (all.clone(), &["b", "c", "a"][..]),
                (Read { up_to: c.position, ..all.clone() }, &["b", "c"]),
                (Read { after: b.position, ..all.clone() }, &["c", "a"]),
                (Read { limit: Some(1), ..all.clone() }, &["b"]),
                (Read { up_to: c.position, known, ..all.clone() }, &["b", "c"]),
            ] {
                assert_eq!(holders(&reader.read(read.clone()).await), expected, "{read:?}");
            }
        }
        for id in [again, c, moved] {
            process.remove(&id).await;
        }
        process.store.flush().await;
        assert_eq!(site.all_leases().await, []);
    }
}

#[tokio::test]
async fn cycles_reuse_one_lease_which_goes_when_they_end() {
    let site = Site::new().await;
    let (process, mut last) = (site.process(), 0);
    for _ in 0..20 {
        let (id, ahead) = process.write(append("a")).await;
        assert!(ahead.is_empty() && id.position > last && id.handle == site.main_name());
        last = id.position;
        process.remove(&id).await;
    }
    eventually("the janitor", PATIENCE, async || site.all_leases().await.is_empty()).await;
}

#[tokio::test]
async fn the_main_lease_stays_while_racing_processes_have_entries() {
    let site = Site::new().await;
    let contend = async |_| {
        for _ in 0..10 {
            let process = site.process();
            let (id, _) = process.write(append("a")).await;
            assert_eq!(site.main_format().await.as_deref(), Some("2"));
            process.remove(&id).await;
            process.store.flush().await;
        }
    };
    join_all((0..3).map(contend)).await;

    let (first, second) = (site.process(), site.process());
    let (holder, waiter) = (first.append("holder").await, second.append("waiter").await);
    first.remove(&holder).await;
    first.store.flush().await;
    assert_eq!(site.main_format().await.as_deref(), Some("2"));
    second.remove(&waiter).await;
    second.store.flush().await;
    assert_eq!(site.all_leases().await, []);
}

#[tokio::test]
async fn a_new_annotation_does_not_send_a_holder_to_the_back() {
    let site = Site::new().await;
    let (first, second) = (site.process(), site.process());
    let holder = first.append("holder").await;
    second.append("waiter").await;
    site.edit(&holder.handle, json!({"annotations": {"note": "seen"}})).await;
    for process in [first, second] {
        assert_eq!(holders(&process.read(Read::ALL).await), ["holder", "waiter"]);
    }
}

#[tokio::test]
async fn a_lease_cannot_speak_for_a_key_in_another_namespace() {
    let (site, tenant) = (Site::new().await, Site::new().await);
    site.process().append("forged").await;
    let mut forged = site.all_leases().await.remove(0);
    site.leases().delete(&forged.name_any(), &Default::default()).await.unwrap();
    (forged.metadata.namespace, forged.metadata.resource_version) = (None, None);
    tenant.leases().create(&Default::default(), &forged).await.unwrap();

    let scope = Scope {
        default_namespace: tenant.namespace.name().into(),
        watch: Watch::Cluster,
        upgrades: false,
    };
    let store = Leases::new(site.cluster.config(), scope).unwrap();
    let operator = Process { store, ..site.process() };
    assert_eq!(operator.read(Read { fresh: false, ..Read::ALL }).await, []);
    assert_eq!(operator.list().await, []);
}

#[tokio::test]
async fn a_damaged_or_newer_lease_stops_only_its_key() {
    for (damage, cause) in [
        (json!({"labels": {"dlock.dev/format": "3"}}), "newer dlock"),
        (json!({"labels": {"dlock.dev/digest": null}}), "damaged label"),
        (json!({"labels": null}), "damaged"),
        (json!({"annotations": {"dlock.dev/key": null}}), "lost dlock's annotations"),
        (json!({"annotations": {"dlock.dev/position": "first"}}), "damaged position"),
    ] {
        let site = Site::new().await;
        let operator = site.operator();
        let holder = operator.append("holder").await;
        site.edit(&holder.handle, damage).await;
        for mut process in [site.process(), operator] {
            let read = async || process.try_read(Read { fresh: false, ..Read::ALL }).await.err();
            let error = eventually("a refusal", PATIENCE, read).await;
            assert!(matches!(&error, Error::Corrupt(why) if why.contains(cause)), "{error:?}");
            assert_eq!(process.step(append("late")).await, Err(error));
            process.key = Key::new(Some(site.namespace.name()), "other", None).unwrap();
            process.append("other").await;
        }
    }
}
