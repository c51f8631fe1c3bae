use serde_json::{Value, json};

use super::mutate::{Injected, inject};
use super::settings::InjectionSettings;
use crate::fuzz;

const SOCKET: &str = "--probe-socket=/dlock/probes.sock";
const PORT: &str = "--probe-port=14041";

fn try_inject(pod: &Value) -> Result<Injected, String> {
    let settings = InjectionSettings {
        image: "dlock:test".into(),
        pull_policy: "Never".into(),
        server_url: "https://dlock.test.svc".into(),
        usage_check: None,
    };
    inject(pod, &settings, "the CA", &[]).map_err(|refusal| refusal.to_string())
}

fn injected(pod: &Value) -> Value {
    try_inject(pod).expect("an admitted pod").pod
}

/// A pod with this label, and `changes` merged into its one container.
fn pod(label: &str, changes: Value) -> Value {
    let mut container = json!({"name": "app", "command": ["serve"], "args": ["--fast"]});
    json_patch::merge(&mut container, &changes);
    json!({
        "metadata": {
            "labels": {"dlock.dev/inject": label},
            "annotations": {"dlock.dev/lock": "web"},
        },
        "spec": {"containers": [container]},
    })
}

fn annotated(mut pod: Value, key: &str, value: Value) -> Value {
    json_patch::merge(&mut pod["metadata"]["annotations"], &json!({key: value}));
    pod
}

fn app(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap()).collect()
}

fn delegated_probes(pod: &Value) -> Value {
    let flag = app(pod)["command"][2].as_str().unwrap();
    assert!(!flag.contains('$'), "the kubelet would expand {flag}");
    serde_json::from_str(flag.strip_prefix("--probes=").unwrap()).unwrap()
}

#[test]
fn run_wraps_the_command_and_takes_input_as_typed() {
    let typed = annotated(pod("Run", json!({})), "dlock.dev/lock", json!(" Web\r\n"));
    let pod = injected(&annotated(typed, "dlock.dev/args", json!("-s\r\n--tag 'a b'\r\n")));
    let command = json!([
        "/dlock/dlock",
        "run",
        "-s",
        "--tag",
        "a b",
        "--probes={}",
        SOCKET,
        PORT,
        "web",
        "--",
        "serve"
    ]);
    assert_eq!(app(&pod)["command"], command);
    assert_eq!(app(&pod)["args"], json!(["--fast"]));
}

#[test]
fn injecting_twice_changes_nothing() {
    let probe = json!({"tcpSocket": {"port": 80}});
    for label in ["run", "sidecar", "client"] {
        let once = injected(&pod(label, json!({"startupProbe": probe, "livenessProbe": probe})));
        assert_eq!(injected(&once), once, "{label}");
    }
}

#[test]
fn a_copy_of_an_injected_pod_is_never_left_unprotected() {
    let once = injected(&pod("run", json!({})));
    let mut new_command = once.clone();
    new_command["spec"]["containers"][0]["command"] = json!(["other"]);
    let command = json!(["/dlock/dlock", "run", "--probes={}", SOCKET, PORT, "web", "--", "other"]);
    assert_eq!(app(&injected(&new_command))["command"], command);

    let new_lock = annotated(once, "dlock.dev/lock", json!("db"));
    assert!(try_inject(&new_lock).unwrap_err().contains("not for the lock db"));
}

#[test]
fn the_sidecar_starts_last_and_unknown_fields_stay_in_place() {
    let mut original = annotated(pod("sidecar", json!({})), "dlock.dev/args", json!("--listen X"));
    original["spec"]["initContainers"] = json!([{"name": "migrate", "novelty": 1}]);
    let pod = injected(&original);
    let init = &pod["spec"]["initContainers"];
    assert_eq!(names(init), ["dlock-install", "migrate", "dlock-sidecar"]);
    assert_eq!(init[1]["novelty"], 1);
    assert_eq!(init[2]["restartPolicy"], "Always");
    assert_eq!(init[2]["startupProbe"]["exec"]["command"][2], "--tcp=X");
    assert_eq!(app(&pod)["command"], json!(["serve"]));
}

