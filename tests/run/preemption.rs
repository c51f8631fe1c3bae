//! `--preempt-after`.

use std::time::{Duration, Instant};

use crate::scene::{HOLD, STUBBORN, Scene, code, on_each_backend, start};

const URGENT: [&str; 6] = ["--holder", "urgent", "--priority", "5", "--preempt-after", "1s"];
const BRIEFLY: [&str; 4] = ["-w", "3s", "--lease", "2s"];

on_each_backend!(a_preempted_holder_stops_before_its_successor);

async fn a_preempted_holder_stops_before_its_successor(scene: Scene) {
    let holder = scene.holder(&["--lease", "3s"], STUBBORN).await;
    let began = Instant::now();
    let successor = scene.run(&URGENT, "echo new >>log; sleep 0.3");
    assert_eq!(code(&holder).await, 76);
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert!(holder.stderr().contains("preempted by urgent, which has priority 5"));
    scene.assert_took_over(&successor).await;
}

#[tokio::test]
async fn a_holder_stays_for_an_equal_and_for_a_waiter_that_would_give_up() {
    let scene = Scene::new();
    let holder = scene.holder(&["--priority", "5"], HOLD).await;
    assert_eq!(code(&scene.run(&[&URGENT[..], &BRIEFLY].concat(), "true")).await, 75);
    for wait in ["--nonblock", "--wait=3s"] {
        let hasty = scene.run(&["--priority", "9", "--preempt-after", "1s", wait], "true");
        assert_eq!(code(&hasty).await, 2);
        assert!(hasty.stderr().contains("--preempt-after cannot go with -n"));
    }
    let status = scene.status().await;
    assert!(status["holders"][0]["revoked"].is_null(), "{status}");
    scene.write("finish", "");
    assert_eq!(code(&holder).await, 0);
}

#[tokio::test]
async fn a_lock_that_was_promised_for_a_time_is_not_preempted() {
    let scene = Scene::new();
    let acquire = ["acquire", &scene.lock, "--holder", "pipeline", "--for", "10m", "--tag", "a"];
    assert_eq!(code(&start(scene.dlock(&acquire))).await, 0);
    assert_eq!(code(&scene.run(&["--at-least", "10m", "--tag", "b"], "true")).await, 0);
    let waiter = |tag| scene.run(&[&URGENT[..], &BRIEFLY, &["--tag", tag]].concat(), "true");
    for waiter in &["a", "b"].map(waiter) {
        assert_eq!(code(waiter).await, 75);
    }
    assert_eq!(code(&start(scene.dlock(&acquire))).await, 0);
}
