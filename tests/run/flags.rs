//! The flags and exit statuses of `dlock run`.

use crate::scene::{HOLD, PATIENCE, Scene, code, start};
use crate::support::{Kind, Server, free_port};

#[tokio::test]
async fn the_status_is_the_commands() {
    let scene = Scene::new();
    for (script, expected) in
        [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137), ("kill -40 $$", 168)]
    {
        let run = scene.run(&[], script);
        assert_eq!(
            (code(&run).await, run.stdout(), run.stderr()),
            (expected, String::new(), String::new())
        );
    }
    scene.write("plain", "");
    for (program, expected) in [("./missing", 127), ("./plain", 126)] {
        let run = start(scene.dlock(&["run", &scene.lock, program]));
        assert_eq!(code(&run).await, expected);
        assert!(run.stderr().contains(program));
    }
}

#[tokio::test]
async fn the_command_gets_its_arguments_variables_and_input_and_no_more() {
    let scene = Scene::new();
    let run = scene.shell(
        r#"echo input | "$DLOCK" run --holder 'a b' "$LOCK" sh -c \
            'echo "$(cat) $DLOCK_LOCK $DLOCK_HOLDER $*"; ls /proc/$$/fd >inside' sh -n --wait '$(x)'
        sh -c 'ls /proc/$$/fd >outside'"#,
    );
    assert_eq!(code(&run).await, 0);
    assert_eq!(run.stdout(), format!("input {} a b -n --wait $(x)\n", scene.lock));
    assert_eq!(scene.read("inside"), scene.read("outside"));
}

#[tokio::test]
async fn bad_usage_is_status_2_and_names_its_cause() {
    let scene = Scene::new();
    for (flags, cause) in [
        (&["--lease", "soon"][..], "expected a duration"),
        (&["--lease", "10ms"], "below the minimum"),
        (&["--lease", "1h"], "above the backend's limit"),
        (&["--permits", "0"], "at least 1"),
        (&["--tag", &"x".repeat(300)], "the limit is 256"),
        (&["-N", "a/b"], "a namespace has"),
        (&["--backend", "ftp://me:sesame@127.0.0.1"], "backend URL must"),
        (&["--backend", ""], "say where the lock is"),
        (&["--server", "https://127.0.0.1:1"], "--token-file"),
        (&["--server", "https://127.0.0.1:1", "--backend", "kubernetes"], "not both"),
        (&["--server", "https://127.0.0.1:1", "--lease", "5s"], "DistributedLock decides"),
        (&["--preempt-after", "10ms"], "--preempt-after"),
        (&["--server", "https://127.0.0.1:1", "--preempt-after", "5s"], "--preempt-after needs"),
    ] {
        let run = scene.run(flags, "echo ran");
        assert_eq!((code(&run).await, run.stdout()), (2, String::new()), "{flags:?}");
        assert!(run.stderr().contains(cause) && !run.stderr().contains("sesame"), "{flags:?}");
    }
}

#[tokio::test]
async fn kubectls_namespace_flag_takes_no_lock_and_runs_nothing() {
    let scene = Scene::new();
    let run = start(scene.dlock(&["run", "-n", &scene.lock, "echo", "--", "ran"]));
    assert_eq!((code(&run).await, run.stdout()), (2, String::new()));
    assert!(run.stderr().contains("-N"));
    let run = start(scene.dlock(&["run", "-n", &scene.lock, "--", "echo", "--", "ran"]));
    assert_eq!((code(&run).await, run.stdout()), (0, "-- ran\n".into()));
}

#[tokio::test]
async fn a_blank_variable_is_unset() {
    let mut scene = Scene::new();
    let names = ["DLOCK_SERVER", "DLOCK_TOKEN_FILE", "DLOCK_CA_FILE"];
    scene.variables = names.map(|name| (name, String::new())).into();
    assert_eq!(code(&scene.run(&[], "true")).await, 0);
}

