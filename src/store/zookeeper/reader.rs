//! Reading a range of a key's entries. A session answers requests in the order in which they were
//! sent, so reads are pipelined.
//!
//! A node that is missing may only have been renamed. It counts as gone once a listing confirms
//! that, or once the front of the queue, as recorded in the parent's data, is past it. The nodes
//! behind it are read only after that, so that each is read no earlier than the one ahead of it.

use std::collections::{HashMap, HashSet};

use futures::future::{OptionFuture, try_join_all};
use zookeeper_client::{self as zk, MultiReadResult, Stat};

use super::fault::if_present;
use super::format::{FORMAT, unreadable, unseal};
use super::layout::name;
use super::neighbours;
use super::node::{Handle, Node};
use super::queue::{FEW, NodeIndex, NodeQueue};
use super::session::Session;
use crate::lock::{Result, Token};
use crate::store::Read;

/// Few enough that even with the largest claims, an answer stays below the usual limit of 1 MiB.
const NODES_PER_REQUEST: usize = 32;

/// Nodes to read, in order: each one's position, or `Token::MAX` if that is unknown, and its name.
type WantedNodes = Vec<(Token, String)>;

/// The answers of one round trip. The parent was asked first, and then the nodes in order.
#[derive(Default)]
pub struct Fetched {
    /// The children's names, by their stems.
    listing: Option<HashMap<String, String>>,
    /// The listing has every node up to this position, which is 0 if there is no parent. It may
    /// have later nodes too, because the server stops updating the parent's `pzxid` for new
    /// children once the sequence has wrapped.
    listed_up_to: Token,
    /// No node is below this position.
    front: Token,
    parent: Option<Stat>,
    nodes: HashMap<String, Option<(Vec<u8>, Stat)>>,
}

impl Session {
    /// Reads, and starts again for as long as the queue is reordered meanwhile.
    pub async fn read(&self, queue: &NodeQueue, read: Read) -> Result<Vec<Node>> {
        loop {
            let fetched = self.begin_read(queue, &read).await?;
            if let Some(nodes) = self.finish_read(queue, read.clone(), fetched).await? {
                return Ok(nodes);
            }
        }
    }

