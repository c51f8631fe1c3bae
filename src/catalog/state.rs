//! What the catalog asks of each backend controller, and what that controller has found.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;

use super::NotReady;
use super::backend::ConnectionSettings;
use super::link::BackendLink;
use crate::api::KeyScope;
use crate::store::Health;

/// A `LockBackend`'s UID and generation.
pub(super) type ObjectVersion = (String, i64);

/// What a `LockBackend` and its Secrets say now.
#[derive(Clone, PartialEq)]
pub(super) struct DesiredBackend {
    pub version: ObjectVersion,
    pub source: Result<ConnectionSettings, NotReady>,
}

/// The state of a backend, as this replica last found it.
#[derive(Clone, PartialEq)]
pub(super) struct BackendState {
    /// The version of the `LockBackend` that was checked. `None` until the first check has ended.
    pub describes: Option<ObjectVersion>,
    /// Where claims go. If this is `None`, `failure` says why.
    pub route: Option<BackendRoute>,
    pub failure: Option<NotReady>,
    /// The server's last answer, unless the last check failed.
    pub health: Option<Health>,
    pub paused_until: Option<Timestamp>,
}

impl BackendState {
    pub fn connecting() -> Self {
        let failure = Some(NotReady::connecting());
        Self { describes: None, route: None, failure, health: None, paused_until: None }
    }
}

#[derive(Clone)]
pub(super) struct BackendRoute {
    pub link: Arc<BackendLink>,
    pub storage_id: String,
    pub key_scope: KeyScope,
    pub max_lease: Duration,
}

impl PartialEq for BackendRoute {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.link, &other.link) && self.max_lease == other.max_lease
    }
}

/// The catalog's handle on one backend controller.
pub(super) struct ControllerHandle {
    pub(super) wanted: watch::Sender<Option<DesiredBackend>>,
    pub state: BackendState,
}
