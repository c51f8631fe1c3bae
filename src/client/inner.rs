//! What a client shares with its clones, its waits and its guards.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use crate::host::Host;
use crate::store::Claims;

pub(super) struct ClientInner {
    pub(super) claims: Arc<dyn Claims>,
    pub(super) host: Arc<dyn Host>,
    /// Releases that go on in the background.
    pub(super) leaving: TaskTracker,
}
