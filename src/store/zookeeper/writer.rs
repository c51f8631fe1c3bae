//! Writes. One batch is in flight, and whatever arrives meanwhile shares the next transactions.

use std::collections::{HashMap, HashSet};
use std::future::Future;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{join_all, join3};
use tokio::sync::{mpsc, oneshot};
use zookeeper_client as zk;

use super::fault::{Fault, Try};
use super::load::Share;
use super::reader::Listing;
use super::session::{Session, ended};

/// A quarter of the server's default limit on a request, `jute.maxbuffer`.
pub const MAX_MULTI_BYTES: usize = 256 * 1024;
const MAX_BATCH: usize = 1024;

/// One part of a transaction. A version of none matches any.
pub enum Op {
    Check(String, Option<i32>),
    Create(String, Vec<u8>, zk::CreateMode),
    Set(String, Vec<u8>, Option<i32>),
    Delete(String, Option<i32>),
}

impl Op {
    pub fn bytes(&self) -> usize {
        const FRAMING: usize = 64;
        match self {
            Self::Check(path, _) | Self::Delete(path, _) => FRAMING + path.len(),
            Self::Create(path, data, _) | Self::Set(path, data, _) => {
                FRAMING + path.len() + data.len()
            }
        }
    }
}

/// Operations on one key, all or none of which happen.
pub struct Write {
    pub parent: Arc<str>,
    /// With none, it only waits for earlier writes, and for the server to catch up.
    pub ops: Vec<Op>,
    /// The transaction's number becomes a place, so it can give no other on this key.
    pub gives_place: bool,
    /// List the parent afterwards, in the same round trip.
    pub then_list: bool,
    /// The room for an ephemeral node that it makes, which counts even if the caller gives up.
    pub _room: Option<Arc<Share>>,
}

pub struct Written {
    /// The transaction's number, if it created or set a node.
    pub zxid: i64,
    /// The path of the last node that it created.
    pub created: Option<String>,
    pub listing: Option<Arc<Listing>>,
}

pub struct Job(Write, oneshot::Sender<Try<Written>>);

impl Session {
    /// Writes are sent in the order of the calls, even if their answers are not awaited.
    pub fn write(&self, write: Write) -> impl Future<Output = Try<Written>> + use<> {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send(Job(write, reply));
        answer.map(|answer| answer.unwrap_or_else(|_| Err(ended())))
    }
}

pub async fn run(session: &Session, mut queue: mpsc::UnboundedReceiver<Job>) {
    let mut jobs = Vec::new();
    while queue.recv_many(&mut jobs, MAX_BATCH).await > 0 {
        // One failed operation undoes its whole transaction, so the rest go again, each alone.
        let undone = send(session, share_transactions(jobs.drain(..))).await;
        if !undone.is_empty() {
            send(session, undone.into_iter().map(|job| vec![job]).collect()).await;
        }
    }
}

fn share_transactions(jobs: impl Iterator<Item = Job>) -> Vec<Vec<Job>> {
    let (mut groups, mut group) = (Vec::new(), Vec::new());
    let (mut bytes, mut placed) = (0, HashSet::new());
    for job in jobs {
        let write = &job.0;
        let size: usize = write.ops.iter().map(Op::bytes).sum();
        if bytes + size > MAX_MULTI_BYTES || write.gives_place && placed.contains(&write.parent) {
            groups.push(std::mem::take(&mut group));
            bytes = 0;
            placed.clear();
        }
        if write.gives_place {
            placed.insert(write.parent.clone());
        }
        bytes += size;
        group.push(job);
    }
    groups.push(group);
    groups
}

/// Sends the transactions and then the listings without a pause. Returns the jobs to repeat.
async fn send(session: &Session, groups: Vec<Vec<Job>>) -> Vec<Job> {
    let writes = || groups.iter().flatten().map(|job| &job.0);
    let commits: Vec<_> = groups.iter().map(|group| commit(session, group)).collect();
    let sync = writes().any(|write| write.ops.is_empty()).then(|| session.client.sync("/"));
    let parents: HashSet<_> =
        writes().filter(|write| write.then_list).map(|write| write.parent.clone()).collect();
    let listings: Vec<_> = parents.iter().map(|parent| session.list(parent)).collect();
    let sync = futures::future::OptionFuture::from(sync);
    let (commits, sync, listings) = join3(join_all(commits), sync, join_all(listings)).await;
    let listings: HashMap<_, _> = parents.into_iter().zip(listings).collect();

    let mut undone = Vec::new();
    for (group, committed) in groups.into_iter().zip(commits) {
        if group.len() > 1 && matches!(committed, Err(zk::MultiWriteError::OperationFailed { .. }))
        {
            undone.extend(group);
            continue;
        }
        let mut results = committed.map_err(|error| Fault::from(zk::Error::from(error)));
        let zxid = results.iter().flatten().find_map(|result| match result {
            zk::MultiWriteResult::SetData { stat } => Some(stat.mzxid),
            _ => None,
        });
        if let Some(Err(error)) = &sync {
            results = Err(error.clone().into());
        }
        let mut rest = results.as_deref().unwrap_or_default().iter();
        for Job(write, reply) in group {
            let created =
                rest.by_ref().take(write.ops.len()).fold(None, |last, result| match result {
                    zk::MultiWriteResult::Create { path, .. } => Some(path.clone()),
                    _ => last,
                });
            let listing = write.then_list.then(|| listings[&write.parent].clone()).transpose();
            let answer = results.as_ref().map_err(Fault::clone).and(Ok(())).and(listing);
            let zxid = zxid.unwrap_or_default();
            let _ = reply.send(answer.map(|listing| Written { zxid, created, listing }));
        }
    }
    undone
}

fn commit<'a>(
    session: &'a Session,
    group: &[Job],
) -> impl Future<Output = Result<Vec<zk::MultiWriteResult>, zk::MultiWriteError>> + use<'a> {
    let mut multi = session.client.new_multi_writer();
    let ops = || group.iter().flat_map(|job| &job.0.ops);
    let mut built = ops().try_for_each(|op| match op {
        Op::Check(path, version) => multi.add_check_version(path, version.unwrap_or(-1)),
        Op::Create(path, data, mode) => multi.add_create(path, data, &mode.with_acls(session.acls)),
        Op::Set(path, data, version) => multi.add_set_data(path, data, *version),
        Op::Delete(path, version) => multi.add_delete(path, *version),
    });
    // Servers before 3.9 tell a transaction's number only in the answer to a set.
    if ops().any(|op| matches!(op, Op::Create(..))) {
        built = built.and(multi.add_set_data(&session.layout.zxid(), &[], None));
    }
    let sent = built.map(|()| multi.commit());
    async move {
        sent.map_err(|source| zk::MultiWriteError::OperationFailed { index: 0, source })?.await
    }
}
