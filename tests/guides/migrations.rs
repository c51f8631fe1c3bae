use crate::application::Application;
use crate::guide::Guide;
use crate::pod::{self, exit_code};
use crate::release::Release;
use crate::shell::{DATABASE_URL, Shell, new_database};

pub async fn follow(release: &Release) {
    let team = release.cluster.namespace("migrations").await;
    let shell = Shell::new(release.cluster.kubeconfig(), &team);
    let (app, database) = (Application::new(), new_database().await);
    let mut guide = Guide::read(
        "migrations.md",
        &[
            ("/app/migrate", &app.path()),
            ("/app/server", "echo serving"),
            (DATABASE_URL, &database),
        ],
    );

    pod::apply(&team, &guide.block("yaml")).await;
    let entry_point = guide.block("sh");
    let first = pod::create(&team, "deployment/shop", "first").await;
    let second = pod::create(&team, "deployment/shop", "second").await;
    let failing = first.start("migrate");
    let run = app.wait_for_run(1).await;
    let waiting = second.start("migrate");

    let status = guide.block("sh");
    shell.wait_for_line(&status, &["held", "first"]).await;
    shell.wait_for_line(&status, &["waiting #1", "second"]).await;
    app.end(&run, 3);
    assert_eq!(exit_code(&failing).await, 3);
    app.end(&app.wait_for_run(2).await, 0);
    assert_eq!(exit_code(&waiting).await, 0);
    shell.wait_for_line(&status, &["migrations", "free"]).await;

    // Tokens of another backend are not comparable, so the entry point gets its own journal.
    let other = Application::new();
    let entry_point = entry_point.replace(&app.path(), &other.path());
    let hosts = [shell.start(&entry_point), shell.start(&entry_point)];
    other.end(&other.wait_for_run(1).await, 3);
    other.end(&other.wait_for_run(2).await, 0);
    let mut outcomes = Vec::new();
    for host in hosts {
        outcomes.push((exit_code(&host).await, host.stdout()));
    }
    outcomes.sort();
    assert_eq!(outcomes, [(0, "serving\n".to_owned()), (3, String::new())]);
}
