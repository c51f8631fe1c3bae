//! What the command leaves running, and trees that are hard to stop.

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::scene::{HOLD, PATIENCE, STUBBORN, Scene, code, is_gone, start};
use crate::support::{Process, eventually};

#[tokio::test]
async fn what_the_command_leaves_running_finishes_under_the_lock() {
    let scene = Scene::new();
    scene.write("backup", "echo >started; seq 200000 | tee >(sleep 0.5; gzip >out) >/dev/null");
    scene.write("slow", "(while [ ! -e finish ]; do sleep 0.02; done; echo old >>log) &");
    let holder = scene.holder(&["--linger", "60s"], "bash backup; sh slow").await;
    let successor = scene.waiter(&[], "echo new >>log; gunzip <out | tail -1").await;
    scene.write("finish", "");
    assert_eq!((code(&holder).await, holder.stderr()), (0, String::new()));
    assert_eq!((code(&successor).await, successor.stdout()), (0, "200000\n".into()));
    assert_eq!(scene.read("log"), "old\nnew\n");
}

#[tokio::test]
async fn what_does_not_finish_gets_sigterm_then_sigkill_and_is_named() {
    let scene = Scene::new();
    scene.write("daemon", &format!("trap 'echo >warned' TERM; {HOLD}"));
    let script = "sh daemon 2>/dev/null & until [ -s started ]; do sleep 0.02; done; exit 3";
    let run = scene.run(&["-q", "--linger", "1s"], script);
    assert_eq!(code(&run).await, 3);
    let daemon = scene.pid_in("started").await;
    assert!(is_gone(daemon) && scene.path("warned").exists());
    let said = run.stderr();
    assert_eq!(said.lines().count(), 2, "{said}");
    for (line, signal) in said.lines().zip(["SIGTERM", "SIGKILL"]) {
        assert!(line.contains(signal) && line.contains(&format!("sh (pid {daemon})")), "{said}");
    }
}

#[tokio::test]
async fn a_signal_to_stop_ends_the_wait_for_what_is_left_running() {
    let scene = Scene::new();
    scene.write("daemon", HOLD);
    // The first command has ended when the signal comes, and the second ends because of it.
    for script in ["echo $$ >command; sh daemon &", "sh daemon & wait"] {
        let _ = std::fs::remove_file(scene.path("started"));
        let run = scene.holder(&["--linger", "1h"], script).await;
        let command = scene.pid_in("command").await;
        eventually("the first command to end", PATIENCE, async || kill(command, None).is_err())
            .await;
        run.signal(Signal::SIGTERM);
        assert_eq!(code(&run).await, 143);
        assert!(run.stderr().contains("sending SIGTERM"));
    }
}

#[tokio::test]
async fn what_is_left_running_is_stopped_when_the_lock_is_lost() {
    let scene = Scene::new();
    scene.write("stubborn", STUBBORN);
    let holder = scene.holder(&["--lease", "3s", "--linger", "1h"], "sh stubborn &").await;
    let successor = scene.successor().await;
    holder.freeze();
    scene.assert_took_over(&successor).await;
    holder.thaw();
    assert_eq!(code(&holder).await, 76);
}

#[tokio::test]
async fn the_deadline_holds_when_dlock_and_its_watchdog_are_both_stopped() {
    let scene = Scene::new();
    let holder = scene.holder(&["--lease", "3s"], STUBBORN).await;
    let successor = scene.successor().await;
    holder.freeze();
    await_stop(holder.pid()).await;
    kill(scene.pid_in("watchdog").await, Signal::SIGSTOP).unwrap();
    scene.assert_took_over(&successor).await;
    holder.thaw();
    assert_eq!(code(&holder).await, 76);
}

#[tokio::test]
async fn other_groups_and_sessions_die_when_both_are_killed_together() {
    for wrapper in ["timeout 100", "setsid --fork --wait"] {
        let scene = Scene::new();
        scene.write("job", HOLD);
        let holder = scene.holder(&[], &format!("echo $PPID >watchdog; {wrapper} sh job; :")).await;
        let (job, watchdog) = (scene.pid_in("started").await, scene.pid_in("watchdog").await);
        // This is the longest that the watchdog rests between two searches of the tree, and more.
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        holder.freeze();
        await_stop(holder.pid()).await;
        kill(watchdog, Signal::SIGKILL).unwrap();
        holder.kill();
        eventually(&format!("the job under {wrapper} to die"), PATIENCE, async || is_gone(job))
            .await;
    }
}

