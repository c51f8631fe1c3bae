//! What this process knows of one key: a line that was true at some moment, and who cares.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use compact_str::CompactString;
use futures::future::{join, join_all};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::fault::{Try, if_present};
use super::layout::name;
use super::line::Line;
use super::load::{self, Share};
use super::node::Node;
use super::reader::Listing;
use super::session::Session;
use super::writer::{Op, Write};
use crate::lock::{Key, WallTime};
use crate::store::Listener;

pub struct Slot {
    pub key: Key,
    pub parent: Arc<str>,
    pub state: Mutex<State>,
    /// Wakes the key's tender.
    pub wake: Notify,
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct State {
    pub line: Line,
    /// The number of the listing that the line comes from, and that listing's `reordered`.
    listing: u64,
    reordered: i64,
    /// With the first listing from this number on, every node is read again.
    reread_from: u64,
    /// Counts the times that nodes came or went.
    pub revision: u64,
    /// A write may have been made that the line does not show.
    pub in_doubt: bool,
    /// The node that a release here is deleting. That lists the key, so its watch need not.
    pub leaving: Option<Arc<str>>,
    /// Calls that wait, by claim id. They are woken when their claim holds or is gone.
    pub callers: HashMap<CompactString, watch::Sender<()>>,
    pub followers: HashMap<u64, Listener>,
    /// Followers that have not been told anything yet.
    pub newcomers: Vec<u64>,
    /// The line's part in the session's load.
    share: Option<Share>,
}

impl State {
    /// None before the first listing.
    pub fn parent_is_missing(&self) -> Option<bool> {
        (self.listing > 0).then_some(self.reordered == 0)
    }

    fn is_outdated_by(&self, listing: &Listing) -> bool {
        self.reordered != listing.reordered
            || (self.listing + 1..=listing.number).contains(&self.reread_from)
    }

    fn update(
        &mut self,
        gone: impl Fn(&Node) -> bool,
        new: Vec<Node>,
        at: &Listing,
        now: WallTime,
    ) {
        let joins = !new.is_empty();
        let removed = self.line.update(gone, new, at.changed, now);
        self.revision += u64::from(joins || !removed.is_empty());
        for node in removed.iter().chain(self.line.holders()) {
            if let Some(caller) = self.callers.get(node.claim.id()) {
                caller.send_replace(());
            }
        }
    }
}

impl Slot {
    pub fn new(key: Key, parent: &str) -> Self {
        let (state, wake, reading) = Default::default();
        Self { key, parent: parent.into(), state, wake, reading }
    }

    pub fn path(&self, name: &str) -> String {
        [&self.parent, "/", name].concat()
    }

    /// A write that gives no place, and lists the key afterwards.
    pub fn write(&self, ops: Vec<Op>) -> Write {
        Write { parent: self.parent.clone(), ops, gives_place: false, then_list: true, _room: None }
    }

    /// Catches up with the server that this session uses.
    pub async fn look(&self, session: &Session) -> Try<()> {
        self.absorb(session, session.list(&self.parent).await?, None).await
    }

    /// Reads every node again, after catching up with the leader and this process's writes.
    pub async fn look_afresh(&self, session: &Session) -> Try<()> {
        self.state.lock().reread_from = session.listings.load(Ordering::SeqCst) + 1;
        self.commit(session, Vec::new()).await
    }

    /// Writes, and catches up.
    pub async fn commit(&self, session: &Session, ops: Vec<Op>) -> Try<()> {
        let listing = session.write(self.write(ops)).await?.listing;
        self.absorb(session, listing.unwrap_or_default(), None).await
    }

    /// Notes a later reading of a node. False if the key needs a look.
    pub fn refresh(&self, node: Node) -> bool {
        let mut state = self.state.lock();
        if !state.followers.is_empty() {
            self.wake.notify_one();
        }
        state.line.refresh(node)
    }

