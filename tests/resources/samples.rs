//! Every file in `config/samples`.

use crate::site::Site;
use crate::support::env::repository_path;

#[tokio::test]
async fn every_sample_applies_and_its_locks_become_ready() {
    let site = Site::new().await;
    let samples = repository_path("config/samples");
    let _replica = site.start().await;
    for file in samples.read_dir().unwrap() {
        let path = file.unwrap().path();
        let path = path.to_str().unwrap();
        // Backends belong to no namespace, and these name servers that are not here.
        let dry_run =
            if path.contains("/backend-") { "--dry-run=server" } else { "--dry-run=none" };
        site.kubectl(&["apply", "--validate=strict", dry_run, "-f", path]).await;
    }
    site.kubectl(&["wait", "--for=condition=Ready", "--timeout=60s", "dlock", "--all"]).await;
    site.kubectl(&["wait", "--for=condition=Acquired", "--timeout=60s", "dlock/deploy-1234"]).await;

    let table = site.kubectl(&["get", "dlock", "deploy-1234"]).await;
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["NAME", "HOLDER", "TOKEN", "WAITERS", "BACKEND", "READY", "AGE"]);
    assert_eq!(rows[1][1], "pipeline-1234");
    assert_eq!(rows[1][3..6], ["0", "kubernetes", "True"]);
}
