//! Every file in `config/samples`.

use crate::support::env::repository_path;
use crate::support::{Cluster, Operator};

#[tokio::test]
async fn every_sample_applies_and_its_locks_become_ready() {
    // The backends have fixed names. They lack the fixture's label, so nothing connects to them.
    let cluster = Cluster::private(&[]).await;
    let operator = Operator::install(&cluster).await;
    let _replica = operator.start().await;
    let kubectl = async |args: &[&str]| operator.namespace().kubectl(args, "").await.unwrap();
    let samples = repository_path("config/samples");
    kubectl(&["apply", "--validate=strict", "-f", samples.to_str().unwrap()]).await;

    let wait = |condition| ["wait", condition, "--timeout=60s", "dlock"];
    kubectl(&[&wait("--for=condition=Ready")[..], &["web", "nightly", "exports"]].concat()).await;
    kubectl(&[&wait("--for=condition=Acquired")[..], &["deploy-1234", "backup"]].concat()).await;

    let table = kubectl(&["get", "dlock", "deploy-1234"]).await;
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["NAME", "STATE", "HOLDER", "TOKEN", "WAITERS", "BACKEND", "READY", "AGE"]);
    assert_eq!(rows[1][1..3], ["Acquired", "pipeline-1234"]);
    assert_eq!(rows[1][4..7], ["0", "kubernetes", "True"]);
}
