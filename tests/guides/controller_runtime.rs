use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::release::Release;
use crate::shell::Shell;
use crate::support::eventually;
use crate::{LOST, TIMEOUT};

pub async fn follow(release: &Release) {
    let team = release.cluster.namespace("controller").await;
    let shell = Shell::new(release.cluster.kubeconfig(), &team);
    let app = Application::new();
    // The operator's `/healthz` and `/readyz` stand in for the manager's.
    let (command, port) = (format!("[{}]", app.path()), release.metrics_port.to_string());
    let mut guide = Guide::read(
        "controller-runtime.md",
        &[("8081", &port), ("[/manager]", &command), ("--holder POD", "--holder first")],
    );

    pod::apply(&team, &guide.block("yaml")).await;
    let first = pod::create(&team, "deployment/controller-manager", "first").await;
    let second = pod::create(&team, "deployment/controller-manager", "second").await;
    let holder = first.start("manager");
    app.wait_for_run(1).await;
    let standby = second.start("manager");

    let status = guide.block("sh");
    shell.wait_for_line(&status, &["held", "first"]).await;
    shell.wait_for_line(&status, &["waiting #1", "second"]).await;
    for pod in [&first, &second] {
        for probe in ["livenessProbe", "readinessProbe"] {
            eventually(probe, TIMEOUT, async || pod.probe("manager", probe).await).await;
        }
    }
    assert_eq!(app.runs().len(), 1);

    shell.run(&guide.block("sh")).await;
    assert_eq!(exit_code(&holder).await, LOST);
    let run = app.wait_for_run(2).await;
    assert_eq!(run.holder, "second");

    let _restarted = first.start("manager");
    shell.wait_for_line(&status, &["waiting #1", "first"]).await;
    app.end(&run, 1);
    assert_eq!(exit_code(&standby).await, 1);
    assert_eq!(app.wait_for_run(3).await.holder, "first");
}
