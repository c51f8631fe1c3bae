//! `dlock acquire` and `dlock release`.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::scene::{HOLD, PATIENCE, Scene, code, on_each_backend, start};
use crate::support::{Process, env, eventually, free_port};

fn acquire(scene: &Scene, holder: &str, hold_for: &str, flags: &[&str]) -> Process {
    let mut command = scene.dlock(&["acquire", &scene.lock, "--holder", holder, "--for", hold_for]);
    command.args(flags);
    start(command)
}

/// Waits for `dlock acquire` to succeed, and returns the token that it printed.
async fn token(acquire: Process) -> u64 {
    assert_eq!(code(&acquire).await, 0);
    acquire.stdout().strip_suffix('\n').unwrap().parse().unwrap()
}

/// Returns what `dlock release` said.
async fn release(scene: &Scene, holder: &str, flags: &[&str]) -> String {
    let mut command = scene.dlock(&["release", &scene.lock, "--holder", holder]);
    command.args(flags);
    let release = start(command);
    assert_eq!((code(&release).await, release.stdout()), (0, String::new()));
    release.stderr()
}

async fn table(scene: &Scene) -> String {
    let status = start(scene.dlock(&["status", &scene.lock]));
    assert_eq!(code(&status).await, 0);
    status.stdout()
}

on_each_backend!(the_lock_is_held_until_its_name_releases_it, the_lock_ends_when_its_time_is_up);

async fn the_lock_is_held_until_its_name_releases_it(scene: Scene) {
    let first = token(acquire(&scene, "one", "10m", &[])).await;
    assert_eq!(token(acquire(&scene, "one", "10m", &["-n"])).await, first);
    assert!(release(&scene, "two", &[]).await.contains("two does not hold"));
    for refused in [scene.run(&["-n"], "echo ran"), acquire(&scene, "two", "10m", &["-w", "0.2"])] {
        assert_eq!((code(&refused).await, refused.stdout()), (75, String::new()));
        assert!(refused.stderr().contains("held by one"));
    }
    let status = scene.status().await;
    assert_eq!(status["holders"].as_array().unwrap().len(), 1);
    assert_eq!(status["holders"][0]["fencingToken"], first);
    assert_eq!(status["waiters"], 0);

    let next = acquire(&scene, "two", "10m", &[]);
    next.wait_for_output("held by one", PATIENCE).await;
    assert_eq!(release(&scene, "one", &[]).await, "");
    assert!(token(next).await > first);
    assert!(release(&scene, "one", &[]).await.contains("one does not hold"));
    assert_eq!(code(&scene.run(&["-n"], "true")).await, 75);
    assert_eq!(release(&scene, "two", &[]).await, "");
    assert_eq!(code(&scene.run(&["-n"], "true")).await, 0);
}

async fn the_lock_ends_when_its_time_is_up(scene: Scene) {
    let began = Instant::now();
    let first = token(acquire(&scene, "one", "2s", &[])).await;
    let next = scene.run(&[], "echo $DLOCK_FENCING_TOKEN");
    assert!(token(next).await > first);
    assert!(began.elapsed() >= Duration::from_secs(2));
}

/// One test waits on all the backends at once, because the wait must outlast a default lease.
#[tokio::test]
async fn the_lock_outlives_its_process_by_more_than_a_lease() {
    let urls = [
        "kubernetes".to_owned(),
        env::postgres_url(),
        env::mysql_url(),
        env::redis_url(),
        env::zookeeper_url(),
    ];
    let outlives = async |url: &String| {
        let scene = Scene::on(url);
        let first = token(acquire(&scene, "one", "10m", &[])).await;
        assert_eq!(code(&scene.run(&["-w", "17s"], "true")).await, 75, "{url}");
        assert_eq!(token(acquire(&scene, "one", "10m", &["-n"])).await, first);
        assert_eq!(release(&scene, "one", &[]).await, "");
    };
    futures::future::join_all(urls.iter().map(outlives)).await;
}

#[tokio::test]
async fn repeating_starts_the_time_again_and_never_shortens_it() {
    let scene = Scene::new();
    let mut ends = Vec::new();
    for hold_for in ["10m", "10m", "2h", "1s"] {
        token(acquire(&scene, "one", hold_for, &[])).await;
        let status = scene.status().await;
        let end = status["holders"][0]["heldUntil"].as_str().unwrap();
        ends.push(end.parse::<jiff::Timestamp>().unwrap());
    }
    assert!(ends.is_sorted_by(|a, b| a < b), "{ends:?}");
    assert!(ends[2].duration_since(ends[1]).as_mins() >= 110, "{ends:?}");
    assert!(table(&scene).await.contains("held for "));
}

#[tokio::test]
async fn a_grant_whose_time_is_up_does_not_come_back() {
    let scene = Scene::new();
    let has_expired = async || table(&scene).await.contains("expired");
    let first = token(acquire(&scene, "one", "1s", &[])).await;
    eventually("the time to run out", PATIENCE, has_expired).await;
    assert!(token(acquire(&scene, "one", "1s", &["-n"])).await > first);
    eventually("the time to run out again", PATIENCE, has_expired).await;
    assert!(release(&scene, "one", &[]).await.contains("its time ran out"));
}

