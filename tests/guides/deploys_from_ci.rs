use nix::sys::signal::Signal;

use crate::LOST;
use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::shell::Shell;
use crate::support::Cluster;

#[tokio::test]
async fn pipelines_take_turns_with_only_the_guide_s_role() {
    let team = Cluster::shared().await.namespace("deploys").await;
    let app = Application::new();
    let mut guide =
        Guide::read("deploys-from-ci.md", &[("shop", team.name()), ("./deploy.sh", &app.path())]);

    pod::apply(&team, &guide.block("yaml")).await;
    let shell = Shell::new(&team.kubeconfig_for("deployer", None).await, &team);
    let (deploy, status) = (guide.block("sh"), guide.block("sh"));
    let start = |id: u32| shell.start(&format!("CI_PIPELINE_ID={id}; exec {deploy}"));

    let stuck = start(41);
    assert_eq!(app.wait_for_run(1).await.holder, "pipeline-41");
    let cancelled = start(42);
    shell.wait_for_line(&status, &["waiting #1", "pipeline-42"]).await;
    let last = start(43);
    shell.wait_for_line(&status, &["waiting #2", "pipeline-43"]).await;
    shell.wait_for_line(&status, &["held", "pipeline-41"]).await;

    shell.run(&guide.block("sh")).await;
    assert_eq!(exit_code(&stuck).await, LOST);
    assert_eq!(app.wait_for_run(2).await.holder, "pipeline-42");
    cancelled.signal(Signal::SIGTERM);
    let run = app.wait_for_run(3).await;
    assert_eq!(run.holder, "pipeline-43");
    app.end(&run, 0);
    assert_eq!(exit_code(&last).await, 0);

    let (acquire, release) = (guide.block("sh"), guide.block("sh"));
    let in_pipeline = |id: u32, script: &str| format!("CI_PIPELINE_ID={id}; {script}");
    let token = shell.run(&in_pipeline(44, &acquire)).await;
    assert!(token.trim().parse::<u64>().unwrap() > run.token);
    assert_eq!(shell.run(&in_pipeline(44, &acquire)).await, token);
    let _next = start(45);
    shell.wait_for_line(&status, &["waiting #1", "pipeline-45"]).await;
    shell.wait_for_line(&status, &["held for", "pipeline-44"]).await;
    shell.run(&in_pipeline(44, &release)).await;
    assert_eq!(app.wait_for_run(4).await.holder, "pipeline-45");
}
