//! Splitting shards among the programs that ask for them.
//!
//! Each shard is an exclusive lock, whose tag is its number, so exclusion does not depend on
//! anything here. A member also holds the untagged lock in shared mode, which tells the others that
//! it is there. Every member applies the same rule to what it reads. It queues for the shards that
//! it should have, and gives up one of its own once another member waits for it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use compact_str::format_compact;
use futures::future::{AbortHandle, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::acquire::Acquisition;
use super::guard::Guard;
use super::inner::ClientInner;
use super::renewer::Renewer;
use crate::lock::{ClaimMode, Error, Instant, MAX_HOLDER_BYTES, Result, shards};

/// The claim API lists no more tags than this.
const MAX_SHARDS: u32 = 1000;
/// How many times in each lease a member reads who the members are.
const POLLS_PER_LEASE: u32 = 10;
/// A member reads every shard this many leases apart even while the members stay the same, in case
/// it missed a member that came and went.
const LEASES_PER_CHECK: u32 = 4;

/// The shards that this program is given, as a stream of guards; see [`Lock::shards`](super::Lock::shards).
///
/// An outage is waited out. After any other error the stream ends. Dropping it leaves the group, and
/// completes [`Guard::lost`] on each of its guards.
#[must_use = "dropping it leaves the group"]
pub struct Shards {
    shared: Arc<ClientInner>,
    guards: mpsc::UnboundedReceiver<Result<Guard>>,
    leave: Option<oneshot::Sender<TaskTrackerToken>>,
}

impl Shards {
    pub(super) fn start(shared: Arc<ClientInner>, lock: Result<Acquisition>, count: u32) -> Self {
        let (sender, guards) = mpsc::unbounded_channel();
        let (leave, left) = oneshot::channel();
        shared.host.spawn(Box::pin(async move {
            let taking_part = async { Member::new(lock?, count, &sender)?.take_part().await };
            // The token makes `Client::flush` wait until the member's claims are being released.
            let _leaving = tokio::select! {
                biased;
                token = left => token.ok(),
                Err(error) = taking_part => sender.send(Err(error)).ok().and(None),
            };
        }));
        Self { shared, guards, leave: Some(leave) }
    }

    /// Waits for the next shard.
    pub async fn next(&mut self) -> Option<Result<Guard>> {
        StreamExt::next(self).await
    }
}

impl Stream for Shards {
    type Item = Result<Guard>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        loop {
            match ready!(self.guards.poll_recv(context)) {
                Some(Ok(guard)) if !guard.is_held() => {}
                next => return Poll::Ready(next),
            }
        }
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        let _ = self.leave.take().map(|leave| leave.send(self.shared.leaving.token()));
    }
}

/// This member's claim on one shard. Dropping it ends the wait, or tells the holder to stop.
enum ShardClaim {
    Waiting(AbortHandle),
    Held(Arc<Renewer>),
}

impl Drop for ShardClaim {
    fn drop(&mut self) {
        match self {
            Self::Waiting(wait) => wait.abort(),
            Self::Held(renewer) => renewer.hand_over(),
        }
    }
}

type Wait = Abortable<BoxFuture<'static, (u32, Result<Guard>)>>;

struct Member<'a> {
    /// The untagged lock, with a holder name that no other member has.
    lock: Acquisition,
    count: u32,
    claims: BTreeMap<u32, ShardClaim>,
    waits: FuturesUnordered<Wait>,
    guards: &'a mpsc::UnboundedSender<Result<Guard>>,
}

/// The members that the shards were last seen to be spread over, and until when to rely on that.
type Balance = Option<(Vec<String>, Instant)>;

impl<'a> Member<'a> {
    fn new(
        mut lock: Acquisition,
        count: u32,
        guards: &'a mpsc::UnboundedSender<Result<Guard>>,
    ) -> Result<Self> {
        if !(1..=MAX_SHARDS).contains(&count) {
            return Err(Error::Invalid(format!("shards must be from 1 to {MAX_SHARDS}")));
        }
        let (name, suffix) = (&lock.request.holder, lock.shared.host.random() >> 16);
        let name = &name[..name.floor_char_boundary(MAX_HOLDER_BYTES - 13)];
        lock.request.holder = format_compact!("{name}-{suffix:012x}");
        Ok(Self { lock, count, claims: BTreeMap::new(), waits: FuturesUnordered::new(), guards })
    }