#[tokio::test]
async fn a_release_says_that_a_call_under_its_name_is_still_waiting() {
    let scene = Scene::new();
    token(acquire(&scene, "one", "10m", &[])).await;
    let waiting = acquire(&scene, "two", "10m", &[]);
    waiting.wait_for_output("held by one", PATIENCE).await;
    assert!(release(&scene, "two", &[]).await.contains("stop that dlock acquire"));
}

#[tokio::test]
async fn calls_that_wait_under_one_name_get_one_grant() {
    let scene = Scene::new();
    let _holder = scene.holder(&["--holder", "one"], HOLD).await;
    // A command that runs under the same name is another holder.
    assert!(release(&scene, "one", &[]).await.contains("does not hold"));
    assert_eq!(code(&acquire(&scene, "one", "10m", &["-n"])).await, 75);

    let calls = [(); 3].map(|()| acquire(&scene, "two", "10m", &[]));
    for call in &calls {
        call.wait_for_output("held by one", PATIENCE).await;
    }
    let [cancelled, first, retried] = calls;
    cancelled.signal(Signal::SIGTERM);
    assert_eq!((code(&cancelled).await, cancelled.stdout()), (1, String::new()));
    assert_eq!(scene.status().await["waiters"], 2);
    scene.write("finish", "");
    assert_eq!(token(first).await, token(retried).await);
    assert_eq!(scene.status().await["waiters"], 0);
    assert_eq!(release(&scene, "two", &[]).await, "");
    assert_eq!(scene.status().await["holders"], json!([]));
}

#[tokio::test]
async fn a_repeat_takes_no_second_permit_and_claims_no_more_than_is_held() {
    for (flags, named) in [(&["--permits", "2"][..], "--permits 2"), (&["--shared"], "--shared")] {
        let scene = Scene::new();
        let first = token(acquire(&scene, "one", "10m", flags)).await;
        assert_eq!(token(acquire(&scene, "one", "10m", flags)).await, first);
        assert!(token(acquire(&scene, "two", "10m", &[flags, &["-n"]].concat())).await > first);
        let alone = acquire(&scene, "one", "10m", &[]);
        assert_eq!((code(&alone).await, alone.stdout()), (2, String::new()));
        assert!(alone.stderr().contains(named));
    }
}

#[tokio::test]
async fn a_tag_is_a_lock_of_its_own() {
    let scene = Scene::new();
    token(acquire(&scene, "one", "10m", &["--tag", "staging"])).await;
    token(acquire(&scene, "two", "10m", &["-n"])).await;
    assert!(release(&scene, "one", &[]).await.contains("does not hold"));
    assert_eq!(code(&scene.run(&["-n", "--tag", "staging"], "true")).await, 75);
    assert_eq!(release(&scene, "one", &["--tag", "staging"]).await, "");
    assert_eq!(code(&scene.run(&["-n", "--tag", "staging"], "true")).await, 0);
}

#[tokio::test]
async fn a_revoked_name_is_told_when_it_repeats_the_call() {
    let scene = Scene::new();
    let first = token(acquire(&scene, "one", "10m", &[])).await;
    let revoke = scene.shell(r#""$DLOCK" revoke "$LOCK" --holder one --reason 'it hangs'"#);
    assert_eq!(code(&revoke).await, 0);
    let repeated = acquire(&scene, "one", "10m", &[]);
    assert_eq!((code(&repeated).await, repeated.stdout()), (76, String::new()));
    assert!(repeated.stderr().contains("it hangs"));
    release(&scene, "one", &[]).await;
    assert!(token(acquire(&scene, "one", "10m", &["-n"])).await > first);
}

#[tokio::test]
async fn bad_usage_names_the_flag_even_when_the_backend_is_down() {
    let scene = Scene::on(&format!("redis://127.0.0.1:{}", free_port()));
    let long_name = "x".repeat(300);
    for (holder, hold_for, flags, named) in [
        ("one", "10ms", &[][..], "--for"),
        ("one", "367d", &[], "--for"),
        ("one", "forever", &[], "--for"),
        (" ", "1m", &[], "--holder"),
        (&long_name, "1m", &[], "--holder"),
        ("one", "1m", &["--permits", "0"], "--permits"),
        ("one", "1m", &["--compat", "SetNX"], "--compat"),
        ("one", "1m", &["--backend", ""], "--backend"),
    ] {
        let refused = acquire(&scene, holder, hold_for, flags);
        assert_eq!((code(&refused).await, refused.stdout()), (2, String::new()), "{named}");
        assert!(refused.stderr().contains(named), "{named}");
    }
    assert_eq!(code(&acquire(&scene, "one", "1m", &["-n"])).await, 69);
}
