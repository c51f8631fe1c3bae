//! The store over any dialect.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::Semaphore;

use super::epoch::EpochHint;
use super::exchange::{entry, exchange};
use super::pool::LANES;
use super::{Dialect, Pool, Primary, Row, Survey};
use crate::host::now;
use crate::lock::{Error, Key, Result, Token};
use crate::store::{
    Capabilities, ChangeFeed, ChangeSink, Config, Entry, ExchangeResult, Health, Interest, Move,
    Step, Store,
};

/// How many rows fill a page of a listing. A page runs over to include all entries of its last key.
const PAGE: usize = 500;

/// The store for any SQL server. The only change that it reports is the start of a new epoch.
pub struct SqlStore {
    pub pool: Arc<Pool>,
    /// Detects concurrent exchanges. If one finds the permit taken, the process is busy enough to
    /// need several connections.
    only_exchange: Semaphore,
}

/// Calls [`Pool::interrupt`] when it is dropped, unless it was disarmed by setting it to `None`.
struct InterruptOnDrop<'a>(Option<&'a Pool>);

impl Drop for InterruptOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(pool) = self.0 {
            pool.interrupt();
        }
    }
}

impl SqlStore {
    pub fn new(dialect: impl Dialect, config: &Config) -> Self {
        let pool = Pool::new(Primary::new(dialect, config));
        if config.serves_cluster {
            pool.widen();
        }
        Self { pool, only_exchange: Semaphore::new(1) }
    }

    fn warnings(&self, Survey { facts, marker, .. }: &Survey) -> Vec<String> {
        let dialect = &self.pool.primary.dialect;
        let has_replicas = facts.has_replicas || facts.promoted;
        let advice = facts.fencing_advice().unwrap_or(dialect.fencing_advice());
        let mut warnings = Vec::from_iter(marker.history.lineage.warning(has_replicas, advice));
        if !facts.durable {
            warnings.push(format!(
                "a crash can lose commits, so grants pause after every restart: {}",
                dialect.durability_advice()
            ));
        }
        warnings
    }

    async fn survey(&self) -> Result<Survey> {
        let attempt = || async {
            let mut loan = self.pool.lend().await?;
            self.pool.primary.settle(loan.session(), EpochHint::Nothing).await?;
            let survey = loan.session().survey.clone();
            loan.give_back();
            Ok(survey)
        };
        self.pool.with_retry(attempt).await
    }
}

#[async_trait]
impl Store for SqlStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lanes: LANES,
            max_batch: 128,
            max_positions: self.pool.primary.dialect.max_positions(),
            reads_head: true,
            fixed_order: None,
            feed: ChangeFeed::None,
        }
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.pool.primary.sink.set(sink);
    }

    fn set_interest(&self, _key: &Key, _interest: Interest) {}

    async fn max_lease(&self) -> Result<Duration> {
        if let Some(marker) = self.pool.primary.marker() {
            return Ok(marker.max_lease);
        }
        let mut loan = self.pool.lend().await?;
        let max_lease = loan.session().survey.marker.max_lease;
        loan.give_back();
        Ok(max_lease)
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        let alone = self.only_exchange.try_acquire();
        if alone.is_err() {
            self.pool.widen();
        }
        // If the engine cancels this exchange, it may have been waiting behind other work that is
        // stuck on a dead connection. That work must then be interrupted too.
        let mut unfinished = InterruptOnDrop(Some(&self.pool));
        let answer = exchange(&self.pool, steps).await;
        unfinished.0 = None;
        answer
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        // No byte of UTF-8 is 0xff, so `to` sorts after every key that has the prefix.
        let (pool, to) = (self.pool.clone(), [prefix.as_bytes(), &[0xff]].concat());
        let pages = stream::try_unfold(Some(prefix.as_bytes().to_vec()), move |from| {
            let script = from.map(|from| select_page(&*pool.primary.dialect, &from, &to));
            let pool = pool.clone();
            async move {
                let Some(script) = script else { return Ok::<_, Error>(None) };
                let rows = pool.run(&script).await?.pop().unwrap_or_default().rows;
                let last = rows.get(PAGE - 1).map(|row| row.bytes(0)).transpose()?;
                let keys = rows.chunk_by(|a, b| a.text(0) == b.text(0)).map(key_with_entries);
                let keys = stream::iter(keys.collect::<Vec<_>>());
                Ok(Some((keys, last.map(|key| [key, vec![0]].concat()))))
            }
        });
        pages.try_flatten().boxed()
    }

    async fn health(&self) -> Result<Health> {
        let survey = self.survey().await?;
        Ok(Health {
            warnings: self.warnings(&survey),
            paused_for: self.pool.primary.epochs.pause_left(&survey.marker, now()),
            max_lease: survey.marker.max_lease,
            has_moved: survey.marker.history.lineage.has_moved,
            storage_id: survey.marker.storage_id,
            server_version: survey.facts.version,
        })
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        let session = self.pool.primary.record_move(end).await?;
        let start = session.survey.marker.epoch_start;
        self.pool.keep(session);
        Ok(start)
    }

    async fn init(&self) -> Result<()> {
        self.pool.keep(self.pool.primary.init().await?);
        Ok(())
    }

    async fn flush(&self) {
        self.pool.flush().await;
    }
}

/// Selects one page of a listing: the first keys in `from..to`, each with all its entries.
fn select_page(dialect: &dyn Dialect, from: &[u8], to: &[u8]) -> String {
    let (from, to) = (dialect.bytes(from), dialect.bytes(to));
    dialect.select_entries(&format!(
        "WHERE lock_key >= {from} AND lock_key < {to} AND lock_key <= COALESCE(\
           (SELECT lock_key FROM dlock_records WHERE lock_key >= {from} AND lock_key < {to} \
            ORDER BY lock_key LIMIT 1 OFFSET {}), {to}) \
         ORDER BY lock_key, position",
        PAGE - 1
    ))
}

fn key_with_entries(rows: &[Row]) -> Result<(Key, Result<Vec<Entry>>)> {
    let key = Key::from_stored(&String::from_utf8_lossy(&rows[0].bytes(0)?));
    Ok((key, rows.iter().map(entry).collect()))
}
