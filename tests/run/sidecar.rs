//! `dlock sidecar`.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::scene::{PATIENCE, Scene, code, start};
use crate::support::{Process, eventually, free_port, install_crypto_provider};

pub struct Sidecar {
    pub process: Process,
    address: String,
}

impl Sidecar {
    pub fn start(scene: &Scene, name: &str, flags: &[&str]) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = scene.dlock(&["sidecar", "--listen", &address, &scene.lock]);
        command.args(flags).env("DLOCK_POD_NAME", name);
        Self { process: start(command), address }
    }

    pub async fn get(&self, path: &str) -> Option<(u16, Value)> {
        install_crypto_provider();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response = client.get(format!("http://{}{path}", self.address)).send().await.ok()?;
        Some((response.status().as_u16(), response.json().await.ok()?))
    }

    /// Waits until it names `leader`, and `/leader` has this status.
    pub async fn expect(&self, leader: &str, status: u16) {
        eventually(&format!("{leader} and {status}"), PATIENCE, async || {
            let seen = (self.get("/").await, self.get("/leader").await.map(|(status, _)| status));
            let wanted = (Some((200, serde_json::json!({"name": leader}))), Some(status));
            if seen == wanted { Ok(()) } else { Err(seen) }
        })
        .await;
    }
}

#[tokio::test]
async fn followers_know_the_leader_through_a_handover() {
    let scene = Scene::new();
    let a = Sidecar::start(&scene, "a", &[]);
    a.expect("a", 200).await;
    assert_eq!(code(&start(scene.dlock(&["probe", "--tcp", &a.address]))).await, 0);
    let b = Sidecar::start(&scene, "b", &[]);
    b.process.wait_for_output("held by a", PATIENCE).await;
    let c = Sidecar::start(&scene, "c", &[]);
    c.expect("a", 503).await;
    a.process.signal(Signal::SIGTERM);
    assert_eq!(code(&a.process).await, 0);
    b.expect("b", 200).await;
    c.expect("b", 503).await;
}

#[tokio::test]
async fn a_leader_that_was_frozen_steps_down_and_campaigns_again() {
    let scene = Scene::new();
    let a = Sidecar::start(&scene, "a", &["--lease", "2s"]);
    a.expect("a", 200).await;
    let b = Sidecar::start(&scene, "b", &[]);
    a.process.freeze();
    b.expect("b", 200).await;
    a.process.thaw();
    assert_eq!(a.get("/leader").await.unwrap().0, 503);
    a.expect("b", 503).await;
    b.process.signal(Signal::SIGTERM);
    a.expect("a", 200).await;
}
