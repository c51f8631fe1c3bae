//! Several locks at once, with `--and` and `--tag`.

use std::collections::BTreeMap;

use serde_json::json;

use crate::scene::{HOLD, PATIENCE, STUBBORN, Scene, code, on_each_backend, start};
use crate::support::eventually;

on_each_backend!(opposite_orders_do_not_deadlock, losing_one_lock_stops_the_command);

/// Every command takes `$LOCK` and `$LOCK-b`, and adds one to a count.
async fn opposite_orders_do_not_deadlock(scene: Scene) {
    scene.write("count", "0\n");
    let worker = |locks: &str| {
        scene.shell(&format!(
            r#"for _ in $(seq 5); do
                "$DLOCK" run -q {locks} -- sh -c 'read n <count; sleep 0.02; echo $((n+1)) >count' || exit
            done"#
        ))
    };
    let (forward, backward) = ("--and $LOCK-b $LOCK", "--and $LOCK $LOCK-b");
    for worker in &[forward, backward, forward, backward].map(worker) {
        assert_eq!(code(worker).await, 0);
    }
    assert_eq!(scene.read("count"), "20\n");
}

async fn losing_one_lock_stops_the_command(scene: Scene) {
    let other = format!("{}-b", scene.lock);
    let holder =
        scene.holder(&["--lease", "3s", "--holder", "both", "--and", &other], STUBBORN).await;
    let successor = scene.successor().await;
    let revoke =
        start(scene.dlock(&["revoke", &other, "--holder", "both", "--reason", "it hangs"]));
    assert_eq!(code(&revoke).await, 0);
    scene.assert_took_over(&successor).await;
    assert_eq!(code(&holder).await, 76);
    assert!(holder.stderr().contains(&format!("{other}: it hangs")));
}

#[tokio::test]
async fn opposite_orders_do_not_deadlock_through_the_operator() {
    let (scene, operator, _replica) = Scene::through_operator("15s").await;
    let other = format!("{}-b", scene.lock);
    // The keys sort the other way round from the names.
    operator.apply_lock(&other, json!({"key": "a"})).await;
    let is_served = async || code(&start(scene.dlock(&["run", &other, "true"]))).await == 0;
    eventually("the second lock to be served", PATIENCE, is_served).await;
    opposite_orders_do_not_deadlock(scene).await;
}

#[tokio::test]
async fn the_command_gets_each_lock_s_token_under_its_name() {
    let scene = Scene::new();
    let (lock, other) = (&scene.lock, format!("0-{}", scene.lock));
    let flags = ["--tag", "z", "--tag", "a", "--tag", "z", "--and", &other];
    let script =
        format!(r#"echo "$DLOCK_LOCK $DLOCK_FENCING_TOKEN $DLOCK_FENCING_TOKENS" >seen; {HOLD}"#);
    let _holder = scene.holder(&flags, &script).await;

    let mut held = BTreeMap::new();
    for name in [lock, &other] {
        let status = start(scene.dlock(&["status", name, "-o", "json"]));
        assert_eq!(code(&status).await, 0);
        let status: serde_json::Value = serde_json::from_str(&status.stdout()).unwrap();
        for record in status["locks"].as_array().unwrap() {
            let key = record["tag"].as_str().map_or(name.clone(), |tag| format!("{name}/{tag}"));
            held.extend(record["holders"][0]["fencingToken"].as_u64().map(|token| (key, token)));
        }
    }
    assert!(held.keys().eq([&other, &format!("{lock}/a"), &format!("{lock}/z")]), "{held:?}");
    let seen = scene.read("seen");
    let tokens = seen.strip_prefix(&format!("{lock} {} ", held[&format!("{lock}/z")]));
    assert_eq!(serde_json::from_str::<BTreeMap<String, u64>>(tokens.unwrap()).unwrap(), held);
}

#[tokio::test]
async fn a_caller_that_gives_up_keeps_none_of_the_locks() {
    let scene = Scene::new();
    let _holder = scene.holder(&["--tag", "b", "--holder", "busy"], HOLD).await;
    for limit in [&["-n"][..], &["-w", "0.3"]] {
        let run =
            scene.run(&[limit, &["--tag", "a", "--tag", "b", "--tag", "c"]].concat(), "echo ran");
        assert_eq!((code(&run).await, run.stdout()), (75, String::new()));
        assert!(run.stderr().contains("held by busy"));
        assert_eq!(code(&scene.run(&["-n", "--tag", "a", "--tag", "c"], "true")).await, 0);
    }
}

#[tokio::test]
async fn a_nested_run_re_enters_only_locks_that_are_all_held() {
    let scene = Scene::new();
    let nested = |flags: &str| {
        let inner =
            format!(r#""$DLOCK" run -n {flags} $LOCK -- sh -c 'echo $DLOCK_FENCING_TOKEN'"#);
        scene.run(&["--tag", "a", "--tag", "b"], &format!("echo $DLOCK_FENCING_TOKEN; {inner}"))
    };
    for flags in ["--tag a", "--tag a --tag b"] {
        let run = nested(flags);
        assert_eq!(code(&run).await, 0);
        let tokens = run.stdout();
        let (outer, inner) = tokens.trim().split_once('\n').unwrap();
        assert_eq!(outer, inner);
    }
    let partial = nested("--tag a --tag c");
    assert_eq!(code(&partial).await, 2);
    assert!(partial.stderr().contains("but not the others"));
}

#[tokio::test]
async fn thirty_two_locks_with_the_longest_tags_can_be_taken_and_no_more() {
    let scene = Scene::new();
    let tags: Vec<_> = (0..33).map(|number| format!("--tag={number:0256}")).collect();
    let tags: Vec<_> = tags.iter().map(String::as_str).collect();
    let most = scene.run(&tags[..32], "echo $DLOCK_FENCING_TOKENS");
    assert_eq!(code(&most).await, 0);
    assert_eq!(serde_json::from_str::<BTreeMap<String, u64>>(&most.stdout()).unwrap().len(), 32);
    let too_many = scene.run(&tags, "true");
    assert_eq!(code(&too_many).await, 2);
    assert!(too_many.stderr().contains("--tag name 33 locks, and at most 32"));
}

#[tokio::test]
async fn bad_usage_names_the_flag() {
    let scene = Scene::new();
    let like_a_tag = format!("{}/a", scene.lock);
    let sidecar = |flags: [&str; 2]| start(scene.dlock(&["sidecar", flags[0], flags[1], "web"]));
    for (refused, named) in [
        (scene.run(&["--at-least", "1m", "--and", "other"], "echo ran"), "--at-least"),
        (scene.run(&["--at-least", "1m", "--tag=a", "--tag=b"], "echo ran"), "--at-least"),
        (scene.run(&["--tag", "a", "--and", &like_a_tag], "echo ran"), "--and"),
        (sidecar(["--tag=a", "--tag=b"]), "--tag"),
        (sidecar(["--and", "other"]), "--and"),
    ] {
        assert_eq!((code(&refused).await, refused.stdout()), (2, String::new()), "{named}");
        assert!(refused.stderr().contains(named), "{named}");
    }
}