#[test]
fn only_the_named_container_runs_under_the_lock() {
    let mut original = pod("run", json!({}));
    original["spec"]["containers"] = json!([{"name": "proxy"}, app(&original)]);
    assert!(try_inject(&original).unwrap_err().contains("one of proxy, app"));
    let pod = injected(&annotated(original, "dlock.dev/container", json!("app")));
    assert_eq!(pod["spec"]["containers"][0], json!({"name": "proxy"}));
    assert_eq!(pod["spec"]["containers"][1]["command"][0], "/dlock/dlock");
}

#[test]
fn probes_keep_their_meaning() {
    let pod = injected(&pod(
        "run",
        json!({
            "ports": [{"name": "web", "containerPort": 8080}],
            "env": [{"name": "WORD", "value": "\"quoted\""}],
            "startupProbe": {"httpGet": {"port": "web", "path": "/$(WORD)"}, "periodSeconds": 3},
            "livenessProbe": {
                "exec": {"command": ["$(WORD)", "$$(WORD)", "$(date $$)", "$PATH $(", "$"]},
                "initialDelaySeconds": 30,
                "failureThreshold": 7,
            },
        }),
    ));
    let delegated = delegated_probes(&pod);
    assert_eq!(delegated["startup"]["httpGet"], json!({"port": 8080, "path": "/$(WORD)"}));
    let command = json!(["\"quoted\"", "$(WORD)", "$(date $$)", "$PATH $(", "$"]);
    assert_eq!(delegated["liveness"]["exec"]["command"], command);
    assert_eq!(delegated["liveness"]["initialDelaySeconds"], 30);

    let relay = ["/dlock/dlock", "probe", "--socket=/dlock/probes.sock", "liveness"];
    let liveness = json!({"exec": {"command": relay}, "failureThreshold": 7, "timeoutSeconds": 3});
    assert_eq!(app(&pod)["livenessProbe"], liveness);
    assert_eq!(app(&pod).get("startupProbe"), None);
    assert_eq!(app(&pod)["readinessProbe"]["periodSeconds"], 3);
}

#[test]
fn network_probes_become_http_probes_wherever_a_port_can_be_had() {
    let port = |pod: &Value| app(&injected(pod))["livenessProbe"]["httpGet"]["port"].as_u64();
    let probed = pod("run", json!({"livenessProbe": {"tcpSocket": {"port": 80}}}));
    assert_eq!(port(&probed), Some(14041));
    let chosen = |text| annotated(probed.clone(), "dlock.dev/probe-port", json!(text));
    assert_eq!((port(&chosen("9000\n")), port(&chosen("None"))), (Some(9000), None));
    assert!(try_inject(&chosen("70000")).unwrap_err().contains("a port that no container uses"));

    let (mut taken, mut on_host) = (probed.clone(), probed);
    taken["spec"]["containers"][0]["ports"] = json!([{"containerPort": 14041}]);
    on_host["spec"]["hostNetwork"] = json!(true);
    assert_eq!((port(&taken), port(&on_host)), (Some(14042), None));

    let only_exec = injected(&pod("run", json!({"readinessProbe": {"exec": {"command": ["x"]}}})));
    assert!(!app(&only_exec)["command"].to_string().contains("--probe-port"));
}

