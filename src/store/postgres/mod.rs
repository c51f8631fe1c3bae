//! Entries as rows in PostgreSQL, directly or through a pooler.

mod connect;
mod connection;
mod dialect;
mod fault;
mod listener;
mod notice;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::connect::Servers;
use self::listener::NotificationListener;
use super::sql::{self, SqlStore};
use super::{
    Capabilities, ChangeFeed, ChangeSink, Compatibility, Config, Entry, ExchangeResult,
    ForeignLocks, Health, Interest, Move, Step, Store,
};
use crate::lock::{Key, Result, Token};

/// The tables and the functions that the store needs, as a script for `psql`.
pub const SCHEMA: &str = include_str!("schema.sql");

/// The store for a `postgres://` URL. It connects when first used.
pub fn open(config: &Config) -> Result<Arc<dyn Store>> {
    let rows = SqlStore::new(Servers::new(config)?, config);
    let listener = NotificationListener::new(rows.pool.clone());
    Ok(Arc::new(PostgresStore { rows, listener, listening: OnceLock::new() }))
}

/// The locks that other programs keep in a table there.
pub fn foreign(kind: Compatibility, config: &Config) -> Result<Arc<dyn ForeignLocks>> {
    let servers = Servers::new(config)?;
    let flavor = sql::Flavor::Postgres(servers.enter_schema());
    Ok(Arc::new(sql::Table::new(kind, config, servers, flavor)?))
}

/// The shared SQL store, with notifications added.
struct PostgresStore {
    rows: SqlStore,
    listener: Arc<NotificationListener>,
    listening: OnceLock<AbortOnDropHandle<()>>,
}

#[async_trait]
impl Store for PostgresStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities { feed: ChangeFeed::Hints, ..self.rows.capabilities() }
    }

    fn report_to(&self, sink: ChangeSink) {
        self.rows.report_to(sink);
    }

    fn set_interest(&self, key: &Key, interest: Interest) {
        if interest != Interest::None {
            let start = || AbortOnDropHandle::new(tokio::spawn(self.listener.clone().run()));
            self.listening.get_or_init(start);
        }
        self.listener.set_interest(key, interest);
    }

    async fn max_lease(&self) -> Result<Duration> {
        self.rows.max_lease().await
    }

    async fn exchange(&self, lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        self.rows.exchange(lane, steps).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        self.rows.list(prefix)
    }

    async fn health(&self) -> Result<Health> {
        self.rows.health().await
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        self.rows.record_move(end).await
    }

    async fn init(&self) -> Result<()> {
        self.rows.init().await
    }

    async fn flush(&self) {
        self.rows.flush().await;
    }
}
