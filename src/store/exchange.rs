//! What the engine asks of a store: ordered entries for each key, and reports of their changes.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::{Content, Entry, EntryId, Health, Move, Value};
use crate::lock::{Error, Key, Result, StoredClaim, Token, Version};

/// Appends, updates, removes and reads entries in batches. It knows nothing of locks.
///
/// Positions are fencing tokens, and exclusion depends on their order:
///
/// - A new position is above every earlier one of its key, even after the key was empty, a request
///   stalled, or data was lost.
/// - A key's positions become visible in order. A read that shows one position also shows every
///   lower one that is still there.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// How the engine should drive this store.
    fn capabilities(&self) -> Capabilities;

    /// Sets where to report changes. It is called once, before anything else, and does no I/O.
    fn report_to(&self, sink: ChangeSink);

    /// Sets which changes to `key` this process wants reported. It must not block.
    ///
    /// The store may report more than that. If it may have missed changes before it began to
    /// listen, it reports [`Change::Touched`] as soon as it is listening.
    fn set_interest(&self, key: &Key, interest: Interest);

    /// Says that the engine has dropped what it knew of `key`, so the store may do so too.
    fn forget(&self, _key: &Key) {}

    /// The longest lease allowed. The first call may connect and prepare the storage;
    /// later ones answer from memory.
    async fn max_lease(&self) -> Result<Duration>;

    /// Runs a batch of steps on the primary, and returns an outcome for each. One such call is an
    /// exchange.
    ///
    /// Each step is atomic by itself. A key may have several steps, which are adjacent: first its
    /// writes, each to a different entry, and then its reads. The store gives out the key's
    /// positions in the order of the steps, and makes each read after the key's earlier steps.
    ///
    /// A lane has one exchange at a time, and a key stays on one lane. The engine drops an exchange
    /// that takes too long, and the next must then use a fresh connection.
    async fn exchange(&self, lane: usize, steps: &[Step]) -> Result<ExchangeResult>;

    /// Every key whose stored form starts with `prefix`, once, with all its entries in order.
    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>>;

    /// The current session, if entries with [`super::Lifetime::Heartbeat`] end with it.
    fn session(&self) -> Option<u64> {
        None
    }

    /// Asks the server for its version and state.
    async fn health(&self) -> Result<Health>;

    /// Prepares empty storage, on an administrator's word that nobody holds a lock in it.
    async fn init(&self) -> Result<()> {
        Ok(())
    }

    /// Records that the locks move from or to this storage, and returns a token that no earlier
    /// grant here exceeds. Only the operator calls it, so only a built-in store needs it.
    async fn record_move(&self, _end: &Move) -> Result<Token> {
        Err(Error::Invalid("locks cannot move from or to this backend".into()))
    }

    /// Sends anything that is still pending, such as a notification, before the process ends.
    async fn flush(&self) {}
}

/// A store's limits and abilities.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// How many exchanges may be in flight.
    pub lanes: usize,
    /// How many steps fill an exchange. The last key's reads may add up to 16 more.
    pub max_batch: usize,
    /// The most new positions that one key may get in one exchange.
    pub max_positions: usize,
    /// Whether a [`Read`] of a key's first few entries is cheap, however many the key has.
    pub reads_head: bool,
    /// Why entries cannot be sent to the back, if they cannot. The engine then refuses priorities.
    pub fixed_order: Option<&'static str>,
    /// How changes are reported.
    pub feed: ChangeFeed,
}

/// How a store reports changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeFeed {
    /// The store reports every change of interest, or else [`Change::Resync`]. No polling is
    /// needed.
    Complete,
    /// The store reports the writes whose [`Step::notify`] asks for it, but may miss some.
    Hints,
    /// The store reports nothing, so the engine polls.
    None,
}

/// One part of an exchange.
#[derive(Clone, Debug)]
pub struct Step {
    /// The key.
    pub key: Key,
    /// What to do.
    pub action: Action,
    /// Whether a [`ChangeFeed::Hints`] store should tell other processes of this write.
    pub notify: Notify,
}

/// What a step does. A write that names an entry is made only if that version is still there.
#[derive(Clone, Debug)]
pub enum Action {
    /// Adds an entry at the back. An append has no condition, so it cannot miss. The engine copes
    /// with an append that is applied twice.
    Append {
        /// The new entry.
        value: Value,
        /// If set, the store also returns the entries after this position and ahead of the new one,
        /// as a [`Read`] just after the write would.
        ahead_after: Option<Token>,
    },
    /// Replaces an entry's value, and keeps its position.
    Update(EntryId, Value),
    /// Replaces an entry's value, and gives it a new position at the back.
    MoveBack(EntryId, Value),
    /// Removes an entry.
    Remove(EntryId),
    /// Reads entries.
    Read(Read),
}