    /// Sends a read's first requests at once, without waiting to be polled. Usually they are all
    /// that the read needs.
    pub fn begin_read<'a>(
        &'a self,
        queue: &NodeQueue,
        read: &Read,
    ) -> impl Future<Output = Result<Fetched>> + Send + use<'a> {
        let index = queue.index.lock();
        let wanted = expected(&index, read);
        // In a long queue, most of the nodes that were ahead of a waiter have left by the time it
        // reads again. So only the last is fetched at first.
        let skipped = if read.known.is_none() && wanted.len() > FEW { wanted.len() - 1 } else { 0 };
        let may_have_others = read.known.is_none() && read.up_to > index.complete_up_to;
        self.fetch(queue, &wanted[skipped..], may_have_others)
    }

    /// Completes a read from its first answers. Returns `None` if the queue was reordered meanwhile,
    /// so that the read must be made again.
    ///
    /// The index is consulted at once, and not when the future is polled. By then another read may
    /// have dropped a node from it, on evidence that is newer than `fetched`. This read would then
    /// leave that node out, and yet show older versions of the nodes behind it.
    pub fn finish_read<'a>(
        &'a self,
        queue: &'a NodeQueue,
        read: Read,
        fetched: Fetched,
    ) -> impl Future<Output = Result<Option<Vec<Node>>>> + Send + 'a {
        let index = queue.index.lock();
        let (mut wanted, listed_up_to) = (expected(&index, &read), fetched.listed_up_to);
        let listed = fetched.listing.iter().flat_map(HashMap::values);
        let mut unseen: Vec<_> = listed.filter(|name| index.position(name).is_none()).collect();
        unseen.sort_by_key(|name| name::sequence(name));
        wanted.extend(unseen.into_iter().map(|name| (Token::MAX, name.clone())));
        // A claim that is sent to the back during a read to the end must show at its old position or
        // its new one. It has simply left the range of any other read.
        let minds_moves = fetched.listing.is_some() && read.up_to == Read::END;
        drop(index);

        async move {
            let Some(found) = self.read_in_order(queue, wanted, fetched, minds_moves).await? else {
                return Ok(None);
            };
            let moved_since = |node: &Node| node.was_moved && node.entry.id.position > listed_up_to;
            if minds_moves && found.iter().any(|(_, node)| moved_since(node)) {
                return Ok(None);
            }
            if found.iter().any(|(_, node)| node.stands_aside) {
                self.put_back(queue, found.iter().map(|(_, node)| node).collect()).await?;
                return Ok(None);
            }
            if found.iter().all(|(_, node)| !node.is_old) {
                let mut index = queue.index.lock();
                found.iter().for_each(|(name, node)| index.insert(node.entry.id.position, name));
                index.complete_up_to = index.complete_up_to.max(listed_up_to);
            }
            let range = read.after + 1..=read.up_to;
            let in_range = |node: &Node| range.contains(&node.entry.id.position);
            Ok(Some(found.into_iter().map(|(_, node)| node).filter(in_range).collect()))
        }
    }

    /// Reads the wanted nodes from front to back, skipping those that are gone. With `minds_moves`,
    /// returns `None` if a node in the first listing has since been sent to the back.
    async fn read_in_order(
        &self,
        queue: &NodeQueue,
        mut wanted: WantedNodes,
        mut fetched: Fetched,
        minds_moves: bool,
    ) -> Result<Option<Vec<(String, Node)>>> {
        let mut found = Vec::new();
        loop {
            fetched.drop_gone(&mut queue.index.lock(), &mut wanted);
            let mut taken = 0;
            while let Some((_, name)) = wanted.get(taken)
                && let Some(Some((data, stat))) = fetched.nodes.get(name)
            {
                found.extend(self.parse(queue, name, data, stat)?.map(|node| (name.clone(), node)));
                taken += 1;
            }
            wanted.drain(..taken);
            if wanted.is_empty() {
                if found.is_sorted_by_key(|(_, node)| node.entry.id.position) {
                    return Ok(Some(found));
                }
                // The names gave the wrong order, so these were not read from front to back.
                wanted.extend(found.drain(..).map(|(name, node)| (node.entry.id.position, name)));
                wanted.sort();
            }
            let is_missing = matches!(fetched.nodes.get(&wanted[0].1), Some(None));
            let is_long = wanted.len() > FEW;
            // One listing costs less than asking for many nodes that have gone.
            let asked = if is_long && fetched.listing.is_none() { &[] } else { &wanted[..] };
            // Nodes that a listing showed may be gone by now. Another listing, sent with the reads,
            // confirms that without a further round trip.
            let lists = is_missing || is_long || fetched.listing.is_some();
            fetched = self.fetch(queue, asked, lists).await?;
            if minds_moves && fetched.shows_move_of(&wanted) {
                return Ok(None);
            }
            // The front in the parent's data does not show whether a node left or was sent to the
            // back. So a read that minds moves ignores it.
            fetched.front = if minds_moves { 0 } else { fetched.front };
        }
    }

    fn fetch<'a>(
        &'a self,
        queue: &NodeQueue,
        wanted: &[(Token, String)],
        list: bool,
    ) -> impl Future<Output = Result<Fetched>> + Send + use<'a> {
        let (client, curator) = (&self.client, self.layout.curator);
        let shared_parent = (list && curator).then(|| queue.parent.clone());
        let children = OptionFuture::from(list.then(|| client.get_children(&queue.parent)));
        let front = OptionFuture::from((!list && !curator).then(|| client.get_data(&queue.parent)));
        let names: Vec<_> = wanted.iter().map(|(_, name)| name.clone()).collect();
        let read_together = |names: &[String]| {
            let mut multi = client.new_multi_reader();
            let built = names.iter().try_for_each(|name| multi.add_get_data(&queue.path(name)));
            let sent = built.map(|()| multi.commit());
            async move { sent?.await }
        };
        let reads: Vec<_> = names.chunks(NODES_PER_REQUEST).map(read_together).collect();
        async move {
            let mut fetched = Fetched::default();
            if let Some(answer) = children.await {
                let (names, stat) = if_present(answer)?.unzip();
                if let (Some(parent), Some(names)) = (&shared_parent, &names) {
                    Box::pin(neighbours::check_children(client, parent, names)).await?;
                }
                // With Curator compatibility, children that are not claims are the parents of
                // nested locks.
                let names = names.into_iter().flatten().filter(|n| !curator || name::is_claim(n));
                fetched.listing = Some(names.map(|n| (name::stem(&n).to_owned(), n)).collect());
                let last_change = stat.map(|stat| self.origin.token(stat.pzxid.max(stat.mzxid)));
                (fetched.listed_up_to, fetched.parent) = (last_change.unwrap_or(Ok(0))?, stat);
            }
            if let Some(Some((data, stat))) = front.await.map(if_present).transpose()? {
                fetched.front = unseal(FORMAT, &data).unwrap_or(0);
                fetched.parent = Some(stat);
            }
            let answers = try_join_all(reads).await?.into_iter().flatten();
            for (name, answer) in names.into_iter().zip(answers) {
                let node = match answer {
                    MultiReadResult::Data { data, stat } => Ok((data, stat)),
                    MultiReadResult::Error { err } => Err(err),
                    _ => {
                        Err(zk::Error::UnexpectedError("a read got another kind of answer".into()))
                    }
                };
                fetched.nodes.insert(name, if_present(node)?);
            }
            Ok(fetched)
        }
    }

    /// Decodes a node. Returns `None` if it is another program's node and not a claim.
    fn parse(
        &self,
        queue: &NodeQueue,
        name: &str,
        data: &[u8],
        stat: &Stat,
    ) -> Result<Option<Node>> {
        if self.layout.curator && !name::is_ours(name) {
            if stat.ephemeral_owner == 0 {
                return Ok(None);
            }
            neighbours::check_node(&queue.parent, name, data)?;
            return Node::foreign(name, data, stat, self.origin).map(Some);
        }
        let node = Node::decode(name, data, stat, self.origin);
        node.map(Some).ok_or_else(|| unreadable(&queue.path(name)))
    }
}

