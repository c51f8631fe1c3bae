//! The numbers of a semaphore's holders, on pods and in the status.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use crate::site::{PATIENCE, SHORT_LEASE, Site, election, slow_election, with};
use crate::support::{Store, eventually, pods};

const LABEL: &str = "slot.dlock.dev/web";

/// Each labelled pod's name, by its slot. No two pods may have the same slot.
async fn labelled(site: &Site) -> BTreeMap<String, String> {
    let mut slots = BTreeMap::new();
    for pod in site.namespace().api::<Pod>().list(&Default::default()).await.unwrap() {
        if let Some(slot) = pod.labels().get(LABEL) {
            assert_eq!(slots.insert(slot.clone(), pod.name_any()), None, "slot {slot}");
        }
    }
    slots
}

/// Waits until the labels and the status give just these pods the slots from 0 upwards.
async fn wait_slots(site: &Site, names: &[&str]) {
    let wanted: BTreeMap<_, _> =
        names.iter().enumerate().map(|(slot, name)| (slot.to_string(), name.to_string())).collect();
    eventually(&format!("the slots of {names:?}"), PATIENCE, async || {
        let holders = site.status("web").await.holders.into_iter();
        let shown = holders.filter_map(|holder| Some((holder.slot?.to_string(), holder.name)));
        let seen = (labelled(site).await, shown.collect::<BTreeMap<_, _>>());
        if seen.0 == wanted && seen.1 == wanted { Ok(()) } else { Err(seen) }
    })
    .await;
}

/// Starts the pods one by one, so that they get their slots in this order.
async fn fill(site: &Site, names: &[&str]) {
    for count in 1..=names.len() {
        site.start_pods(&names[count - 1..count]).await;
        wait_slots(site, &names[..count]).await;
    }
}

#[tokio::test]
async fn a_successor_gets_the_vacated_slot_and_the_others_keep_theirs() {
    let site = Site::on(Store::Postgres).await;
    let _replica = site.operator.start().await;
    site.create("web", with(slow_election(), "permits", 3)).await;
    site.create("one", slow_election()).await;
    fill(&site, &["a", "b", "c"]).await;
    site.wait_marked("one", &["a"]).await;
    assert!(!pods::get(site.namespace(), "a").await.labels().contains_key("slot.dlock.dev/one"));

    site.start_pods(&["d"]).await;
    pods::terminate(site.namespace(), "b").await;
    wait_slots(&site, &["a", "d", "c"]).await;
    // This backend is not read directly, so the slots come from the object's status.
    let (code, table) = site.dlock(&["status", "web"]).await;
    assert!(code == 0 && table.contains("held, slot 1"), "{table}");
}

#[tokio::test]
async fn a_slot_label_that_was_edited_is_put_right() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.create("web", with(slow_election(), "permits", 2)).await;
    fill(&site, &["a", "b"]).await;
    site.start_pods(&["standby"]).await;
    for (pod, slot) in [("a", json!(null)), ("b", json!("7")), ("standby", json!("8"))] {
        site.edit_pod(pod, json!({"labels": {LABEL: slot}})).await;
        wait_slots(&site, &["a", "b"]).await;
    }
}

#[tokio::test]
async fn permits_can_be_raised_before_the_pods_come() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.create("web", with(slow_election(), "permits", 2)).await;
    let names = ["a", "b", "c", "d"];
    fill(&site, &names[..1]).await;
    site.edit("web", json!({"permits": 4})).await;
    for count in 2..=names.len() {
        site.start_pods(&names[count - 1..count]).await;
        wait_slots(&site, &names[..count]).await;
    }
}

#[tokio::test]
async fn lowering_permits_unmarks_the_holders_of_the_highest_slots() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "permits", 3)).await;
    fill(&site, &["a", "b", "c"]).await;
    site.start_pods(&["d"]).await;
    pods::terminate(site.namespace(), "a").await;
    wait_slots(&site, &["d", "b", "c"]).await;
    let before = site.marked("web").await;

    site.edit("web", json!({"permits": 2})).await;
    wait_slots(&site, &["d", "b"]).await;
    assert!(site.marked("web").await.iter().all(|(pod, token)| before[pod] == *token));
}
