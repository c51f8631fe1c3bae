//! The command's tree is dead before the lock moves on, whatever becomes of `dlock`.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, geteuid};

use crate::scene::{DLOCK, HOLD, PATIENCE, STUBBORN, Scene, code, is_gone, start};
use crate::support::{Process, eventually};

const SHORT: [&str; 2] = ["--lease", "3s"];
const NOBODY: u32 = 65534;

#[tokio::test]
async fn what_the_command_leaves_behind_dies_before_the_release() {
    let scene = Scene::new();
    let holder = scene.holder(&["--linger", "200ms"], STUBBORN).await;
    let successor = scene.successor().await;
    scene.write("finish", "");
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 0);
}

#[tokio::test]
async fn a_signal_to_the_whole_group_misses_the_watchdog() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let scene = Scene::new();
        let holder = scene.holder(&SHORT, STUBBORN).await;
        let successor = scene.successor().await;
        killpg(holder.pid(), signal).unwrap();
        scene.assert_took_over(&successor).await;
    }
}

#[tokio::test]
async fn dlock_stands_in_for_a_killed_watchdog() {
    let scene = Scene::new();
    let holder = scene.holder(&[], STUBBORN).await;
    let successor = scene.successor().await;
    kill(scene.pid_in("watchdog").await, Signal::SIGKILL).unwrap();
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 137);
}

#[tokio::test]
async fn a_stopped_watchdog_is_woken() {
    let scene = Scene::new();
    let holder = scene.holder(&["--linger", "0"], STUBBORN).await;
    kill(scene.pid_in("watchdog").await, Signal::SIGSTOP).unwrap();
    scene.write("finish", "");
    assert_eq!(code(&holder).await, 0);
}

#[tokio::test]
async fn killing_by_name_would_miss_the_watchdog() {
    let scene = Scene::new();
    let _holder = scene
        .holder(&[], &format!("cat /proc/$PPID/comm /proc/$PPID/cmdline >names; {HOLD}"))
        .await;
    assert_eq!(scene.read("names").trim_end_matches('\0'), "lock-watchdog\nlock-watchdog");
}

/// Neither gets to see the other die.
fn kill_together(holder: &Process, watchdog: Pid) {
    holder.freeze();
    kill(watchdog, Signal::SIGKILL).unwrap();
    holder.kill();
}

#[tokio::test]
async fn the_commands_group_dies_when_both_are_killed_together() {
    let scene = Scene::new();
    let script = format!("echo $PPID >watchdog; sh -c '{HOLD}' & wait");
    let mut command = scene.program("setsid");
    // Without a terminal, even if the tests have one.
    command.args([
        "--wait",
        "sh",
        "-c",
        r#"echo $$ >dlock; exec "$DLOCK" run "$LOCK" sh -c "$0""#,
        &script,
    ]);
    let _holder = start(command);
    let (background, dlock) = (scene.pid_in("started").await, scene.pid_in("dlock").await);
    kill(dlock, Signal::SIGSTOP).unwrap();
    kill(scene.pid_in("watchdog").await, Signal::SIGKILL).unwrap();
    kill(dlock, Signal::SIGKILL).unwrap();
    eventually("the background job to die", PATIENCE, async || is_gone(background)).await;
}

#[tokio::test]
async fn in_a_pid_namespace_nothing_survives_both_being_killed() {
    let scene = Scene::new();
    let command = without_root(&scene, &["--lease", "3s", "--pid-namespace"], STUBBORN).await;
    let holder = start(command);
    scene.await_file("started").await;
    assert_eq!(scene.read("watchdog"), "1\n");
    let successor = scene.successor().await;
    kill_together(&holder, child_of(holder.pid()));
    assert_eq!(code(&successor).await, 0);
    assert!(scene.read("log").ends_with("new\n"));
}

#[tokio::test]
async fn a_command_that_keeps_changing_its_pid_and_session_is_caught() {
    let scene = Scene::new();
    let hopper = "
import os, time
log, end = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND), time.time() + 20
while time.time() < end:
    os.write(log, b'old\\n')
    if os.fork():
        os._exit(0)
    os.setsid()
os.write(log, b'escaped\\n')";
    scene.write("hopper.py", hopper);
    let holder = scene.holder(&["--linger", "0"], &format!("python3 hopper.py; {HOLD}")).await;
    let successor = scene.successor().await;
    scene.write("finish", "");
    assert_eq!((code(&holder).await, code(&successor).await), (0, 0));
    assert!(scene.read("log").ends_with("old\nnew\n"));
}

#[tokio::test]
async fn the_lock_is_renewed_through_a_long_shutdown() {
    let scene = Scene::new();
    let script = format!("trap 'sleep 5; echo old >>log; exit 3' TERM; {HOLD}");
    let holder = scene.holder(&["--lease", "4s"], &script).await;
    let successor = scene.successor().await;
    holder.signal(Signal::SIGTERM);
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 3);
}

