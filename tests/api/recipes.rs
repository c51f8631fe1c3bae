//! The programs in `examples/` do what the manual says.

#[path = "../../examples/guard.rs"]
mod guard;
#[path = "../../examples/lost.rs"]
mod lost;
#[path = "../../examples/remote.rs"]
mod remote;

use std::process::Command;

use dlock::Client;
use serde_json::json;

use crate::site::{PATIENCE, Site};
use crate::support::{Process, Store, env, unique};

const EXAMPLE: &str = "EXAMPLE_TO_RUN";

/// Runs `command` with the variables that the webhook sets.
async fn in_pod(site: &Site, mut command: Command) -> Process {
    let config = site.remote_config(&site.replica.url()).await;
    std::fs::write(&config.token_file, &site.caller.token).unwrap();
    command
        .env("DLOCK_SERVER", config.server)
        .env("DLOCK_TOKEN_FILE", config.token_file)
        .env("DLOCK_CA_FILE", config.ca_file.unwrap())
        .env("DLOCK_NAMESPACE", site.namespace().name())
        .env("no_proxy", "127.0.0.1");
    Process::spawn("example", command)
}

#[tokio::test]
async fn curl_waits_works_and_releases() {
    let site = Site::start().await;
    let api = &site.caller;
    site.lock("nightly", json!({"leaseDuration": "10m"})).await;
    let blocker = "nightly/claims/before";
    let before = api.put(blocker).await.held();
    let mut command = Command::new("bash");
    command.arg(env::repository_path("examples/claim.sh")).arg("nightly");
    let recipe = in_pod(&site, command).await;
    api.wait_for_waiters("nightly", 1).await;
    assert_eq!(recipe.stdout(), "");
    api.delete(blocker).await.expect(204);
    assert!(recipe.wait(PATIENCE).await.success());
    let output = recipe.stdout();
    let token = output.lines().next().unwrap().strip_prefix("working with token ").unwrap();
    assert!(token.parse::<u64>().unwrap() > before);
    assert_eq!(api.get("nightly").await.expect(200)["holders"], json!([]));
}

/// The examples read their environment, so each runs in a copy of this process.
#[test]
fn the_rust_examples_run() {
    match std::env::var(EXAMPLE).as_deref() {
        Ok("guard") => guard::main().unwrap(),
        Ok("lost") => lost::main().unwrap(),
        Ok("remote") => remote::main().unwrap(),
        _ => drive_the_rust_examples(),
    }
}

#[tokio::main]
async fn drive_the_rust_examples() {
    let example = |name: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "recipes::the_rust_examples_run", "--nocapture"])
            .env(EXAMPLE, name);
        command
    };
    let finishes = async |process: Process, saying: &str| {
        assert!(process.wait(PATIENCE).await.success());
        assert!(process.stdout().contains(saying), "{}", process.stdout());
    };
    let site = Site::start().await;
    site.lock("orders", json!({"leaseDuration": "10m"})).await;
    finishes(in_pod(&site, example("remote")).await, "shipping order 42").await;
    site.caller.put("orders/claims/other?tag=order-42").await.held();
    finishes(in_pod(&site, example("remote")).await, "skipping order 42: held by default").await;

    // On the backend itself, it shares a queue with the operator's lock of the same name.
    site.lock("nightly", json!({"leaseDuration": "10m"})).await;
    site.caller.put("nightly/claims/other").await.held();
    let mut direct = example("guard");
    let kubeconfig = site.namespace().kubeconfig_for("dlock", None).await;
    direct.env("DLOCK_BACKEND", "kubernetes").env("KUBECONFIG", kubeconfig);
    let direct = Process::spawn("example", direct);
    site.caller.wait_for_waiters("nightly", 1).await;
    site.caller.delete("nightly/claims/other").await.expect(204);
    finishes(direct, "working with token").await;

    site.lock("leader", json!({"leaseDuration": "6s"})).await;
    let leader = in_pod(&site, example("lost")).await;
    leader.wait_for_output("leading with token", PATIENCE).await;
    site.replica.kill();
    leader.wait_for_output("stepped down: the lock was lost", PATIENCE).await;
}

#[tokio::test]
async fn a_fencing_token_keeps_a_former_holder_from_writing() {
    let (url, schema) = (Store::Postgres.url(), unique("fenced"));
    let psql = async |arguments: &[&str]| {
        let mut command = Command::new("psql");
        command.args([&url, "-X", "-At", "-v", "ON_ERROR_STOP=1"]).args(arguments);
        command.env("PGOPTIONS", format!("-c search_path=\"{schema}\""));
        let process = Process::spawn("psql", command);
        assert!(process.wait(PATIENCE).await.success());
        process.stdout()
    };
    let recipe = env::repository_path("examples/fenced_write.sql");
    let write = async |token: u64, body: &str| {
        let (token, body) = (format!("token={token}"), format!("body={body}"));
        psql(&["-v", &token, "-v", &body, "-f", recipe.to_str().unwrap()])
            .await
            .contains("INSERT 0 1")
    };
    psql(&["-c", &format!("CREATE SCHEMA \"{schema}\"")]).await;
    let client = Client::connect(&url).await.unwrap();
    let former = client.lock(&schema).acquire().await.unwrap();
    let stale = former.token();
    assert!(write(stale, "first").await);
    drop(former);
    let successor = client.lock(&schema).acquire().await.unwrap();
    assert!(write(successor.token(), "it's new").await);
    assert!(!write(stale, "late").await);
    assert_eq!(psql(&["-c", "SELECT body FROM reports"]).await, "it's new\n");
    successor.release().await.unwrap();
    psql(&["-c", &format!("DROP SCHEMA \"{schema}\" CASCADE")]).await;
}
