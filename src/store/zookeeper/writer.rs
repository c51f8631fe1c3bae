//! Sending a batch's writes. They share transactions, and if one of those fails, its writes are
//! retried one by one.

use std::collections::HashMap;

use futures::future::{join, join_all};
use zookeeper_client::{self as zk, CreateMode, MultiWriteError, MultiWriteResult};

use super::edits::NodeOp;
use super::fault::is_race;
use super::format::FORMAT;
use super::node::{Handle, Node};
use super::queue::NodeQueue;
use super::session::Session;
use crate::lock::{Result, StoredClaim};
use crate::store::{Action, Content, Lifetime, Outcome, Value};

/// A quarter of the server's default limit on a request, `jute.maxbuffer`.
const MAX_MULTI_BYTES: usize = 256 * 1024;
/// The limit on rounds of writes. An append needs more than two only if others keep deleting its
/// parent.
const MAX_ROUNDS: usize = 4;

pub struct NodeWrite<'a> {
    pub queue: &'a NodeQueue,
    action: &'a Action,
    old: Option<Handle<'a>>,
    ops: Vec<NodeOp>,
    /// None until the write is settled.
    pub outcome: Option<Result<Outcome>>,
}

impl<'a> NodeWrite<'a> {
    /// A read has no operations, and gets no outcome here.
    pub fn new(session: &Session, queue: &'a NodeQueue, action: &'a Action) -> Self {
        let id = match action {
            Action::Update(id, _) | Action::MoveBack(id, _) | Action::Remove(id) => Some(id),
            Action::Append { .. } | Action::Read(_) => None,
        };
        let old = id.and_then(Handle::of);
        let (ops, outcome) = match session.ops(queue, action, old.as_ref()) {
            Ok(ops) => (ops, (id.is_some() && old.is_none()).then_some(Ok(Outcome::Missed))),
            Err(error) => (Vec::new(), Some(Err(error))),
        };
        Self { queue, action, old, ops, outcome }
    }

    pub fn is_pending(&self) -> bool {
        self.outcome.is_none() && !self.ops.is_empty()
    }

    /// Whether another process may well have written the entry first. Such a write gets its own
    /// transaction, since its failure would cost all that share one another round trip.
    fn may_miss(&self) -> bool {
        matches!(self.action, Action::Update(..)) && self.queue.index.lock().names.len() > 1
    }

    fn gives_position(&self) -> bool {
        matches!(self.action, Action::Append { .. } | Action::MoveBack(..))
    }
}

/// One write in a transaction: its index, and whether its parent is created just before it.
type Part = (usize, bool);
/// What came of each transaction.
pub type Committed = Vec<(Vec<Part>, Result<Vec<MultiWriteResult>, MultiWriteError>)>;