    async fn take_part(mut self) -> Result<Infallible> {
        let mut joining = self.lock.clone();
        joining.request.mode = ClaimMode::Shared;
        loop {
            let membership = self.meanwhile(joining.acquire_by(None)).await?;
            if membership.renewer().grant().slot.is_some() {
                return Err(Error::Invalid("shards cannot go with permits above 1".into()));
            }
            tokio::select! {
                biased;
                _ = membership.lost() => {}
                Err(error) = self.keep_balance(&membership) => return Err(error),
            }
        }
    }

    async fn keep_balance(&mut self, membership: &Guard) -> Result<Infallible> {
        let (lock, lease) = (self.lock.clone(), membership.renewer().grant().lease);
        let ClientInner { claims, host, .. } = &*lock.shared;
        let mut balance: Balance = None;
        loop {
            let members =
                self.meanwhile(lock.through_outage(None, || claims.holders(&lock.key))).await?;
            let before = self.claims.len();
            self.claims
                .retain(|_, claim| !matches!(claim, ShardClaim::Held(held) if !held.is_kept()));
            let is_balanced = |(known, until): &_| *known == members && host.now() < *until;
            if self.claims.len() < before || !balance.as_ref().is_some_and(is_balanced) {
                let tags =
                    self.meanwhile(lock.through_outage(None, || claims.tags(&lock.key))).await?;
                let until = host.now() + lease * LEASES_PER_CHECK;
                balance = self.rebalance(&members, &tags)?.then_some((members, until));
            }
            self.meanwhile(host.sleep(lease / POLLS_PER_LEASE).map(Ok)).await?;
        }
    }

    /// Starts and ends this member's claims. Returns true if no shard is left to move.
    fn rebalance(
        &mut self,
        members: &[String],
        tags: &BTreeMap<String, Vec<String>>,
    ) -> Result<bool> {
        let indices: BTreeMap<&str, usize> = members.iter().map(String::as_str).zip(0..).collect();
        let Some(&own) = indices.get(&*self.lock.request.holder) else { return Ok(false) };
        let queue = |shard: u32| tags.get(&shard.to_string()).map_or(&[][..], Vec::as_slice);
        // A shard that a member waits for counts as that member's, so that a move is decided once.
        let owner =
            |shard| queue(shard).iter().rev().find_map(|name| indices.get(&**name).copied());
        let owners: Vec<_> = (0..self.count).map(owner).collect();
        let mut is_balanced = true;
        for (shard, assigned) in (0..).zip(shards::assign(&owners, members.len())) {
            let owner = owners[shard as usize];
            is_balanced &= owner == Some(assigned) && queue(shard).len() == 1;
            match self.claims.get(&shard) {
                None if assigned == own => {
                    is_balanced = false;
                    self.queue_for(shard)?;
                }
                // The holder goes on working until its successor is in the queue.
                Some(ShardClaim::Held(_)) if owner.is_none_or(|owner| owner == own) => {}
                Some(_) if assigned != own => drop(self.claims.remove(&shard)),
                _ => {}
            }
        }
        Ok(is_balanced)
    }

    fn queue_for(&mut self, shard: u32) -> Result<()> {
        let key = self.lock.key.clone().with_tag(Some(&shard.to_string()))?;
        let lock = Acquisition { key, ..self.lock.clone() };
        let (wait, registration) = AbortHandle::new_pair();
        let acquiring = async move { (shard, lock.acquire_by(None).await) };
        self.waits.push(Abortable::new(acquiring.boxed(), registration));
        self.claims.insert(shard, ShardClaim::Waiting(wait));
        Ok(())
    }

    /// Runs `work`, and hands out the shards that are granted during it.
    async fn meanwhile<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                Some(granted) = self.waits.next() => {
                    let Ok((shard, guard)) = granted else { continue };
                    let guard = guard?;
                    self.claims.insert(shard, ShardClaim::Held(guard.renewer().clone()));
                    let _ = self.guards.send(Ok(guard.for_shard(shard)));
                }
                result = &mut work => return result,
            }
        }
    }
}