#[tokio::test]
async fn a_command_is_warned_before_it_is_killed() {
    let scene = Scene::new();
    let script = "trap 'echo >warned; exit' TERM; echo >started; sleep 60 & wait";
    let holder = scene.holder(&["--lease", "8s"], script).await;
    holder.freeze();
    scene.await_file("warned").await;
    holder.thaw();
    assert_eq!(code(&holder).await, 76);
}

#[tokio::test]
async fn signals_reach_the_command_and_ignored_ones_stay_ignored() {
    let scene = Scene::new();
    scene.write("script", &format!("trap 'echo >got' USR1; {HOLD}"));
    let holder = scene.shell(r#"trap '' HUP; exec "$DLOCK" run "$LOCK" sh script"#);
    scene.await_file("started").await;
    holder.signal(Signal::SIGHUP);
    holder.signal(Signal::SIGUSR1);
    scene.await_file("got").await;
    holder.signal(Signal::SIGTERM);
    assert_eq!(code(&holder).await, 143);
}

#[tokio::test]
async fn a_signal_while_waiting_leaves_the_queue() {
    let scene = Scene::new();
    let _holder = scene.holder(&[], HOLD).await;
    let waiter = scene.waiter(&["--lease", "30s"], "true").await;
    assert_eq!(scene.status().await["waiters"], 1);
    waiter.signal(Signal::SIGINT);
    assert_eq!(code(&waiter).await, 130);
    assert_eq!(scene.status().await["waiters"], 0);
}

#[tokio::test]
async fn as_pid_1_it_reaps_and_passes_on_signals() {
    let scene = Scene::new();
    // The first orphan is given to PID 1 itself, as those of `kubectl exec` are.
    let script = format!(
        "trap 'exit 7' TERM; (true &); echo >go
        while [ -e /proc/$(cat orphan) ] || grep -qs ') Z ' /proc/[0-9]*/stat; do sleep 0.02; done; {HOLD}"
    );
    let init = r#"(sh -c 'while [ ! -e go ]; do sleep 0.02; done' & echo $! >orphan); exec "$DLOCK" run "$LOCK" sh -c "$0""#;
    let mut command = scene.program("unshare");
    command.args([
        "--map-root-user",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        init,
        &script,
    ]);
    let container = start(command);
    scene.await_file("started").await;
    kill(child_of(container.pid()), Signal::SIGTERM).unwrap();
    assert_eq!(code(&container).await, 7);
    assert_eq!(code(&scene.run(&["-n"], "true")).await, 0);
}

#[tokio::test]
async fn it_needs_no_root() {
    let scene = Scene::new();
    let holder = start(without_root(&scene, &SHORT, &format!("id -u >user; {STUBBORN}")).await);
    scene.await_file("started").await;
    assert_ne!(scene.read("user"), "0\n");
    let successor = scene.successor().await;
    holder.freeze();
    scene.assert_took_over(&successor).await;
}

#[tokio::test]
async fn a_nested_run_reenters_the_lock() {
    let scene = Scene::new();
    let script = r#"
        inner=$("$DLOCK" run -n other-$LOCK "$DLOCK" run -n $LOCK printenv DLOCK_FENCING_TOKEN DLOCK_LOCK)
        test "$(echo $inner)" = "$DLOCK_FENCING_TOKEN $LOCK" || exit
        env -u DLOCK_HELD "$DLOCK" run -n $LOCK true"#;
    assert_eq!(code(&scene.run(&[], script)).await, 75, "the inner run must not release");
    let upgrade = scene.run(&["-s"], r#""$DLOCK" run -s $LOCK true && "$DLOCK" run $LOCK true"#);
    assert_eq!(code(&upgrade).await, 2);
    assert!(upgrade.stderr().contains("cannot be had exclusively"));
}

#[tokio::test]
async fn a_copied_variable_does_not_reenter() {
    let scene = Scene::new();
    let _holder = scene.holder(&[], &format!("echo $DLOCK_HELD >held; {HOLD}")).await;
    let mut outsider = scene.run_command(&["-n"], "true");
    outsider.env("DLOCK_HELD", scene.await_file("held").await);
    assert_eq!(code(&start(outsider)).await, 75);
}

#[tokio::test]
async fn a_waiter_that_is_killed_leaves_no_process() {
    let scene = Scene::new();
    let _holder = scene.holder(&[], HOLD).await;
    let waiter = scene.waiter(&[], "echo >ran").await;
    let watchdog = child_of(waiter.pid());
    let command = child_of(watchdog);
    waiter.kill();
    eventually("both to end", Duration::from_secs(20), async || {
        is_gone(watchdog) && is_gone(command)
    })
    .await;
    assert_eq!(scene.read("ran"), "");
}

/// `dlock run` as an ordinary user, from a copy that `dlock install` made where anyone can reach it.
async fn without_root(scene: &Scene, flags: &[&str], script: &str) -> Command {
    let mut install = scene.program(DLOCK);
    install.args(["install", "."]);
    assert_eq!(code(&start(install)).await, 0);
    let mut command = scene.program(scene.path("dlock"));
    command.args(scene.run_command(flags, script).get_args());
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn child_of(parent: Pid) -> Pid {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |pid: &Pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{parent}\n")))
    };
    pids.map(Pid::from_raw).find(is_child).expect("it has a child")
}
