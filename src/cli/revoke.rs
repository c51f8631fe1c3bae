//! `dlock revoke`.

use std::process::ExitCode;

use anyhow::Context;
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::backend::BackendArgs;
use super::cluster::{self, ClusterArgs};
use super::output::print;
use super::runtime::{block_on, in_time};
use crate::api::DistributedLock;
use crate::api::revocation::{PREFIX, Revocation, Stage};
use crate::lock::{Error, Key, printable, with_causes};

#[derive(clap::Args)]
pub struct Args {
    /// The DistributedLock's name or key; with --backend, the key
    lock: String,
    /// Whose grant to revoke, as `dlock status` names it
    #[arg(long, value_name = "NAME")]
    holder: String,
    /// The lock's tag, if it has one
    #[arg(long, value_name = "TEXT")]
    tag: Option<String>,
    /// What the holder is told
    #[arg(long, value_name = "TEXT", default_value = "no reason was given")]
    reason: String,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let key = block_on(async {
            let Some(direct) = self.backend.connect(&self.cluster.kubeconfig).await? else {
                return self.ask_operator().await;
            };
            let namespace = direct.namespace(self.cluster.namespace.as_deref());
            let key = Key::new(namespace.as_deref(), &self.lock, self.tag.as_deref())?;
            in_time(direct.backend.revoke(&key, &self.holder, &self.reason))
                .await
                .with_context(|| key.to_string())?;
            in_time(async {
                direct.backend.flush().await;
                anyhow::Ok(())
            })
            .await?;
            Ok(key)
        })?;
        let holder = printable(&self.holder);
        print(&format!(
            "Revoked {key} from {holder}. It moves on when {holder} has stopped, or its lease has run out.\n"
        ))?;
        Ok(ExitCode::SUCCESS)
    }

    async fn ask_operator(&self) -> anyhow::Result<Key> {
        let client = self.cluster.client().await?;
        let lock = in_time(cluster::find_lock(&client, &self.lock)).await?;
        let object = lock.name_any();
        let key = Key::new(None, &lock.backend_key(), self.tag.as_deref())?;
        let api = Api::<DistributedLock>::default_namespaced(client);
        let name = format!("{PREFIX}{:016x}", rand::random::<u64>());
        let annotate = async |value: Option<String>| {
            let patch = Patch::Merge(json!({ "metadata": { "annotations": { &name: value } } }));
            api.patch(&object, &PatchParams::default(), &patch).await.map_err(cluster::explain)
        };
        let stage = |lock: Option<&DistributedLock>| {
            let revocation: Revocation =
                serde_json::from_str(lock?.annotations().get(&name)?).ok()?;
            Some(revocation.stage)
        };
        let (holder, tag, reason) = (self.holder.clone(), self.tag.clone(), self.reason.clone());
        let request = Revocation { holder, tag, reason, stage: Stage::Requested };
        let interrupted = super::interruption::listen()?;
        in_time(annotate(Some(serde_json::to_string(&request)?))).await?;
        let is_settled = |lock: Option<&DistributedLock>| {
            !matches!(stage(lock), Some(Stage::Requested | Stage::Started))
        };
        let answer = tokio::select! {
            answer = in_time(await_condition(api.clone(), &object, is_settled)) => answer,
            () = interrupted => Err(anyhow::anyhow!("interrupted")),
        };
        // The request is always withdrawn. Otherwise an operator that is down would carry it out
        // when it returns, maybe days later.
        let withdrawn = in_time(annotate(None)).await;
        let answer =
            answer.context("the operator did not confirm it; if it is down, give --backend");
        if let Err(error) = withdrawn {
            crate::stderr::say(format_args!(
                "remove the annotation {name} by hand: {}",
                with_causes(&*error)
            ));
        }
        let error = match stage(answer?.as_ref()) {
            Some(Stage::Done) => return Ok(key),
            Some(Stage::Invalid(cause)) => Error::Invalid(cause),
            Some(Stage::Failed(cause)) => Error::refused(cause),
            _ => Error::Refused("the lock or the request was deleted meanwhile".into()),
        };
        Err(error).context(key)
    }
}
