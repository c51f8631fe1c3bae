//! What differs between the SQL servers.

use async_trait::async_trait;

use super::{Answer, Connection, Fault, Host, Marker, Survey};
use crate::lock::{Key, Result, Version};
use crate::store::{Stored, Write};

/// How to connect to one kind of server, and the scripts that it runs.
///
/// Every script ends with a semicolon, so that another can follow it in the same round trip.
/// Rows of records have the key in hexadecimal, the version, and the record in hexadecimal.
#[async_trait]
pub trait Dialect: Send + Sync + 'static {
    /// The servers that may be the primary.
    fn hosts(&self) -> &[Host];

    /// Connects to the host with this index.
    async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault>;

    /// Makes whatever is missing of the schema. Several processes may run it at once.
    fn create_schema(&self) -> String;

    /// Sets the session up, and selects the columns that `Facts::read` takes. It needs no schema.
    fn select_facts(&self) -> String;

    /// One statement, which selects [`Marker::COLUMNS`] and whether there is any record.
    fn select_marker(&self) -> String;

    /// Durably replaces the marker, unless it or the server is no longer as surveyed. With a
    /// `floor`, it lifts versions to at least that, and starts the epoch above every earlier one.
    fn replace_marker(&self, survey: &Survey, marker: &Marker, floor: Option<Version>) -> String;

    /// Makes the writes in one transaction, unless the marker or the server has changed.
    fn write(&self, survey: &Survey, writes: &[&Write]) -> String;

    /// What came of each write, from answers that begin with those to [`Dialect::write`].
    fn swaps(&self, writes: &[&Write], answers: &[Answer]) -> Result<Vec<Swap>>;

    /// Ends by selecting these keys' records: a row of nulls if there are none, and no row if the
    /// marker or the server has changed.
    fn read(&self, survey: &Survey, keys: &[&Key]) -> String;

    /// Ends by selecting the first records, in order, whose keys are in `from..to`.
    fn page(&self, from: &[u8], to: &[u8], limit: usize) -> String;

    /// Selects a row if the server confirms no commit that a replica has not.
    fn select_fenced(&self) -> &'static str;

    /// How to stop a deposed primary from confirming writes.
    fn fencing_advice(&self) -> &'static str;

    /// How to make commits durable.
    fn durability_advice(&self) -> &'static str;
}

/// What came of a write.
#[derive(Clone, Debug)]
pub enum Swap {
    /// It was made, with this version.
    Made(Version),
    /// It was not made, because this was there.
    Found(Option<Stored>),
    /// It was not made, and a read will tell why.
    Missed,
}
