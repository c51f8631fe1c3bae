//! Running a command's asynchronous work: its runtime and its time limit.

use std::time::Duration;

use crate::lock::Error;

/// Runs a command's work on this thread, and does not wait for tasks that it leaves behind.
pub(super) fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Runs `work` with a time limit, so that a server that does not answer cannot hang the command.
pub(super) async fn in_time<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<T> {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let silence = |_| Error::unreachable(format!("no answer came within {TIMEOUT:?}"));
    tokio::time::timeout(TIMEOUT, work).await.map_err(silence)?.map_err(Into::into)
}
