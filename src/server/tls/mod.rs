//! Keeping the listener's certificate current, and telling clients what to trust.

mod authority;
mod publish;
mod secret;

use std::sync::Arc;

use axum_server::tls_rustls::RustlsConfig;
use futures::StreamExt;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::secret::{CertificateSource, RECHECK_EVERY, RETRY_AFTER, named};
use super::ServerOptions;
use crate::catalog::Catalog;

pub struct ServerTls {
    /// The listener's TLS settings. A change applies to new connections, and leaves open ones
    /// alone.
    pub config: RustlsConfig,
    pub bundle: watch::Receiver<Arc<str>>,
}

impl ServerTls {
    /// Waits for as long as there is no certificate, because the user's own may still be being
    /// issued.
    pub async fn start(
        options: &ServerOptions,
        catalog: &Arc<Catalog>,
        upkeep: &mut JoinSet<()>,
    ) -> Self {
        let mut source =
            CertificateSource::new(options, catalog.client(), &catalog.settings().namespace);
        let identity = load_with_retry(&mut source).await;
        let config = RustlsConfig::from_config(identity.config);
        let (announce, bundle) = watch::channel(identity.bundle);
        upkeep.spawn(follow(source, config.clone(), announce));
        upkeep.spawn(publish::to_namespaces(catalog.clone(), bundle.clone()));
        if let Some(name) = named(options.webhook_configuration.as_deref()) {
            upkeep.spawn(publish::to_webhooks(catalog.client(), name.to_owned(), bundle.clone()));
        }
        Self { config, bundle }
    }
}

async fn load_with_retry(source: &mut CertificateSource) -> secret::Identity {
    loop {
        match source.load().await {
            Ok(identity) => return identity,
            Err(error) => tracing::warn!("{error:#}"),
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn follow(
    mut source: CertificateSource,
    config: RustlsConfig,
    announce: watch::Sender<Arc<str>>,
) {
    let mut edits =
        watcher::watch_object(source.secrets.clone(), &source.name).default_backoff().boxed();
    loop {
        let pause = source.until_due().map_or(RECHECK_EVERY, |due| due.min(RECHECK_EVERY));
        let _ = tokio::time::timeout(pause, edits.next()).await;
        let identity = load_with_retry(&mut source).await;
        config.reload_from_config(identity.config);
        announce.send_if_modified(|bundle| std::mem::replace(bundle, identity.bundle) != *bundle);
    }
}
