//! Taking or releasing many rows with one statement.
//!
//! A batch settles only the calls that plainly succeed. Each other caller then makes its call alone,
//! which is safe because every call can be repeated. Extensions are never batched, so that no other
//! lock's row can hold up a renewal.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::sync::oneshot;

use super::statements::{ForeignLock, Statements};
use super::{Flavor, Table};
use crate::lock::Result;
use crate::store::Compatibility;
use crate::store::batcher::OpenBatch;

/// The server compares each row with each name, so a statement's cost grows with the square of this.
const MOST_ROWS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Take { ttl: Duration },
    Release { after: Duration },
}

/// A call, which is answered only if its batch has done it.
pub type Call = (Operation, ForeignLock);

impl Table {
    /// Whether a batch has done the call.
    pub(super) async fn try_in_batch(self: &Arc<Self>, call: Call) -> bool {
        // A ShedLock's rows stay, whereas a LockTable's are inserted and deleted in every cycle.
        (self.kind == Compatibility::ShedLock || self.batches_inserts_and_deletes())
            && self.batcher.call(call, |batch| self.clone().send(batch)).await.is_some()
    }

    /// On MySQL an insert or a delete may also lock the row next to its own. A batch could then
    /// wait for one such row while it had locked another, whose holder could not renew.
    fn batches_inserts_and_deletes(&self) -> bool {
        matches!(self.flavor, Flavor::Postgres(_))
    }

    async fn send(self: Arc<Self>, batch: OpenBatch<Call, ()>) {
        let _permit = self.permit().await;
        let calls = batch.close().into_iter();
        let groups = calls.map(|((operation, lock), reply)| (operation, (lock, reply)));
        for (operation, mut calls) in groups.into_group_map() {
            loop {
                // A call whose caller gave up during an earlier statement must not be made late.
                calls.retain(|(_, reply)| !reply.is_closed());
                if calls.len() < 2 {
                    break;
                }
                let (locks, replies): (Vec<_>, Vec<oneshot::Sender<()>>) =
                    calls.drain(..calls.len().min(MOST_ROWS)).unzip();
                match self.run_together(operation, &locks).await {
                    Ok(done) => {
                        for (reply, _) in replies.into_iter().zip(done).filter(|(_, done)| *done) {
                            let _ = reply.send(());
                        }
                    }
                    Err(error) => return tracing::debug!(%error, "a batch of foreign locks failed"),
                }
            }
        }
    }

    /// Says for each lock whether the operation is certain to have succeeded.
    async fn run_together(&self, operation: Operation, locks: &[ForeignLock]) -> Result<Vec<bool>> {
        let rows = self.statements(locks).await?;
        match operation {
            Operation::Take { ttl } => self.take_together(&rows, ttl).await,
            Operation::Release { after } => {
                let mut answers = self.run(&(rows.refuse_to_wait() + &rows.release(after))).await?;
                let released = answers.pop().unwrap_or_default().rows_affected;
                Ok(vec![released == locks.len() as u64; locks.len()])
            }
        }
    }

    async fn take_together(&self, rows: &Statements<'_>, ttl: Duration) -> Result<Vec<bool>> {
        let mut taken = self.run_and_check(rows, &rows.take_expired(ttl), ttl).await?;
        let absent: Vec<_> = taken.iter().positions(Option::is_none).collect();
        if !absent.is_empty() && self.batches_inserts_and_deletes() {
            let locks: Vec<_> = absent.iter().map(|&index| rows.locks[index].clone()).collect();
            let rows = Statements { locks: &locks, ..*rows };
            let inserted = self.run_and_check(&rows, &rows.insert(ttl), ttl).await?;
            absent.into_iter().zip(inserted).for_each(|(index, found)| taken[index] = found);
        }
        Ok(taken.into_iter().map(|is_ours| is_ours == Some(true)).collect())
    }

    /// Runs the statement `first`, and says for each lock whether it is then ours for `ttl`, or
    /// `None` if it has no row.
    async fn run_and_check(
        &self,
        rows: &Statements<'_>,
        first: &str,
        ttl: Duration,
    ) -> Result<Vec<Option<bool>>> {
        let script = [&rows.refuse_to_wait(), first, &rows.select_ours_for(ttl)].concat();
        let mut found = vec![None; rows.locks.len()];
        for row in self.run(&script).await?.pop().unwrap_or_default().rows {
            if let Some(slot) = found.get_mut(row.parse::<usize>(0)?) {
                *slot = Some(row.flag(1)?);
            }
        }
        Ok(found)
    }
}
