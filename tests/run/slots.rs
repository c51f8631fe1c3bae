//! The numbers of a semaphore's holders.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::scene::{PATIENCE, Scene, code, on_each_backend, start};
use crate::sidecar::Sidecar;
use crate::support::{Process, eventually};

/// Writes its slot to the file `name`, and holds until that file is removed.
fn worker(scene: &Scene, name: &str) -> Process {
    let script = format!("echo $DLOCK_SLOT >{name}; while [ -e {name} ]; do sleep 0.02; done");
    scene.run(&["--permits", "3", "--lease", "3s", "--holder", name], &script)
}

on_each_backend!(a_successor_gets_the_slot_that_was_vacated);

async fn a_successor_gets_the_slot_that_was_vacated(scene: Scene) {
    let mut workers = Vec::new();
    for (slot, name) in ["a", "b", "c"].into_iter().enumerate() {
        workers.push(worker(&scene, name));
        assert_eq!(scene.await_file(name).await, slot.to_string());
    }
    for name in ["d", "e"] {
        let waiter = worker(&scene, name);
        waiter.wait_for_output("held by", PATIENCE).await;
        workers.push(waiter);
    }
    workers[1].signal(Signal::SIGTERM);
    assert_eq!(scene.await_file("d").await, "1");
    workers[0].kill();
    assert_eq!(scene.await_file("e").await, "0");

    let status = scene.status().await;
    let holders = status["holders"].as_array().unwrap().iter();
    let slots: Vec<_> = holders.map(|holder| json!([holder["name"], holder["slot"]])).collect();
    assert_eq!(json!(slots), json!([["c", 2], ["d", 1], ["e", 0]]));
    let table = start(scene.dlock(&["status", &scene.lock]));
    assert_eq!(code(&table).await, 0);
    assert!(table.stdout().contains("held, slot 2"));
}

#[tokio::test]
async fn a_lock_with_one_permit_gives_slot_0_and_shows_none() {
    let scene = Scene::new();
    let run = scene.run(&[], r#"echo $DLOCK_SLOT; "$DLOCK" status $LOCK -o json >status"#);
    assert_eq!((code(&run).await, run.stdout()), (0, "0\n".into()));
    let status = scene.read("status");
    assert!(status.contains("fencingToken") && !status.contains("slot"), "{status}");
}

#[tokio::test]
async fn each_leading_sidecar_answers_with_its_slot() {
    let scene = Scene::new();
    let mut sidecars = Vec::new();
    for (slot, name) in ["a", "b"].into_iter().enumerate() {
        let sidecar = Sidecar::start(&scene, name, &["--permits", "2"]);
        let leads = async || sidecar.get("/leader").await.filter(|(status, _)| *status == 200);
        let (_, answer) = eventually("the sidecar to lead", PATIENCE, leads).await;
        assert_eq!((&answer["name"], &answer["slot"]), (&json!(name), &json!(slot)));
        sidecars.push(sidecar);
    }
}
