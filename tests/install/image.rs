//! The image, pushed to a registry and unpacked again.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::release::{Release, http, lock};
use crate::support::env::repository_path;
use crate::support::{Process, eventually, free_port};
use crate::tools::{run, text};
use crate::{DLOCK, TIMEOUT};

/// Names a layout from `make image`, to test in place of one packed from the test binary. That
/// one is static, so the operator then runs with the image as its root, in a user namespace.
const STATIC_IMAGE: &str = "DLOCK_TEST_IMAGE";

/// Takes the root and a command. Every container has these devices, and a static binary needs them.
const ENTER: &str = r#"
    set -e
    mkdir "$0/dev"
    for device in /dev/random /dev/urandom; do
        touch "$0$device"
        mount --bind "$device" "$0$device"
    done
    exec unshare --map-user=65532 --root "$0" "$@"
"#;

#[tokio::test]
async fn the_operator_serves_locks_from_the_unpacked_image() {
    let work = TempDir::new().unwrap();
    let static_image = std::env::var(STATIC_IMAGE).ok();
    let layout = match &static_image {
        Some(layout) => layout.clone(),
        None => {
            let layout = work.path().join("layout").to_str().unwrap().to_owned();
            run(repository_path("scripts/image"), &[DLOCK, &layout]).await;
            layout
        }
    };
    let root = work.path().join("root");
    let config = push_and_unpack(&layout, &root).await;
    assert_eq!(config["User"], "65532:65532");
    let roots = fs::read_to_string(root.join("etc/ssl/certs/ca-certificates.crt")).unwrap();
    assert!(roots.matches("BEGIN CERTIFICATE").count() > 50);

    let release = Release::install("helm", json!({})).await;
    let replica = release.replica().await;
    let (root_path, entrypoint) = (root.to_str().unwrap(), text(&config["Entrypoint"][0]));
    let command = if static_image.is_some() {
        let confine = ["unshare", "--map-root-user", "--mount", "sh", "-c", ENTER];
        let confine = [&confine[..], &[root_path, entrypoint]].concat();
        let mut command = replica.sandbox.command("operator", &confine);
        reach_cluster_by_name(&release, &root, &mut command).await;
        command
    } else {
        let mut command = replica.sandbox.command("operator", &[&[root_path, entrypoint].concat()]);
        command.env("KUBECONFIG", &replica.kubeconfig);
        command
    };
    let _operator = release.start(command).await;

    let team = release.cluster.namespace("team").await;
    lock(&team, "deploy", json!({"holder": "me", "holdFor": "1h"}), "Acquired").await;
    lock(&team, "job", json!({}), "Ready").await;
    let token = release.dlock_run(&team, &["job", "--", "printenv", "DLOCK_FENCING_TOKEN"]).await;
    assert!(token.unwrap().trim().parse::<u64>().unwrap() > 0);
}

/// Returns the image's configuration.
async fn push_and_unpack(layout: &str, root: &Path) -> Value {
    let address = format!("127.0.0.1:{}", free_port());
    let mut serve = Command::new("crane");
    serve.args(["registry", "serve", "--address", &address]);
    let _registry = Process::spawn("registry", serve);
    let url = format!("http://{address}/v2/");
    eventually("the registry", TIMEOUT, async || http().get(&url).send().await).await;

    let image = format!("{address}/dlock:test");
    let archive = root.with_extension("tar");
    let archive = archive.to_str().unwrap();
    run("crane", &["push", layout, &image]).await;
    run("crane", &["validate", "--remote", &image]).await;
    run("crane", &["export", &image, archive]).await;
    fs::create_dir(root).unwrap();
    run("tar", &["--extract", "--file", archive, "--directory", root.to_str().unwrap()]).await;
    let config: Value = serde_json::from_str(&run("crane", &["config", &image]).await).unwrap();
    config["config"].clone()
}

/// Adds what Kubernetes gives every container. The host's name makes the binary resolve one.
async fn reach_cluster_by_name(release: &Release, root: &Path, command: &mut Command) {
    let account = root.join("var/run/secrets/kubernetes.io/serviceaccount");
    fs::create_dir_all(&account).unwrap();
    fs::write(account.join("token"), release.namespace.token("dlock", None, None).await).unwrap();
    fs::write(account.join("namespace"), release.namespace.name()).unwrap();
    fs::copy(release.cluster.kubeconfig().with_file_name("ca.crt"), account.join("ca.crt"))
        .unwrap();
    fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n").unwrap();
    let port = release.cluster.config().cluster_url.port_u16().unwrap();
    command.env("KUBERNETES_SERVICE_HOST", "localhost");
    command.env("KUBERNETES_SERVICE_PORT", port.to_string());
}
