use itertools::Itertools;

use crate::DLOCK;
use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::release::Release;
use crate::shell::{DATABASE_URL, Shell, new_database};

pub async fn follow(release: &Release) {
    let team = release.cluster.namespace("nightly").await;
    let shell = Shell::new(release.cluster.kubeconfig(), &team);
    let (app, database) = (Application::new(), new_database().await);
    let mut guide = Guide::read(
        "nightly-job.md",
        &[
            ("/app/report", &app.path()),
            ("/usr/local/bin/dlock", DLOCK),
            (DATABASE_URL, &database),
            ("--holder POD", "--holder second"),
        ],
    );

    pod::apply(&team, &guide.block("yaml")).await;
    let crontab = guide.block("crontab");
    shell.run(&guide.block("sh")).await;
    let first = pod::create(&team, "job/report-1", "first").await;
    let second = pod::create(&team, "job/report-2", "second").await;
    let failing = first.start("report");
    let run = app.wait_for_run(1).await;
    let waiting = second.start("report");

    let status = guide.block("sh");
    shell.wait_for_line(&status, &["waiting #1", "second"]).await;
    app.end(&run, 1);
    assert_eq!(exit_code(&failing).await, 1);
    app.end(&app.wait_for_run(2).await, 0);
    assert_eq!(exit_code(&waiting).await, 0);
    assert_eq!(exit_code(&first.start("report")).await, 0);
    assert_eq!(app.runs().len(), 2, "the job ran again after a success");
    shell.wait_for_line(&status, &["kept for", "second"]).await;

    shell.run(&guide.block("sh")).await;
    let _again = first.start("report");
    app.wait_for_run(3).await;

    // Tokens of another backend are not comparable, so the hosts get their own journal.
    let other = Application::new();
    let script = script_of(&crontab.replace(&app.path(), &other.path()));
    let hosts = [(); 3].map(|()| shell.start(&script));
    other.end(&other.wait_for_run(1).await, 0);
    for host in hosts {
        assert_eq!((exit_code(&host).await, host.stderr()), (0, String::new()));
    }
    assert_eq!(other.runs().len(), 1);
}

/// What cron runs for a crontab with one variable and one job.
fn script_of(crontab: &str) -> String {
    let (variable, job) = crontab.lines().collect_tuple().unwrap();
    format!("{variable} {}", job.split_whitespace().skip(5).join(" "))
}
