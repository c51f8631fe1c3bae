//! What must hold on every backend.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::scene::{HOLD, PATIENCE, STUBBORN, Scene, code, on_each_backend};
use crate::support::{Direction, eventually};

const SHORT: [&str; 2] = ["--lease", "3s"];

on_each_backend!(
    no_update_is_lost,
    a_killed_holder_never_writes_after_its_successor,
    a_frozen_holder_never_writes_after_its_successor,
    a_cut_off_holder_never_writes_after_its_successor,
    a_hung_connection_is_replaced,
    a_revoked_holder_stops_before_its_successor,
);

async fn no_update_is_lost(scene: Scene) {
    // Five of these together would starve the tests that have a lease to keep.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    scene.write("count", "0\n");
    let script = r#"for _ in $(seq 25); do
        "$DLOCK" run -q "$LOCK" -- sh -c 'read n <count; echo $DLOCK_FENCING_TOKEN >>tokens; echo $((n+1)) >count' || exit
    done"#;
    let workers: Vec<_> = (0..16).map(|_| scene.shell(script)).collect();
    for worker in &workers {
        assert!(worker.wait(PATIENCE * 5).await.success());
    }
    assert_eq!(scene.read("count"), "400\n");
    let tokens: Vec<u64> = scene.read("tokens").lines().map(|line| line.parse().unwrap()).collect();
    assert!(tokens.len() == 400 && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

async fn a_killed_holder_never_writes_after_its_successor(scene: Scene) {
    let holder = scene.holder(&SHORT, STUBBORN).await;
    let successor = scene.successor().await;
    holder.kill();
    scene.assert_took_over(&successor).await;
}

async fn a_frozen_holder_never_writes_after_its_successor(scene: Scene) {
    let holder = scene.holder(&SHORT, STUBBORN).await;
    let successor = scene.successor().await;
    holder.freeze();
    scene.assert_took_over(&successor).await;

    // Its late renewal and release leave the next grant alone.
    let next = scene.run(&["--holder", "next"], &format!("echo >next; {HOLD}"));
    scene.await_file("next").await;
    holder.thaw();
    assert_eq!(code(&holder).await, 76);
    assert_eq!(scene.status().await["holders"][0]["name"], "next");
    scene.write("finish", "");
    assert_eq!(code(&next).await, 0);
}

async fn a_cut_off_holder_never_writes_after_its_successor(scene: Scene) {
    let (proxy, holder) = scene.through_proxy(scene.run_command(&SHORT, STUBBORN));
    scene.await_file("started").await;
    let successor = scene.successor().await;
    proxy.black_hole();
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 76);
    assert!(holder.stderr().contains("the lock was lost"));
}

async fn a_hung_connection_is_replaced(scene: Scene) {
    let (proxy, holder) = scene.through_proxy(scene.run_command(&["--lease", "6s"], HOLD));
    scene.await_file("started").await;
    proxy.hang_existing();
    tokio::time::sleep(Duration::from_millis(6500)).await;
    scene.write("finish", "");
    assert_eq!(code(&holder).await, 0);
}

async fn a_revoked_holder_stops_before_its_successor(scene: Scene) {
    let holder = scene.holder(&["--lease", "3s", "--holder", "stuck"], STUBBORN).await;
    let successor = scene.successor().await;
    assert_eq!(code(&scene.shell(r#""$DLOCK" revoke "$LOCK" --holder other"#)).await, 2);
    let revoke = scene.shell(r#""$DLOCK" revoke "$LOCK" --holder stuck --reason 'it hangs'"#);
    assert_eq!(code(&revoke).await, 0);
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 76);
    assert!(holder.stderr().contains("revoked: it hangs"));
}

#[tokio::test]
async fn a_stall_of_half_a_lease_keeps_the_lock() {
    let scene = Scene::new();
    let (proxy, holder) = scene.through_proxy(scene.run_command(&["--lease", "8s"], HOLD));
    scene.await_file("started").await;
    proxy.black_hole();
    tokio::time::sleep(Duration::from_secs(4)).await;
    proxy.heal();
    tokio::time::sleep(Duration::from_secs(4)).await;
    scene.write("finish", "");
    assert_eq!(code(&holder).await, 0);
}

#[tokio::test]
async fn a_release_that_fails_is_tried_again() {
    let scene = Scene::new();
    let (proxy, holder) = scene.through_proxy(scene.run_command(&["--lease", "30s"], HOLD));
    scene.await_file("started").await;
    let connections = proxy.connections();
    proxy.cut();
    scene.write("finish", "");
    eventually("another try", PATIENCE, async || proxy.connections() > connections + 2).await;
    proxy.heal();
    assert_eq!(code(&holder).await, 0);
    assert_eq!(scene.status().await["holders"], serde_json::json!([]));
}

#[tokio::test]
async fn a_waiter_whose_answers_are_lost_leaves_no_orphan() {
    let scene = Scene::new();
    let _holder = scene.holder(&[], HOLD).await;
    let (proxy, waiter) = scene.through_proxy(scene.run_command(&["--lease", "6s"], "echo >>ran"));
    waiter.wait_for_output("held by", PATIENCE).await;
    proxy.black_hole_one_way(Direction::ToClient);
    scene.write("finish", "");
    waiter.wait_for_output("trying again", PATIENCE).await;
    proxy.disconnect();
    proxy.heal();
    assert_eq!(code(&waiter).await, 0);
    assert_eq!(scene.read("ran"), "\n");
    let status = scene.status().await;
    assert_eq!((&status["holders"], &status["waiters"]), (&serde_json::json!([]), &0.into()));
}

#[tokio::test]
async fn a_waiter_that_expired_is_not_told_that_it_holds() {
    let scene = Scene::new();
    let first = scene.holder(&[], HOLD).await;
    let frozen = scene.waiter(&["--lease", "2s"], "echo frozen >>log").await;
    frozen.freeze();
    let script = "echo >second; while [ -e second ]; do sleep 0.02; done; echo second >>log";
    let second = scene.waiter(&["--holder", "runner-up"], script).await;
    scene.write("finish", "");
    assert_eq!(code(&first).await, 0);
    scene.await_file("second").await;
    frozen.thaw();
    frozen.wait_for_output("held by runner-up", PATIENCE).await;
    std::fs::remove_file(scene.path("second")).unwrap();
    assert_eq!((code(&second).await, code(&frozen).await), (0, 0));
    assert_eq!(scene.read("log"), "second\nfrozen\n");
}

#[tokio::test]
async fn a_waiter_that_gives_up_as_it_is_granted_passes_the_lock_on() {
    let scene = Scene::new();
    let holder = scene.holder(&[], HOLD).await;
    let waiter = scene.waiter(&["--lease", "30s"], "echo >ran").await;
    waiter.freeze();
    scene.write("finish", "");
    assert_eq!(code(&holder).await, 0);
    waiter.signal(Signal::SIGTERM);
    waiter.thaw();
    assert_eq!(code(&waiter).await, 143);
    assert_eq!(code(&scene.run(&["-n"], "test ! -e ran")).await, 0);
}

#[tokio::test]
async fn the_api_server_is_reached_through_a_proxy_unless_it_is_exempt() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    let (report, mut tunnels) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            report.send(()).unwrap();
            tokio::spawn(tunnel(client));
        }
    });
    for (exempt, is_proxied) in [("127.0.0.1", false), ("elsewhere.test", true)] {
        let mut scene = Scene::on("kubernetes");
        scene.variables = vec![("HTTPS_PROXY", proxy.clone()), ("NO_PROXY", exempt.into())];
        assert_eq!(code(&scene.run(&[], "true")).await, 0);
        assert_eq!(tunnels.try_recv().is_ok(), is_proxied);
    }
}

/// Serves one `CONNECT` to a port of the loopback address.
async fn tunnel(client: TcpStream) {
    let (mut client, mut request) = (BufReader::new(client), String::new());
    while !request.ends_with("\r\n\r\n") {
        assert!(client.read_line(&mut request).await.unwrap() > 0);
    }
    let (port, _) = request.strip_prefix("CONNECT 127.0.0.1:").unwrap().split_once(' ').unwrap();
    let mut server = TcpStream::connect(("127.0.0.1", port.parse().unwrap())).await.unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    let _ = copy_bidirectional(&mut client, &mut server).await;
}
