//! Reading a lock, and waiting for it to change.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use tokio::sync::Notify;

use super::input::{self, LockPath, RawPath, StateQuery};
use super::locks::{Intent, Target};
use super::{ClaimApi, routes};
use crate::api::problem::Problem;
use crate::api::wire::LockState;
use crate::lock::{Record, Result};
use crate::store::{Listener, Pace};

/// Read holders and waiters
///
/// With `after`, answers when the lock has another version, or when `wait` ends.
#[utoipa::path(
    get,
    path = routes::LOCK,
    tag = "locks",
    params(LockPath, StateQuery),
    responses((status = 200, description = "The lock as it is now", body = LockState))
)]
pub async fn read(
    State(api): State<Arc<ClaimApi>>,
    path: RawPath<LockPath>,
    request: Request,
) -> Result<Json<LockState>, Problem> {
    let (head, _) = request.into_parts();
    let name = input::lock_path(path)?;
    let (caller, _) = api.authenticator.caller_in(&name.namespace, &head.headers).await?;
    let query: StateQuery = input::query(&head.uri)?;
    let target = api.locks.target(&name, query.tag.as_deref(), &caller, Intent::Read).await?;
    if let Some(after) = &query.after
        && let Some(_open) = api.quotas.open_wait(&name.namespace, query.wait)?
    {
        let change = tokio::time::timeout(query.wait, next_change(&target, after.trim()));
        if let Some(Ok(record)) = api.closing.run_until_cancelled(change).await {
            return Ok(Json(LockState::from(&*record?)));
        }
    }
    Ok(Json(LockState::from(&*target.backend.inspect(&target.key).await?)))
}

async fn next_change(target: &Target, after: &str) -> Result<Arc<Record>> {
    let stirred = Arc::new(Notify::new());
    let listener: Listener = {
        let (stirred, after) = (stirred.clone(), after.to_owned());
        Arc::new(move |_, record| {
            if !record.is_ok_and(|record| LockState::version_of(&record) == after) {
                stirred.notify_one();
            }
        })
    };
    let _following = target.backend.follow(&target.key, Pace::Prompt, listener);
    loop {
        // What this replica has followed may be older than what the caller saw on another.
        let record = target.backend.inspect(&target.key).await?;
        if LockState::version_of(&record) != after {
            return Ok(record);
        }
        stirred.notified().await;
    }
}
