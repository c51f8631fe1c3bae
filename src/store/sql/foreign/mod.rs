//! Locks that other programs keep as rows: ShedLock's, and those of a table with a unique tag.

mod batch;
mod flavor;
mod layout;
mod setting;
mod statements;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use self::batch::{Call, Operation};
pub use self::flavor::Flavor;
use self::layout::TableLayout;
use self::setting::TableSetting;
use self::statements::{ForeignLock, Statements};
use super::pool::MOST_IDLE;
use super::{Dialect, Pool, Primary, Row, StatementResult};
use crate::lock::{Error, Result, WallTime, printable};
use crate::store::batcher::Batcher;
use crate::store::{Compatibility, Config, ForeignHolder, ForeignLocks, ForeignOutcome};

/// A time that is further ahead than this must be in another zone. Zones differ by at least this
/// much, and clocks by far less.
const ANOTHER_ZONE: SignedDuration = SignedDuration::from_mins(14);
/// In a `LockTable`, dlock's owner values are times that sort before this. Every real time sorts
/// after it.
const END_OF_OWNER_VALUES: &str = "2001";
/// After this long a caller goes ahead without a permit. The statements ahead of it are probably
/// stuck, and must not hold up a renewal.
const LONGEST_PERMIT_WAIT: Duration = Duration::from_millis(100);

pub struct Table {
    kind: Compatibility,
    setting: TableSetting,
    flavor: Flavor,
    pool: Arc<Pool>,
    /// One permit for each connection that the pool keeps. More callers at once would each open a
    /// connection that is then thrown away.
    permits: Semaphore,
    layout: OnceCell<TableLayout>,
    batcher: Batcher<Call, ()>,
}

impl Table {
    pub fn new(
        kind: Compatibility,
        config: &Config,
        servers: impl Dialect,
        flavor: Flavor,
    ) -> Result<Arc<Self>> {
        let setting = TableSetting::parse(kind, config.table.as_deref())?;
        let pool = Pool::new(Primary::new(servers, config));
        pool.widen();
        Ok(Arc::new(Self {
            kind,
            setting,
            flavor,
            pool,
            permits: Semaphore::new(MOST_IDLE),
            layout: OnceCell::new(),
            batcher: Batcher::default(),
        }))
    }

    async fn permit(&self) -> Option<SemaphorePermit<'_>> {
        timeout(LONGEST_PERMIT_WAIT, self.permits.acquire()).await.ok()?.ok()
    }

    /// Runs `statements` and commits. The last result returned is that of the last statement.
    async fn run(&self, statements: &str) -> Result<Vec<StatementResult>> {
        let mut answers = self.pool.run(&self.flavor.script(statements)).await?;
        answers.pop();
        Ok(answers)
    }

    async fn select(&self, statement: &str) -> Result<Vec<Row>> {
        Ok(self.run(statement).await?.pop().unwrap_or_default().rows)
    }

    async fn statements<'a>(&'a self, locks: &'a [ForeignLock]) -> Result<Statements<'a>> {
        let layout = self.layout.get_or_try_init(|| self.survey()).await?;
        for ForeignLock { name, .. } in locks {
            if let Some(longest) = layout.longest_name.filter(|&most| name.chars().count() > most) {
                return Err(Error::Invalid(format!(
                    "the name \"{}\" is longer than the {longest} characters that the {} table \
                     holds",
                    printable(name),
                    self.kind
                )));
            }
            if layout.pads_names && name.ends_with(' ') {
                return Err(Error::Invalid(format!(
                    "the name \"{}\" ends with a space, which the {} table would drop",
                    printable(name),
                    self.kind
                )));
            }
        }
        Ok(Statements { flavor: &self.flavor, layout, locks })
    }

    /// Runs the statement `first`, and extends the row if it is then ours. Returns `None` if there
    /// is no row.
    async fn attempt(
        &self,
        row: &Statements<'_>,
        first: &str,
        ttl: Duration,
    ) -> Result<Option<ForeignOutcome>> {
        let mut answers = self.run(&[first, &row.extend(ttl), &row.select()].concat()).await?;
        let found = answers.pop().unwrap_or_default().rows;
        if answers.pop().is_some_and(|extended| extended.rows_affected > 0) {
            return Ok(Some(ForeignOutcome::Ours));
        }
        found.first().map(|row| self.foreign_holder(row).map(ForeignOutcome::Missed)).transpose()
    }

    fn refuse_zone(&self, age: SignedDuration) -> Error {
        self.refuse(&format!(
            "has a lock that was taken {} minutes from now: is the other program's time zone the \
             one given with ?zone={}",
            -age.as_mins(),
            self.zone_advice(),
        ))
    }

    fn zone_advice(&self) -> &'static str {
        match self.kind {
            Compatibility::ShedLock => {
                " (ShedLock writes UTC with usingDbTime or forceUtcTimeZone, the zone given to \
                 withTimeZone, and otherwise the JVM's)"
            }
            _ => "",
        }
    }

    fn foreign_holder(&self, row: &Row) -> Result<Option<ForeignHolder>> {
        if row.flag(0)? {
            return Ok(None);
        }
        let age = row.parse(2).ok().map(SignedDuration::from_millis);
        if let Some(age) = age.filter(|age| *age < -ANOTHER_ZONE) {
            return Err(self.refuse_zone(age));
        }
        let since = age.and_then(|age| Timestamp::now().checked_sub(age).ok()).map(WallTime::from);
        let mut foreign_holder =
            ForeignHolder::new(row.text(1).unwrap_or_default().trim_end(), since);
        if self.kind == Compatibility::LockTable
            && ("1971"..END_OF_OWNER_VALUES).contains(&foreign_holder.owner_value.as_str())
        {
            (foreign_holder.is_dlock, foreign_holder.since) = (true, None);
        }
        Ok(Some(foreign_holder))
    }
}

