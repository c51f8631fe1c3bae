//! `dlock handover`: moves an elected lock to another pod, once.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use futures::{TryFutureExt, TryStreamExt};
use itertools::Itertools;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::cluster::{ClusterArgs, explain, find_lock};
use super::exit;
use super::output::print;
use super::runtime::{block_on, in_time};
use crate::api::{DistributedLock, HolderStatus};
use crate::lock::{Error, Token, printable};
use crate::operator::{Handover, Pod, WirePod};

#[derive(clap::Args)]
pub struct Args {
    /// A DistributedLock with a podSelector, by its name or key
    lock: String,
    /// The pod to elect [default: the best other candidate]
    #[arg(long, value_name = "POD")]
    to: Option<String>,
    /// On a semaphore, the pod that gives up its permit [default: the one that has held longest]
    #[arg(long, value_name = "POD")]
    from: Option<String>,
    /// How long to wait for the move [default: two leases and 30s]
    #[arg(short, long, value_name = "DURATION", value_parser = crate::api::duration::parse)]
    wait: Option<Duration>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        block_on(self.hand_over())
    }

    async fn hand_over(self) -> Result<ExitCode> {
        let client = self.cluster.client().await?;
        let lock = in_time(find_lock(&client, self.lock.trim())).await?;
        let (name, pods) = (lock.name_any(), in_time(selected_pods(&client, &lock)).await?);
        let [from, to] = [&self.from, &self.to]
            .map(|pod| pod.as_deref().map(|pod| pod.trim().trim_start_matches("pod/")));
        if let Some(to) = to.filter(|to| pods.iter().any(|p| p.id.name == to && p.is_marked(&name)))
        {
            print(&format!("{to} holds {name} already\n"))?;
            return Ok(ExitCode::SUCCESS);
        }
        let (holder, token) = outgoing_holder(&lock, &pods, from)?;
        check_successor(&lock, &pods, to)?;
        let own = holders(&lock).iter().find(|holder| holder.fencing_token == token);
        let own_cluster = own.and_then(|holder| holder.cluster.as_ref());

        let locks = Api::default_namespaced(client);
        let interrupted = super::interruption::listen()?;
        ask(&locks, &name, Some(Handover { token, to: to.map(str::to_owned) })).await?;
        let lease = lock.spec.lease();
        eprintln!("dlock: {holder} gives {name} up, and has up to {lease:?} to stop");
        let time_limit = self.wait.unwrap_or(lease * 2 + Duration::from_secs(30));
        let marks = pods.iter().filter_map(|pod| pod.mark(&name)?.token);
        let moving = successor(&locks, &name, marks.max().unwrap_or(token));
        let moved = tokio::select! {
            moved = tokio::time::timeout(time_limit, moving) => moved.ok(),
            () = interrupted => None,
        };
        // The request is always withdrawn, so that an operator that was down does not carry it out
        // much later.
        let withdrawn = ask(&locks, &name, None).await;
        let Some(successor) = moved.transpose()? else {
            withdrawn?;
            eprintln!("dlock: {name} has not moved yet: see kubectl describe dlock {name}");
            return Ok(ExitCode::from(exit::NOT_ACQUIRED));
        };
        // A waiter in another cluster may have been ahead of this cluster's next pod.
        let is_elsewhere = own_cluster.is_some() && successor.cluster.as_ref() != own_cluster;
        let shown =
            if is_elsewhere { with_cluster(&successor) } else { printable(&successor.name).into() };
        let token = successor.fencing_token;
        print(&format!("{name} moved from {holder} to {shown}, fencing token {token}\n"))?;
        match to.filter(|to| is_elsewhere || *to != successor.name) {
            Some(to) => Err(Error::refused(format!("{to} was no longer a candidate")).into()),
            None => Ok(ExitCode::SUCCESS),
        }
    }
}