    /// Notes the deletion of the only known node. With others, it takes a listing to tell who holds.
    pub fn forget_last(&self, node: &Node) -> bool {
        let mut state = self.state.lock();
        let was_last = state.line.nodes().iter().all(|known| known.name == node.name);
        if was_last {
            state.update(|_| true, Vec::new(), &Listing::default(), WallTime::default());
            state.share = None;
            self.wake.notify_one();
        }
        was_last
    }

    /// Makes the line that of `listing`, or a later one. A node just `made` need not be read.
    pub async fn absorb(
        &self,
        session: &Session,
        mut listing: Arc<Listing>,
        made: Option<Node>,
    ) -> Try<()> {
        let _reading = self.reading.lock().await;
        let made = made.filter(|node| node.stamp.zxid >= listing.reordered);
        let mut read: HashMap<Arc<str>, Option<Node>> =
            made.into_iter().map(|node| (node.name.clone(), Some(node))).collect();
        while listing.number > self.state.lock().listing {
            let listed: HashSet<&str> = listing.names.iter().map(String::as_str).collect();
            let start_over = self.state.lock().is_outdated_by(&listing);
            let unknown = match start_over {
                true => listed.iter().copied().collect(),
                false => self.prune(&listing, &listed, session.host.wall()),
            };
            let unread: Vec<_> =
                unknown.iter().copied().filter(|n| !read.contains_key(*n)).collect();
            if !unread.is_empty() && !self.read(session, &listing, &unread, &mut read).await? {
                let later = session.list(&self.parent).await?;
                if later.reordered != listing.reordered {
                    read.clear();
                }
                listing = later;
                continue;
            }
            let new = unknown.iter().filter_map(|name| read.remove(*name).flatten()).collect();
            let mut state = self.state.lock();
            let gone = |node: &Node| start_over || !listed.contains(&*node.name);
            state.update(gone, new, &listing, session.host.wall());
            let own = state.line.nodes().iter().filter(|node| node.stamp.session == session.id());
            let bytes = own.map(|node| load::weight(&self.parent, &node.name)).sum();
            state.share = Some(session.load.count(bytes));
            (state.listing, state.reordered) = (listing.number, listing.reordered);
            self.wake.notify_one();
        }
        Ok(())
    }

    /// Returns the listed names that must be read. If those can only be newcomers at the back,
    /// it drops the nodes that are gone right away, so that a handover does not wait for them.
    fn prune<'a>(
        &self,
        listing: &Listing,
        listed: &HashSet<&'a str>,
        now: WallTime,
    ) -> Vec<&'a str> {
        let mut state = self.state.lock();
        let mut unknown = listed.clone();
        let nodes = state.line.nodes().iter();
        let gone: HashSet<_> =
            nodes.filter(|n| !unknown.remove(&*n.name)).map(|n| name::stem(&n.name)).collect();
        let any_moved = unknown.iter().any(|new| gone.contains(name::stem(new)));
        if !gone.is_empty() && !unknown.is_empty() && !any_moved {
            state.update(|node| !listed.contains(&*node.name), Vec::new(), listing, now);
        }
        unknown.into_iter().collect()
    }

    /// False if the listing no longer fits: a node that is missing may have moved, not left.
    async fn read(
        &self,
        session: &Session,
        listing: &Listing,
        names: &[&str],
        read: &mut HashMap<Arc<str>, Option<Node>>,
    ) -> Try<bool> {
        let paths: Vec<_> = names.iter().map(|name| self.path(name)).collect();
        let reads: Vec<_> = paths.iter().map(|path| session.client.get_data(path)).collect();
        let (answers, parent) =
            join(join_all(reads), session.client.check_stat(&self.parent)).await;
        let mut fits = parent?.is_some_and(|stat| stat.mzxid == listing.reordered);
        for ((name, path), answer) in names.iter().zip(&paths).zip(answers) {
            match if_present(answer)? {
                Some((data, stat)) => {
                    read.insert((*name).into(), session.parse(path, &data, &stat)?);
                }
                None => fits = false,
            }
        }
        Ok(fits)
    }
}
