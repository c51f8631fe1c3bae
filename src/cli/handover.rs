//! `dlock handover`: moves an elected lock to another pod, once.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use futures::{TryFutureExt, TryStreamExt};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::cluster::{ClusterArgs, explain, find_lock};
use super::{exit, in_time};
use crate::api::DistributedLock;
use crate::lock::{Error, Token, printable};
use crate::operator::{Handover, Pod, WirePod};

#[derive(clap::Args)]
pub struct Args {
    /// A DistributedLock with a podSelector
    lock: String,
    /// The pod to elect [default: the best other candidate]
    #[arg(long, value_name = "POD")]
    to: Option<String>,
    /// On a semaphore, the pod that gives up its permit [default: the one that has held longest]
    #[arg(long, value_name = "POD")]
    from: Option<String>,
    /// How long to wait for the move [default: two leases and 30s]
    #[arg(short, long, value_name = "DURATION", value_parser = super::duration::parse)]
    wait: Option<Duration>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        super::block_on(self.hand_over())
    }

    async fn hand_over(self) -> Result<ExitCode> {
        let client = self.cluster.client().await?;
        let lock = in_time(find_lock(&client, self.lock.trim())).await?;
        let (name, pods) = (lock.name_any(), in_time(selected_pods(&client, &lock)).await?);
        let [from, to] = [&self.from, &self.to]
            .map(|pod| pod.as_deref().map(|pod| pod.trim().trim_start_matches("pod/")));
        if let Some(to) = to.filter(|to| pods.iter().any(|p| p.id.name == to && p.is_marked(&name)))
        {
            super::print(&format!("{to} holds {name} already\n"))?;
            return Ok(ExitCode::SUCCESS);
        }
        let (holder, token) = giver(&name, &pods, from)?;
        check_taker(&name, &pods, to)?;

        let locks = Api::default_namespaced(client);
        let interrupted = super::interruption()?;
        ask(&locks, &name, Some(Handover { token, to: to.map(str::to_owned) })).await?;
        let lease = lock.spec.lease();
        eprintln!("dlock: {holder} gives {name} up, and has up to {lease:?} to stop");
        let patience = self.wait.unwrap_or(lease * 2 + Duration::from_secs(30));
        let marks = pods.iter().filter_map(|pod| pod.mark(&name)?.token);
        let moving = successor(&locks, &name, marks.max().unwrap_or(token));
        let moved = tokio::select! {
            moved = tokio::time::timeout(patience, moving) => moved.ok(),
            () = interrupted => None,
        };
        // A request that the operator has not acted on must not take effect some other day.
        let withdrawn = ask(&locks, &name, None).await;
        let Some((successor, token)) = moved.transpose()? else {
            withdrawn?;
            eprintln!("dlock: {name} has not moved yet: see kubectl describe dlock {name}");
            return Ok(ExitCode::from(exit::NOT_ACQUIRED));
        };
        let shown = printable(&successor);
        super::print(&format!("{name} moved from {holder} to {shown}, fencing token {token}\n"))?;
        match to.filter(|to| *to != successor) {
            Some(to) => Err(Error::Refused(format!("{to} was no longer a candidate")).into()),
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
    let params = ListParams::default().labels_from(&selector.try_into()?);
    let pods = Api::<WirePod>::default_namespaced(client.clone()).list(&params).await;
    Ok(pods.map_err(explain)?.into_iter().map(|pod| pod.compact(crate::host::now())).collect())
}

fn giver<'a>(lock: &str, pods: &'a [Pod], from: Option<&str>) -> Result<(&'a str, Token), Error> {
    let named = pods.iter().filter(|pod| from.is_none_or(|from| pod.id.name == from));
    let holders = named.filter_map(|pod| Some((&*pod.id.name, pod.mark(lock)?.token?)));
    holders.min_by_key(|(_, token)| *token).ok_or_else(|| match from {
        Some(from) => Error::Invalid(format!("pod \"{}\" does not hold {lock}", printable(from))),
        None => Error::Refused(format!("no pod holds {lock}: see kubectl describe dlock {lock}")),
    })
}

fn check_taker(lock: &str, pods: &[Pod], to: Option<&str>) -> Result<(), Error> {
    let mut candidates = pods.iter().filter(|pod| pod.can_be_elected() && !pod.is_marked(lock));
    let rule = "a candidate matches podSelector, is Ready and is not being deleted";
    match to {
        _ if candidates.any(|pod| to.is_none_or(|to| pod.id.name == to)) => Ok(()),
        Some(to) => {
            Err(Error::Invalid(format!("pod \"{}\" cannot take {lock}: {rule}", printable(to))))
        }
        None => Err(Error::Refused(format!("no other pod can take {lock}: {rule}"))),
    }
}

async fn ask(locks: &Api<DistributedLock>, name: &str, handover: Option<Handover>) -> Result<()> {
    let value = handover.map(|handover| handover.to_string());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {Handover::ANNOTATION: value}}}));
    in_time(locks.patch(name, &PatchParams::default(), &patch).map_err(explain)).await?;
    Ok(())
}

/// The first holder whose token is above `highest`.
async fn successor(
    locks: &Api<DistributedLock>,
    name: &str,
    highest: Token,
) -> Result<(String, Token)> {
    let mut states = std::pin::pin!(watcher::watch_object(locks.clone(), name).default_backoff());
    loop {
        let lock = match states.try_next().await {
            Ok(Some(Some(lock))) => lock,
            Ok(_) => return Err(Error::Refused(format!("{name} was deleted")).into()),
            Err(_) => continue,
        };
        let mut holders = lock.status.into_iter().flat_map(|status| status.holders);
        if let Some(holder) = holders.find(|holder| holder.fencing_token > highest) {
            return Ok((holder.name, holder.fencing_token));
        }
    }
}
