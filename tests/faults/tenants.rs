//! Those who take locks through Kubernetes objects. They bear with an API server that is down.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::api::DistributedLock;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::journal::now;
use crate::locks::{Claim, ELECTED, ELECTED_PAIR, LEASE, LockUse, ROTA, lease_text, permits};
use crate::marks::{ASKED, Mark, WATCHED, Witness};
use crate::programs::some_ms;
use crate::site::Users;
use crate::support::pods::{self, Report};
use crate::support::unique;

pub const LABELS: &[(&str, &str)] = &[(WATCHED, "candidate")];
pub const PIPELINES: [&str; 2] = ["pipeline-1", "pipeline-2"];
const CANDIDATES: usize = 3;
const RETRY: Duration = Duration::from_millis(300);
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// The fields that every lock's spec has.
pub fn spec(lock: &str, backend: Option<&str>) -> Value {
    let mut spec = json!({"key": lock, "leaseDuration": lease_text(), "permits": permits(lock)});
    if let Some(backend) = backend {
        spec["backendRef"] = json!({"name": backend});
    }
    spec
}

/// Takes locks with one `holder` object after another.
pub async fn pipeline(name: &str, users: &Users, witness: &Witness) {
    let (namespace, mut bell) = (users.operator.namespace(), users.bell.listen());
    let objects = namespace.api::<DistributedLock>();
    for lock in ROTA.into_iter().cycle() {
        let claim = Claim::new(name, LockUse::HolderObject, lock);
        let (name, mut spec) = (unique(&claim.worker), spec(lock, users.backend));
        spec["holder"] = claim.worker.into();
        spec["holdFor"] = "forever".into();
        spec["mode"] = if claim.shared { "Shared" } else { "Exclusive" }.into();
        let annotations = json!({ASKED: claim.asked.as_micros().to_string()});
        let object = json!({"metadata": {"name": name, "annotations": annotations, "labels": {WATCHED: ""}}, "spec": spec});
        let object = serde_json::from_value(object).expect("a lock");
        insist(async || objects.create(&Default::default(), &object).await).await;

        let mut marks = witness.marks.subscribe();
        let holds = |marks: &BTreeMap<Mark, Claim>| marks.keys().any(|mark| mark.0 == name);
        // It keeps its place however long the queue takes, or a slow machine might never serve it.
        while timeout(LEASE, marks.wait_for(holds)).await.is_err() {
            let object = timeout(ANSWER_TIME, objects.get(&name)).await;
            if object.is_ok_and(|object| object.is_ok_and(|object| is_lost(&object))) {
                break;
            }
        }
        sleep(some_ms(50..300)).await;
        insist(async || objects.delete(&name, &Default::default()).await).await;
        bell.rest().await;
    }
}

/// An object that is lost before it is seen to hold never will.
fn is_lost(object: &DistributedLock) -> bool {
    let mut conditions = object.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|condition| condition.type_ == "Acquired" && condition.reason == "Lost")
}

/// Plays the kubelets of the candidates, and ends each elected pod's term in one way or another.
pub async fn kubelets(users: &Users, witness: &Witness) -> ! {
    let (namespace, mut bell) = (users.operator.namespace(), users.bell.listen());
    let api = namespace.api::<Pod>();
    let report = async |name: &str, report| {
        insist(async || pods::report(namespace, name, report).await).await;
    };
    let mut count = 0;
    let mut start_pod = async || {
        count += 1;
        let name = format!("pod-{count}");
        let mut pod = pods::manifest(&name, LABELS);
        pod.annotations_mut().insert(ASKED.into(), now().as_micros().to_string());
        insist(async || api.create(&Default::default(), &pod).await).await;
        report(&name, Report::Ready).await;
    };
    for _ in 0..CANDIDATES {
        start_pod().await;
    }
    let mut marks = witness.marks.subscribe();
    loop {
        bell.rest().await;
        let lock = if rand::random_bool(0.7) { ELECTED } else { ELECTED_PAIR };
        let marked = marks.wait_for(|marks| marks.keys().any(|mark| mark.1 == lock)).await;
        let name = marked.expect("a witness").keys().find(|mark| mark.1 == lock).unwrap().0.clone();
        let ending = rand::random_range(0..8);
        if ending < 3 {
            witness.unproven.borrow_mut().insert(name.clone(), now());
        }
        match ending {
            0 => report(&name, Report::NotReady).await,
            1 => report(&name, Report::NodeLost).await,
            2 => {}
            3..6 => report(&name, Report::Terminated).await,
            6 => report(&name, Report::Crashed).await,
            _ => report(&name, Report::BackingOff).await,
        }
        if ending != 2 {
            let unmarked = marks.wait_for(|marks| marks.keys().all(|mark| mark.0 != name));
            drop(timeout(LEASE, unmarked).await);
        }
        if ending < 6 {
            let forced = DeleteParams::default().grace_period(0);
            insist(async || api.delete(&name, &forced).await).await;
            start_pod().await;
        } else {
            report(&name, Report::Restarted).await;
        }
    }
}

/// Repeats a request until it is done, perhaps by an earlier try whose answer was lost.
async fn insist<T>(request: impl AsyncFn() -> kube::Result<T>) {
    loop {
        match timeout(ANSWER_TIME, request()).await {
            Ok(Ok(_)) => return,
            Ok(Err(kube::Error::Api(status)))
                if status.reason == "AlreadyExists"
                    // An API server that is starting has no custom resources yet.
                    || status.reason == "NotFound" && status.message.ends_with("\" not found") =>
            {
                return;
            }
            _ => sleep(RETRY).await,
        }
    }
}
