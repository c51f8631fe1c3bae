//! Reading a lock, and waiting for it to change.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use http::Uri;
use serde::Deserialize;
use tokio::sync::Notify;
use utoipa::IntoParams;

use super::claim_api::ClaimApi;
use super::input::{self, LockPath, RawPath, StateQuery};
use super::listener::assign_connection;
use super::locks::{LockAccess, RequestTarget};
use super::paths::LOCK;
use super::quota::CallKind;
use crate::api::overview::{Overview, Reader};
use crate::api::problem::{Problem, ProblemType};
use crate::api::wire::LockState;
use crate::catalog::{Catalog, LockName, LockObject};
use crate::lock::{Key, Record, Result, printable};
use crate::store::{Pace, RecordListener};

/// How many tags an overview lists, to keep the answer small.
const MAX_TAGS: usize = 1000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OverviewQuery {
    /// With true, add an overview with up to 1000 tags. The path may then give a lock's key in place of its name.
    full: Option<bool>,
}

/// Read holders and waiters
///
/// With `after`, answers when the lock has another version, or when `wait` ends.
#[utoipa::path(
    get,
    path = LOCK,
    tag = "locks",
    params(LockPath, StateQuery, OverviewQuery),
    responses((status = 200, description = "The lock as it is now", body = LockState))
)]
pub async fn read(
    State(api): State<Arc<ClaimApi>>,
    path: RawPath<LockPath>,
    request: Request,
) -> Result<Json<LockState>, Problem> {
    let (head, _) = request.into_parts();
    let name = input::lock_path(path)?;
    let (caller, _) = api.authenticator.caller_in(&name.namespace, &head).await?;
    assign_connection(&head, &caller.namespace)?;
    let (query, is_full) = read_query(&head.uri)?;
    let name = if is_full { find_by_name_or_key(&api.locks.catalog, name)? } else { name };
    let target = api.locks.target(&name, query.tag.as_deref(), &caller, LockAccess::Read).await?;
    let mut changed = None;
    if let Some(after) = &query.after
        && let Some(_open) = api.quotas.open_wait(&name.namespace, query.wait)?
    {
        let change = tokio::time::timeout(query.wait, next_change(&target, after.trim()));
        changed = api.closing.run_until_cancelled(change).await.and_then(Result::ok);
    }
    let record = match changed {
        Some(record) => record?,
        None => {
            let _turn = api.quotas.turn(&target.lock, CallKind::JoinOrRead).await;
            target.backend.inspect(&target.key).await?
        }
    };
    let (key, backend) = (target.key.name().to_owned(), target.lock.backend_name().to_owned());
    let mut state = LockState { key, backend, ..LockState::from(&*record) };
    if is_full {
        // A search for tags can be slow, so it counts against the namespace's limit as a wait does.
        let _open = api.quotas.open_wait(&name.namespace, Duration::MAX)?;
        state.overview = Some(overview(&api.locks.catalog, &target).await?);
    }
    Ok(Json(state))
}

/// Parses the query, and says whether it asks for an overview. `StateQuery` refuses unknown
/// parameters, so `full` is removed before it is parsed.
fn read_query(uri: &Uri) -> Result<(StateQuery, bool), Problem> {
    let OverviewQuery { full } = input::query(uri)?;
    let parameters = uri.query().unwrap_or_default().split('&');
    let others: Vec<_> = parameters.filter(|parameter| !parameter.starts_with("full=")).collect();
    let others = format!("/?{}", others.join("&")).parse();
    let others = others.map_err(|_| ProblemType::Invalid.because("the query is not valid"))?;
    Ok((input::query(&others)?, full.unwrap_or_default()))
}

/// Returns `name` if a lock has that name. Otherwise looks for a lock that has `name` as its key.
fn find_by_name_or_key(catalog: &Catalog, name: LockName) -> Result<LockName, Problem> {
    if catalog.lock(&name).is_some() {
        return Ok(name);
    }
    let mut locks = catalog.locks_in(&name.namespace);
    locks
        .retain(|lock| key_of(lock) == name.name || lock.status.key.as_deref() == Some(&name.name));
    let Some(first) = locks.first() else { return Ok(name) };
    match locks.iter().find(|lock| !is_same_lock(lock, first)) {
        None => Ok(first.name.clone()),
        Some(other) => Err(ProblemType::Invalid.because(format!(
            "{} and {} are different locks with the key \"{}\": give the name of one",
            first.name,
            other.name,
            printable(&name.name)
        ))),
    }
}

fn key_of(lock: &LockObject) -> &str {
    lock.spec.as_ref().ok().and_then(|spec| spec.key.as_deref()).unwrap_or(&lock.name.name)
}

/// Whether two objects of the same namespace have the same backend and key.
fn is_same_lock(one: &LockObject, other: &LockObject) -> bool {
    one.backend_ref() == other.backend_ref() && key_of(one) == key_of(other)
}

async fn overview(catalog: &Catalog, target: &RequestTarget) -> Result<Overview> {
    let mut objects = catalog.locks_in(&target.lock.name.namespace);
    objects.retain(|object| is_same_lock(object, &target.lock));
    let names: Vec<_> = objects.iter().map(|o| (o.uid.clone(), o.name.name.to_string())).collect();
    let key = Key::new(None, target.key.name(), None)?;
    let paused = target.backend.health().await?.paused_for.is_some();
    let mut records = Reader::new(&*target.backend, names).key(&key, MAX_TAGS + 1).await?;
    let truncated = records.iter().filter(|record| record.tag.is_some()).count() > MAX_TAGS;
    records.truncate(records.len() - usize::from(truncated));
    Ok(Overview {
        key: key.name().to_owned(),
        backend: target.lock.backend_name().to_owned(),
        objects: objects.iter().map(|object| object.name.name.to_string()).collect(),
        records,
        truncated,
        paused,
    })
}

async fn next_change(target: &RequestTarget, after: &str) -> Result<Arc<Record>> {
    let stirred = Arc::new(Notify::new());
    let listener: RecordListener = {
        let (stirred, after) = (stirred.clone(), after.to_owned());
        Arc::new(move |_, record| {
            if !record.is_ok_and(|record| LockState::version_of(&record) == after) {
                stirred.notify_one();
            }
        })
    };
    let _following = target.backend.follow(&target.key, Pace::Prompt, listener);
    loop {
        // Read the record afresh, because the one that this replica follows may be older than what
        // the caller saw on another replica.
        let record = target.backend.inspect(&target.key).await?;
        if LockState::version_of(&record) != after {
            return Ok(record);
        }
        stirred.notified().await;
    }
}
