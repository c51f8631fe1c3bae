//! A survey: the facts that a server reports about itself, read together with dlock's marker.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connection::unexpected;
use super::{Fault, Row, StatementResult, product};
use crate::lock::{Error, Result, Token};
use crate::store::failover::{Lineage, is_plain};

pub(super) const SCHEMA_VERSION: u32 = 2;
/// The marker's revision while an upgrade is unfinished.
pub(super) const UPGRADING: i64 = -1;
/// The value of [`ServerFacts::table`] when `dlock_state` does not exist.
pub(super) const NO_TABLE: &str = "0";
/// Separates an Aurora cluster's name from its instance's in [`ServerFacts::server`].
pub(super) const AURORA: &str = "-aurora-";

/// What a server reports about itself.
#[derive(Clone, Debug, Default)]
pub struct ServerFacts {
    pub is_writable: bool,
    pub version: String,
    /// Identifies the primary. Any failover changes it.
    pub server: String,
    /// Identifies the server by a name that it keeps if it becomes a replica.
    pub node: String,
    /// When the server started, in seconds since 1970.
    pub boot: String,
    /// Identifies the table `dlock_state`. It changes when the table is recreated, as when a dump
    /// is restored.
    pub table: String,
    /// The server's clock, in microseconds since 1970.
    pub clock: u64,
    /// Whether a commit survives a power cut.
    pub durable: bool,
    /// Whether the server was once a replica.
    pub promoted: bool,
    pub has_replicas: bool,
    /// Whether the server confirms a commit only after a replica has.
    pub is_synchronous: bool,
}

impl ServerFacts {
    pub(super) fn read(answer: Option<&StatementResult>) -> Result<Self, Fault> {
        let row = answer.and_then(|answer| answer.rows.first()).ok_or_else(unexpected)?;
        product::check(row.text(11)?)?;
        Ok(Self {
            is_writable: row.flag(0)?,
            version: row.text(1)?.to_owned(),
            server: name(row, 2)?,
            boot: name(row, 3)?,
            clock: row.parse(4)?,
            durable: row.flag(5)?,
            promoted: row.flag(6)?,
            has_replicas: row.flag(7)?,
            is_synchronous: row.flag(8)?,
            node: name(row, 9)?,
            table: name(row, 10)?,
        })
    }

    /// Advice in place of the dialect's, for a server whose replication cannot be configured.
    pub(super) fn fencing_advice(&self) -> Option<&'static str> {
        self.server.contains(AURORA).then_some(
            "add fencing=external to the URL if this Aurora cluster is not in a global database",
        )
    }

    pub(super) fn read_only() -> Fault {
        Fault::Gone("the server is read-only, so it is not the primary".into())
    }

    /// How long the server has been up, by its own clock.
    pub(super) fn uptime(&self) -> Duration {
        let boot = self.boot.split('.').next().and_then(|seconds| seconds.parse::<u64>().ok());
        let started = boot.map_or(Duration::MAX, |boot| Duration::from_secs(boot + 1));
        Duration::from_micros(self.clock).saturating_sub(started)
    }

    /// Whether `server`, a name from a marker, is a different server from this one, and so may
    /// still be running.
    pub(super) fn replaces(&self, server: &str) -> bool {
        // A MariaDB in a container has a new host name after each restart, and the same server id.
        let is_moved = self.version.starts_with("MariaDB")
            && !self.promoted
            && self.server.split('-').next() == server.split('-').next();
        // A marker of schema version 1 names an Aurora cluster without its instance.
        let is_cluster = self.server.split_once(AURORA).is_some_and(|(name, _)| name == server);
        !server.is_empty() && server != self.server && !is_moved && !is_cluster
    }
}

/// The one row of `dlock_state`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marker {
    /// Chosen at random for each change, so that markers which diverge after a failover or a
    /// restore never have the same revision.
    pub revision: i64,
    /// Empty until the first use.
    pub storage_id: String,
    /// The server that the epoch belongs to.
    pub server: String,
    /// That server's boot time. It is empty if restarting the server on the same data loses
    /// nothing.
    pub boot: String,
    pub epoch_start: Token,
    pub paused: bool,
    pub max_lease: Duration,
    /// The longest lease that may still be running, and so the length of a pause.
    pub longest_lease: Duration,
    pub history: MarkerHistory,
}

