//! One replica of the operator, from start to shutdown.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::join;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::monitoring;
use super::upgrade::EarlierElection;
use crate::catalog::{Catalog, CatalogSettings, Connect};
use crate::engine::{self, Engine};
use crate::host::Host;
use crate::plain_http;
use crate::server::{self, Server, webhook};
use crate::store::kubernetes::{Leases, Scope, Watch};

/// This and `LONGEST_CLOSE` together stay within Kubernetes's default grace period of 30 seconds.
const LONGEST_DRAIN: Duration = Duration::from_secs(10);
const LONGEST_CLOSE: Duration = Duration::from_secs(6);
/// These must fit within the file descriptors that the claim API leaves free.
const MOST_METRICS_CONNECTIONS: usize = 64;

/// What a replica is started with.
pub struct OperatorOptions {
    /// The API server.
    pub cluster: kube::Config,
    /// Which objects the replica serves.
    pub settings: CatalogSettings,
    /// The limit on each namespace's lines in the log of grants.
    pub max_grant_lines: usize,
    /// Where metrics and probes are served.
    pub metrics_listen: SocketAddr,
    /// How long the replica goes on serving after it is told to stop.
    pub shutdown_delay: Duration,
    /// How the claim API is served.
    pub server: server::ServerOptions,
    /// What the webhook puts into pods.
    pub webhook: webhook::WebhookOptions,
}

/// The tasks that run until shutdown. If one ends sooner, the process stops.
type Tasks = JoinSet<Result<()>>;

/// Runs until SIGTERM or SIGINT, or until a part fails.
pub async fn run(options: OperatorOptions) -> Result<()> {
    let mut told_to_stop = std::pin::pin!(stop_signal()?);
    let ready = Arc::new(AtomicBool::new(false));
    let listener = TcpListener::bind(options.metrics_listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}", options.metrics_listen))?;
    let address = listener.local_addr()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), metrics = %address, "starting");
    let routes = TowerToHyperService::new(monitoring::router(ready.clone()));
    tokio::spawn(plain_http::serve(listener, MOST_METRICS_CONNECTIONS, routes));

    let shutdown = CancellationToken::new();
    let (catalog, earlier) = tokio::select! {
        catalog = start_catalog(&options) => catalog?,
        () = &mut told_to_stop => return Ok(()),
    };
    catalog.grant_log.set_limit(options.max_grant_lines);
    // Histories are written until the other tasks have ended, since those report grants to the last.
    let drained = CancellationToken::new();
    let histories = tokio::spawn(super::history::keep(catalog.clone(), drained.clone()));
    let mut tasks = Tasks::new();
    let serve = async {
        start_tasks(&mut tasks, &options, (&catalog, earlier), &shutdown).await?;
        ready.store(true, Ordering::Relaxed);
        tracing::info!(cluster = catalog.cluster().name, "ready");
        tasks.join_next().await.context("there is nothing to run")??
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        () = told_to_stop => Ok(()),
    };

    tracing::info!("stopping");
    if ready.swap(false, Ordering::Relaxed) && outcome.is_ok() {
        sleep(options.shutdown_delay).await;
    }
    shutdown.cancel();
    drain(tasks).await;
    drained.cancel();
    if timeout(LONGEST_CLOSE, join(catalog.close(), histories)).await.is_err() {
        tracing::warn!("gave up closing the backends");
    }
    outcome
}

/// Starts the catalog. If replicas of the earlier release may still be running, its backends are
/// not opened yet, and their election is returned so that the caller can wait for it to end.
async fn start_catalog(
    options: &OperatorOptions,
) -> Result<(Arc<Catalog>, Option<EarlierElection>)> {
    let settings = options.settings.clone();
    let client = crate::store::kubernetes::client(options.cluster.clone())?;
    let earlier = EarlierElection::find(client.clone(), &settings).await?;
    let connect: Connect = Box::new(|config| async move { engine::connect(&config).await }.boxed());
    let catalog =
        Catalog::start_without_backends(<dyn Host>::system(), client, connect, settings).await;
    if earlier.is_none() {
        open_backends(&catalog, options.cluster.clone()).await?;
    }
    Ok((catalog, earlier))
}

async fn open_backends(catalog: &Arc<Catalog>, cluster: kube::Config) -> Result<()> {
    let settings = catalog.settings();
    let scope = Scope {
        default_namespace: settings.namespace.clone(),
        watch: settings.watch_namespace.clone().map_or(Watch::Cluster, Watch::Namespace),
        upgrades: true,
    };
    let store = Arc::new(Leases::new(cluster, scope)?);
    catalog.open_backends(Arc::new(Engine::start(store, catalog.host().clone(), true))).await;
    Ok(())
}

async fn start_tasks(
    tasks: &mut Tasks,
    options: &OperatorOptions,
    (catalog, earlier): (&Arc<Catalog>, Option<EarlierElection>),
    shutdown: &CancellationToken,
) -> Result<()> {
    let server = Server::start(&options.server, catalog.clone()).await?;
    let ca_bundle = server.ca_bundle();
    let webhook = webhook::router(options.webhook.clone(), catalog.client(), move || {
        ca_bundle.borrow().to_string()
    });
    tasks.spawn(server.serve(webhook, shutdown.clone()));
    tasks.spawn(operate(catalog.clone(), earlier, options.cluster.clone(), shutdown.clone()));
    Ok(())
}

/// Waits for the earlier release's replicas to stop, and then reconciles. This replica reports
/// ready during that wait, because otherwise a rolling update would never stop them.
async fn operate(
    catalog: Arc<Catalog>,
    earlier: Option<EarlierElection>,
    cluster: kube::Config,
    shutdown: CancellationToken,
) -> Result<()> {
    if let Some(earlier) = earlier {
        tracing::info!("waiting for the replicas of the earlier release to stop");
        if shutdown.run_until_cancelled(earlier.ended()).await.is_none() {
            return Ok(());
        }
        tracing::info!("the replicas of the earlier release have stopped");
        open_backends(&catalog, cluster).await?;
    }
    let revoking = super::revoke::serve(catalog.clone());
    tokio::select! {
        outcome = super::reconcile(catalog, shutdown) => outcome,
        () = revoking => Ok(()),
    }
}

async fn drain(mut tasks: Tasks) {
    let all_ended = async {
        while let Some(ended) = tasks.join_next().await {
            if let Err(error) = ended.map_err(Into::into).flatten() {
                tracing::warn!("while stopping: {error:#}");
            }
        }
    };
    if timeout(LONGEST_DRAIN, all_ended).await.is_err() {
        tracing::warn!("gave up waiting for requests to end");
    }
    tasks.shutdown().await;
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