async fn selected_pods(client: &Client, lock: &DistributedLock) -> Result<Vec<Pod>> {
    let Some(selector) = lock.spec.pod_selector.clone() else {
        let advice = "only an elected lock can be handed over; dlock revoke breaks any other";
        return Err(
            Error::Invalid(format!("{} has no podSelector: {advice}", lock.name_any())).into()
        );
    };
    if lock.spec.shards.is_some() {
        let advice = "dlock moves shards itself; dlock revoke --tag SHARD takes one from its pod";
        return Err(Error::Invalid(format!("{} has shards: {advice}", lock.name_any())).into());
    }
    let params = ListParams::default().labels_from(&selector.try_into()?);
    let pods = Api::<WirePod>::default_namespaced(client.clone()).list(&params).await;
    Ok(pods.map_err(explain)?.into_iter().map(|pod| pod.compact(crate::host::now())).collect())
}

fn holders(lock: &DistributedLock) -> &[HolderStatus] {
    lock.status.as_ref().map_or(&[], |status| &status.holders)
}

fn with_cluster(holder: &HolderStatus) -> String {
    let cluster = holder.cluster.as_ref().map(|cluster| format!(" in cluster {cluster}"));
    printable(&format!("{}{}", holder.name, cluster.unwrap_or_default())).into_owned()
}

fn outgoing_holder<'a>(
    lock: &DistributedLock,
    pods: &'a [Pod],
    from: Option<&str>,
) -> Result<(&'a str, Token), Error> {
    let name = lock.name_any();
    let named = pods.iter().filter(|pod| from.is_none_or(|from| pod.id.name == from));
    let marked = named.filter_map(|pod| Some((&*pod.id.name, pod.mark(&name)?.token?)));
    marked.min_by_key(|(_, token)| *token).ok_or_else(|| {
        let held_by = holders(lock).iter().map(with_cluster).join(", ");
        match (from.map(printable), held_by.is_empty()) {
            (Some(from), true) => Error::Invalid(format!("pod \"{from}\" does not hold {name}")),
            (Some(from), false) => Error::Invalid(format!(
                "pod \"{from}\" in this cluster does not hold {name}: it is held by {held_by}"
            )),
            (None, true) => {
                Error::refused(format!("no pod holds {name}: see kubectl describe dlock {name}"))
            }
            (None, false) => Error::refused(format!(
                "{name} is held by {held_by}, and not by a pod that this object elected: \
                 run dlock handover where the holder was elected, or use dlock revoke"
            )),
        }
    })
}

fn check_successor(lock: &DistributedLock, pods: &[Pod], to: Option<&str>) -> Result<(), Error> {
    let name = lock.name_any();
    let mut candidates = pods.iter().filter(|pod| pod.can_be_elected() && !pod.is_marked(&name));
    let rule = "a candidate matches podSelector, is Ready and is not being deleted";
    let advice = match lock.status.as_ref().map_or(0, |status| status.waiters) {
        0 => "",
        _ => "; to let a waiter from another cluster or object have the lock, use dlock revoke",
    };
    match to {
        _ if candidates.any(|pod| to.is_none_or(|to| pod.id.name == to)) => Ok(()),
        Some(to) => {
            let to = printable(to);
            Err(Error::Invalid(format!("pod \"{to}\" cannot take {name}: {rule}{advice}")))
        }
        None => Err(Error::refused(format!("no other pod can take {name}: {rule}{advice}"))),
    }
}

async fn ask(locks: &Api<DistributedLock>, name: &str, handover: Option<Handover>) -> Result<()> {
    let value = handover.map(|handover| handover.to_string());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {Handover::ANNOTATION: value}}}));
    in_time(locks.patch(name, &PatchParams::default(), &patch).map_err(explain)).await?;
    Ok(())
}

/// Watches the lock until it has a holder whose token is above `highest`, and returns that holder.
async fn successor(
    locks: &Api<DistributedLock>,
    name: &str,
    highest: Token,
) -> Result<HolderStatus> {
    let mut states = std::pin::pin!(watcher::watch_object(locks.clone(), name).default_backoff());
    loop {
        let lock = match states.try_next().await {
            Ok(Some(Some(lock))) => lock,
            Ok(_) => return Err(Error::refused(format!("{name} was deleted")).into()),
            Err(_) => continue,
        };
        let mut holders = lock.status.into_iter().flat_map(|status| status.holders);
        if let Some(holder) = holders.find(|holder| holder.fencing_token > highest) {
            return Ok(holder);
        }
    }
}
