//! `dlock status`, `handover` and `kubectl get` never hide a holder.

use serde_json::{Value, json};

use crate::operator::installed;
use crate::scene::{HOLD, PATIENCE, Scene, code, start};
use crate::support::{Cluster, Kind, Operator, Server, Store, env, eventually, pods, unique};

/// What `dlock` prints, with single spaces between columns. It must exit with `expected`.
async fn printed(scene: &Scene, arguments: &[&str], expected: i32) -> String {
    let process = start(scene.dlock(arguments));
    assert_eq!(code(&process).await, expected, "{arguments:?}");
    squeeze(&(process.stdout() + &process.stderr()))
}

fn squeeze(table: &str) -> String {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

async fn table(scene: &Scene, arguments: &[&str]) -> String {
    printed(scene, &[&["status"], arguments].concat(), 0).await
}

async fn locks(scene: &Scene, arguments: &[&str]) -> Vec<Value> {
    let json = table(scene, &[arguments, &["-o", "json"]].concat()).await;
    serde_json::from_str::<Value>(&json).unwrap()["locks"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_shows(shown: &str, parts: &[&str]) {
    for part in parts {
        assert!(shown.contains(part), "{part:?} is not in:\n{shown}");
    }
}

pub async fn wait_for(operator: &Operator, lock: &str, path: &str, value: &str) {
    let path = format!("-o=jsonpath={{.status.{path}}}");
    eventually(&format!("{lock} to have {value}"), PATIENCE, async || {
        let found = operator.namespace().kubectl(&["get", "dlock", lock, &path], "").await.unwrap();
        if found == value { Ok(()) } else { Err(found) }
    })
    .await;
}

/// A scene whose `dlock` acts as a user who may only read DistributedLocks.
async fn as_viewer(operator: &Operator) -> Scene {
    let namespace = operator.namespace();
    namespace.create_service_account("viewer").await;
    let role = ["create", "role", "viewer", "--verb=get,list", "--resource=distributedlocks"];
    namespace.kubectl(&role, "").await.unwrap();
    let account = format!("--serviceaccount={}:viewer", namespace.name());
    let binding = ["create", "rolebinding", "viewer", "--role=viewer", &account];
    namespace.kubectl(&binding, "").await.unwrap();
    let mut scene = Scene::on("");
    let kubeconfig = namespace.kubeconfig_for("viewer", None).await;
    scene.variables = vec![("KUBECONFIG", kubeconfig.display().to_string())];
    eventually("the role to apply", PATIENCE, async || {
        code(&start(scene.dlock(&["status"]))).await == 0
    })
    .await;
    scene
}

#[tokio::test]
async fn a_lock_whose_tags_are_held_is_not_called_free() {
    let scene = Scene::on(&env::postgres_url());
    assert_shows(&table(&scene, &[&scene.lock]).await, &[" free"]);
    let _holder = scene.holder(&["--tag", "eu", "--holder", "web-2"], HOLD).await;
    let shown = table(&scene, &[&scene.lock]).await;
    assert!(!shown.contains("free"), "{shown}");
    assert_shows(&shown, &["tags held", "eu held web-2"]);
    assert_eq!(scene.status().await["state"], "TagsHeld");
}

#[tokio::test]
async fn a_backend_is_searched_for_the_name_in_other_namespaces() {
    let scene = Scene::on(&env::postgres_url());
    let _holder = scene.holder(&["-N", "shop", "--holder", "web-0"], HOLD).await;
    for typed in [scene.lock.clone(), format!("dlock/{}", scene.lock)] {
        let shown = table(&scene, &[&typed]).await;
        assert!(!shown.contains("free"), "{shown}");
        assert_shows(&shown, &[&format!("shop/{} held web-0", scene.lock)]);
    }
    assert_eq!(locks(&scene, &["-n", "other", &scene.lock]).await[0]["state"], "Free");

    let shared = Scene::on(&env::postgres_url());
    let _holder = shared.holder(&["--holder", "web-1"], HOLD).await;
    assert_shows(&table(&shared, &["-n", "shop", &shared.lock]).await, &["held web-1"]);
}

#[tokio::test]
async fn no_spelling_of_a_held_lock_is_called_free() {
    let (mut scene, operator, _replica) = installed(Store::Kubernetes).await;
    let namespace = operator.namespace().name();
    let _holder = scene.holder(&["--holder", "web-0"], HOLD).await;
    scene.variables = vec![("DLOCK_NAMESPACE", namespace.into())];
    assert_shows(&table(&scene, &[&scene.lock]).await, &["held web-0"]);

    let (direct, key) = (Scene::on("kubernetes"), format!("{namespace}/{}", scene.lock));
    for arguments in [&[&*key][..], &["-n", namespace, &key]] {
        assert_shows(&table(&direct, arguments).await, &["held web-0"]);
    }
    let refusal = printed(&direct, &["status", "-n", namespace, "dlock/other"], 2).await;
    assert_shows(&refusal, &["whose key may differ"]);
}

#[tokio::test]
async fn a_backend_that_may_have_forgotten_a_holder_shows_no_lock_as_free() {
    let server = Server::start(Kind::Redis, &[]).await;
    let scene = Scene::on(&server.url());
    let waiter = scene.run(&[], "true");
    waiter.wait_for_output("paused", PATIENCE).await;
    let shown = table(&scene, &[&scene.lock]).await;
    assert!(!shown.contains("free"), "{shown}");
    assert_shows(&shown, &["1 unknown", "grants are paused"]);
}

#[tokio::test]
async fn what_status_cannot_see_is_unknown() {
    for store in [Store::Kubernetes, Store::Postgres] {
        let (scene, operator, _replica) = installed(store).await;
        let _holder = scene.holder(&["--tag", "eu"], HOLD).await;
        wait_for(&operator, &scene.lock, "conditions[0].status", "True").await;
        let viewer = as_viewer(&operator).await;
        let shown = table(&viewer, &[&scene.lock]).await;
        assert!(!shown.contains("free"), "{shown}");
        assert_shows(&shown, &[&format!("{} unknown", scene.lock), "last reported"]);
        let row = operator.namespace().kubectl(&["get", "dlock"], "").await.unwrap();
        assert!(!row.contains("Free"), "{row}");
    }
}

#[tokio::test]
async fn the_operator_shows_holders_waiters_and_tags_to_a_pod() {
    let (mut scene, operator, replica) = installed(Store::Postgres).await;
    operator.apply_lock("by-key", json!({"key": "orders/eu"})).await;
    let _holder = scene.holder(&["--tag", "eu", "--holder", "first"], HOLD).await;
    let _waiter = scene.waiter(&["--tag", "eu", "--holder", "second"], "true").await;
    let parts = ["tags held", "eu held first", "eu waiting #1 second", "RENEWED CLUSTER"];
    let namespace = operator.namespace();
    assert_shows(&table(&scene, &["-n", namespace.name(), &scene.lock]).await, &parts);

    // The pod's ServiceAccount may read nothing, or the pod has no token for the API server.
    let powerless = namespace.kubeconfig_for("app", None).await;
    for kubeconfig in [powerless.display().to_string(), "missing".to_owned()] {
        scene.variables.push(("KUBECONFIG", kubeconfig));
        assert_shows(&table(&scene, &[&scene.lock]).await, &parts);
    }
    assert_shows(&table(&scene, &["orders/eu"]).await, &["by-key orders/eu free"]);
    assert_shows(&printed(&scene, &["status", "missing"], 69).await, &["no DistributedLock"]);
    assert_shows(&printed(&scene, &["status", "-n", "default", "x"], 69).await, &["namespace"]);
    assert_shows(&printed(&scene, &["status"], 2).await, &["give its name or key"]);

    scene.variables = vec![("DLOCK_LOCK", scene.lock.clone())];
    let flags = ["--server", &replica.url(), "--token-file", "token", "--ca-file", "ca.crt"];
    assert_shows(&table(&scene, &flags).await, &parts);
    replica.stop().await;
    assert_shows(
        &printed(&scene, &[&["status"], &flags[..]].concat(), 69).await,
        &["cannot reach"],
    );
}

#[tokio::test]
async fn objects_that_share_a_key_are_one_lock_with_a_holder_and_waiters() {
    for store in [Store::Kubernetes, Store::Postgres] {
        let operator = Operator::install(&Cluster::shared().await).await;
        let (scene, namespace) = (Scene::on(""), operator.namespace());
        let mut spec = json!({"key": "production", "holdFor": "1d"});
        if store != Store::Kubernetes {
            spec["backendRef"] = json!({"name": operator.backend(store).await});
        }
        let _replica = operator.start().await;
        // The queue's order is not that of the names.
        for (name, field, value) in
            [("b", "state", "Acquired"), ("c", "position", "1"), ("a", "position", "2")]
        {
            spec["holder"] = format!("pipeline-{name}").into();
            operator.apply_lock(name, spec.clone()).await;
            wait_for(&operator, name, field, value).await;
        }
        operator.apply_lock("unrelated", json!({})).await;

        let full_key = format!("{}/production", namespace.name());
        for typed in ["production", &full_key, "a", "dlock/c", "distributedlock.dlock.dev/b"] {
            let shown = table(&scene, &["-n", namespace.name(), typed]).await;
            let rows = ["held pipeline-b b", "waiting #1 pipeline-c c", "waiting #2 pipeline-a a"];
            assert_shows(&shown, &rows);
            assert!(shown.starts_with("1 lock: 1 held, 2 waiting\n"), "{shown}");
            assert_eq!(shown.matches("pipeline-").count(), 3, "{shown}");
        }
        assert_eq!(locks(&scene, &["-n", namespace.name()]).await.len(), 2);
        let everywhere = locks(&scene, &["-A", &full_key]).await;
        assert_eq!(everywhere[0]["objects"].as_array().unwrap().len(), 3);

        let rows = squeeze(&namespace.kubectl(&["get", "dlocks"], "").await.unwrap());
        assert_shows(&rows, &["a Waiting pipeline-b", "b Acquired pipeline-b", "c Waiting"]);

        let revoke = ["revoke", "-n", namespace.name(), "production", "--holder", "pipeline-b"];
        assert_shows(&printed(&scene, &revoke, 0).await, &[&format!("Revoked {full_key}")]);
        wait_for(&operator, "b", "state", "Lost").await;
    }
}

#[tokio::test]
async fn a_lease_that_no_object_names_is_shown() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (mut scene, namespace) = (Scene::on("kubernetes"), operator.namespace().name());
    let _holder = scene.holder(&["-N", namespace, "--holder", "cron"], HOLD).await;
    scene.url.clear();
    for arguments in [&["-n", namespace][..], &["-n", namespace, &scene.lock]] {
        assert_shows(&table(&scene, arguments).await, &[&format!("{} held cron", scene.lock)]);
    }
}

#[tokio::test]
async fn an_election_shows_its_standbys_or_says_that_it_cannot() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (scene, namespace) = (Scene::on(""), operator.namespace());
    for (name, app) in [("sick", "web"), ("other", "db"), ("web-0", "web"), ("web-1", "web")] {
        pods::start(namespace, name, &[("app", app)]).await;
    }
    pods::set_not_ready(namespace, "sick").await;
    let _replica = operator.start().await;
    operator.apply_lock("web", json!({"podSelector": {"matchLabels": {"app": "web"}}})).await;
    wait_for(&operator, "web", "holders[0].name", "web-1").await;
    let shown = table(&scene, &["-n", namespace.name()]).await;
    assert_shows(&shown, &["1 held, 0 waiting, 1 on standby", "held web-1", "standby web-0"]);

    let viewer = as_viewer(&operator).await;
    assert_shows(&table(&viewer, &["web"]).await, &["held web-1", "standbys in", "are unknown"]);
    assert_eq!(locks(&viewer, &["web"]).await[0]["standbys"], Value::Null);
}

#[tokio::test]
async fn status_and_handover_name_the_cluster_that_holds() {
    // Two operators in two namespaces share nothing but the backend, as two clusters would.
    let (scene, key) = (Scene::on(""), unique("web"));
    let mut clusters = Vec::new();
    for name in ["east", "west"] {
        let operator = Operator::install(&Cluster::shared().await).await;
        pods::start(operator.namespace(), "web-0", &[("app", "web")]).await;
        let backend = unique(name);
        let shared = json!({"url": env::postgres_url(), "keyScope": "Shared"});
        operator.apply_backend(&backend, shared).await;
        let replica = operator.start_with(None, &["--cluster-name", name]).await;
        let spec = json!({
            "backendRef": {"name": backend}, "key": key, "leaseDuration": "8s",
            "podSelector": {"matchLabels": {"app": "web"}},
        });
        operator.apply_lock("web", spec).await;
        wait_for(&operator, "web", "holders[0].name", "web-0").await;
        clusters.push((operator, replica));
    }
    let (east, west) = (&clusters[0].0, &clusters[1].0);
    wait_for(east, "web", "waiters", "1").await;
    let [in_east, in_west] = [east, west].map(|operator| operator.namespace().name());

    let lock = &locks(&scene, &["-n", in_west, "web"]).await[0];
    assert_eq!(lock["holders"][0]["cluster"], "east");
    assert_eq!(lock["standbys"], json!([{"name": "web-0", "object": "web"}]));
    let refusal = printed(&scene, &["handover", "-n", in_west, "dlock/web"], 69).await;
    assert_shows(&refusal, &["held by web-0 in cluster east"]);
    let refusal = printed(&scene, &["handover", "-n", in_east, &key], 69).await;
    assert_shows(&refusal, &["no other pod can take web", "another cluster"]);

    // The waiter in the west is ahead of the pod that the east chooses next.
    pods::start(east.namespace(), "web-1", &[("app", "web")]).await;
    let moved = printed(&scene, &["handover", "-n", in_east, "web"], 0).await;
    assert_shows(&moved, &["moved from web-0 to web-0 in cluster west"]);
}
