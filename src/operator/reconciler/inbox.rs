//! What the reconciler's tasks and listeners send to its loop.

use std::sync::Arc;

use compact_str::CompactString;
use kube::runtime::watcher::Event;
use tokio::sync::mpsc;

use super::attempts::CallSubject;
use super::calls::CallResult;
use super::location::{LockId, LockLocation};
use super::write_limiter::WriteClass;
use crate::catalog::LockName;
use crate::lock::{Instant, Record, Result};
use crate::operator::cause::Cause;
use crate::operator::nodes::NodeRenewal;
use crate::operator::pods::{Pod, WirePod};
use crate::operator::spec::LockSpec;
use crate::operator::status::Failure;
use crate::operator::topics::Topic;

pub(super) enum Input {
    Lock(LockName),
    Pod(Box<Event<WirePod>>),
    Wake(Topic),
    Orphan(Box<(LockSpec, LockLocation)>, Cause),
    Term(u64, TermUpdate),
}

#[derive(Clone)]
pub(super) struct Inbox(pub(super) mpsc::UnboundedSender<Input>);

impl Inbox {
    pub(super) fn send(&self, input: Input) {
        // Nobody listens once the operator is shutting down.
        let _ = self.0.send(input);
    }
}

/// What a term's own listeners and calls report.
pub enum TermUpdate {
    Record(LockId, Result<Arc<Record>>),
    Done(LockId, CallSubject, Option<WriteClass>, CallResult),
    /// A write to this version of a pod has ended.
    PodWriteEnded(Arc<Pod>),
    Node(CompactString, NodeUpdate),
    /// The claims of the lock with this UID and name have been checked.
    Examined((CompactString, CompactString)),
    EventSent,
}

/// What a watch or a read found out about a node. `None` means that it has no usable Lease.
pub enum NodeUpdate {
    Watched(Option<NodeRenewal>),
    Read { sent: Instant, outcome: Result<Option<NodeRenewal>, Failure> },
}