#[tokio::test]
async fn a_busy_lock_is_status_75_and_names_its_holder() {
    let scene = Scene::new();
    let _holder = scene.holder(&["--holder", "evil\x1b[2J\nname"], HOLD).await;
    for (flags, expected) in
        [(&["-n"][..], 75), (&["-w", "0.2"], 75), (&["-w", "0", "-E", "9"], 9), (&["-sn"], 75)]
    {
        let run = scene.run(flags, "echo ran");
        assert_eq!((code(&run).await, run.stdout()), (expected, String::new()));
        assert!(
            run.stderr().contains(&scene.lock) && run.stderr().contains(r"evil\u{1b}[2J\nname")
        );
    }
    assert_eq!(scene.status().await["waiters"], 0);
    for independent in [["--tag", "order 7"], ["-N", "team-a"]] {
        assert_eq!(code(&scene.run(&[&independent[..], &["-n"]].concat(), "true")).await, 0);
    }
}

#[tokio::test]
async fn permits_admit_that_many() {
    let scene = Scene::new();
    let _holder = scene.holder(&["--permits", "2"], HOLD).await;
    let second = scene.run(
        &["--permits", "2"],
        r#"echo in; env -u DLOCK_HELD "$DLOCK" run -n --permits 2 $LOCK true"#,
    );
    assert_eq!((code(&second).await, second.stdout()), (75, "in\n".into()));
}

#[tokio::test]
async fn readers_do_not_starve_a_writer_and_priority_goes_first() {
    let scene = Scene::new();
    let _reader = scene.holder(&["-s"], HOLD).await;
    assert_eq!(code(&scene.run(&["-s", "-n"], "true")).await, 0);
    let waiters = [
        scene.waiter(&["--priority", "-1"], "echo last >>log").await,
        scene.waiter(&[], "echo writer >>log").await,
        scene.waiter(&["-s"], "echo reader >>log").await,
        scene.waiter(&["--priority", "5"], "echo urgent >>log").await,
    ];
    scene.write("finish", "");
    for waiter in &waiters {
        assert_eq!(code(waiter).await, 0);
    }
    assert_eq!(scene.read("log"), "urgent\nwriter\nreader\nlast\n");
}

#[tokio::test]
async fn at_least_runs_once_unless_the_command_fails() {
    let scene = Scene::new();
    let flags = ["--at-least", "5m"];
    assert_eq!(code(&scene.run(&flags, "echo failed >>log; exit 1")).await, 1);
    let runs: Vec<_> = (0..4).map(|_| scene.run(&flags, "echo ran >>log")).collect();
    for run in &runs {
        assert_eq!(code(run).await, 0);
    }
    let late = scene.run(&flags, "echo late >>log");
    assert_eq!(code(&late).await, 0);
    assert!(late.stderr().contains("skipping"));
    assert_eq!(scene.read("log"), "failed\nran\n");
}

#[tokio::test]
async fn at_least_ends() {
    let scene = Scene::new();
    assert_eq!(code(&scene.run(&["--at-least", "1S"], "true")).await, 0);
    assert_eq!(code(&scene.run(&[], "exit 3")).await, 3);
}

#[tokio::test]
async fn an_unreachable_backend_is_status_69_and_never_a_skip() {
    let scene = Scene::on(&format!("redis://:sesame@127.0.0.1:{}", free_port()));
    for flags in [&["-n"][..], &["-w", "300ms"], &["--at-least", "1s"]] {
        let run = scene.run(flags, "true");
        assert_eq!(code(&run).await, 69);
        assert!(!run.stderr().contains("sesame"));
    }
}

#[tokio::test]
async fn a_waiter_outlasts_an_outage_and_a_pause_is_never_a_skip() {
    let mut server = Server::new(Kind::Redis);
    let scene = Scene::on(&server.url());
    let waiter = scene.run(&[], "true");
    waiter.wait_for_output("trying again", PATIENCE).await;
    server.restart().await;
    waiter.wait_for_output("paused", PATIENCE).await;
    let hasty = scene.run(&["--at-least", "1m", "-w", "0.5"], "true");
    hasty.wait_for_output("longer for", PATIENCE).await;
    assert_eq!(hasty.exit_status(), None);
}
