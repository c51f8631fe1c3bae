//! What differs between the SQL servers.

use async_trait::async_trait;

use super::{Connection, Fault, HostPort, Marker, StatementResult, Survey};
use crate::lock::{ClaimMode, Key, Result, Token, Version, printable};
use crate::store::{Change, EntryId, Value};

/// How many bytes of values fill a script. Doubled by hexadecimal, and with the keys added, the
/// script stays below a `max_allowed_packet` of 4 MiB.
pub(super) const SCRIPT_BYTES: usize = 512 * 1024;

/// The columns of `dlock_records`. Their order in the table differs after an upgrade.
pub const COLUMNS: &str = "lock_key, position, version, holder, mode, record";
/// The width of the `holder` column.
const HOLDER_CHARACTERS: usize = 253;

/// How to connect to one kind of server, and the scripts that it runs.
///
/// Every script ends with a semicolon, so that another can follow it in the same round trip.
#[async_trait]
pub trait Dialect: Send + Sync + 'static {
    /// The servers that may be the primary.
    fn hosts(&self) -> &[HostPort];

    /// Whether the URL declares that fencing is external, or that it is not.
    fn external_fencing(&self) -> Option<bool>;

    /// Connects to the host with this index.
    async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault>;

    /// An expression for these bytes.
    fn bytes(&self, bytes: &[u8]) -> String;

    /// An expression for this text.
    fn text(&self, text: &str) -> String;

    /// Runs the statements in one durable transaction.
    fn transaction(&self, statements: &str) -> String;

    /// Makes a connection fit for use again, after the server has failed a statement.
    fn roll_back(&self) -> String;

    /// Makes whatever is missing of the schema. Several processes may run it at once.
    fn create_schema(&self) -> String;

    /// A script whose last statement selects a row if the table has the column.
    fn select_has_column(&self, table: &str, column: &str) -> String;

    /// Runs `shut_out`, the statement that stops earlier releases from using the tables, and gives
    /// `dlock_records` its new columns, with a position of 0 in each row. If the user may not alter
    /// the table, the script does neither.
    fn alter_schema(&self, shut_out: &str) -> String;

    /// Statements that move the counter of positions on by at least `count`.
    fn skip_positions(&self, count: u64) -> String;

    /// Sets the session up, and selects the columns that `ServerFacts::read` expects. The script
    /// works without dlock's tables.
    fn select_facts(&self) -> String;

    /// Selects the product's name and version, in SQL that also works on products that only imitate
    /// this server.
    fn select_version(&self) -> &'static str;

    /// Durably replaces the marker, unless the marker or the server has changed since the survey.
    /// With a `floor`, the script also begins a new epoch, which starts above every earlier one and
    /// whose positions are at least `floor`.
    fn replace_marker(&self, survey: &Survey, marker: &Marker, floor: Option<Token>) -> String;

    /// The most new positions that one key may get in one [`Dialect::write`].
    fn max_positions(&self) -> usize;

    /// Whether [`Write::asks_if_queued`] gets a true answer.
    fn tells_if_queued(&self) -> bool {
        false
    }

    /// Makes the writes in one transaction, unless the marker or the server has changed. `writes`
    /// must be sorted by key and position. Another script may follow only if `reads_follow` is set.
    fn write(&self, survey: &Survey, writes: &[Write], reads_follow: bool) -> String;

    /// Works out what came of each write. `answers` must begin with the results of the script from
    /// [`Dialect::write`].
    fn effects(
        &self,
        survey: &Survey,
        writes: &[Write],
        answers: &[StatementResult],
    ) -> Result<Vec<Effect>>;

    /// A script whose last statement selects the entries in these ranges from one snapshot, with
    /// the columns of [`Dialect::select_entries`]. The result includes a row of nulls if neither
    /// the marker nor the server has changed since the survey.
    fn read(&self, survey: &Survey, ranges: &[PositionRange]) -> String;

    /// A script whose last statement selects the key, position, version and record of the rows that
    /// `clauses` choose. The key and the record are in hexadecimal.
    fn select_entries(&self, clauses: &str) -> String;

    /// A script that notifies other processes of the changes, if the server has notifications.
    fn announce(&self, _marker: &Marker, _changes: &[Change]) -> Option<String> {
        None
    }

    /// How to make replication synchronous.
    fn fencing_advice(&self) -> &'static str;

    /// How to make commits durable.
    fn durability_advice(&self) -> &'static str;
}

/// A change to one row.
///
/// A new row's version is its position. A rewritten row's version is the greatest of three numbers:
/// its old version plus one, the epoch's start, and its position. So a renewal needs no number from
/// the counter, and still never repeats a version that was lost in a failover.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub key: &'a Key,
    /// The row that must still exist at this version, or `None` to add a row.
    pub old: Option<&'a EntryId>,
    /// The row's new value, or `None` to remove the row.
    pub value: Option<&'a Value>,
    /// If the row is appended or sent to the back, which of the transaction's new positions it
    /// gets, counting from 1.
    pub draw: Option<usize>,
    /// Whether the write should report if its key has other rows.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only PostgreSQL tells"))]
    pub asks_if_queued: bool,
}

impl Write<'_> {
    /// The id of the database lock that is held while this key gets new positions. Several keys may
    /// have the same id.
    pub fn key_lock(&self) -> u32 {
        crc32fast::hash(self.key.as_stored().as_bytes())
    }
}

/// What the columns `holder` and `mode` show an administrator. dlock never reads them.
pub fn describe(value: &Value) -> (String, &'static str) {
    let holder = printable(&value.request.holder).chars().take(HOLDER_CHARACTERS).collect();
    (holder, if value.request.mode == ClaimMode::Shared { "shared" } else { "exclusive" })
}

/// What came of a write.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// It was made. `queued` says that the key has other entries, if the write asked for that.
    Made { position: Token, version: Version, queued: bool },
    /// The row has changed or is gone.
    Missed,
    /// Either the row has changed or is gone, or the marker has changed. A read will show which.
    #[cfg_attr(not(feature = "mysql"), expect(dead_code, reason = "PostgreSQL always tells"))]
    NotMade,
}

/// The first `limit` of a key's entries whose positions are above `after`, and at most `up_to`.
#[derive(Clone, Copy, Debug)]
pub struct PositionRange<'a> {
    pub key: &'a Key,
    pub after: Token,
    pub up_to: Token,
    pub limit: Option<usize>,
}
