//! Updating one stored history.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::PostParams;
use tokio::time::timeout;

use crate::catalog::Catalog;
use crate::history::lease::{self, StoredHistory};
use crate::history::{Gap, GapCause, History, HistoryId, Unwritten};
use crate::lock::{WallTime, printable};
use crate::operator::leadership::replica_name;

const TIME_OUT: Duration = Duration::from_secs(10);
/// How often a write is tried at once when other replicas get in before it.
const TRIES: usize = 3;
const CONFLICT: u16 = 409;

/// Stores `unwritten`, or else puts it back. `is_last` says that this replica is stopping.
pub async fn update(catalog: Arc<Catalog>, id: HistoryId, unwritten: Unwritten, is_last: bool) {
    let write = async {
        let mut outcome = Ok(());
        for _ in 0..TRIES {
            outcome = read_and_write(&catalog, &id, &unwritten, is_last).await;
            if !matches!(&outcome, Err(kube::Error::Api(status)) if status.code == CONFLICT) {
                break;
            }
        }
        outcome
    };
    let outcome = timeout(TIME_OUT, write).await;
    let (backlog, now) = (&catalog.history_backlog, catalog.host().now());
    let cause = match outcome {
        Ok(Ok(())) => return backlog.written(id, now),
        // The history goes with its namespace, so there is nothing left to write to.
        Ok(Err(kube::Error::Api(status)))
            if status.message.contains("is being terminated")
                || status.is_not_found() && status.message.starts_with("namespaces") =>
        {
            return backlog.written(id, now);
        }
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => format!("{:#}", anyhow::Error::from(error)),
        Err(_) => "the API server does not answer".to_owned(),
    };
    let (namespace, key, error) = (&id.namespace, &id.key, printable(&cause));
    tracing::warn!(%namespace, %key, %error, "cannot write a history; will try again");
    backlog.failed(id, unwritten, now);
}

async fn read_and_write(
    catalog: &Catalog,
    id: &HistoryId,
    unwritten: &Unwritten,
    is_last: bool,
) -> kube::Result<()> {
    let leases = Api::<Lease>::namespaced(catalog.client(), &id.namespace);
    let name = lease::name(&id.backend, id.key.name());
    let found = leases.get_opt(&name).await?;
    let now = catalog.host().wall();
    let (mut history, began, written) = match found.as_ref().map(StoredHistory::read) {
        Some(Ok(stored)) => (stored.history, stored.began, Some(stored.written)),
        _ => (History::default(), now, None),
    };
    let before = history.clone();
    unwritten.apply((&mut history, written), (&replica_name(catalog), is_last), now);
    if history == before {
        return Ok(());
    }
    if found.is_some() && written.is_none() {
        let since = WallTime::default();
        history.add_gap(Gap { cause: GapCause::Damaged, since, until: Some(now) });
    }
    let (exists, mut lease) = (found.is_some(), found.unwrap_or_default());
    StoredHistory { id: id.clone(), began, written: now, history }.write(&mut lease);
    match exists {
        true => leases.replace(&name, &PostParams::default(), &lease).await.map(drop),
        false => leases.create(&PostParams::default(), &lease).await.map(drop),
    }
}
