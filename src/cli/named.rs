//! What `dlock acquire` and `dlock release` share: a lock that is held under a name, by no process.

use std::sync::Arc;

use super::backend::BackendArgs;
use super::cluster::{self, Kubeconfig, check_one_namespace};
use crate::client::{Client, Lock};
use crate::lock::{Claim, Error, Key, MAX_HOLDER_BYTES, Result, WallTime};
use crate::store::Backend;

#[derive(clap::Args)]
#[command(mut_arg("compat", |flag| flag.hide(true)), mut_arg("table", |flag| flag.hide(true)))]
pub struct NamedArgs {
    /// The lock's key
    lock: String,
    /// A name for this run of the pipeline, which no other run uses at the same time
    #[arg(long, value_name = "NAME")]
    holder: String,
    /// The lock's namespace [default: DLOCK_NAMESPACE, or else the kubeconfig's, which a backend's URL does not use]
    #[arg(short = 'N', long, value_parser = cluster::namespace)]
    namespace: Option<String>,
    /// One of any number of independent locks under this name, such as an environment
    #[arg(long, value_name = "TEXT")]
    tag: Option<String>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

/// A lock in a backend, and the name under which to hold it.
pub struct NamedHolder {
    pub backend: Arc<dyn Backend>,
    pub client: Client,
    pub key: Key,
    pub holder: String,
    name: String,
}

impl NamedArgs {
    pub async fn connect(self) -> Result<NamedHolder> {
        if self.backend.config()?.is_some_and(|config| config.compatibility.is_some()) {
            let fault = "with --compat, a lock needs a process that renews it: use dlock run";
            return Err(Error::Invalid(fault.into()));
        }
        let fault = "give --backend kubernetes or --backend URL; \
                     with the operator, create a DistributedLock that has a holder instead";
        let direct = self.backend.connect(&self.kubeconfig).await?;
        let direct = direct.ok_or_else(|| Error::Invalid(fault.into()))?;
        let namespace = direct.namespace(self.namespace.as_deref());
        check_one_namespace(&self.lock, namespace.as_deref(), self.namespace.is_some())?;
        let key = Key::new(namespace.as_deref(), &self.lock, self.tag.as_deref())?;
        // An unset variable in a pipeline must not pass for a name.
        let holder = self.holder.trim().to_owned();
        if !(1..=MAX_HOLDER_BYTES).contains(&holder.len()) {
            return Err(Error::Invalid(format!(
                "--holder must have 1 to {MAX_HOLDER_BYTES} bytes"
            )));
        }
        let mut client = Client::new(direct.backend.clone());
        if let Some(namespace) = &namespace {
            client = client.in_namespace(namespace);
        }
        Ok(NamedHolder { backend: direct.backend, client, key, holder, name: self.lock })
    }
}

impl NamedHolder {
    /// Starts to describe a new claim.
    pub fn lock(&self) -> Lock {
        let lock = self.client.lock(&self.name).holder(&self.holder);
        self.key.tag().into_iter().fold(lock, Lock::tag)
    }

    /// The claims that `dlock acquire` has made under this name, the holders first.
    pub async fn claims(&self) -> Result<Vec<Claim>> {
        let record = self.backend.inspect(&self.key).await?;
        let is_own = |claim: &&Claim| {
            let request = &claim.request;
            request.holder == self.holder
                && request.hold_for.is_some()
                && request.heartbeat.is_none()
        };
        Ok(record.claims.iter().filter(is_own).cloned().collect())
    }
}

/// Whether the claim has a grant whose time has not run out. A claim whose time has run out stays
/// in the backend until a waiter removes it.
pub fn holds(claim: &Claim) -> bool {
    let now = WallTime::from(jiff::Timestamp::now());
    claim.holding.is_some() && claim.detached_until().is_none_or(|until| now < until)
}
