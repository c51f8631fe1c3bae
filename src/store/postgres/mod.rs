//! Records as rows in PostgreSQL, directly or through a pooler.

mod connect;
mod dialect;
mod listener;
mod notice;
mod notifier;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::connect::Servers;
use self::listener::Listener;
use self::notice::Notice;
use self::notifier::Notifier;
use super::sql::{self, Pool, Primary, SqlStore};
use super::{
    ChangeSink, Compatibility, Config, Feed, ForeignLocks, Health, Outcome, RecordStore, Shape,
    Step, Stored,
};
use crate::lock::{Key, Result};

/// The tables and the function that the store needs, as a script for `psql`.
pub const SCHEMA: &str = include_str!("schema.sql");

/// The store for a `postgres://` URL. It connects when first used.
pub fn open(config: &Config) -> Result<Arc<dyn RecordStore>> {
    let servers = Servers::new(config)?;
    let options = servers.options.clone();
    let pool = Pool::new(Primary::new(servers, config.max_lease));
    Ok(Arc::new(PostgresStore {
        notifier: Notifier::new(pool.clone()),
        listener: Listener::new(pool.clone(), options),
        listening: OnceLock::new(),
        rows: SqlStore(pool),
    }))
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
    notifier: Arc<Notifier>,
    listener: Arc<Listener>,
    listening: OnceLock<AbortOnDropHandle<()>>,
}

#[async_trait]
impl RecordStore for PostgresStore {
    fn shape(&self) -> Shape {
        sql::shape(Feed::Hints)
    }

    fn report_to(&self, sink: ChangeSink) {
        self.rows.report_to(sink);
    }

    fn set_interest(&self, key: &Key, interested: bool) {
        self.listener.set_interest(key, interested);
        if interested {
            let start = || AbortOnDropHandle::new(tokio::spawn(self.listener.clone().run()));
            self.listening.get_or_init(start);
        }
    }

    async fn max_lease(&self) -> Result<Duration> {
        self.rows.max_lease().await
    }

    async fn exchange(&self, lane: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        let outcomes = self.rows.exchange(lane, steps).await?;
        for (step, outcome) in steps.iter().zip(&outcomes) {
            if let (Step::Write(write), Ok(Outcome::Written(written))) = (step, outcome)
                && write.notify
            {
                let (epoch_start, version) = (written.epoch_start, written.version);
                let notice = Notice { epoch_start, version, value: write.value.clone() };
                self.notifier.announce(write.key.clone(), notice);
            }
        }
        Ok(outcomes)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>> {
        self.rows.list(prefix)
    }

    async fn health(&self) -> Result<Health> {
        self.rows.health().await
    }

    async fn init(&self) -> Result<()> {
        self.rows.init().await
    }

    async fn flush(&self) {
        self.notifier.flush().await;
        self.rows.flush().await;
    }
}
