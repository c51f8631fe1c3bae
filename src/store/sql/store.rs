//! The record store over any dialect.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::epoch::Knowledge;
use super::exchange::{exchange, stored};
use super::pool::patiently;
use super::{Pool, Survey};
use crate::host::now;
use crate::lock::{Error, Key, Result};
use crate::store::{ChangeSink, Feed, Health, Outcome, RecordStore, Shape, Step, Stored};

/// One batch commits while the next is made ready. More lanes would only make batches smaller.
pub(super) const LANES: usize = 2;
const PAGE: usize = 500;

pub fn shape(feed: Feed) -> Shape {
    Shape { lanes: LANES, max_batch: 128, max_record_bytes: 900 * 1024, feed }
}

/// A store that reports no changes but a new epoch.
pub struct SqlStore(pub Arc<Pool>);

impl SqlStore {
    async fn warnings(&self, Survey { facts, .. }: &Survey) -> Result<Vec<String>> {
        let dialect = &self.0.primary.dialect;
        let mut warnings = Vec::new();
        if (facts.has_replicas || facts.promoted)
            && self.0.run(dialect.select_fenced()).await?.iter().all(|found| found.rows.is_empty())
        {
            warnings.push(format!(
                "a deposed primary would go on confirming renewals: make sure that a failover \
                 stops it first, or {}",
                dialect.fencing_advice()
            ));
        }
        if !facts.durable {
            warnings.push(format!(
                "a crash can lose commits, so grants pause after every restart: {}",
                dialect.durability_advice()
            ));
        }
        Ok(warnings)
    }

    async fn survey(&self) -> Result<Survey> {
        let attempt = || async {
            let mut loan = self.0.lend().await?;
            self.0.primary.settle(loan.session(), Knowledge::Nothing).await?;
            let survey = loan.session().survey.clone();
            loan.give_back();
            Ok(survey)
        };
        patiently(attempt).await
    }
}

#[async_trait]
impl RecordStore for SqlStore {
    fn shape(&self) -> Shape {
        shape(Feed::None)
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.0.primary.sink.set(sink);
    }

    fn set_interest(&self, _key: &Key, _interested: bool) {}

    async fn max_lease(&self) -> Result<Duration> {
        if let Some(sighting) = &*self.0.primary.sighting.borrow() {
            return Ok(sighting.marker.max_lease);
        }
        let mut loan = self.0.lend().await?;
        let max_lease = loan.session().survey.marker.max_lease;
        loan.give_back();
        Ok(max_lease)
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        exchange(&self.0, steps).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>> {
        // No byte of UTF-8 is 0xff.
        let (pool, to) = (self.0.clone(), [prefix.as_bytes(), &[0xff]].concat());
        let pages = stream::try_unfold(Some(prefix.as_bytes().to_vec()), move |from| {
            let script = from.map(|from| pool.primary.dialect.page(&from, &to, PAGE));
            let pool = pool.clone();
            async move {
                let Some(script) = script else { return Ok::<_, Error>(None) };
                let rows = pool.run(&script).await?.pop().unwrap_or_default().rows;
                let last = rows.get(PAGE - 1).map(|row| row.bytes(0)).transpose()?;
                let records = stream::iter(rows).map(|row| {
                    Ok((Key::from_stored(&String::from_utf8_lossy(&row.bytes(0)?)), stored(&row)))
                });
                Ok(Some((records, last.map(|key| [key, vec![0]].concat()))))
            }
        });
        pages.try_flatten().boxed()
    }

    async fn health(&self) -> Result<Health> {
        let survey = self.survey().await?;
        Ok(Health {
            warnings: self.warnings(&survey).await?,
            paused_for: self.0.primary.epochs.pause_left(&survey.marker, now()),
            max_lease: survey.marker.max_lease,
            storage_id: survey.marker.storage_id,
            server_version: survey.facts.version,
        })
    }

    async fn init(&self) -> Result<()> {
        self.0.keep(self.0.primary.connect(Knowledge::NobodyHolds).await?);
        Ok(())
    }

    async fn flush(&self) {
        self.0.close_idle().await;
    }
}