#[async_trait]
impl ForeignLocks for Arc<Table> {
    /// A `LockTable` has no owner column, so dlock's owner value is a `create_at` from decades ago,
    /// which no other program writes. It is in the daytime, so that it never falls in the hour that
    /// the start of summer time skips.
    fn owner_value(&self, digest: u128) -> String {
        if self.kind != Compatibility::LockTable {
            return ForeignHolder::owner_value_of(digest);
        }
        let mut rest = digest;
        let [year, month, day, hour, minute, second] =
            [(1971, 30), (1, 12), (1, 28), (8, 14), (0, 60), (0, 60)].map(|(first, count)| {
                let part = first + rest % count;
                rest /= count;
                part
            });
        format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
    }

    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        let lock = [ForeignLock::new(name, owner_value)];
        let row = self.statements(&lock).await?;
        if self.try_in_batch((Operation::Take { ttl }, lock[0].clone())).await {
            return Ok(ForeignOutcome::Ours);
        }
        let _permit = self.permit().await;
        // An insert that fails still uses up an id, so it is tried only when there is no row.
        if let Some(attempt) = self.attempt(&row, &row.take_expired(ttl), ttl).await? {
            return Ok(attempt);
        }
        Ok(self.attempt(&row, &row.insert(ttl), ttl).await?.unwrap_or(ForeignOutcome::Missed(None)))
    }

    async fn extend(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        let lock = [ForeignLock::new(name, owner_value)];
        let (row, _permit) = (self.statements(&lock).await?, self.permit().await);
        Ok(self.attempt(&row, "", ttl).await?.unwrap_or(ForeignOutcome::Missed(None)))
    }

    async fn release(&self, name: &str, owner_value: &str, after: Duration) -> Result<()> {
        let lock = [ForeignLock::new(name, owner_value)];
        let row = self.statements(&lock).await?;
        if self.try_in_batch((Operation::Release { after }, lock[0].clone())).await {
            return Ok(());
        }
        let _permit = self.permit().await;
        self.run(&row.release(after)).await.map(drop)
    }

    async fn read_holder(&self, name: &str) -> Result<Option<ForeignHolder>> {
        let statement = self.statements(&[ForeignLock::new(name, "")]).await?.select();
        let _permit = self.permit().await;
        self.select(&statement).await?.first().map_or(Ok(None), |row| self.foreign_holder(row))
    }

    async fn check(&self) -> Result<()> {
        self.statements(&[]).await.map(drop)
    }

    async fn flush(&self) {
        self.pool.flush().await;
    }
}
