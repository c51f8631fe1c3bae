//! The API server calls the webhook, and the admitted pods' commands run as processes.

use std::fs;
use std::net::TcpListener;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::PostParams;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::TIMEOUT;
use crate::release::{Release, http, lock, restricted_namespace};
use crate::sandbox::Sandbox;
use crate::support::{Namespace, Process, eventually, free_port, pods};

struct Fixture {
    operator: Process,
    team: Namespace,
    release: Release,
}

impl Fixture {
    async fn start() -> Self {
        let release = Release::install("helm", json!({})).await;
        let operator = release.start_operator().await;
        let team = restricted_namespace(&release.cluster).await;
        lock(&team, "web", json!({"leaseDuration": "10s"}), "Ready").await;
        wait_for_webhook(&team).await;
        Self { operator, team, release }
    }

    async fn admit(&self, pod: &Value) -> Sandbox {
        // These pods share one address.
        let mut pod = pod.clone();
        pod["metadata"]["annotations"]["dlock.dev/probe-port"] = json!(free_port().to_string());
        let pod = create(&self.team, &pod, false).await.unwrap();
        Sandbox::prepare(&self.team, &pod).await
    }

    async fn is_marked(&self, pod: &str) -> bool {
        pods::get(&self.team, pod).await.labels().contains_key("held.dlock.dev/web")
    }
}

/// The API server takes a moment to learn of the webhook and its CA.
pub async fn wait_for_webhook(namespace: &Namespace) {
    eventually("the webhook", TIMEOUT, async || {
        let pod = create(namespace, &pod("trial", "client", json!({})), true).await;
        pod.and_then(|pod| pod.spec.unwrap().init_containers.ok_or("not injected".into()))
    })
    .await;
}