#[test]
fn injected_containers_start_in_a_pod_that_runs_as_root() {
    let mut original = pod("client", json!({}));
    original["spec"]["securityContext"] = json!({"runAsUser": 0});
    let pod = injected(&original);
    assert_eq!(pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"], 65532);
}

#[test]
fn the_installer_passes_the_admission_rules_that_the_application_does() {
    let installer = |changes| injected(&pod("run", changes))["spec"]["initContainers"][0].take();
    let resources =
        json!({"requests": {"cpu": "100m", "memory": "100Mi"}, "limits": {"memory": "1Gi"}});
    let plain = installer(json!({"resources": resources}));
    assert_eq!(plain["resources"], resources);
    assert_eq!(plain["securityContext"].get("seccompProfile"), None);
    let profile = json!({"type": "RuntimeDefault"});
    let confined = installer(json!({"securityContext": {"seccompProfile": profile}}));
    assert_eq!(confined["securityContext"]["seccompProfile"], profile);
}

#[test]
fn a_pod_that_may_not_find_the_operator_gets_a_warning() {
    let mut on_host = pod("run", json!({}));
    on_host["spec"]["hostNetwork"] = json!(true);
    assert!(try_inject(&on_host).unwrap().warnings[0].contains("ClusterFirstWithHostNet"));
}

#[test]
fn a_hook_that_runs_without_the_lock_gets_a_warning() {
    let hook = json!({"lifecycle": {"postStart": {"exec": {"command": ["migrate"]}}}});
    assert!(try_inject(&pod("run", hook)).unwrap().warnings[0].contains("postStart"));
}

#[test]
fn a_backend_in_the_environment_gets_a_warning_and_may_set_the_lease() {
    let direct = pod("run", json!({"env": [{"name": "DLOCK_BACKEND", "value": "kubernetes"}]}));
    let direct = annotated(direct, "dlock.dev/args", json!("--lease 5s"));
    assert!(try_inject(&direct).unwrap().warnings[0].contains("not the DistributedLock"));
}

#[test]
fn the_binary_s_volume_keeps_no_node_from_being_removed() {
    let key = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    let plain = pod("client", json!({}));
    assert_eq!(injected(&plain)["metadata"]["annotations"][key], "dlock-binary");
    let listing = annotated(plain, key, json!("cache"));
    assert_eq!(injected(&listing)["metadata"]["annotations"][key], "cache,dlock-binary");
}

#[test]
fn a_refusal_says_what_to_change() {
    let run = |key, value| annotated(pod("run", json!({})), key, value);
    let mut on_host = pod("sidecar", json!({}));
    on_host["spec"]["hostNetwork"] = json!(true);
    let mut copy = injected(&pod("run", json!({"livenessProbe": {"tcpSocket": {"port": 80}}})));
    copy["spec"]["containers"][0]["command"] = json!(["other"]);
    for (pod, advice) in [
        (copy, "would ask itself"),
        (run("dlock.dev/args", json!("--lease=30s")), "leaseDuration"),
        (run("dlock.dev/args", json!("--priority 1 --preempt-after 1m")), "set preemptAfter"),
        (pod("true", json!({})), "run, sidecar or client"),
        (pod("run", json!({"command": null})), "add `command`"),
        (pod("run", json!({"livenessProbe": {"tcpSocket": {"port": "db"}}})), "`ports`"),
        (pod("run", json!({"env": "A=1"})), "not a pod"),
        (run("dlock.dev/lock", Value::Null), "add the annotation dlock.dev/lock"),
        (run("dlock.dev/lock", json!("--help")), "name of a DistributedLock"),
        (run("dlock.dev/lock", json!("a".repeat(64))), "at most 63"),
        (run("dlock.dev/container", json!("ap")), "one of app"),
        (run("dlock.dev/args", json!("--tag 'open")), "quote"),
        (run("dlock.dev/args", json!("-n other -- true")), "only flags"),
        (annotated(pod("sidecar", json!({})), "dlock.dev/container", json!("ap")), "one of app"),
        (on_host, "hostNetwork"),
        (Value::Null, "not a pod"),
    ] {
        let refusal = try_inject(&pod).unwrap_err();
        assert!(refusal.contains(advice), "{refusal:?} lacks {advice:?}");
    }
}

#[test]
fn a_fuzzed_pod_is_refused_or_injected_once() {
    let container = json!({
        "ports": [{"name": "web", "containerPort": 80}],
        "env": [{"name": "A", "value": "$(B)"}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "startupProbe": {"exec": {"command": ["check", "$(A)"]}, "failureThreshold": 3},
        "readinessProbe": {"httpGet": {"port": "web"}, "timeoutSeconds": 1},
    });
    let samples = ["run", "run", "sidecar", "client"].map(|label| {
        let mut pod =
            annotated(pod(label, container.clone()), "dlock.dev/args", json!("--tag 'a b'"));
        pod["spec"]["initContainers"] = json!([{"name": "init"}]);
        pod["spec"]["volumes"] = json!([{"name": "data"}]);
        pod
    });
    fuzz::documents(&samples, |pod| {
        if let Ok(once) = try_inject(pod) {
            assert_eq!(injected(&once.pod), once.pod);
        }
    });
}
