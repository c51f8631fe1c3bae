//! The flags that describe a claim, for `dlock run` and `dlock sidecar`.

use std::sync::Arc;
use std::time::Duration;

use super::backend::BackendArgs;
use super::cluster::{self, Kubeconfig, namespace_variable, object_name};
use super::server::ServerArgs;
use crate::agent::target::{LockRoute, LockTarget};
use crate::api::duration;
use crate::client::{Client, DEFAULT_LEASE, variable};
use crate::lock::{ClaimMode, Error, Key, Request, Result, detail};

#[derive(clap::Args)]
pub struct ClaimArgs {
    /// The DistributedLock's name, or with --backend the key
    pub lock: String,
    /// The lock's namespace [default: DLOCK_NAMESPACE, or else the pod's or the kubeconfig's, which a backend's URL does not use]
    #[arg(short = 'N', long, value_parser = cluster::namespace)]
    namespace: Option<String>,
    /// Take one of any number of independent locks under this name, such as an order's id
    #[arg(long, value_name = "TEXT")]
    tag: Option<String>,
    /// The name that others see [default: the pod's or the host's]
    #[arg(long, value_name = "NAME")]
    holder: Option<String>,
    /// Go ahead of waiters with a lower priority
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,

    #[command(flatten, next_help_heading = "Straight to a backend")]
    backend: BackendArgs,
    /// How long the lock outlives a holder that vanishes [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    lease: Option<Duration>,
    /// How many may hold at once [default: 1]
    #[arg(long, value_name = "N")]
    pub permits: Option<u32>,
    #[command(flatten)]
    kubeconfig: Kubeconfig,

    #[command(flatten, next_help_heading = "Through the operator")]
    operator: ServerArgs,
}

impl ClaimArgs {
    /// Checks the flags and reads local files. It does not connect.
    pub async fn target(self, mode: ClaimMode) -> Result<LockTarget> {
        let (route, place, namespace) = self.route().await?;
        self.check_one_namespace(namespace.as_deref())?;
        let key = Key::new(namespace.as_deref(), &self.lock, self.tag.as_deref())?;
        let mut client = match &route {
            LockRoute::Backend(backend) => Client::new(backend.clone()),
            LockRoute::Operator(remote) => Client::new(remote.clone()),
        };
        if let Some(namespace) = &namespace {
            client = client.in_namespace(namespace);
        }
        let Self { lock: name, tag, holder, priority, lease, permits, .. } = self;
        let (lease, permits) = (lease.unwrap_or(DEFAULT_LEASE), permits.unwrap_or(1));
        let pod = variable("DLOCK_POD_NAME");
        let holder = holder.or(pod.clone());
        let pod = variable("DLOCK_NAMESPACE")
            .zip(pod)
            .map(|(namespace, pod)| format!("{namespace}/{pod}"));
        // The request is checked here so that bad usage is reported at once, even if the backend is
        // unreachable.
        Request { permits, ..Request::new("-", holder.as_deref().unwrap_or("-"), lease) }
            .check(Duration::MAX)?;
        let (claimant, lock_name) = (client.clone(), name.clone());
        let claim = Box::new(move || {
            let mut lock =
                claimant.lock(&lock_name).lease(lease).permits(permits).priority(priority);
            if let Some(tag) = &tag {
                lock = lock.tag(tag);
            }
            if let Some(holder) = &holder {
                lock = lock.holder(holder);
            }
            if let Some(pod) = &pod {
                lock = lock.detail(detail::POD, pod);
            }
            if mode == ClaimMode::Shared { lock.shared() } else { lock }
        });
        Ok(LockTarget { route, client, place, key, name, mode, claim })
    }

    /// Refuses an ambiguous name with a slash. The user may mean `shop/billing` as a whole key, or
    /// `dlock/billing` as an object. Putting a namespace in front would silently take another lock.
    fn check_one_namespace(&self, namespace: Option<&str>) -> Result<()> {
        let Some((namespace, (prefix, _))) = namespace.zip(self.lock.split_once('/')) else {
            return Ok(());
        };
        if self.namespace.is_some() && prefix != namespace && object_name(&self.lock).is_none() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "\"{lock}\" in the namespace {namespace} would be the key \"{namespace}/{lock}\": \
             give the namespace once, with -N, and the name without it",
            lock = self.lock
        )))
    }

    /// Returns the route to the lock, the URL that identifies that route, and the namespace.
    async fn route(&self) -> Result<(LockRoute, String, Option<String>)> {
        // A flag overrides an environment variable. If both variables are set, the backend wins, as
        // in the library.
        let is_server_typed = self.operator.is_typed();
        if is_server_typed && self.backend.is_typed() {
            return Err(Error::Invalid("give --backend or --server, not both".into()));
        }
        let direct =
            if is_server_typed { None } else { self.backend.connect(&self.kubeconfig).await? };
        if let Some(direct) = direct {
            let namespace = direct.namespace(self.namespace.as_deref());
            let place = match &direct.cluster {
                Some(cluster) => cluster.cluster_url.to_string(),
                None => direct.config.url.expose().to_owned(),
            };
            return Ok((LockRoute::Backend(direct.backend), place, namespace));
        }
        self.backend.refuse_compat()?;
        let invalid = |fault: &str| Error::Invalid(fault.into());
        let server = self.operator.url().ok_or_else(|| {
            invalid("say where the lock is: --backend kubernetes, --backend URL, or --server URL for the operator")
        })?;
        if self.lease.is_some() || self.permits.is_some() {
            return Err(invalid(
                "--lease and --permits need --backend: through the operator, the DistributedLock decides",
            ));
        }
        let remote = self.operator.remote(server)?;
        let namespace = self.namespace.clone().or(namespace_variable()?);
        let namespace = namespace.map_or_else(|| remote.namespace(), Ok)?;
        Ok((LockRoute::Operator(Arc::new(remote)), server.to_owned(), Some(namespace)))
    }
}
