//! `--at-least`: exit 0 without running means that another run succeeded.

use std::time::Duration;

use crate::scene::{HOLD, PATIENCE, Scene, code, start};
use crate::support::{Process, Proxy, env, eventually};

const HOUR: [&str; 2] = ["--at-least", "1h"];
const RUN: &str = "echo ran >>log";

async fn assert_all_exit_0(runs: &[Process]) {
    for run in runs {
        assert_eq!(code(run).await, 0);
    }
}

async fn outlast_the_window(scene: &Scene) {
    let flags = ["--at-least", "1s", "-w", "50s"];
    let first = scene.holder(&flags, &format!("{RUN}; {HOLD}; sleep 1")).await;
    let runs = [scene.waiter(&flags, RUN).await, scene.waiter(&flags, RUN).await, first];
    scene.write("finish", "");
    assert_all_exit_0(&runs).await;
    assert_eq!(scene.read("log"), "ran\n");
    // This call began after the success, and after its window.
    assert_eq!(code(&scene.run(&flags, RUN)).await, 0);
    assert_eq!(scene.read("log"), "ran\nran\n");
}

#[tokio::test]
async fn a_job_that_outlasts_its_window_runs_once() {
    outlast_the_window(&Scene::new()).await;
}

#[tokio::test]
async fn a_job_that_outlasts_its_window_runs_once_through_the_operator() {
    let (scene, _operator, _replica) = Scene::through_operator("15s").await;
    outlast_the_window(&scene).await;
}

#[tokio::test]
async fn a_job_that_outlasts_its_window_and_has_no_waiters_leaves_the_lock_free() {
    let scene = Scene::new();
    assert_eq!(code(&scene.run(&["--at-least", "100ms"], "sleep 0.2")).await, 0);
    assert_eq!(code(&scene.run(&["-n"], "exit 3")).await, 3);
}

#[tokio::test]
async fn one_waiter_runs_when_the_first_run_fails() {
    let scene = Scene::new();
    let first = scene.holder(&HOUR, &format!("{HOLD}; exit 1")).await;
    let others = [scene.waiter(&HOUR, RUN).await, scene.waiter(&HOUR, RUN).await];
    scene.write("finish", "");
    assert_eq!(code(&first).await, 1);
    assert_all_exit_0(&others).await;
    assert_eq!(scene.read("log"), "ran\n");
}

#[tokio::test]
async fn a_restarted_run_does_not_skip_behind_its_own_dead_claim() {
    let scene = Scene::new();
    let flags = ["--at-least", "1h", "--lease", "4s"];
    scene.holder(&flags, HOLD).await.kill();
    assert_eq!(code(&scene.run(&flags, RUN)).await, 0);
    assert_eq!(scene.read("log"), "ran\n");
}

#[tokio::test]
async fn a_bounded_wait_is_status_75_behind_a_running_holder_and_0_behind_a_finished_one() {
    let scene = Scene::new();
    let first = scene.holder(&HOUR, HOLD).await;
    let assert_status = async |expected| {
        for bound in [&["-n"][..], &["-w", "0.5"]] {
            assert_eq!(code(&scene.run(&[&HOUR, bound].concat(), RUN)).await, expected);
        }
    };
    assert_status(75).await;
    scene.write("finish", "");
    assert_eq!(code(&first).await, 0);
    assert_status(0).await;
    assert_eq!(scene.read("log"), "");
}

#[tokio::test]
async fn an_outage_at_the_start_is_outlasted() {
    let (proxy, url) = Proxy::for_url(&env::postgres_url());
    let scene = Scene::on(&url);
    proxy.cut();
    let runs = [(); 3].map(|()| scene.run(&HOUR, RUN));
    for run in &runs {
        run.wait_for_output("trying again", PATIENCE).await;
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    proxy.heal();
    assert_all_exit_0(&runs).await;
    assert_eq!(scene.read("log"), "ran\n");
}

#[tokio::test]
async fn another_programs_lock_is_neither_a_skip_nor_a_second_run() {
    let scene = Scene::new();
    let mut redis = redis::Client::open(env::redis_url()).unwrap().get_connection().unwrap();
    redis::cmd("SET").arg(&scene.lock).arg("theirs").arg("EX").arg(120).exec(&mut redis).unwrap();
    let run = scene.run(&["--compat", "SetNX", "--at-least", "1h"], RUN);
    assert_eq!((code(&run).await, scene.read("log")), (75, String::new()));
    assert!(run.stderr().contains("whether it succeeded"));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Host {
    Healthy,
    Fails,
    /// Its dlock is killed during the job.
    Dies,
    /// It cannot reach the backend until the others have ended.
    CutOff,
}

#[tokio::test]
async fn each_window_has_exactly_one_success_if_any_host_is_healthy() {
    use Host::{CutOff, Dies, Fails, Healthy};
    let scene = Scene::new();
    let windows = [
        [Healthy, Healthy, Healthy, Healthy],
        [Fails, Dies, Healthy, Healthy],
        [CutOff, Dies, Fails, Healthy],
        [Fails, Fails, Dies, Fails],
    ];
    for (window, hosts) in windows.into_iter().enumerate() {
        let (proxy, cut_url) = Proxy::for_url(&scene.url);
        proxy.cut();
        let mut runs = Vec::new();
        for (index, host) in hosts.into_iter().enumerate() {
            let job = match host {
                Healthy | CutOff => format!("echo {index} >>successes-{window}"),
                Fails => "exit 1".to_owned(),
                Dies => "read _ _ _ dlock _ </proc/$PPID/stat; kill -9 $dlock; sleep 60".to_owned(),
            };
            let job = format!("echo >ran-{window}-{index}; sleep 0.2; {job}");
            let mut command = scene.run_command(&["--at-least", "10s", "--lease", "3s"], &job);
            if host == CutOff {
                command.env("DLOCK_BACKEND", &cut_url);
            }
            // Each host is under way before the next starts, so the faulty ones get their turn.
            let run = start(command);
            let has_run = || scene.path(&format!("ran-{window}-{index}")).exists();
            eventually("it to run or wait", PATIENCE, async || {
                has_run() || !run.stderr().is_empty()
            })
            .await;
            runs.push((host, run));
        }
        runs.sort_by_key(|(host, _)| *host == CutOff);
        let expected = usize::from(hosts.contains(&Healthy));
        let successes = || scene.read(&format!("successes-{window}")).lines().count();
        for (host, run) in &runs {
            if *host == CutOff {
                proxy.heal();
            }
            let status = run.wait(PATIENCE).await;
            assert!(status.success() || *host != Healthy, "window {window}: {status}");
            assert!(!status.success() || successes() == 1, "window {window}: {host:?} exited 0");
        }
        assert_eq!(successes(), expected, "window {window}");
        // A plain run gets the lock only once the window is over.
        assert_eq!(code(&scene.run(&[], "true")).await, 0);
    }
}