/// A restricted pod with this label, and `changes` merged into its one container.
fn pod(name: &str, label: &str, changes: Value) -> Value {
    let mut container = json!({
        "name": "app",
        "image": "app",
        "command": ["true"],
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    json_patch::merge(&mut container, &changes);
    json!({
        "metadata": {
            "name": name,
            "labels": {"dlock.dev/inject": label},
            "annotations": {"dlock.dev/lock": "web"},
        },
        "spec": {"serviceAccountName": "default", "containers": [container]},
    })
}

fn with_args(mut pod: Value, args: &str) -> Value {
    pod["metadata"]["annotations"]["dlock.dev/args"] = json!(args);
    pod
}

async fn create(namespace: &Namespace, pod: &Value, dry_run: bool) -> Result<Pod, String> {
    let pod: Pod = serde_json::from_value(pod.clone()).unwrap();
    let params = PostParams { dry_run, ..Default::default() };
    namespace.api().create(&params, &pod).await.map_err(|error| error.to_string())
}

async fn wait_for_probe(sandbox: &Sandbox, probe: &str, passes: bool) {
    let what = format!("the {probe} to pass: {passes}");
    eventually(&what, TIMEOUT, async || sandbox.probe("app", probe).await.is_ok() == passes).await;
}

#[tokio::test]
async fn run_fails_over_and_keeps_the_meaning_of_probes() {
    let fixture = Fixture::start().await;
    let journal = NamedTempFile::new().unwrap();
    let worker = |name, mut container: Value| {
        let work = "while echo $DLOCK_HOLDER $DLOCK_FENCING_TOKEN >>$0; do sleep 0.05; done";
        container["command"] = json!(["sh", "-c"]);
        container["args"] = json!([work, journal.path()]);
        pod(name, "run", container)
    };
    let writers = || fs::read_to_string(&journal).unwrap().lines().dedup().join(" ");

    // The operator's health endpoint stands in for the application's.
    let first = json!({
        "ports": [{"name": "http", "containerPort": fixture.release.metrics_port}],
        "env": [{"name": "FILE", "value": "ready"}],
        "startupProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1, "failureThreshold": 99},
        "livenessProbe": {"httpGet": {"port": "http", "path": "/healthz"}},
        "readinessProbe": {"exec": {"command": ["test", "-e", "$(FILE)"]}, "periodSeconds": 1},
    });
    let first = fixture.admit(&worker("first", first)).await;
    first.initialise().await;
    let leader = first.start("app");
    eventually("the first to work", TIMEOUT, async || writers().contains("first")).await;
    wait_for_probe(&first, "livenessProbe", true).await;
    wait_for_probe(&first, "readinessProbe", false).await;
    assert!(!fixture.is_marked("first").await, "marked before it is ready");
    fs::write(first.volume("ready"), "").unwrap();
    wait_for_probe(&first, "readinessProbe", true).await;
    eventually("the first's mark", TIMEOUT, async || fixture.is_marked("first").await).await;

    let port = free_port();
    let second = json!({
        "livenessProbe": {"grpc": {"port": free_port()}},
        "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1},
    });
    let second = fixture.admit(&worker("second", second)).await;
    second.initialise().await;
    let standby = second.start("app");
    standby.wait_for_output("first", TIMEOUT).await;
    wait_for_probe(&second, "livenessProbe", true).await;
    wait_for_probe(&second, "readinessProbe", true).await;

    leader.kill_tree();
    pods::crash(&fixture.team, "first").await;
    eventually("the second to work", TIMEOUT, async || writers().contains("second")).await;
    wait_for_probe(&second, "livenessProbe", false).await;
    wait_for_probe(&second, "readinessProbe", false).await;
    let _listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    wait_for_probe(&second, "readinessProbe", true).await;
    eventually("the second's mark", TIMEOUT, async || fixture.is_marked("second").await).await;
    assert!(!fixture.is_marked("first").await);

    let writers = writers();
    let ["first", old, "second", new] = writers.split(' ').collect_vec()[..] else {
        panic!("the work overlapped: {writers}");
    };
    assert!(old.parse::<u64>().unwrap() < new.parse().unwrap());
}

#[tokio::test]
async fn sidecars_fail_over_and_clients_have_what_they_need() {
    let fixture = Fixture::start().await;
    let start = async |name| {
        let address = format!("127.0.0.1:{}", free_port());
        let pod = with_args(pod(name, "sidecar", json!({})), &format!("--listen={address}"));
        let sandbox = fixture.admit(&pod).await;
        let sidecar = sandbox.initialise().await.remove(0);
        let started = async || sandbox.probe("dlock-sidecar", "startupProbe").await;
        eventually("the sidecar to listen", TIMEOUT, started).await;
        (sidecar, address, sandbox)
    };
    let get = async |address: &str, path| {
        http().get(format!("http://{address}{path}")).send().await.unwrap()
    };
    let leads = async |address: &str| get(address, "/leader").await.status() == 200;

    let (leader, first, _files) = start("first").await;
    eventually("the first to lead", TIMEOUT, async || leads(&first).await).await;
    let (standby, second, _files) = start("second").await;
    eventually("the second to know the leader", TIMEOUT, async || {
        get(&second, "/").await.json::<Value>().await.unwrap()["name"] == "first"
    })
    .await;
    assert!(!leads(&second).await);
    leader.signal(Signal::SIGTERM);
    eventually("the second to lead", TIMEOUT, async || leads(&second).await).await;
    standby.signal(Signal::SIGTERM);

    let command = ["/dlock/dlock", "run", "web", "--", "printenv", "DLOCK_HOLDER"];
    let client = fixture.admit(&pod("third", "client", json!({"command": command}))).await;
    client.initialise().await;
    let app = client.start("app");
    assert!(app.wait(TIMEOUT).await.success());
    assert_eq!(app.stdout(), "third\n");
}

#[tokio::test]
async fn a_pod_with_no_resources_to_spare_is_admitted_or_told_what_to_set() {
    let fixture = Fixture::start().await;
    let team = &fixture.team;
    let exactly = |cpu, memory| {
        let size = json!({"cpu": cpu, "memory": memory});
        json!({"requests": size, "limits": size})
    };
    let sized = |label, of_pod: &Value, of_application: &Value| {
        let mut pod = pod("web", label, json!({"resources": of_application}));
        pod["spec"]["resources"] = of_pod.clone();
        pod
    };
    let limit = async |limit: Value| {
        let range = json!({
            "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "sizes"},
            "spec": {"limits": [limit]},
        });
        team.kubectl(&["apply", "-f", "-"], &range.to_string()).await.unwrap();
    };
    let wait_for_refusal = async |pod: Value, advice: &str| {
        eventually(advice, TIMEOUT, async || match create(team, &pod, true).await {
            Err(refusal) if refusal.contains("dlock-sidecar") && refusal.contains(advice) => Ok(()),
            other => Err(format!("{:?}", other.err())),
        })
        .await;
    };
    let (none, full) = (Value::Null, exactly("500m", "256Mi"));
    for label in ["run", "sidecar", "client"] {
        for (of_pod, of_application) in [
            (&json!({"requests": {"cpu": "10m"}}), &none),
            (&exactly("20m", "32Mi"), &none),
            (&full, &full),
        ] {
            create(team, &sized(label, of_pod, of_application), true).await.unwrap();
        }
    }

    limit(json!({"type": "Pod", "max": full["limits"]})).await;
    wait_for_refusal(sized("sidecar", &none, &full), "leave 50m free").await;
    create(team, &sized("sidecar", &none, &exactly("450m", "192Mi")), true).await.unwrap();
    create(team, &sized("sidecar", &full, &full), true).await.unwrap();
    create(team, &sized("run", &none, &full), true).await.unwrap();

    limit(json!({"type": "Container", "min": {"cpu": "100m"}})).await;
    wait_for_refusal(sized("sidecar", &full, &full), "spec.resources.requests.cpu").await;
    create(team, &sized("sidecar", &exactly("600m", "256Mi"), &full), true).await.unwrap();
    create(team, &sized("run", &full, &full), true).await.unwrap();
}

#[tokio::test]
async fn a_sidecar_is_ready_once_it_has_reached_its_lock_and_stays_so_in_an_outage() {
    let fixture = Fixture::start().await;
    let start = async |name| {
        let listen = format!("--listen=127.0.0.1:{}", free_port());
        let mut pod = with_args(pod(name, "sidecar", json!({})), &listen);
        pod["metadata"]["annotations"]["dlock.dev/lock"] = json!("late");
        let sandbox = fixture.admit(&pod).await;
        (sandbox.initialise().await.remove(0), sandbox)
    };
    let readiness =
        async |sandbox: &Sandbox| sandbox.probe("dlock-sidecar", "readinessProbe").await;

    let (leader, first) = start("first").await;
    leader.wait_for_output("trying again", TIMEOUT).await;
    let failure = readiness(&first).await.unwrap_err();
    assert!(failure.contains("the lock cannot be reached"), "{failure}");

    lock(&fixture.team, "late", json!({"leaseDuration": "10s"}), "Ready").await;
    leader.wait_for_output("leading", TIMEOUT).await;
    readiness(&first).await.unwrap();
    let (standby, second) = start("second").await;
    eventually("the standby to be ready", TIMEOUT, async || readiness(&second).await).await;

    fixture.operator.kill();
    standby.wait_for_output("trying again", TIMEOUT).await;
    readiness(&first).await.unwrap();
    readiness(&second).await.unwrap();
}

#[tokio::test]
async fn the_webhook_is_idempotent_refuses_with_advice_and_fails_closed() {
    let fixture = Fixture::start().await;
    let team = &fixture.team;
    let probed = json!({"startupProbe": {"tcpSocket": {"port": 80}}});
    for label in ["run", "sidecar", "client"] {
        let once = create(team, &pod("web", label, probed.clone()), true).await.unwrap();
        let metadata =
            json!({"name": "web", "labels": once.labels(), "annotations": once.annotations()});
        let copy = json!({"metadata": metadata, "spec": once.spec});
        assert_eq!(create(team, &copy, true).await.unwrap().spec, once.spec, "{label}");
    }

    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "sizes"},
        "spec": {"limits": [{"type": "Container", "min": {"cpu": "100m", "memory": "100Mi"}}]},
    });
    team.kubectl(&["apply", "-f", "-"], &range.to_string()).await.unwrap();
    eventually("a sidecar that fits the LimitRange", TIMEOUT, async || {
        let admitted = json!(create(team, &pod("web", "sidecar", json!({})), true).await?);
        let size = &admitted["spec"]["initContainers"][1]["resources"]["requests"];
        let fits = *size == json!({"cpu": "100m", "memory": "100Mi"});
        if fits { Ok(()) } else { Err(size.to_string()) }
    })
    .await;

    let run = pod("web", "run", json!({}));
    let mut two = run.clone();
    two["spec"]["containers"] = json!([run["spec"]["containers"][0], {"name": "b", "image": "b"}]);
    for (pod, advice) in [
        (pod("web", "run", json!({"command": null})), "add `command`"),
        (pod("web", "yes", json!({})), "run, sidecar or client"),
        (two, "add the annotation dlock.dev/container"),
        (with_args(run.clone(), "--wiat 5m"), "--wiat"),
        (with_args(run.clone(), "--wait soon"), "soon"),
        (with_args(run.clone(), "--preempt-after 1m"), "set preemptAfter"),
        (with_args(run.clone(), "--at-least 1h --and other"), "cannot go with --and"),
        (with_args(pod("web", "sidecar", json!({})), "--tag a --tag b"), "give --tag once"),
        (with_args(run.clone(), "--shared other"), "dlock.dev/args"),
    ] {
        let refusal = create(team, &pod, true).await.unwrap_err();
        assert!(refusal.contains(advice), "{refusal} lacks {advice}");
    }

    let mut unlabelled = pod("plain", "run", json!({}));
    unlabelled["metadata"]["labels"] = json!({});
    create(team, &unlabelled, false).await.unwrap();
    create(team, &pod("labelled", "run", json!({})), false).await.unwrap();
    let label = async |pod, label| team.kubectl(&["label", pod, label], "").await;
    let refusal = label("pod/plain", "dlock.dev/inject=run").await.unwrap_err();
    assert!(refusal.contains("already exists"), "{refusal}");

    fixture.operator.kill();
    label("pod/plain", "a=b").await.unwrap();
    label("pod/labelled", "a=b").await.unwrap();
    label("pod/labelled", "dlock.dev/inject-").await.unwrap();
    let refusal = create(team, &run, true).await.unwrap_err();
    assert!(refusal.contains("failed calling webhook"), "{refusal}");
    create(&fixture.release.namespace, &run, true).await.unwrap();
    unlabelled["metadata"]["name"] = json!("other");
    create(team, &unlabelled, true).await.unwrap();
}