impl Session {
    /// Sends the pending writes at once, without waiting to be polled. Writes share transactions
    /// only in round 0.
    pub fn send<'s>(
        &'s self,
        writes: &[NodeWrite],
        round: usize,
    ) -> impl Future<Output = Committed> + Send + use<'s> {
        let pending = || writes.iter().enumerate().filter(|(_, write)| write.is_pending());
        let mut positions: HashMap<&str, usize> = HashMap::new();
        for (_, write) in pending().filter(|(_, write)| write.gives_position()) {
            *positions.entry(&write.queue.parent).or_default() += 1;
        }
        let (mut groups, mut shared, mut bytes) = (Vec::new(), Vec::new(), 0);
        let (mut parents, guess) = (HashMap::new(), *self.new_keys_have_parents.lock());
        for (index, write) in pending() {
            let parent = &*write.queue.parent;
            let seen =
                if write.old.is_some() { Some(true) } else { write.queue.index.lock().has_parent };
            // A position comes from the transaction's number, so a key can get only one from each
            // transaction. If a key needs several, none shares a transaction: retrying it after
            // another write's failure would put them out of order.
            let is_alone =
                round > 0 || write.gives_position() && positions[parent] > 1 || write.may_miss();
            let Some(has_parent) = seen.or(guess).filter(|_| !is_alone) else {
                if write.old.is_none() {
                    parents
                        .entry(parent)
                        .or_insert_with(|| self.make_parent(parent, seen.is_none()));
                }
                // The last try creates the parent in the same transaction, so that its error says
                // why the parent cannot be created.
                groups.push(vec![(index, write.old.is_none() && round + 1 == MAX_ROUNDS)]);
                continue;
            };
            let size: usize = write.ops.iter().map(NodeOp::bytes).sum();
            if bytes + size > MAX_MULTI_BYTES {
                groups.push(std::mem::take(&mut shared));
                bytes = 0;
            }
            bytes += size + parent.len();
            shared.push((index, !has_parent));
        }
        groups.push(shared);
        groups.retain(|group| !group.is_empty());
        let commits: Vec<_> = groups.iter().map(|group| self.commit(writes, group)).collect();
        let parents: Vec<_> = parents.into_values().collect();
        async move {
            let (_, results) = join(join_all(parents), join_all(commits)).await;
            groups.into_iter().zip(results).collect()
        }
    }

    /// Creates a parent that may already exist, and any missing ancestors below the root. Each node
    /// has its own transaction, so that one which exists does not fail the others.
    fn make_parent<'s>(
        &'s self,
        parent: &str,
        is_new_key: bool,
    ) -> impl Future<Output = ()> + Send + use<'s> {
        let top = if self.layout.curator { self.layout.root.len() } else { parent.len() };
        let ends = parent.match_indices('/').map(|(end, _)| end).filter(|end| *end > top);
        let create = |end: usize| {
            let mut multi = self.client.new_multi_writer();
            let options = CreateMode::Container.with_acls(self.acls);
            let _ = multi.add_create(&parent[..end], &[], &options);
            multi.commit()
        };
        let last = ends.chain([parent.len()]).map(create).collect::<Vec<_>>().pop();
        async move {
            if let Some(made) = last.filter(|_| is_new_key) {
                *self.new_keys_have_parents.lock() = Some(made.await.is_err());
            }
        }
    }

    fn commit<'s>(
        &'s self,
        writes: &[NodeWrite],
        group: &[Part],
    ) -> impl Future<Output = Result<Vec<MultiWriteResult>, MultiWriteError>> + Send + use<'s> {
        let mut multi = self.client.new_multi_writer();
        let (mut built, mut creates, mut sets) = (Ok(()), false, false);
        for &(index, with_parent) in group {
            let NodeWrite { queue, ops, .. } = &writes[index];
            let parent = || NodeOp::Create(queue.parent.clone(), Vec::new(), CreateMode::Container);
            for op in with_parent.then(parent).iter().chain(ops) {
                creates |= matches!(op, NodeOp::Create(..));
                sets |= matches!(op, NodeOp::Set(..));
                built = built.and(match op {
                    NodeOp::Create(path, data, mode) => {
                        multi.add_create(path, data, &mode.with_acls(self.acls))
                    }
                    NodeOp::Set(path, data, version) => multi.add_set_data(path, data, *version),
                    NodeOp::Delete(path, version) => multi.add_delete(path, *version),
                });
            }
        }
        // Servers before 3.9 report a transaction's number only in the answer to a set, so one is
        // added.
        if creates && !sets {
            built = built.and(multi.add_set_data(&self.layout.zxid(), &[], None));
        }
        let sent = built.map(|()| multi.commit());
        async move {
            sent.map_err(|source| MultiWriteError::OperationFailed { index: 0, source })?.await
        }
    }

    /// Gives the writes their outcomes. Those that are still pending must be sent again.
    pub fn settle(
        &self,
        writes: &mut [NodeWrite],
        committed: Committed,
        round: usize,
    ) -> Result<()> {
        let mut lost_parents = Vec::new();
        for (group, result) in committed {
            match (result, &group[..]) {
                (Ok(results), _) => {
                    let zxid = results.iter().find_map(|result| match result {
                        MultiWriteResult::SetData { stat } => Some(stat.mzxid),
                        _ => None,
                    });
                    let mut rest = &results[..];
                    for &(index, with_parent) in &group {
                        let write = &mut writes[index];
                        let own;
                        (own, rest) = rest[with_parent.into()..].split_at(write.ops.len());
                        write.outcome = Some(self.note_written(write, own, zxid));
                    }
                }
                (Err(MultiWriteError::RequestFailed { source }), _) => return Err(source.into()),
                (Err(MultiWriteError::OperationFailed { source, .. }), &[(index, _)]) => {
                    let write = &mut writes[index];
                    match (is_race(&source), &write.old) {
                        (true, Some(_)) => write.outcome = Some(Ok(Outcome::Missed)),
                        (true, None) if round + 1 < MAX_ROUNDS => lost_parents.push(index),
                        _ => write.outcome = Some(Err(source.into())),
                    }
                }
                (Err(_), _) => {}
            }
        }
        // An append cannot be retried once a later step on its key has a position, because
        // positions must follow the order of the steps.
        for index in lost_parents {
            let overtook = |later: &NodeWrite| {
                later.queue.parent == writes[index].queue.parent
                    && later.gives_position()
                    && matches!(later.outcome, Some(Ok(Outcome::Written(..))))
            };
            if writes[index..].iter().any(overtook) {
                writes[index].outcome = Some(Err(zk::Error::NoNode.into()));
            }
        }
        Ok(())
    }

    fn note_written(
        &self,
        write: &NodeWrite,
        results: &[MultiWriteResult],
        zxid: Option<i64>,
    ) -> Result<Outcome> {
        let created = write.ops.iter().zip(results).find_map(|done| match done {
            (NodeOp::Create(_, _, mode), MultiWriteResult::Create { path, .. }) => {
                let is_ephemeral =
                    matches!(mode, CreateMode::Ephemeral | CreateMode::EphemeralSequential);
                let session = if is_ephemeral { self.id() } else { 0 };
                Some(Handle { name: path.rsplit('/').next()?, version: 0, session, format: FORMAT })
            }
            _ => None,
        });
        let deletes = write.ops.iter().any(|op| matches!(op, NodeOp::Delete(..)));
        if deletes && write.old.as_ref().is_some_and(|old| old.session == self.id()) {
            self.load.lock().free(&write.queue.parent);
        }
        let mut index = write.queue.index.lock();
        index.has_parent = Some(true);
        if let Action::Remove(id) | Action::MoveBack(id, _) = write.action {
            index.remove(id.position);
        }
        let handle = match (created, &write.old, write.action) {
            (Some(created), ..) => created,
            (_, Some(old), Action::Update(..)) => {
                Handle { version: old.version.wrapping_add(1), format: FORMAT, ..*old }
            }
            _ => return Ok(Outcome::Removed),
        };
        let version = self.origin.token(zxid.unwrap_or_default())?;
        let position = if let Action::Update(id, _) = write.action { id.position } else { version };
        index.insert(position, handle.name);
        Ok(Outcome::Written(handle.id(position, version), None))
    }

    /// Sends to the back the waiters that a client of format 1 took out of the queue and did not
    /// put back. No position further ahead is safe, because other claims may have been granted
    /// meanwhile.
    pub async fn put_back(&self, queue: &NodeQueue, nodes: Vec<&Node>) -> Result<()> {
        for Node { entry, stands_aside, .. } in nodes {
            let (true, Ok(Content::Claim(bytes))) = (stands_aside, &entry.content) else {
                continue;
            };
            let value = Value::new(&StoredClaim::decode(bytes)?);
            let action = Action::MoveBack(
                entry.id.clone(),
                Value { lifetime: Lifetime::Unchanged, ..value },
            );
            let mut writes = [NodeWrite::new(self, queue, &action)];
            let committed = self.send(&writes, 0).await;
            self.settle(&mut writes, committed, 0)?;
            writes[0].outcome.take().transpose()?;
        }
        Ok(())
    }
}
