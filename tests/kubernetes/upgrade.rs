//! Leases in format 1.

use dlock::Error;
use dlock::store::kubernetes::Watch;
use dlock::store::{Read, Store, needs_upgrade};
use futures::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::json;

use crate::site::{Site, append, claim, holders};

/// The record that dlock 0.1.0 wrote for three commands, of which the first holds.
const RECORD: &str = include_str!("format-1.base64").trim_ascii();
const QUEUE: [&str; 3] = ["first", "second", "third"];
const TOKEN: u64 = 468;

async fn create_in_format_1(site: &Site, record: &str) -> Lease {
    let lease = json!({
        "metadata": {
            "name": site.main_name(),
            "labels": {"dlock.dev/format": "1"},
            "annotations": {"dlock.dev/key": site.key.as_stored(), "dlock.dev/record": record},
        },
        "spec": {"holderIdentity": (!record.is_empty()).then_some("first")},
    });
    let lease = serde_json::from_value(lease).unwrap();
    site.leases().create(&Default::default(), &lease).await.unwrap()
}

#[tokio::test]
async fn racing_processes_carry_a_queue_over_once_and_join_behind_it() {
    let site = Site::new().await;
    let old = create_in_format_1(&site, RECORD).await;
    let processes = [site.process(), site.process(), site.operator()];
    let joins = processes.iter().map(|process| process.write(append("new")));
    for (_, ahead) in join_all(joins).await {
        assert_eq!(holders(&ahead)[..3], QUEUE);
    }
    let entries = site.process().read(Read::ALL).await;
    assert_eq!(holders(&entries), [QUEUE, ["new"; 3]].concat());
    assert_eq!(claim(&entries[0]).token(), Some(TOKEN));
    assert!(entries[1].id.position > old.resource_version().unwrap().parse().unwrap());
    assert_eq!(site.main_format().await.as_deref(), Some("2"));
}

#[tokio::test]
async fn a_read_finishes_an_upgrade_that_stopped_after_the_freeze() {
    let site = Site::new().await;
    let old = create_in_format_1(&site, RECORD).await;
    let labels = json!({
        "dlock.dev/format": "2",
        "dlock.dev/digest": site.main_name().rsplit('-').next(),
        "dlock.dev/min-position": "0",
        "dlock.dev/max-position": Read::END.to_string(),
    });
    let annotations = json!({"dlock.dev/record-version": old.resource_version()});
    site.edit(&site.main_name(), json!({"labels": labels, "annotations": annotations})).await;
    assert_eq!(holders(&site.operator().read(Read { fresh: false, ..Read::ALL }).await), QUEUE);
    assert_eq!(site.all_leases().await.len(), 1 + QUEUE.len());
}

#[tokio::test]
async fn a_free_key_is_upgraded_too() {
    let site = Site::new().await;
    create_in_format_1(&site, "").await;
    assert_eq!(site.process().write(append("new")).await.1, []);
    assert_eq!(site.main_format().await.as_deref(), Some("2"));
}

#[tokio::test]
async fn listing_and_looking_leave_format_1_as_it_is() {
    let site = Site::new().await;
    let old = create_in_format_1(&site, RECORD).await;
    let looker = site.process_with(Watch::AsUsed, false, None);
    assert_eq!(looker.try_read(Read::ALL).await, Err(needs_upgrade()));
    assert_eq!(looker.step(append("new")).await, Err(needs_upgrade()));
    for process in [looker, site.process(), site.operator()] {
        assert_eq!(holders(process.list().await[0].1.as_ref().unwrap()), QUEUE);
        process.store.flush().await;
    }
    assert_eq!(site.all_leases().await[0].metadata, old.metadata);
}

#[tokio::test]
async fn a_damaged_record_is_refused_and_left_as_it_is() {
    let site = Site::new().await;
    let old = create_in_format_1(&site, &RECORD[..RECORD.len() - 8]).await;
    for process in [site.process(), site.operator()] {
        assert!(matches!(process.try_read(Read::ALL).await, Err(Error::Corrupt(_))));
        assert!(matches!(process.step(append("new")).await, Err(Error::Corrupt(_))));
        assert!(matches!(process.list().await[..], [(_, Err(Error::Corrupt(_)))]));
    }
    let versions: Vec<_> = site.all_leases().await.iter().map(Lease::resource_version).collect();
    assert_eq!(versions, [old.resource_version()]);
}

#[tokio::test]
async fn a_claim_that_raced_with_the_earlier_release_gets_a_position_above_its_tokens() {
    let site = Site::new().await;
    let process = site.process();
    process.write(append("gone")).await;
    process.write(append("new")).await;
    drop(process);
    // That leaves the second claim as if it had lost the race for the main Lease.
    site.leases().delete(&site.main_name(), &Default::default()).await.unwrap();
    let old = create_in_format_1(&site, RECORD).await;
    let entries = site.process().read(Read::ALL).await;
    assert_eq!(holders(&entries), [&QUEUE[..], &["new"]].concat());
    assert!(entries[3].id.position > old.resource_version().unwrap().parse().unwrap());
}
