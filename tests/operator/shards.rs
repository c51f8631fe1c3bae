//! Locks with `shards`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use dlock::Client;
use dlock::api::MAX_SHARDS;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use crate::site::{PATIENCE, SHORT_LEASE, Site, election, slow_election, with};
use crate::support::{eventually, pods};

/// Each shard's pod and token.
pub type Holders = BTreeMap<u32, (String, u64)>;

/// Reads the holders from one listing of the pods, and checks that no shard has two.
pub async fn holders(site: &Site) -> Holders {
    let mut holders = Holders::new();
    for pod in site.namespace().api::<Pod>().list(&Default::default()).await.unwrap() {
        let Some(text) = pod.annotations().get("shards.dlock.dev/web") else { continue };
        for (shard, token) in serde_json::from_str::<BTreeMap<u32, u64>>(text).unwrap() {
            assert_eq!(holders.insert(shard, (pod.name_any(), token)), None, "shard {shard}");
        }
    }
    holders
}

/// Waits until the pods have these shares, in rising order.
pub async fn wait_shares(site: &Site, shares: &[usize]) -> Holders {
    eventually(&format!("the shares {shares:?}"), PATIENCE, async || {
        let (holders, mut by_pod) = (holders(site).await, BTreeMap::<String, usize>::new());
        holders.values().for_each(|(pod, _)| *by_pod.entry(pod.clone()).or_default() += 1);
        let mut found: Vec<_> = by_pod.into_values().collect();
        found.sort_unstable();
        if found == shares { Ok(holders) } else { Err((holders, site.status("web").await)) }
    })
    .await
}

/// The shards that have another grant, whose token must be higher.
fn moved(before: &Holders, after: &Holders) -> Vec<u32> {
    let moved: Vec<_> = before.keys().copied().filter(|s| before[s] != after[s]).collect();
    assert!(moved.iter().all(|shard| before[shard].1 < after[shard].1), "{before:?} {after:?}");
    moved
}

async fn wait_no_claims(site: &Site, shards: std::ops::Range<u32>) {
    for shard in shards {
        let tag = shard.to_string();
        let key = dlock::Key::new(Some(site.namespace().name()), "web", Some(&tag)).unwrap();
        eventually(&format!("{key} to be free"), PATIENCE, async || {
            site.leases.inspect(&key).await.unwrap().claims.is_empty().then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn six_pods_split_twelve_shards_through_a_join_a_death_and_the_deletion_of_the_lock() {
    let site = Site::new().await;
    site.start_pods(&["a", "b", "c", "d", "e", "f"]).await;
    let _replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "shards", 12)).await;
    let first = wait_shares(&site, &[2; 6]).await;
    assert!(first.keys().copied().eq(0..12));
    let status = site.wait_reason("web", "Acquired", "12 of 12 shards").await;
    let shards = status.shards.unwrap();
    assert_eq!(
        (shards.total, shards.held, shards.by_pod["a"], status.transitions),
        (12, 12, 2, 12)
    );

    let began = Instant::now();
    site.start_pods(&["g"]).await;
    let second = wait_shares(&site, &[1, 1, 2, 2, 2, 2, 2]).await;
    assert!(began.elapsed() >= SHORT_LEASE, "the former holder was not given time to stop");
    let [shard] = moved(&first, &second)[..] else { panic!("{first:?} became {second:?}") };
    assert!(site.wait_event("web", "Rebalanced").await.contains(&format!("(shard {shard})")));

    // With this lease, only the proof of the pod's death can move its shards within the test.
    site.edit("web", json!({"leaseDuration": "10m"})).await;
    site.wait_status("web", "the edit", |status| status.observed_generation == Some(2)).await;
    let dead = &second[&0].0;
    pods::terminate(site.namespace(), dead).await;
    let third = wait_shares(&site, &[2; 6]).await;
    let of_the_dead = second.iter().filter(|(_, (pod, _))| pod == dead).map(|(shard, _)| *shard);
    assert_eq!(moved(&second, &third), Vec::from_iter(of_the_dead));

    site.delete("web").await;
    wait_shares(&site, &[]).await;
    for pod in third.values().map(|(pod, _)| pod).collect::<BTreeSet<_>>() {
        pods::terminate(site.namespace(), pod).await;
    }
    wait_no_claims(&site, 0..12).await;
}

#[tokio::test]
async fn a_shard_is_a_tag_that_can_be_revoked_and_that_a_program_gets_once_it_is_removed() {
    let site = Site::new().await;
    site.start_pods(&["a", "b"]).await;
    let _replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "shards", 4)).await;
    let first = wait_shares(&site, &[2, 2]).await;

    let (code, said) = site.dlock(&["revoke", "web", "--tag", "1", "--holder", &first[&1].0]).await;
    assert_eq!(code, 0, "{said}");
    wait_shares(&site, &[1, 2]).await;
    let second = wait_shares(&site, &[2, 2]).await;
    assert_eq!(moved(&first, &second), [1]);

    let program = Client::new(site.leases.clone()).in_namespace(site.namespace().name());
    assert!(program.lock("web").tag("3").try_acquire().await.is_err());
    let began = Instant::now();
    site.edit("web", json!({"shards": 3})).await;
    let guard = program.lock("web").tag("3").holder("job").acquire_within(PATIENCE).await.unwrap();
    assert!(began.elapsed() >= SHORT_LEASE && guard.token() > second[&3].1);
    assert!(moved(&holders(&site).await, &second).is_empty());

    site.edit("web", json!({"shards": 4})).await;
    site.wait_reason("web", "Acquired", "3 of 4 shards; shard 3 waits for job").await;
    guard.release().await.unwrap();
    wait_shares(&site, &[2, 2]).await;
}

