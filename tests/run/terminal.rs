//! `dlock run` typed into an interactive shell.

use std::fs::File;
use std::io::{Read, Write};

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::unistd::ttyname;

use crate::scene::{HOLD, PATIENCE, STUBBORN, Scene, is_gone, start};
use crate::support::{Process, eventually};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

struct Terminal {
    keyboard: File,
    _device: std::os::fd::OwnedFd,
    _shell: Process,
}

impl Terminal {
    fn open(scene: &Scene) -> Self {
        let pty = openpty(None, None).unwrap();
        let mut shell = scene.program("sh");
        shell.env("HISTFILE", "/dev/null");
        shell.args([
            "-c",
            r#"exec setsid --wait --ctty bash --norc --noediting -i <>"$0" >&0 2>&0"#,
        ]);
        shell.arg(ttyname(&pty.slave).unwrap());
        Self { keyboard: pty.master.into(), _device: pty.slave, _shell: start(shell) }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }
}

#[tokio::test]
async fn the_command_reads_the_terminal_before_and_after_job_control() {
    let scene = Scene::new();
    scene.write(
        "script",
        "echo $$ >started; read a </dev/tty; echo $a >first; read b; echo $b >second",
    );
    let mut terminal = Terminal::open(&scene);
    terminal.press("$DLOCK run --lease 30s $LOCK sh script; echo $? >stopped\n");
    scene.await_file("started").await;
    terminal.press("one\n");
    assert_eq!(scene.await_file("first").await, "one");
    terminal.press(CTRL_Z);
    assert_eq!(scene.await_file("stopped").await, "148");
    let stat = format!("/proc/{}/stat", scene.pid_in("started").await);
    eventually("it to stop", PATIENCE, async || {
        std::fs::read_to_string(&stat).unwrap().contains(") T ")
    })
    .await;
    terminal.press("fg; echo $? >status\ntwo\n");
    assert_eq!(scene.await_file("second").await, "two");
    assert_eq!(scene.await_file("status").await, "0");
}

#[tokio::test]
async fn ctrl_c_arrives_once() {
    let scene = Scene::new();
    let counter = "
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(file=open('started', 'w'), flush=True)
count = 0
while signal.sigtimedwait([signal.SIGINT], 1 if count else 60):
    count += 1
print(count, file=open('count', 'w'), flush=True)";
    scene.write("counter.py", counter);
    let mut terminal = Terminal::open(&scene);
    terminal.press("$DLOCK run $LOCK python3 counter.py; echo $? >status\n");
    scene.await_file("started").await;
    terminal.press(CTRL_C);
    assert_eq!(scene.await_file("count").await, "1");
    assert_eq!(scene.await_file("status").await, "0");
}

#[tokio::test]
async fn ctrl_c_releases_and_ends_a_loop() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal
        .press("for i in 1 2; do $DLOCK run $LOCK sh -c 'echo >>started; exec sleep 600'; done\n");
    scene.await_file("started").await;
    terminal.press(CTRL_C);
    terminal.press("echo $? >status\n");
    assert_eq!(scene.await_file("status").await, "130");
    assert_eq!(scene.status().await["holders"], serde_json::json!([]));
}

#[tokio::test]
async fn ctrl_c_ends_a_script_though_the_command_dies_before_dlock_hears_it() {
    let scene = Scene::new();
    scene.write("command", "echo $$ >started; exec sleep 600");
    scene.write("script", "sh -c 'echo $$ >dlock; exec $DLOCK run $LOCK sh command'; exit 0");
    let mut terminal = Terminal::open(&scene);
    terminal.press("bash script\n");
    let (command, dlock) = (scene.pid_in("started").await, scene.pid_in("dlock").await);
    kill(dlock, Signal::SIGSTOP).unwrap();
    terminal.press(CTRL_C);
    eventually("the command to die", PATIENCE, async || is_gone(command)).await;
    kill(dlock, Signal::SIGCONT).unwrap();
    terminal.press("echo $? >status\n");
    assert_eq!(scene.await_file("status").await, "130");
}

#[tokio::test]
async fn a_job_that_stays_stopped_is_dead_before_its_successor_starts() {
    let scene = Scene::new();
    scene.write("script", STUBBORN);
    let mut terminal = Terminal::open(&scene);
    terminal.press("$DLOCK run --lease 3s $LOCK sh script\n");
    scene.await_file("started").await;
    let successor = scene.successor().await;
    terminal.press(CTRL_Z);
    scene.assert_took_over(&successor).await;
    terminal.press("fg; echo $? >status\n");
    assert_eq!(scene.await_file("status").await, "76");
}

#[tokio::test]
async fn a_job_dies_when_dlock_and_its_watchdog_are_killed_together() {
    let scene = Scene::new();
    scene.write("script", &format!("trap '' HUP; echo $PPID >watchdog; sh -c '{HOLD}' & wait"));
    let mut terminal = Terminal::open(&scene);
    terminal.press("$DLOCK run $LOCK sh script & echo $! >dlock\n");
    let (background, dlock) = (scene.pid_in("started").await, scene.pid_in("dlock").await);
    kill(dlock, Signal::SIGSTOP).unwrap();
    kill(scene.pid_in("watchdog").await, Signal::SIGKILL).unwrap();
    kill(dlock, Signal::SIGKILL).unwrap();
    eventually("the background job to die", PATIENCE, async || is_gone(background)).await;
}

#[tokio::test]
async fn the_rest_of_a_pipeline_outlives_the_command() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("$DLOCK run $LOCK echo hello | (cat; sleep 0.3; echo >>end) >output\n");
    scene.await_file("end").await;
    assert_eq!(scene.read("output"), "hello\n");
}

#[tokio::test]
async fn status_has_colour_on_a_terminal() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("env -u NO_COLOR TERM=xterm $DLOCK status $LOCK; echo >done\n");
    scene.await_file("done").await;
    let mut screen = [0; 4096];
    let length = terminal.keyboard.read(&mut screen).unwrap();
    assert!(String::from_utf8_lossy(&screen[..length]).contains("\x1b[1m1 lock"));
}

#[tokio::test]
async fn a_watch_without_colour_shows_only_changes() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("NO_COLOR=1 timeout 3 $DLOCK status $LOCK --watch; echo >done\n");
    scene.await_file("done").await;
    let mut screen = [0; 4096];
    let length = terminal.keyboard.read(&mut screen).unwrap();
    let shown = String::from_utf8_lossy(&screen[..length]);
    assert!(shown.matches("1 lock").count() <= 1, "{shown}");
}
