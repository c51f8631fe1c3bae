//! `dlock status`, `init` and `completions` with no operator, and the kubectl plugin.

use serde_json::Value;

use crate::scene::{DLOCK, HOLD, PATIENCE, Scene, code, start};
use crate::support::{Kind, Server, env, free_port};

#[tokio::test]
async fn status_shows_holders_queue_and_tags_as_text() {
    let scene = Scene::new();
    let _holder = scene.holder(&["--holder", "evil\x1b[2J\nname"], HOLD).await;
    let _waiter = scene.waiter(&["--holder", "next", "-s"], "true").await;
    let run = scene.run(
        &["--tag", "\u{202e}7"],
        r#""$DLOCK" status $LOCK; "$DLOCK" status $LOCK -o YAML >yaml"#,
    );
    assert_eq!(code(&run).await, 0);
    let shown = run.stdout();
    assert!(shown.starts_with("2 locks: 2 held, 1 waiting\nBackend redis://"), "{shown}");
    for text in [r"evil\u{1b}[2J\nname", r"\u{202e}7", "waiting #1, shared", "RENEWED"] {
        assert!(shown.contains(text), "{text} is not in {shown}");
    }
    assert!(!shown.contains(['\x1b', '\u{202e}']));
    assert!(!scene.read("yaml").contains(['\x1b', '\u{202e}']));
    let report: Value = serde_saphyr::from_str(&scene.read("yaml")).unwrap();
    assert_eq!(report["locks"][0]["holders"][0]["name"], "evil\x1b[2J\nname");
    assert_eq!(report["locks"][0]["queue"][0]["name"], "next");
    assert_eq!(report["locks"][1]["tag"], "\u{202e}7");
}

#[tokio::test]
async fn status_keeps_names_whole_in_json_and_escapes_their_controls() {
    let (scene, name) = (Scene::new(), "a\u{9b}2J\u{7f}\u{202e}\n锁");
    let run = scene.run(&["--holder", name], r#""$DLOCK" status $LOCK -o json"#);
    assert_eq!(code(&run).await, 0);
    assert!(run.stdout().contains(r"a\u009b2J\u007f\u202e\n锁"), "{}", run.stdout());
    let report: Value = serde_json::from_str(&run.stdout()).unwrap();
    assert_eq!(report["locks"][0]["holders"][0]["name"], name);
}

#[tokio::test]
async fn status_watches() {
    let scene = Scene::new();
    let watch = start(scene.dlock(&["status", &scene.lock, "--watch"]));
    watch.wait_for_output("free", PATIENCE).await;
    let _holder = scene.holder(&["--holder", "newcomer"], HOLD).await;
    watch.wait_for_output("newcomer", PATIENCE).await;
}

#[tokio::test]
async fn status_fails_when_the_backend_does() {
    let scene = Scene::on(&format!("redis://127.0.0.1:{}", free_port()));
    assert_eq!(code(&start(scene.dlock(&["status"]))).await, 69);
}

#[tokio::test]
async fn init_lets_an_empty_redis_grant_and_status_does_not_spoil_that() {
    let server = Server::start(Kind::Redis, &[]).await;
    let scene = Scene::on(&server.url());
    let script =
        r#""$DLOCK" status && "$DLOCK" init && "$DLOCK" init && "$DLOCK" run -w 5 $LOCK true"#;
    assert_eq!(code(&scene.shell(script)).await, 0);
}

#[tokio::test]
async fn init_prints_a_schema_without_connecting() {
    let scene = Scene::new();
    for scheme in ["postgres", "mysql"] {
        let url = format!("{scheme}://127.0.0.1:{}/app", free_port());
        let init = start(scene.dlock(&["init", "--print", "--backend", &url]));
        assert_eq!(code(&init).await, 0);
        assert!(init.stdout().to_lowercase().contains("create table"));
    }
    assert_eq!(code(&start(scene.dlock(&["init", "--print"]))).await, 2);
}

#[tokio::test]
async fn completions_load() {
    let scene = Scene::new();
    let script = r#""$DLOCK" completions bash >script && bash -c '. ./script; complete -p dlock' && grep -q at-least script"#;
    assert_eq!(code(&scene.shell(script)).await, 0);
}

#[tokio::test]
async fn it_works_as_a_kubectl_plugin() {
    let scene = Scene::on("kubernetes");
    std::os::unix::fs::symlink(DLOCK, scene.path("kubectl-dlock")).unwrap();
    let script = r#"PATH=$PWD:$PATH; kubectl dlock status --help
        kubectl dlock run -N kube-public --holder plugin $LOCK -- kubectl dlock status -n kube-public $LOCK"#;
    let shell = scene.shell(script);
    assert_eq!(code(&shell).await, 0);
    assert!(shell.stdout().contains("Usage: kubectl dlock status"));
    assert!(shell.stdout().contains(&format!("kube-public/{}   held    plugin", scene.lock)));
}

#[tokio::test]
async fn the_kubeconfigs_namespace_is_the_default_on_kubernetes_alone() {
    for (url, prefix) in [("kubernetes".to_owned(), "default/"), (env::redis_url(), "")] {
        let scene = Scene::on(&url);
        let _holder = scene.holder(&[], HOLD).await;
        let status = scene.status().await;
        assert_eq!(status["key"], format!("{prefix}{}", scene.lock));
        assert!(status["holders"][0]["fencingToken"].is_u64());
    }
}
