//! The operator's HTTPS listener: the claim API, its authentication and TLS, and the webhook.

mod auth;
mod claim_api;
mod claims;
mod clock;
mod connections;
mod grants;
mod input;
mod listener;
mod locks;
mod openapi;
mod options;
mod paths;
mod quota;
mod routes;
mod state;
pub mod timings;
mod tls;
pub mod webhook;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::auth::Authenticator;
use self::claim_api::ClaimApi;
use self::grants::AnsweredGrants;
use self::listener::HttpsListener;
#[cfg(feature = "internals")]
pub use self::listener::raise_open_file_limit;
use self::locks::Locks;
pub use self::openapi::openapi;
pub use self::options::ServerOptions;
use self::quota::Quotas;
use self::tls::ServerTls;
use crate::catalog::Catalog;

/// How long requests under way get to finish at shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// A listener that has its certificate and is ready to serve.
pub struct Server {
    listener: HttpsListener,
    api: Arc<ClaimApi>,
    tls: ServerTls,
    /// The background tasks, which end when this is dropped.
    _upkeep: JoinSet<()>,
}

impl Server {
    /// Binds the port, and waits until there is a certificate.
    pub async fn start(options: &ServerOptions, catalog: Arc<Catalog>) -> anyhow::Result<Self> {
        let listener = HttpsListener::bind(options)
            .with_context(|| format!("cannot listen on {}", options.listen))?;
        let mut upkeep = JoinSet::new();
        let tls = ServerTls::start(options, &catalog, &mut upkeep).await;
        let quotas = Quotas::start(options, &mut upkeep);
        let most_grants = options.max_claims_per_namespace.get();
        let api = Arc::new(ClaimApi {
            authenticator: Authenticator::start(options, catalog.client(), &mut upkeep).await,
            grants: AnsweredGrants::start(
                catalog.clone(),
                quotas.clone(),
                most_grants,
                &mut upkeep,
            ),
            locks: Locks::start(catalog, &mut upkeep),
            quotas,
            closing: CancellationToken::new(),
        });
        Ok(Self { listener, api, tls, _upkeep: upkeep })
    }

    /// The certificates, in PEM, that clients must trust now and after the next rotation.
    pub fn ca_bundle(&self) -> watch::Receiver<Arc<str>> {
        self.tls.bundle.clone()
    }

    /// Serves the claim API and `extra` until `shutdown`. Then it answers the requests that are
    /// waiting, leaves their claims in the queue, and returns once the answers are sent.
    pub async fn serve(self, extra: Router, shutdown: CancellationToken) -> anyhow::Result<()> {
        let router = routes::router(self.api.clone(), extra);
        let mut open = self.listener.serve(self.tls.config, router, &shutdown).await;
        self.api.closing.cancel();
        let all_closed = async { while open.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(DRAIN_TIME, all_closed).await;
        Ok(())
    }
}