/// Reads the entries in a range of positions, in order.
///
/// The store must either read a snapshot, or read each entry no earlier than the one ahead of it.
/// An entry that is in the range throughout the read is never left out. An entry that goes to the
/// back during a read up to [`Read::END`] appears at its old or its new position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    /// The range begins after this position; 0 for the front.
    pub after: Token,
    /// The range's last position; [`Read::END`] for the back.
    pub up_to: Token,
    /// Returns at most this many entries, from the start of the range. It is set only for a store
    /// with [`Capabilities::reads_head`].
    pub limit: Option<usize>,
    /// Whether the read must show every write that was confirmed before it began. If not, the
    /// result may be as old as this process's last write, read or reported change, whichever is
    /// latest.
    pub fresh: bool,
    /// If given, the range has no entries but these few, which may have changed or gone.
    pub known: Option<Vec<EntryId>>,
}

impl Read {
    /// A position above any that a store gives out.
    pub const END: Token = 1 << 53;

    /// A fresh read of a whole key.
    pub const ALL: Self =
        Self { after: 0, up_to: Self::END, limit: None, fresh: true, known: None };
}

/// Whether other processes should be notified of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    /// Do not notify them.
    No,
    /// Notify them if the key has other entries.
    IfQueued,
    /// Always notify them.
    Always,
}

/// The result of an exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExchangeResult {
    /// The epoch in which every step was taken.
    pub epoch: Epoch,
    /// One outcome for each step.
    pub outcomes: Vec<Result<Outcome>>,
}

/// The time since the server last may have lost writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    /// Lower positions and tokens date from an earlier epoch. It is 0 if nothing is ever lost.
    pub start: Token,
    /// How much longer new grants are paused. Writes go on meanwhile.
    pub paused_for: Option<Duration>,
    /// The longest lease that a renewal in this exchange may give.
    pub max_lease: Duration,
    /// The locks have [moved away](Move::Away), so no renewal counts and nothing is granted.
    pub has_moved: bool,
}

impl Epoch {
    /// Whether a waiter may be granted now.
    pub fn allows_grants(&self) -> bool {
        self.paused_for.is_none() && !self.has_moved
    }
}

/// The result of one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The entry is durable, on a server that is still the primary.
    ///
    /// If an append asked for the entries ahead, they are included *only if the new entry was still
    /// unchanged when they were read*. That is the case if they were read before the commit, or if
    /// the same read showed the new version. Otherwise another process may have sent the new entry
    /// to the back meanwhile, so the store returns `None` and the engine reads again. The store
    /// also returns `None` if another entry was sent behind the new one meanwhile.
    Written(EntryId, Option<Vec<Entry>>),
    /// The removal is durable, on a server that is still the primary.
    Removed,
    /// The entry has changed or is gone, so nothing was written.
    ///
    /// A read up to [`Read::END`] may miss too, if an entry went to the back during it. The engine
    /// repeats it in the next exchange. A store that repeated it by itself could hold up the lane's
    /// renewals for as long as the queue is being reordered.
    Missed,
    /// What a read found, on a server that is still the primary.
    Read(Vec<Entry>),
}

impl Outcome {
    /// The outcome of an append, from a later read that runs to the back of the queue.
    pub fn appended(id: EntryId, mut read: Vec<Entry>) -> Self {
        let behind = read.split_off(read.partition_point(|entry| entry.id.position <= id.position));
        let is_unchanged = read
            .pop()
            .is_some_and(|last| (last.id.position, last.id.version) == (id.position, id.version));
        // An entry that was moved behind the new one may have been ahead of it at the time of the
        // append. It keeps its turn, so the engine must read again.
        let was_moved = |entry: &Entry| match &entry.content {
            Ok(Content::Claim(bytes)) => {
                StoredClaim::decode(bytes).is_ok_and(|stored| stored.arrival.is_some())
            }
            _ => false,
        };
        Self::Written(id, (is_unchanged && !behind.iter().any(was_moved)).then_some(read))
    }
}

/// Which changes to a key a process waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Interest {
    /// No changes.
    #[default]
    None,
    /// Any change to these few entries, since these versions. The key has a long queue, so the
    /// server should not tell this process of the others.
    Entries(Vec<EntryId>),
    /// Every change to the key.
    Key,
}

/// The callback to which a store reports changes. It does not block.
pub type ChangeSink = Arc<dyn Fn(Change) + Send + Sync>;

/// A change that a store reports. Reports may be late, repeated or out of order, so no grant
/// depends on them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The entry at this position was written or appended, with this version if that is known.
    Written(Key, Token, Option<Version>),
    /// The entry at this position was removed, or sent to the back.
    Removed(Key, Token),
    /// An entry was appended, at a position that is not known.
    Appended(Key),
    /// The key may have changed in any way.
    Touched(Key),
    /// Any key may have changed: the store reconnected, or a new epoch began.
    Resync,
}

impl Change {
    /// The key that has changed, unless any may have.
    pub fn key(&self) -> Option<&Key> {
        match self {
            Self::Written(key, ..)
            | Self::Removed(key, _)
            | Self::Appended(key)
            | Self::Touched(key) => Some(key),
            Self::Resync => None,
        }
    }
}
