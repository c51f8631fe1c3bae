//! Storage for one opaque, versioned record per key.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::Health;
use crate::lock::{Key, Result, Version};

/// Batched reads and compare-and-swap. It knows nothing of locks.
///
/// Versions are fencing tokens. Each write to a key gets a version above that of every earlier
/// write to it, even across a delete, a stalled request or lost data, and below 2^53.
#[async_trait]
pub trait RecordStore: Send + Sync + 'static {
    /// How the engine should drive this store.
    fn shape(&self) -> Shape;

    /// Says where to report changes. It is called once, before anything else, and does no I/O.
    fn report_to(&self, sink: ChangeSink);

    /// Says whether this process now waits for changes to `key`. A store that starts listening
    /// only now reports [`Change::Touched`] once it does, since it may have missed one.
    fn set_interest(&self, key: &Key, interested: bool);

    /// The longest lease allowed. The first call may connect and prepare the storage;
    /// later ones answer from memory.
    async fn max_lease(&self) -> Result<Duration>;

    /// Does each step on the primary, and answers each in turn. Keys are distinct, and each step
    /// is atomic by itself.
    ///
    /// A lane has one exchange at a time. The engine drops one that takes too long, and the next
    /// must then use a fresh connection.
    async fn exchange(&self, lane: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>>;

    /// Every record whose key's stored form starts with `prefix`, fetched a page at a time.
    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>>;

    /// See [`super::Backend::health`].
    async fn health(&self) -> Result<Health>;

    /// See [`super::Backend::init`].
    async fn init(&self) -> Result<()>;

    /// See [`super::Claims::flush`].
    async fn flush(&self);
}

/// A store's limits and habits.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many exchanges may be in flight.
    pub lanes: usize,
    /// The most steps in one.
    pub max_batch: usize,
    /// New claims are refused once a record has this many bytes. Leave a tenth to spare.
    pub max_record_bytes: usize,
    /// How changes are reported.
    pub feed: Feed,
}

/// How a store reports changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feed {
    /// Every change, or else [`Change::Resync`]. Nothing needs polling.
    Complete,
    /// The writes that ask for it, usually.
    Hints,
    /// Not at all, so the engine polls.
    None,
}

/// A record and the write that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// The version of that write.
    pub version: Version,
    /// The record.
    pub value: Bytes,
}

/// One key's part in an exchange.
#[derive(Clone, Debug)]
pub enum Step {
    /// Reads the present record.
    Read(Key),
    /// Like `Read`, but a [`Feed::Complete`] store may answer with what it last reported.
    Peek(Key),
    /// Swaps the record.
    Write(Write),
}

impl Step {
    /// The key.
    pub fn key(&self) -> &Key {
        match self {
            Self::Read(key) | Self::Peek(key) | Self::Write(Write { key, .. }) => key,
        }
    }
}

/// A compare-and-swap.
#[derive(Clone, Debug)]
pub struct Write {
    /// The key.
    pub key: Key,
    /// The version that must be there; none to create.
    pub expected: Option<Version>,
    /// The new record; none to delete.
    pub value: Option<Bytes>,
    /// It makes a grant, so it must be refused, atomically, while grants are paused.
    pub grants: bool,
    /// Another process wants to hear of it.
    pub notify: bool,
    /// The first holder's name and lease, for a store that shows them to people.
    pub holder: Option<(compact_str::CompactString, Duration)>,
}

/// What came of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// What a read found, or what a write found instead of the version that it expected.
    Current(Option<Stored>),
    /// The write is durable, on a server that is still the primary.
    Written(Written),
    /// The write was not made, because grants are paused for this much longer.
    Paused(Duration),
}

/// A write that was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    /// Its version.
    pub version: Version,
    /// Lower versions of this key date from before the server last may have lost writes; or 0.
    pub epoch_start: Version,
    /// The longest lease allowed when it was made.
    pub max_lease: Duration,
}

/// Where a store reports changes. It does not block.
pub type ChangeSink = Arc<dyn Fn(Change) + Send + Sync>;

/// News from a store. It may be late, repeated or out of order.
#[derive(Clone, Debug)]
pub enum Change {
    /// A committed write, with its record; none for a delete.
    Written(Key, Version, Option<Bytes>),
    /// The key may have changed.
    Touched(Key),
    /// Any key may have changed: the store reconnected, or a new epoch began.
    Resync,
    /// This record was deleted, and not by dlock. It is reported before any exchange shows it gone.
    Vanished(Key, Stored),
}