#[tokio::test]
async fn what_was_removed_while_no_replica_ran_and_marks_that_dlock_did_not_make_are_cleared() {
    let site = Site::new().await;
    site.start_pods(&["a", "b"]).await;
    let replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "shards", 4)).await;
    let first = wait_shares(&site, &[2, 2]).await;
    replica.stop().await;

    site.edit("web", json!({"shards": 1})).await;
    pods::start(site.namespace(), "other", &[]).await;
    site.edit_pod("other", json!({"annotations": {"shards.dlock.dev/web": r#"{"9":1}"#}})).await;
    let _replica = site.operator.start().await;
    assert_eq!(wait_shares(&site, &[1]).await[&0].0, first[&0].0);
    wait_no_claims(&site, 1..4).await;
}

#[tokio::test]
async fn shards_count_against_the_limit_on_locks_and_an_edit_past_it_stops_no_holder() {
    let site = Site::new().await;
    site.start_pods(&["a", "b"]).await;
    let _replica = site.operator.start_with(None, &["--max-locks-per-namespace=4"]).await;
    site.create("web", with(slow_election(), "shards", 4)).await;
    let first = wait_shares(&site, &[2, 2]).await;
    site.wait_reason("web", "Acquired", "4 of 4 shards").await;
    site.create("one-more", json!({})).await;
    site.wait_reason("one-more", "TooManyLocks", "limit of 4 locks").await;

    site.edit("web", json!({"shards": 6})).await;
    let status = site.wait_reason("web", "TooManyLocks", "each shard counts as one").await;
    assert_eq!(status.shards.map(|shards| (shards.total, shards.held)), Some((4, 4)));
    assert_eq!(holders(&site).await, first);
}

#[tokio::test]
async fn one_pod_can_hold_the_most_shards_and_leave_them_all_to_another() {
    let site = Site::new().await;
    site.start_pods(&["a"]).await;
    let _replica = site.operator.start().await;
    site.create("web", with(slow_election(), "shards", MAX_SHARDS)).await;
    let first = wait_shares(&site, &[MAX_SHARDS as usize]).await;
    pods::terminate(site.namespace(), "a").await;
    wait_shares(&site, &[]).await;
    site.start_pods(&["b"]).await;
    let second = wait_shares(&site, &[MAX_SHARDS as usize]).await;
    assert_eq!(moved(&first, &second).len(), MAX_SHARDS as usize);
}

#[tokio::test]
async fn twelve_separate_elections_over_six_pods_give_each_pod_two() {
    let site = Site::new().await;
    site.start_pods(&["a", "b", "c", "d", "e", "f"]).await;
    let locks: Vec<_> = (0..12).map(|index| format!("lock-{index}")).collect();
    for lock in &locks {
        site.create(lock, slow_election()).await;
    }
    let _replica = site.operator.start().await;
    let mut by_pod = BTreeMap::<String, usize>::new();
    for lock in &locks {
        *by_pod
            .entry(site.wait_reason(lock, "Acquired", "").await.holders.remove(0).name)
            .or_default() += 1;
    }
    assert_eq!(Vec::from_iter(by_pod.into_values()), [2; 6]);
}
