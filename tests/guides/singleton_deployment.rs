use nix::sys::signal::Signal;

use crate::TIMEOUT;
use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::release::Release;
use crate::shell::Shell;
use crate::support::{eventually, pods};

pub async fn follow(release: &Release) {
    let team = release.cluster.namespace("singleton").await;
    let shell = Shell::new(release.cluster.kubeconfig(), &team);
    let app = Application::new();
    let mut guide = Guide::read("singleton-deployment.md", &[("/app/scheduler", &app.path())]);

    pod::apply(&team, &guide.block("yaml")).await;
    let first = pod::create(&team, "deployment/scheduler", "first").await;
    let second = pod::create(&team, "deployment/scheduler", "second").await;
    let holder = first.start("scheduler");
    app.wait_for_run(1).await;
    let _standby = second.start("scheduler");

    let (status, held_pods) = (guide.block("sh"), guide.block("sh"));
    shell.wait_for_line(&status, &["held", "first"]).await;
    shell.wait_for_line(&status, &["waiting #1", "second"]).await;
    assert!(!shell.wait_for_line(&held_pods, &["first"]).await.contains("second"));
    assert_eq!(app.runs().len(), 1);

    let deletion = shell.start(&guide.block("sh"));
    let is_deleted = async || pods::get(&team, "first").await.metadata.deletion_timestamp;
    eventually("the holder's deletion", TIMEOUT, is_deleted).await;
    holder.signal(Signal::SIGTERM);
    exit_code(&holder).await;
    pods::finish_deletion(&team, "first").await;
    assert_eq!(exit_code(&deletion).await, 0);

    let run = app.wait_for_run(2).await;
    assert_eq!(run.holder, "second");
    shell.wait_for_line(&status, &["held", "second", &run.token.to_string()]).await;
    shell.wait_for_line(&held_pods, &["second"]).await;
}
