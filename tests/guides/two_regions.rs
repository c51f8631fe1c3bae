use serde_json::json;

use crate::LOST;
use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::release::Release;
use crate::sandbox::Sandbox;
use crate::shell::{DATABASE_URL, Shell, new_database};
use crate::support::{Namespace, Process};

/// One cluster, set up as the guide says, with a pod that has not started yet.
struct Region {
    operator: Process,
    pod: Sandbox,
    shell: Shell,
    shop: Namespace,
    /// The guide's commands that show the holder, show the queue, move the lock, and make this
    /// region the preferred one.
    commands: [String; 4],
    _release: Release,
}

impl Region {
    async fn set_up(name: &str, database: &str, app: &Application) -> Self {
        let release = Release::install("helm", json!({})).await;
        let shop = release.cluster.namespace_named("shop").await;
        let shell = Shell::new(release.cluster.kubeconfig(), &shop);
        let mut guide = Guide::read(
            "two-regions.md",
            &[
                ("clusterName: east", &format!("clusterName: {name}")),
                ("dlock-system", release.namespace.name()),
                (DATABASE_URL, database),
                ("--holder POD", "--holder pod-e"),
                (r#""preemptAfter": "5m""#, r#""preemptAfter": "1s""#),
                ("/app/scheduler", &app.path()),
            ],
        );

        shell.run(&guide.block("sh")).await;
        shell.write("values.yaml", &guide.block("yaml"));
        shell.run(&guide.block("sh")).await;
        let operator = release.start_operator().await;
        shell.run(&guide.block("sh")).await;
        pod::apply(&shop, &guide.block("yaml")).await;
        let pod = pod::create(&shop, "deployment/scheduler", &format!("pod-{}", &name[..1])).await;
        let commands = [(); 4].map(|()| guide.block("sh"));
        Self { operator, pod, shell, shop, commands, _release: release }
    }
}

#[tokio::test]
async fn the_work_moves_by_hand_and_when_a_region_is_cut_off_and_fails_back() {
    let (app, database) = (Application::new(), new_database().await);
    let (east, west) = tokio::join!(
        Box::pin(Region::set_up("east", &database, &app)),
        Box::pin(Region::set_up("west", &database, &app)),
    );
    let [show_holder, show_queue, move_lock, prefer] = &east.commands;

    let in_east = east.pod.start("scheduler");
    app.wait_for_run(1).await;
    let in_west = west.pod.start("scheduler");
    for region in [&east, &west] {
        region.shell.wait_for_line(show_holder, &["pod-e", "east"]).await;
    }
    east.shell.wait_for_line(show_queue, &["waiting #1", "pod-w", "west"]).await;

    east.shell.run(move_lock).await;
    assert_eq!(exit_code(&in_east).await, LOST);
    assert_eq!(app.wait_for_run(2).await.holder, "pod-w");
    let restarted = east.pod.start("scheduler");
    east.shell.wait_for_line(show_queue, &["waiting #1", "pod-e", "east"]).await;

    west.operator.freeze();
    assert_eq!(app.wait_for_run(3).await.holder, "pod-e");
    assert_eq!(exit_code(&in_west).await, LOST);
    assert_eq!(app.runs().len(), 3);

    west.operator.thaw();
    west.shell.run(prefer).await;
    let generation = "kubectl get dlock scheduler -o 'jsonpath=seen {.status.observedGeneration}'";
    west.shell.wait_for_line(generation, &["seen 2"]).await;
    let preferred = pod::create(&west.shop, "deployment/scheduler", "preferred").await;
    let _preferred = preferred.start("scheduler");
    assert_eq!(exit_code(&restarted).await, LOST);
    assert_eq!(app.wait_for_run(4).await.holder, "preferred");
}
