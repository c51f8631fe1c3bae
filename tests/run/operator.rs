//! The commands, through the operator and its resources.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::scene::{HOLD, PATIENCE, STUBBORN, Scene, code, start};
use crate::sidecar::Sidecar;
use crate::support::{Cluster, Operator, Replica, Store, eventually};

/// A DistributedLock and a running operator, with the variables that the webhook would set.
pub async fn installed(store: Store) -> (Scene, Operator, Replica) {
    let operator = Operator::install(&Cluster::shared().await).await;
    let mut scene = Scene::on("");
    let mut spec = json!({"leaseDuration": "5s"});
    if store != Store::Kubernetes {
        spec["backendRef"] = json!({"name": operator.backend(store).await});
    }
    operator.apply_lock(&scene.lock, spec).await;
    let replica = operator.start().await;
    let namespace = operator.namespace();
    namespace.create_service_account("app").await;
    scene.write("token", &(namespace.token("app", Some("dlock"), None).await + "\n"));
    scene.write("ca.crt", &operator.ca().await);
    scene.variables = vec![
        ("DLOCK_SERVER", replica.url()),
        ("DLOCK_TOKEN_FILE", "token".into()),
        ("DLOCK_CA_FILE", "ca.crt".into()),
        ("NAMESPACE", namespace.name().into()),
    ];
    (scene, operator, replica)
}

#[tokio::test]
async fn a_resources_lock_is_revoked_on_any_backend() {
    for store in [Store::Kubernetes, Store::Postgres] {
        let (scene, operator, _replica) = installed(store).await;
        let _other_replica = operator.start().await;
        let holder = scene.holder(&["--holder", "stuck"], STUBBORN).await;
        let successor = scene.successor().await;
        let revoke = |holder| {
            scene.shell(&format!(
                r#""$DLOCK" revoke -n $NAMESPACE $LOCK --holder {holder} --reason hung"#
            ))
        };
        assert_eq!(code(&revoke("other")).await, 2);
        assert_eq!(code(&revoke("stuck")).await, 0);
        scene.assert_took_over(&successor).await;
        assert_eq!(code(&holder).await, 76);
        assert!(holder.stderr().contains("hung"));
        let object =
            operator.namespace().kubectl(&["get", "dlock", &scene.lock, "-o", "yaml"], "").await;
        assert!(!object.unwrap().contains("revoke.dlock.dev"));
    }
}

#[tokio::test]
async fn status_joins_resources_with_their_leases() {
    let (scene, operator, _replica) = installed(Store::Kubernetes).await;
    let backend = operator.backend(Store::Redis).await;
    operator.apply_lock("elsewhere", json!({"backendRef": {"name": backend}})).await;
    let _holder = scene.holder(&["--holder", "first"], HOLD).await;
    let _waiter = scene.waiter(&["--holder", "second"], "true").await;
    eventually("a full report", PATIENCE, async || {
        let run = scene.run(&["--tag", "order-7"], r#""$DLOCK" status -n $NAMESPACE"#);
        assert_eq!(code(&run).await, 0);
        let shown = run.stdout();
        let parts = [
            "3 locks: 2 held, 1 waiting",
            "first",
            "waiting #1",
            "second",
            "order-7",
            "CLUSTER",
            "): ready",
        ];
        if parts.iter().all(|part| shown.contains(part)) { Ok(()) } else { Err(shown) }
    })
    .await;
    let missing = scene.shell(r#""$DLOCK" status -n $NAMESPACE ../missing"#);
    assert_eq!(code(&missing).await, 69);
    assert!(missing.stderr().contains("there is no DistributedLock"));
}

#[tokio::test]
async fn a_claim_through_the_operator_excludes_one_on_the_backend() {
    let (scene, _operator, _replica) = installed(Store::Kubernetes).await;
    let script = r#""$DLOCK" run -n $LOCK true && "$DLOCK" run -n -E 9 --backend kubernetes -N $NAMESPACE $LOCK true"#;
    assert_eq!(code(&scene.run(&[], script)).await, 9);
    assert_eq!(code(&start(scene.dlock(&["run", "missing", "true"]))).await, 69);
    assert_eq!(code(&scene.run(&["-N", "default"], "true")).await, 69);
    for _ in 0..2 {
        assert_eq!(code(&scene.run(&["--at-least", "1m"], "echo ran >>log")).await, 0);
    }
    assert_eq!(scene.read("log"), "ran\n");
}

#[tokio::test]
async fn sidecars_follow_the_leader_through_the_operator() {
    let (scene, _operator, _replica) = installed(Store::Redis).await;
    let a = Sidecar::start(&scene, "a", &[]);
    a.expect("a", 200).await;
    let b = Sidecar::start(&scene, "b", &[]);
    b.process.wait_for_output("held by a", PATIENCE).await;
    let c = Sidecar::start(&scene, "c", &[]);
    c.expect("a", 503).await;
    a.process.kill();
    b.expect("b", 200).await;
    c.expect("b", 503).await;
}

#[tokio::test]
async fn a_revoke_that_is_stopped_leaves_no_request_for_a_later_operator() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (scene, namespace) = (Scene::on(""), operator.namespace());
    operator.apply_lock(&scene.lock, json!({})).await;
    let is_requested = async || {
        let shown = namespace.kubectl(&["get", "dlock", &scene.lock, "-o=json"], "").await;
        shown.unwrap().contains("revoke.dlock.dev")
    };
    let revoke =
        start(scene.dlock(&["revoke", "-n", namespace.name(), &scene.lock, "--holder", "web-0"]));
    eventually("the request", PATIENCE, async || is_requested().await).await;
    revoke.signal(Signal::SIGTERM);
    assert_eq!(code(&revoke).await, 1);
    assert!(!is_requested().await);
}
