//! One entry's node, and its stored format.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zookeeper_client::Stat;

use super::format::{FORMAT, OLD_FORMAT, unseal};
use super::settings::Origin;
use crate::lock::{Key, Result, StoredClaim, Token, WallTime, format1, printable};
use crate::store::{Content, Entry, EntryId, Read};

#[derive(Serialize, Deserialize)]
pub struct Data {
    /// `None` in the write that gives the entry its position, which then comes from that write's
    /// transaction number.
    pub position: Option<Token>,
    /// The key is stored only with Curator compatibility, where the path does not determine it.
    pub key: Option<Key>,
    pub claim: Bytes,
}

#[derive(Deserialize)]
struct OldData {
    place: OldPlace,
    arrival: Option<Token>,
    key: Option<Key>,
    /// A record of this one claim.
    record: Vec<u8>,
}

#[derive(Deserialize)]
enum OldPlace {
    ThisWrite,
    At(Token),
    /// Out of the queue, on its way to the back.
    Aside,
}

/// What a write needs to know of a node. It travels as text in [`EntryId::handle`].
pub struct Handle<'a> {
    pub name: &'a str,
    pub version: i32,
    /// The session that the node ends with; 0 if it is persistent.
    pub session: i64,
    pub format: u8,
}

impl<'a> Handle<'a> {
    pub fn of(id: &'a EntryId) -> Option<Self> {
        let mut parts = id.handle.split('/');
        Some(Self {
            name: parts.next()?,
            version: parts.next()?.parse().ok()?,
            session: parts.next()?.parse().ok()?,
            format: parts.next()?.parse().ok()?,
        })
    }

    pub fn id(&self, position: Token, version: Token) -> EntryId {
        EntryId {
            position,
            version,
            handle: compact_str::format_compact!("{self}"),
            token_offset: 0,
        }
    }
}

impl fmt::Display for Handle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}/{}", self.name, self.version, self.session, self.format)
    }
}

/// A node, as it was read.
pub struct Node {
    pub entry: Entry,
    pub key: Option<Key>,
    /// Whether the node is in format 1, whose clients can change a node's position.
    pub is_old: bool,
    /// Whether a client of format 1 took the node out of the queue, on its way to the back. It then
    /// has no position of its own.
    pub stands_aside: bool,
    /// Whether a client of format 1 sent the node to the back, and wrote the parent as it did so.
    pub was_moved: bool,
}

impl Node {
    /// `None` if the node is damaged. That is an error for its whole key, since the node's position
    /// is unknown.
    pub fn decode(name: &str, data: &[u8], stat: &Stat, origin: Origin) -> Option<Self> {
        let written = origin.token(stat.mzxid).ok()?;
        let (mut stands_aside, mut was_moved) = (false, false);
        let (data, format) = match unseal(FORMAT, data) {
            Some(data) => (data, FORMAT),
            None => {
                let old: OldData = unseal(OLD_FORMAT, data)?;
                stands_aside = matches!(old.place, OldPlace::Aside);
                was_moved = matches!(old.place, OldPlace::ThisWrite) && old.arrival.is_some();
                (old.convert(written)?, OLD_FORMAT)
            }
        };
        let position = Some(data.position.unwrap_or(written)).filter(|at| *at < Read::END)?;
        let handle = Handle { name, version: stat.version, session: stat.ephemeral_owner, format };
        let content = Ok(Content::Claim(data.claim));
        let entry = Entry { id: handle.id(position, written), content };
        Some(Self { entry, key: data.key, is_old: format == OLD_FORMAT, stands_aside, was_moved })
    }

    /// The node of a Curator or kazoo lock, whose data is the client's address or identifier.
    pub fn foreign(name: &str, data: &[u8], stat: &Stat, origin: Origin) -> Result<Self> {
        const SHOWN: usize = 64;
        let program = if name.contains("lock__") { "kazoo" } else { "Curator" };
        let who = match String::from_utf8_lossy(&data[..data.len().min(SHOWN)]) {
            text if text.is_empty() => format!("session {:#x}", stat.ephemeral_owner),
            text => printable(&text).into_owned(),
        };
        let since = WallTime(stat.ctime.try_into().unwrap_or(0));
        let content = Ok(Content::Foreign { holder: format!("{program} ({who})"), since });
        let handle = Handle { name, version: stat.version, session: 0, format: FORMAT };
        let id = handle.id(origin.token(stat.czxid)?, origin.token(stat.mzxid)?);
        Ok(Self {
            entry: Entry { id, content },
            key: None,
            is_old: false,
            stands_aside: false,
            was_moved: false,
        })
    }
}

impl OldData {
    fn convert(self, written: Token) -> Option<Data> {
        let position = if let OldPlace::At(position) = self.place { position } else { written };
        let claim = format1::decode(&self.record, written).ok()?.swap_remove(0);
        let arrival = self.arrival.filter(|arrival| *arrival != position);
        let claim = StoredClaim { arrival, ..claim.into() }.encode().into();
        Some(Data { position: Some(position), key: self.key, claim })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;
    use crate::lock;
    use crate::store::zookeeper::format::seal;

    #[test]
    fn a_fuzzed_node_is_refused_or_has_a_possible_position() {
        let stat = Stat {
            czxid: 1,
            mzxid: 2,
            pzxid: 1,
            ctime: 1,
            mtime: 1,
            version: 0,
            cversion: 0,
            aversion: 0,
            ephemeral_owner: 1,
            data_length: 0,
            num_children: 0,
        };
        let origin = Origin::from(&stat);
        let at = |position| seal(&Data { position, key: None, claim: "claim".into() });
        let old = lock::seal(OLD_FORMAT, &(1_u8, 7_u64, Some(5_u64), None::<Key>, vec![1_u8; 9]));
        fuzz::checksummed(&[at(None), at(Some(7)), at(Some(Read::END)), old], |data| {
            if let Some(node) = Node::decode("_dl_1", data, &stat, origin) {
                assert!(node.entry.id.position < Read::END);
                assert_eq!(Handle::of(&node.entry.id).unwrap().name, "_dl_1");
            }
            match Node::foreign("lock-1", data, &stat, origin).unwrap().entry.content {
                Ok(Content::Foreign { holder, .. }) => fuzz::assert_safe_to_show(&holder),
                other => panic!("{other:?}"),
            }
        });
    }
}
