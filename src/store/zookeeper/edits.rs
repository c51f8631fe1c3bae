//! The operations on nodes that make up each kind of write.

use zookeeper_client::CreateMode;

use super::format::{OLD_FORMAT, seal};
use super::layout::name;
use super::load::MAX_BYTES;
use super::node::{Data, Handle};
use super::queue::{FEW, NodeQueue};
use super::session::Session;
use crate::lock::{Error, Result, Token};
use crate::store::{Action, Lifetime, Value};

pub const FIXED_ORDER: &str =
    "a priority cannot be used with Curator compatibility: its queue is by arrival";

/// One operation in a transaction. A version of `None` matches any version.
pub enum NodeOp {
    Create(String, Vec<u8>, CreateMode),
    Set(String, Vec<u8>, Option<i32>),
    Delete(String, Option<i32>),
}

impl NodeOp {
    pub fn bytes(&self) -> usize {
        const FRAMING: usize = 64;
        match self {
            Self::Delete(path, _) => FRAMING + path.len(),
            Self::Create(path, data, _) | Self::Set(path, data, _) => {
                FRAMING + path.len() + data.len()
            }
        }
    }
}

impl Session {
    /// The operations that make up a write, which must go in one transaction. `old` is the entry's
    /// present node, if it has one.
    pub fn ops(
        &self,
        queue: &NodeQueue,
        action: &Action,
        old: Option<&Handle>,
    ) -> Result<Vec<NodeOp>> {
        let curator = self.layout.curator;
        let data = |position: Option<Token>, value: &Value| {
            let key = curator.then(|| queue.key.clone());
            seal(&Data { position, key, claim: value.bytes.clone() })
        };
        let at_the_back = |name: String, value, ephemeral| {
            let mode = match ephemeral {
                true => CreateMode::EphemeralSequential,
                false => CreateMode::PersistentSequential,
            };
            NodeOp::Create(queue.path(&name), data(None, value), mode)
        };
        let Some(old) = old else {
            let Action::Append { value, .. } = action else { return Ok(Vec::new()) };
            let ephemeral = self.reserve_room(queue, value.lifetime)?;
            return Ok(vec![at_the_back(name::first(self.host.random()), value, ephemeral)]);
        };
        let (path, version) = (queue.path(old.name), Some(old.version));
        let mut ops = match action {
            Action::MoveBack(..) if curator => return Err(Error::Invalid(FIXED_ORDER.into())),
            Action::MoveBack(_, value) => {
                // A process cannot create an ephemeral node for another's session, so another
                // process's entry becomes persistent. Its owner makes it ephemeral again at its
                // next renewal, and until then only its lease can end it.
                let lifetime = match value.lifetime {
                    Lifetime::Unchanged if old.session == self.id() => Lifetime::Renewed,
                    lifetime => lifetime,
                };
                let ephemeral = self.reserve_room(queue, lifetime)?;
                let name = name::sent_back(old.name, self.host.random());
                vec![NodeOp::Delete(path, version), at_the_back(name, value, ephemeral)]
            }
            Action::Update(id, value) => {
                let data = data(Some(id.position), value);
                match self.new_name(queue, old, value.lifetime)? {
                    None => vec![NodeOp::Set(path, data, version)],
                    // The node is renamed. The old node is written first and deleted last, so that
                    // watchers can tell this from a removal.
                    Some((name, mode)) => vec![
                        NodeOp::Set(path.clone(), Vec::new(), version),
                        NodeOp::Create(queue.path(&name), data, mode),
                        NodeOp::Delete(path, None),
                    ],
                }
            }
            _ => vec![NodeOp::Delete(path, version)],
        };

        // With Curator compatibility the parent is never written. Its data may be another
        // program's, and no node is ever sent to the back.
        let index = queue.index.lock();
        let note = match action {
            _ if curator => None,
            // A write to the parent makes a client of format 1 read every node again.
            _ if old.format == OLD_FORMAT => Some(Vec::new()),
            // The parent records where the front of the queue is, so that the next waiter need not
            // list the queue to see that it is first.
            Action::Remove(id) if index.children > FEW / 2 => {
                Some(seal(&index.front_without(id.position)))
            }
            _ => None,
        };
        ops.extend(note.map(|note| NodeOp::Set(queue.parent.clone(), note, None)));
        Ok(ops)
    }

    /// The name and mode of a replacement node, if the present one does not suit `lifetime` or
    /// belongs to another session. `None` if the node can stay.
    fn new_name(
        &self,
        queue: &NodeQueue,
        old: &Handle,
        lifetime: Lifetime,
    ) -> Result<Option<(String, CreateMode)>> {
        let moved = || name::moved(old.name, self.host.random());
        Ok(match lifetime {
            Lifetime::Unchanged => None,
            _ if name::is_kept(old.name) => None,
            Lifetime::Finished => Some((name::kept(old.name), CreateMode::Persistent)),
            _ if old.session == self.id() && self.ends_with_session(queue, lifetime) => None,
            _ if self.reserve_room(queue, lifetime)? => Some((moved(), CreateMode::Ephemeral)),
            _ => (old.session != 0).then(|| (moved(), CreateMode::Persistent)),
        })
    }

    /// Whether a node with this lifetime should be ephemeral. With Curator compatibility that
    /// includes claims that live by a heartbeat, because Curator would wait for ever behind a
    /// persistent node if no dlock process were left to remove it.
    fn ends_with_session(&self, queue: &NodeQueue, lifetime: Lifetime) -> bool {
        let by_heartbeat = lifetime == Lifetime::Heartbeat && self.layout.curator;
        !queue.key.is_heartbeat() && (lifetime == Lifetime::Renewed || by_heartbeat)
    }

    /// Whether the new node is to be ephemeral, in which case it is counted against the session's
    /// limit. A node beyond that limit is persistent, and still ends with its lease. With Curator
    /// compatibility it is refused instead.
    fn reserve_room(&self, queue: &NodeQueue, lifetime: Lifetime) -> Result<bool> {
        if !self.ends_with_session(queue, lifetime) {
            return Ok(false);
        }
        match self.load.lock().reserve(&queue.parent) {
            false if self.layout.curator => Err(Error::Full(format!(
                "this process has too many claims in ZooKeeper: with Curator compatibility, the \
                 limit is {} KiB of paths",
                MAX_BYTES / 1024
            ))),
            fits => Ok(fits),
        }
    }
}
