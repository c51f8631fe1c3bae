//! What a store keeps: for each key, entries in the order of their positions.

use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;

use crate::lock::{Ending, Request, Result, StoredClaim, Token, Version, WallTime, format1};

/// Names one version of one entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EntryId {
    /// The entry's position in its key's queue, from 1 and below 2^53. It becomes a fencing token.
    pub position: Token,
    /// The version changes at every write to the entry, even of the same bytes, and never repeats.
    pub version: Version,
    /// Whatever else the store needs to find the entry again, such as its name.
    pub handle: CompactString,
    /// What to add to the position to get the token. It is 0 unless the store cannot raise its
    /// positions when locks move to it.
    pub token_offset: Token,
}

/// An entry, as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The entry's position and version.
    pub id: EntryId,
    /// The entry's content, or why it cannot be read.
    pub content: Result<Content>,
}

/// What an entry holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// The [`Value::bytes`] that were written.
    Claim(Bytes),
    /// An entry that another program made in the same queue. dlock treats it as an exclusive claim,
    /// and never writes it.
    Foreign {
        /// The name that people see.
        holder: String,
        /// When the other program joined the queue.
        since: WallTime,
    },
}

/// What to write into an entry.
#[derive(Clone, Debug)]
pub struct Value {
    /// The encoded claim.
    pub bytes: Bytes,
    /// The claim's request, for a store that shows people the holder's name, the mode and the
    /// lease.
    #[doc(hidden)]
    pub request: Arc<Request>,
    /// How long the entry must last, for a store whose entries can end with a session.
    pub lifetime: Lifetime,
}

/// What an entry's life depends on. Only a store with sessions needs to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// This process renews the entry, which may end with this process's session.
    Renewed,
    /// The entry's claim uses a heartbeat. The entry may end with this process's session only if
    /// [`super::Store::session`] returns one.
    Heartbeat,
    /// The entry must outlast every session.
    Persistent,
    /// The holder has finished, but the lock stays taken. The entry must outlast every session, and
    /// blocks only dlock's own claims.
    Finished,
    /// This write is not the owner's, so the entry stays with the session that it has.
    Unchanged,
}

impl Value {
    /// The value with which a claim's owner writes it.
    #[doc(hidden)]
    pub fn new(stored: &StoredClaim) -> Self {
        let claim = &stored.claim;
        let lifetime = match claim.ending() {
            Some(Ending::KeptUntil(_)) => Lifetime::Finished,
            _ if claim.outlasts_heartbeat_by().is_some() => Lifetime::Persistent,
            _ if claim.request.heartbeat.is_some() => Lifetime::Heartbeat,
            _ => Lifetime::Renewed,
        };
        Self { bytes: stored.encode().into(), request: claim.request.clone(), lifetime }
    }

    /// The entries that replace a record in format 1, which is stored at `version`.
    ///
    /// The store must give them rising positions in this order. Each comes with whether its claim
    /// holds the lock. A holder keeps its token at any position; a waiter needs a position above
    /// `version`.
    #[doc(hidden)]
    pub fn from_format_1(record: &[u8], version: Version) -> Result<Vec<(Self, bool)>> {
        let convert = |claim: crate::lock::Claim| {
            let holds = claim.holding.is_some();
            (Self::new(&StoredClaim::from(claim)), holds)
        };
        Ok(format1::decode(record, version)?.into_iter().map(convert).collect())
    }
}
