//! Reads. A session answers in the order of sending, so they are all pipelined.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zookeeper_client as zk;

use super::fault::{Try, if_present};
use super::layout::name;
use super::node::{Node, last_name};
use super::session::Session;

/// The children of a key's parent at one moment.
#[derive(Default)]
pub struct Listing {
    /// A listing with a higher number was asked for later.
    pub number: u64,
    pub names: Vec<String>,
    /// The parent's last write. Whoever changes a claim's place writes the parent too.
    pub reordered: i64,
    /// The last creation or deletion of a child.
    pub changed: i64,
}

impl Session {
    pub fn list(&self, parent: &str) -> impl Future<Output = Try<Arc<Listing>>> + Send {
        let number = self.listings.fetch_add(1, Ordering::SeqCst) + 1;
        let answer = self.client.get_children(parent);
        async move {
            let Some((mut names, stat)) = if_present(answer.await)? else {
                return Ok(Arc::new(Listing { number, ..Listing::default() }));
            };
            if self.layout.curator {
                // The others are parents of locks further down.
                names.retain(|child| name::is_ours(child) || name::is_sequential(child));
            }
            Ok(Arc::new(Listing { number, names, reordered: stat.mzxid, changed: stat.pzxid }))
        }
    }

    /// The claim in a node that was read. None if it is another program's, and no claim.
    pub fn parse(&self, path: &str, data: &[u8], stat: &zk::Stat) -> Try<Option<Node>> {
        if !self.layout.curator || name::is_ours(last_name(path)) {
            return Ok(Some(Node::decode(path, data, stat.into(), self.origin, self.host.now())?));
        }
        let is_claim = stat.ephemeral_owner != 0;
        Ok(is_claim.then(|| Node::foreign(path, data, stat, self.origin)).transpose()?)
    }

    /// Fires when the parent's children change, or it comes or goes.
    pub async fn watch_children(&self, parent: &str) -> Try<zk::OneshotWatcher> {
        loop {
            if let Some((_, watcher)) =
                if_present(self.client.list_and_watch_children(parent).await)?
            {
                return Ok(watcher);
            }
            if let (None, watcher) = self.client.check_and_watch_stat(parent).await? {
                return Ok(watcher);
            }
        }
    }
}
