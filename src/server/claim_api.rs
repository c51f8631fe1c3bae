//! The state behind the claim API's handlers.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::auth::Authenticator;
use super::grants::AnsweredGrants;
use super::locks::Locks;
use super::quota::Quotas;

/// What the requests to one replica share.
pub(super) struct ClaimApi {
    pub(super) authenticator: Arc<Authenticator>,
    pub(super) locks: Arc<Locks>,
    pub(super) quotas: Arc<Quotas>,
    pub(super) grants: Arc<AnsweredGrants>,
    /// Cancelled at shutdown, to end every wait.
    pub(super) closing: CancellationToken,
}