#[tokio::test]
async fn the_watchdog_goes_on_killing_while_standard_error_is_full() {
    let scene = Scene::new();
    scene.write("job", &format!("echo $PPID >watchdog; {HOLD}"));
    // Nothing reads the pipe, and dd writes to it until it is full.
    let holder = scene.shell(
        "mkfifo pipe; exec 3<>pipe; dd if=/dev/zero of=pipe oflag=nonblock bs=4096; \
         exec $DLOCK run -q $LOCK -- sh job 2>&3",
    );
    let (job, watchdog) = (scene.pid_in("started").await, scene.pid_in("watchdog").await);
    // A traced process cannot be collected before its tracer has seen it die.
    assert_eq!(unsafe { libc::ptrace(libc::PTRACE_SEIZE, job.as_raw(), 0usize, 0usize) }, 0);
    kill(holder.pid(), Signal::SIGKILL).unwrap();

    let is_printing = || {
        let threads = std::fs::read_dir(format!("/proc/{watchdog}/task")).unwrap();
        threads.flatten().any(|thread| {
            std::fs::read_to_string(thread.path().join("wchan"))
                .is_ok_and(|place| place.contains("pipe_w"))
        })
    };
    eventually("the notice", PATIENCE, async || is_printing()).await;
    while let WaitStatus::Stopped(..) = waitpid(job, Some(WaitPidFlag::__WALL)).unwrap() {}
    eventually("the watchdog to end", PATIENCE, async || is_gone(watchdog)).await;
}

async fn await_stop(pid: Pid) {
    let is_stopped =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    eventually("it to stop", PATIENCE, async || is_stopped()).await;
}

/// `dlock run` as PID 1, with no CAP_KILL. Its command leaves a writer that belongs to another user.
///
/// Only root can map two users into a namespace. For anyone else, a system call filter makes the
/// kernel refuse dlock's signals in the same way.
fn container_that_cannot_kill(scene: &Scene, flags: &str, then: &str) -> Process {
    scene.write("writer", "trap '' TERM; echo >started; while echo old >>log; do sleep 0.01; done");
    let mut command = scene.program("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc"]);
    let other_user = if nix::unistd::geteuid().is_root() {
        command.args(["setpriv", "--bounding-set", "-kill", "--inh-caps", "-kill"]);
        "setpriv --reuid 65534"
    } else {
        scene.write("refuse_kill.py", REFUSE_KILL);
        command.args(["--map-root-user", "python3", "refuse_kill.py"]);
        ""
    };
    let script = format!("{other_user} setsid sh writer & {then}");
    command.args([
        "sh",
        "-c",
        &format!(r#"exec "$DLOCK" run {flags} "$LOCK" sh -c "$0""#),
        &script,
    ]);
    start(command)
}

/// Runs its arguments with `kill` failing with EPERM.
const REFUSE_KILL: &str = "
import ctypes, os, platform, struct, sys
number = {'x86_64': 62, 'aarch64': 129}[platform.machine()]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *rule) for rule in rules))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack('HP', len(rules), ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])";

#[tokio::test]
async fn as_pid_1_it_ends_the_container_when_it_cannot_kill_the_command() {
    let scene = Scene::new();
    let container = container_that_cannot_kill(&scene, "--lease 3s --holder stuck", "wait");
    scene.await_file("started").await;
    let successor = scene.successor().await;
    assert_eq!(code(&scene.shell(r#""$DLOCK" revoke "$LOCK" --holder stuck"#)).await, 0);
    assert_eq!(code(&successor).await, 0);
    assert!(scene.read("log").ends_with("old\nnew\n"));
    assert_eq!(code(&container).await, 76);
    assert!(container.stderr().contains("ending the container"));
}

#[tokio::test]
async fn as_pid_1_it_ends_the_container_when_it_cannot_kill_what_is_left_running() {
    let scene = Scene::new();
    let then = "until [ -e finish ]; do sleep 0.02; done; exit 3";
    let container = container_that_cannot_kill(&scene, "--lease 3s --linger 0", then);
    scene.await_file("started").await;
    let successor = scene.successor().await;
    scene.write("finish", "");
    assert_eq!((code(&container).await, code(&successor).await), (3, 0));
    assert!(scene.read("log").ends_with("old\nnew\n"));
}

#[tokio::test]
async fn it_refuses_to_start_a_command_that_could_become_unstoppable() {
    let scene = Scene::new();
    for (dropped, expected) in [("-kill", (1, "")), ("-kill,-setuid", (0, "ran\n"))] {
        let run = scene.shell(&format!(
            r#"unshare --map-root-user setpriv --bounding-set {dropped} "$DLOCK" run "$LOCK" echo ran"#
        ));
        assert_eq!((code(&run).await, run.stdout().as_str()), expected);
        assert_eq!(run.stderr().contains("add the capability KILL"), expected.0 == 1);
    }
}
