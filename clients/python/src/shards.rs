//! Membership of a group that splits shards. One task on the library's thread owns the library's
//! stream, and each guard is taken from it by a claim of its own.

use std::sync::Arc;

use dlock::Guard;
use pyo3::prelude::*;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::DropGuard;

use crate::claim::{Claim, Source};
use crate::connection::Connection;
use crate::errors::Failure;
use crate::process::ProcessLocal;
use crate::request::Request;

type Reply = oneshot::Sender<Result<Guard, Failure>>;

/// Asks the task for the next guard.
#[derive(Clone)]
pub struct NextShard(mpsc::UnboundedSender<Reply>);

impl NextShard {
    pub async fn acquire(&self) -> Result<Guard, Failure> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(reply);
        answer.await.unwrap_or(Err(Failure::NoMoreShards))
    }
}

struct Member {
    connection: Arc<Connection>,
    next: NextShard,
    /// A member that nobody can iterate must leave, or it would keep shards that get no work.
    leave: DropGuard,
}

#[pyclass(frozen, module = "dlock._native")]
pub struct Shards(ProcessLocal<Member>);

#[pymethods]
impl Shards {
    /// A claim on the next shard, which has not been started.
    fn claim(&self) -> PyResult<Claim> {
        let inherited = || Failure::invalid("these shards belong to the parent process");
        let member = self.0.get().ok_or_else(inherited)?;
        Ok(Claim::new(member.connection.clone(), Source::Shard(member.next.clone())))
    }

    fn close(&self) {
        if let Some(member) = self.0.get() {
            member.leave.token().cancel();
        }
    }
}

impl Shards {
    pub fn join(connection: Arc<Connection>, request: Request, count: u32) -> Self {
        let (next, replies) = mpsc::unbounded_channel();
        let (process, leave) = (connection.process, connection.closing.child_token());
        let (left, tracked) = (leave.clone(), connection.claims.token());
        let serving = serve(connection.clone(), request, count, replies);
        process.runtime.spawn(async move {
            left.run_until_cancelled(serving).await;
            drop(tracked);
        });
        let member = Member { connection, next: NextShard(next), leave: leave.drop_guard() };
        Self(ProcessLocal::new(process, member))
    }
}

async fn serve(
    connection: Arc<Connection>,
    request: Request,
    count: u32,
    mut replies: mpsc::UnboundedReceiver<Reply>,
) {
    let mut shards = request.describe(&connection).await.map(|lock| lock.shards(count));
    while let Some(mut reply) = replies.recv().await {
        let next = async {
            let shards = shards.as_mut().map_err(|failure| failure.clone())?;
            Ok(shards.next().await.ok_or(Failure::NoMoreShards)??)
        };
        tokio::select! {
            biased;
            () = reply.closed() => {}
            guard = next => drop(reply.send(guard)),
        }
    }
}