/// The column `history`, which is JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MarkerHistory {
    /// The server's boot time when the epoch began. With `table`, it reveals a restore: a restored
    /// snapshot has another boot time, and a restored dump has another table.
    pub boot: String,
    pub table: String,
    #[serde(flatten)]
    pub lineage: Lineage,
}

impl MarkerHistory {
    fn read(json: &str) -> Result<Self> {
        let history =
            if json.is_empty() { Ok(Self::default()) } else { serde_json::from_str(json) };
        let is_safe =
            |it: &Self| is_plain(&it.boot) && is_plain(&it.table) && it.lineage.is_plain();
        history.ok().filter(is_safe).ok_or_else(unexpected)
    }
}

impl Marker {
    /// Selects the marker. The column `history` does not exist in schema version 1, so it is not
    /// named, but read as the last column of `dlock_state.*`.
    pub(super) const SELECT: &str = "SELECT schema_version, revision, storage_id, server, boot, epoch_start, \
                          paused, max_lease_ms, longest_lease_ms, \
                          EXISTS (SELECT 1 FROM dlock_records), dlock_state.* \
                          FROM dlock_state;";

    pub(super) fn new_revision() -> i64 {
        rand::random_range(1..i64::MAX)
    }

    pub(super) fn read(row: &Row) -> Result<Self, Fault> {
        match (row.parse(0)?, row.parse(1)?) {
            (1, _) | (SCHEMA_VERSION, UPGRADING) => return Err(Fault::Outdated),
            (SCHEMA_VERSION, _) => {}
            (other, _) => {
                return Err(Fault::Other(Error::Corrupt(format!(
                    "dlock's tables have schema version {other}, and this release uses \
                     version {SCHEMA_VERSION}: upgrade dlock"
                ))));
            }
        }
        Ok(Self {
            revision: row.parse(1)?,
            storage_id: name(row, 2)?,
            server: name(row, 3)?,
            boot: name(row, 4)?,
            epoch_start: row.parse(5)?,
            paused: row.flag(6)?,
            max_lease: Duration::from_millis(row.parse(7)?),
            longest_lease: Duration::from_millis(row.parse(8)?),
            history: MarkerHistory::read(row.last_text()?)?,
        })
    }

    /// The `SET` list that stores the marker. It leaves out `epoch_start`, which must come from the
    /// server's counter.
    pub fn assignments(&self) -> String {
        let Self { revision, storage_id, server, boot, paused, .. } = self;
        format!(
            "revision = {revision}, storage_id = '{storage_id}', server = '{server}', \
             boot = '{boot}', paused = {paused}, max_lease_ms = {}, longest_lease_ms = {}, \
             history = '{}'",
            self.max_lease.as_millis(),
            self.longest_lease.as_millis(),
            serde_json::to_string(&self.history).expect("it is plain data"),
        )
    }

    /// The condition that the stored marker is still this one.
    pub fn is_unchanged(&self) -> String {
        format!("schema_version = {SCHEMA_VERSION} AND revision = {}", self.revision)
    }
}

/// Reads a column, and checks that its text is safe to put between quotes in a later statement.
fn name(row: &Row, column: usize) -> Result<String> {
    let text = row.text(column)?;
    is_plain(text).then(|| text.to_owned()).ok_or_else(unexpected)
}

/// A server and its marker, seen together.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub facts: ServerFacts,
    pub marker: Marker,
    pub has_records: bool,
}

impl Survey {
    pub fn is_deposed(&self) -> bool {
        let is_own = !self.facts.replaces(&self.marker.server);
        is_own && self.marker.history.lineage.deposed_by.is_some()
    }

    /// The generation that the server has, once dlock has noticed any promotion.
    pub fn generation(&self) -> u32 {
        let Self { facts, marker, .. } = self;
        let is_new = facts.replaces(&marker.server) || marker.server.is_empty() && facts.promoted;
        marker.history.lineage.generation.saturating_add(is_new.into())
    }
}