impl Fetched {
    fn shows_move_of(&self, wanted: &WantedNodes) -> bool {
        let Some(listing) = &self.listing else { return false };
        let stems = wanted.iter().map(|(_, name)| name::stem(name));
        let gone: HashSet<_> =
            stems.filter(|stem| !listing.contains_key(*stem)).map(name::first_stem).collect();
        listing.keys().any(|stem| gone.contains(name::first_stem(stem)))
    }

    /// Whether the only child was made at this position, and none has come or gone since.
    pub fn lists_only(&self, position: Token) -> bool {
        self.listed_up_to == position && self.listing.as_ref().is_some_and(|names| names.len() == 1)
    }

    /// Removes from `index` and `wanted` the nodes that these answers show to be gone, and updates
    /// the names in `wanted` of those that were renamed.
    fn drop_gone(&self, index: &mut NodeIndex, wanted: &mut WantedNodes) {
        if let Some(parent) = &self.parent {
            (index.has_parent, index.children) = (Some(true), parent.num_children as usize);
        }
        let Some(listing) = &self.listing else {
            index.prune(self.front.saturating_sub(1), |_| true);
            return wanted.retain(|(position, _)| *position >= self.front);
        };
        if self.parent.is_none() {
            *index = NodeIndex::default();
            index.has_parent = Some(false);
        }
        index.prune(self.listed_up_to, |name| !listing.contains_key(name::stem(name)));
        let renamed = |name: &mut String| listing.get(name::stem(name)).map(|n| name.clone_from(n));
        wanted.retain_mut(|(_, name)| renamed(name).is_some());
    }
}

/// The nodes that this process has seen in the range.
fn expected(index: &NodeIndex, read: &Read) -> WantedNodes {
    let mut wanted: WantedNodes = match &read.known {
        Some(ids) => {
            ids.iter().filter_map(|id| Some((id.position, Handle::of(id)?.name.into()))).collect()
        }
        None => (index.names.range(read.after + 1..))
            .take_while(|(position, _)| **position <= read.up_to)
            .map(|(position, name)| (*position, name.clone()))
            .collect(),
    };
    wanted.sort();
    wanted
}
