//! The flags that describe a claim, for `dlock run` and `dlock sidecar`.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

use super::backend::BackendArgs;
use super::cluster::{self, Kubeconfig, check_one_namespace, namespace_variable};
use super::server::ServerArgs;
use crate::agent::target::{LockRoute, LockTarget, NamedLock};
use crate::api::duration;
use crate::client::{Client, DEFAULT_LEASE, MAX_LOCKS_TOGETHER, variable};
use crate::lock::{ClaimMode, Error, Key, MIN_LEASE, Request, Result, detail};

#[derive(clap::Args)]
pub struct ClaimArgs {
    /// The DistributedLock's name, or with --backend the key
    pub lock: String,
    /// The lock's namespace [default: DLOCK_NAMESPACE, or else the pod's or the kubeconfig's, which a backend's URL does not use]
    #[arg(short = 'N', long, value_parser = cluster::namespace)]
    namespace: Option<String>,
    /// Take one of any number of independent locks under this name, such as an order's id; dlock run takes all that you give
    #[arg(long = "tag", value_name = "TEXT")]
    tags: Vec<String>,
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
    /// After waiting this long, ask a holder with a lower priority to stop [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_preempt_after)]
    preempt_after: Option<Duration>,
    #[command(flatten)]
    kubeconfig: Kubeconfig,

    #[command(flatten, next_help_heading = "Through the operator")]
    operator: ServerArgs,
}

fn parse_preempt_after(text: &str) -> Result<Duration, String> {
    let wait = duration::parse(text)?;
    (wait >= MIN_LEASE).then_some(wait).ok_or_else(|| "it must be at least 1s".into())
}

impl ClaimArgs {
    /// Checks the flags and reads local files. It does not connect. `others` names the locks to
    /// take together with the first.
    pub async fn target(self, mode: ClaimMode, others: &[String]) -> Result<LockTarget> {
        let (route, place, namespace) = self.route().await?;
        let locks = self.locks(namespace.as_deref(), others)?;
        let mut client = match &route {
            LockRoute::Backend(backend) => Client::new(backend.clone()),
            LockRoute::Operator(remote) => Client::new(remote.clone()),
        };
        if let Some(namespace) = &namespace {
            client = client.in_namespace(namespace);
        }
        let Self { holder, priority, lease, permits, preempt_after, .. } = self;
        let (lease, permits) = (lease.unwrap_or(DEFAULT_LEASE), permits.unwrap_or(1));
        let pod = variable("DLOCK_POD_NAME");
        let holder = holder.or(pod.clone());
        let pod = variable("DLOCK_NAMESPACE")
            .zip(pod)
            .map(|(namespace, pod)| format!("{namespace}/{pod}"));
        // The request is checked here so that bad usage is reported at once, even if the backend is
        // unreachable.
        let plain = Request::new("-", holder.as_deref().unwrap_or("-"), lease);
        Request { permits, preempt_after, ..plain }.check(Duration::MAX)?;
        let claimant = client.clone();
        let claim = Box::new(move |NamedLock { key, name }: &NamedLock| {
            let mut lock = claimant.lock(name).lease(lease).permits(permits).priority(priority);
            if let Some(tag) = key.tag() {
                lock = lock.tag(tag);
            }
            if let Some(wait) = preempt_after {
                lock = lock.preempt_after(wait);
            }
            if let Some(holder) = &holder {
                lock = lock.holder(holder);
            }
            if let Some(pod) = &pod {
                lock = lock.detail(detail::POD, pod);
            }
            if mode == ClaimMode::Shared { lock.shared() } else { lock }
        });
        Ok(LockTarget { route, client, place, locks, mode, claim })
    }

    /// Whether a wait of this length may end between a preemption and the grant, so that a healthy
    /// holder is stopped for nothing.
    pub fn gives_up_while_preempting(&self, wait: Duration) -> bool {
        let lease = self.lease.unwrap_or(DEFAULT_LEASE);
        self.preempt_after.is_some_and(|after| wait < after.saturating_add(lease))
    }

    /// The name and tag of each lock: the first once for each tag, and then the others, which have
    /// no tag.
    pub fn names<'a>(&'a self, others: &'a [String]) -> Result<Vec<(&'a str, Option<&'a str>)>> {
        let tags = self.tags.iter().map(|tag| Some(tag.as_str()));
        let first = tags.chain(self.tags.is_empty().then_some(None)).map(|tag| (&*self.lock, tag));
        let names = first.chain(others.iter().map(|name| (&**name, None))).unique().collect_vec();
        if names.len() > MAX_LOCKS_TOGETHER {
            return Err(Error::Invalid(format!(
                "--and and --tag name {} locks, and at most {MAX_LOCKS_TOGETHER} can be taken together",
                names.len()
            )));
        }
        let mut tagged = self.tags.iter().map(|tag| format!("{}/{tag}", self.lock));
        if let Some(name) = tagged.find(|name| others.contains(name)) {
            return Err(Error::Invalid(format!(
                "--and and --tag name two locks that DLOCK_FENCING_TOKENS would both call {name:?}"
            )));
        }
        Ok(names)
    }

    fn locks(&self, namespace: Option<&str>, others: &[String]) -> Result<Vec<NamedLock>> {
        let lock = |(name, tag): (&str, Option<&str>)| {
            check_one_namespace(name, namespace, self.namespace.is_some())?;
            Ok(NamedLock { key: Key::new(namespace, name, tag)?, name: name.to_owned() })
        };
        self.names(others)?.into_iter().map(lock).collect()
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
        if self.preempt_after.is_some() {
            return Err(invalid(
                "--preempt-after needs --backend: through the operator, the DistributedLock's preemptAfter decides",
            ));
        }
        let remote = self.operator.remote(server)?;
        let namespace = self.namespace.clone().or(namespace_variable()?);
        let namespace = namespace.map_or_else(|| remote.namespace(), Ok)?;
        Ok((LockRoute::Operator(Arc::new(remote)), server.to_owned(), Some(namespace)))
    }
}
