//! `dlock operator`.

use std::net::SocketAddr;
use std::num::{NonZero, NonZeroUsize};
use std::process::ExitCode;
use std::time::Duration;

use tracing_subscriber::EnvFilter;

use crate::catalog::{CatalogSettings, Limits};
use crate::history::GrantLog;
use crate::lock::Error;
use crate::operator::process::{self, OperatorOptions};
use crate::server::{self, webhook};

/// Each thread costs memory, and a large node has many cores that the pod will never get.
const MAX_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The operator's own namespace, where it reads Secrets [default: the pod's or the kubeconfig's]
    #[arg(long, env = "DLOCK_NAMESPACE", value_parser = namespace)]
    namespace: Option<String>,

    /// Serve the locks of this namespace only [default: all]
    #[arg(long, env = "DLOCK_WATCH_NAMESPACE", value_name = "NAMESPACE", value_parser = namespace)]
    watch_namespace: Option<String>,

    /// Serve only the LockBackends with these labels, such as team=a [default: all]
    #[arg(long, env = "DLOCK_BACKEND_SELECTOR", value_name = "SELECTOR")]
    backend_selector: Option<String>,

    /// What other clusters call this one when it holds a lock [default: from kube-system's UID]
    #[arg(long, env = "DLOCK_CLUSTER_NAME", value_name = "NAME", value_parser = cluster_name)]
    cluster_name: Option<String>,

    /// The pod that this replica runs in, by which the others can tell that it has ended
    #[arg(long, env = "DLOCK_POD_NAME", value_name = "NAME")]
    pod_name: Option<String>,

    /// The most DistributedLocks of one namespace that take claims
    #[arg(long, env = "DLOCK_MAX_LOCKS_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value_t = const { NonZeroUsize::new(Limits::DEFAULT.locks).unwrap() })]
    max_locks_per_namespace: NonZeroUsize,

    /// The most heartbeats of one namespace: one for each backend and leaseDuration among its holder
    /// and podSelector locks, and up to five for a lease below 5s
    #[arg(long, env = "DLOCK_MAX_HEARTBEATS_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value_t = const { NonZeroUsize::new(Limits::DEFAULT.heartbeats).unwrap() })]
    max_heartbeats_per_namespace: NonZeroUsize,

    /// The most grants and releases of one namespace that this replica logs in 10 seconds; losses
    /// and revocations get as many lines again
    #[arg(long, env = "DLOCK_MAX_GRANT_LINES_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value_t = GrantLog::DEFAULT_LIMIT)]
    max_grant_lines_per_namespace: usize,

    /// Where to serve /metrics, /healthz and /readyz, over plain HTTP
    #[arg(long, env = "DLOCK_METRICS_LISTEN", value_name = "ADDRESS")]
    #[arg(default_value = "0.0.0.0:8080")]
    metrics_listen: SocketAddr,

    /// How long to go on serving after SIGTERM, while Services stop sending requests here
    #[arg(long, env = "DLOCK_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "0s")]
    #[arg(value_parser = crate::api::duration::parse)]
    shutdown_delay: Duration,

    /// What to log, as JSON on standard error: a level, or a filter such as warn,dlock=debug
    #[arg(long, env = "DLOCK_LOG", value_name = "FILTER", default_value = "warn,dlock=info")]
    log: String,

    #[command(flatten)]
    webhook: webhook::WebhookOptions,

    #[command(flatten)]
    server: server::ServerOptions,
}

impl Args {
    pub fn run(self, check_usage: webhook::UsageCheck) -> anyhow::Result<ExitCode> {
        let filter = EnvFilter::try_new(self.log.trim());
        let filter = filter.map_err(|error| Error::Invalid(format!("--log: {error}")))?;
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
        logs.json().flatten_event(true).init();

        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(cores.min(MAX_THREADS)).enable_all().build()?;
        let outcome = runtime.block_on(self.serve(check_usage));
        runtime.shutdown_background();
        outcome.map(|()| ExitCode::SUCCESS)
    }

    async fn serve(self, check_usage: webhook::UsageCheck) -> anyhow::Result<()> {
        let cluster = crate::store::kubernetes::infer_cluster().await?;
        let settings = CatalogSettings {
            namespace: self.namespace.unwrap_or_else(|| cluster.default_namespace.clone()),
            watch_namespace: self.watch_namespace,
            backend_selector: self.backend_selector,
            cluster_name: self.cluster_name,
            pod_name: self.pod_name.filter(|name| !name.is_empty()),
            limits: Limits {
                locks: self.max_locks_per_namespace.get(),
                heartbeats: self.max_heartbeats_per_namespace.get(),
            },
        };
        process::run(OperatorOptions {
            cluster,
            settings,
            max_grant_lines: self.max_grant_lines_per_namespace,
            metrics_listen: self.metrics_listen,
            shutdown_delay: self.shutdown_delay,
            server: self.server,
            webhook: webhook::WebhookOptions { usage_check: Some(check_usage), ..self.webhook },
        })
        .await
    }
}

fn namespace(typed: &str) -> Result<String, &'static str> {
    let name = typed.trim().to_ascii_lowercase();
    let well_formed = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !well_formed || !(1..=63).contains(&name.len()) {
        return Err("a namespace has 1 to 63 letters, digits and hyphens");
    }
    Ok(name)
}

fn cluster_name(typed: &str) -> Result<String, &'static str> {
    let name = typed.trim();
    if name.contains(char::is_control) || !(1..=253).contains(&name.len()) {
        return Err("a cluster's name has 1 to 253 bytes, and no control character");
    }
    Ok(name.to_owned())
}
