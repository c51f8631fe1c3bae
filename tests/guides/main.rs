//! Follows the guides in `docs/guides`, with the commands and manifests that their pages show.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code, reason = "`tests/install` uses the rest")]
#[path = "../install/release.rs"]
mod release;
#[allow(dead_code, reason = "`tests/install` uses the rest")]
#[path = "../install/sandbox.rs"]
mod sandbox;
#[allow(dead_code, reason = "`tests/install` uses the rest")]
#[path = "../install/tools.rs"]
mod tools;

mod application;
mod controller_runtime;
mod deploys_from_ci;
mod guide;
mod links;
mod migrations;
mod nightly_job;
mod pod;
mod shell;
mod singleton_deployment;
mod two_regions;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);
const DLOCK: &str = env!("CARGO_BIN_EXE_dlock");

/// The exit status of `dlock run` after it has lost its lock.
const LOST: i32 = 76;

/// These guides share one installation, since starting it takes longer than following them.
#[tokio::test]
async fn the_guides_for_one_cluster_work() {
    let release = release::Release::install("helm", serde_json::json!({})).await;
    let _operator = release.start_operator().await;
    tokio::join!(
        Box::pin(singleton_deployment::follow(&release)),
        Box::pin(controller_runtime::follow(&release)),
        Box::pin(migrations::follow(&release)),
        Box::pin(nightly_job::follow(&release)),
    );
}
