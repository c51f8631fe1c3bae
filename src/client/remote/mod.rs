//! Claims through the operator's claim API.

mod config;
mod route;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

pub use self::config::RemoteConfig;
use self::route::{Route, Routes};
use crate::api::overview::{Overview, RecordDetails};
use crate::api::problem::Problem;
use crate::api::token::TokenPayload;
use crate::api::wire::{ClaimAnswer, ClaimRequest, Held, LockState, MAX_WAIT, Queue};
use crate::lock::{ClaimStatus, Error, Grant, Key, Request, Result, Ticket, Token, printable};
use crate::store::{Claims, Location, Wait};

/// How long past its wait an answer may take, for a caller that sets no limit of its own.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A request whose answer is this late is assumed to hang. The limit is lower for a short lease.
const OVERDUE_MS: u64 = 1500;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The operator's claim API. A key's name is `<namespace>/<lock>`.
///
/// The `DistributedLock` sets a claim's lease and permits. The ServiceAccount token sets its owner
/// and details.
pub struct Remote {
    routes: Routes,
    /// When a request is assumed to hang. It is adjusted to the lease in the last answer.
    overdue_ms: AtomicU64,
}

/// One request, as it can be sent to any replica.
struct ApiRequest {
    method: Method,
    path_and_query: String,
    body: Option<Bytes>,
    wait: Duration,
}

impl Remote {
    /// Reads the token and CA files, and reads them again as they change. It connects when it is
    /// first used.
    pub fn new(config: RemoteConfig) -> Result<Self> {
        Ok(Self { routes: Routes::new(config)?, overdue_ms: OVERDUE_MS.into() })
    }

    /// The namespace of the ServiceAccount token. The client may use locks only in this namespace.
    pub fn namespace(&self) -> Result<String> {
        let route = self.routes.current();
        let payload = route.authorization.to_str().ok().and_then(TokenPayload::read);
        payload.map(|payload| payload.binding.namespace).ok_or_else(|| {
            Error::Invalid("the token file does not hold a ServiceAccount token".into())
        })
    }

    /// Who holds a lock and who waits. Given the version of an earlier answer as `after`, it
    /// answers at the next change, or when `wait` ends.
    pub async fn state(&self, key: &Key, after: Option<&str>, wait: Duration) -> Result<LockState> {
        let mut call = ApiRequest::new(Method::GET, key, None)?;
        if let Some(after) = after {
            call = call.with("after", after).waiting(wait);
        }
        parse(&self.send(&call).await?)
    }

    /// A lock with all its tags, found by the name or else the key of a DistributedLock.
    /// The operator searches its backend for the tags, so this costs more than [`Self::state`].
    pub async fn overview(&self, key: &Key) -> Result<Overview> {
        let call = ApiRequest::new(Method::GET, key, None)?.with("full", "true");
        let state: LockState = parse(&self.send(&call).await?)?;
        state.overview.ok_or_else(|| Error::Refused("the operator's answer has no overview".into()))
    }

    /// Sends a request. It is retried only if the last try certainly had no effect: the connection
    /// could not be made, or the token was refused.
    async fn send(&self, call: &ApiRequest) -> Result<Bytes> {
        let mut untried_servers = self.routes.server_count();
        let mut may_reload = true;
        loop {
            let attempt = self.routes.attempt();
            let route = attempt.route.clone();
            let error = match self.watch_exchange(&route, call).await {
                Ok((status, body)) => {
                    let result = interpret(&route, status, body);
                    if !matches!(result, Err(Error::Unreachable(_))) {
                        attempt.answered();
                    }
                    match result {
                        Err(error) if status == StatusCode::UNAUTHORIZED => error,
                        result => return result,
                    }
                }
                Err(error) if error.is_connect() => {
                    drop(attempt);
                    untried_servers = untried_servers.saturating_sub(1);
                    if untried_servers > 0 {
                        continue;
                    }
                    transport_error(&route, error)
                }
                Err(error) => return Err(transport_error(&route, error)),
            };
            // The token or the CA may have been replaced a moment ago.
            if !(std::mem::take(&mut may_reload) && self.routes.has_newer_files_than(&route)) {
                return Err(error);
            }
        }
    }

    /// Sends a request, and switches later requests to the next replica if the answer is overdue.
    /// The answer is still awaited, but the caller's next try will not hang on the same connection.
    async fn watch_exchange(
        &self,
        route: &Route,
        call: &ApiRequest,
    ) -> reqwest::Result<(StatusCode, Bytes)> {
        let overdue = call.wait + Duration::from_millis(self.overdue_ms.load(Ordering::Relaxed));
        let mut answer = std::pin::pin!(exchange(route, call));
        if let Ok(answer) = tokio::time::timeout(overdue, &mut answer).await {
            return answer;
        }
        self.routes.leave(route);
        answer.await
    }

    async fn put(&self, call: &ApiRequest) -> Result<ClaimAnswer> {
        let answer = parse(&self.send(call).await?)?;
        let (ClaimAnswer::Held(Held { lease_ms, .. })
        | ClaimAnswer::Waiting(Queue { lease_ms, .. })) = answer;
        // A guard tries again after a fifth of its lease, so the route must change before then.
        self.overdue_ms.store(OVERDUE_MS.min(lease_ms / 6), Ordering::Relaxed);
        Ok(answer)
    }
}

#[async_trait]
impl Claims for Remote {
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus> {
        let mut call = ApiRequest::new(Method::PUT, key, Some(&request.ticket))?
            .waiting(wait.duration())
            .carrying(&ClaimRequest {
                holder: Some(request.holder.to_string()),
                mode: Some(request.mode.into()),
                priority: Some(request.priority),
                ready: Some(request.ready),
                fencing_token: None,
            });
        // A wait above `MAX_WAIT` is not over when this request ends, so the claim stays queued.
        if matches!(wait, Wait::ThenGiveUp(duration) if duration <= MAX_WAIT) {
            call = call.with("queue", "false");
        }
        match self.put(&call).await {
            Ok(ClaimAnswer::Held(held)) => Ok(ClaimStatus::Held(held.into())),
            Ok(ClaimAnswer::Waiting(queue)) => Ok(ClaimStatus::Waiting(queue.into())),
            Err(Error::NotAcquired(queue)) => Ok(ClaimStatus::Busy(*queue)),
            Err(error) => Err(error),
        }
    }

    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        let renewal =
            ClaimRequest { fencing_token: Some(token), ready: Some(ready), ..Default::default() };
        let call = ApiRequest::new(Method::PUT, key, Some(ticket))?.carrying(&renewal);
        match self.put(&call).await? {
            ClaimAnswer::Held(held) if held.fencing_token == token => Ok(held.into()),
            _ => Err(Error::Lost(format!("the grant with token {token} has ended"))),
        }
    }

    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        let mut call = ApiRequest::new(Method::DELETE, key, Some(ticket))?;
        if let Some(keep_for) = keep_for {
            call = call.with("keepFor", &in_millis(keep_for));
        }
        self.send(&call).await.map(drop)
    }

    async fn flush(&self) {}

    async fn locate(&self, key: &Key) -> Result<Location> {
        let LockState { key, backend, .. } = self.state(key, None, Duration::ZERO).await?;
        if key.is_empty() {
            return Err(Error::refused("the operator is too old to order several locks"));
        }
        Ok(Location { key, backend })
    }

    async fn holders(&self, key: &Key) -> Result<Vec<String>> {
        let state = self.state(key, None, Duration::ZERO).await?;
        Ok(state.holders.into_iter().map(|holder| holder.name).collect())
    }

    async fn tags(&self, key: &Key) -> Result<BTreeMap<String, Vec<String>>> {
        let overview = self.overview(key).await?;
        if overview.truncated {
            return Err(Error::Full(format!("{key} has more tags in use than the operator lists")));
        }
        let names = |RecordDetails { tag, holders, waiters, .. }| {
            Some((tag?, holders.into_iter().chain(waiters).map(|claim| claim.name).collect()))
        };
        Ok(overview.records.into_iter().filter_map(names).collect())
    }
}

impl ApiRequest {
    fn new(method: Method, key: &Key, claim: Option<&Ticket>) -> Result<Self> {
        let (namespace, lock) = key.name().split_once('/').ok_or_else(|| {
            Error::Invalid(format!(
                "the lock \"{key}\" needs a namespace to be used through the operator"
            ))
        })?;
        let escape = |text| utf8_percent_encode(text, ESCAPED);
        let mut path = format!("/v1/namespaces/{}/locks/{}", escape(namespace), escape(lock));
        if let Some(ticket) = claim {
            path.push_str("/claims/");
            path.extend(escape(&ticket.id));
        }
        let call = Self { method, path_and_query: path, body: None, wait: Duration::ZERO };
        Ok(match key.tag() {
            Some(tag) => call.with("tag", tag),
            None => call,
        })
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        let separator = if self.path_and_query.contains('?') { "&" } else { "?" };
        self.path_and_query.extend([separator, name, "="]);
        self.path_and_query.extend(utf8_percent_encode(value, ESCAPED));
        self
    }

    fn waiting(self, wait: Duration) -> Self {
        let wait = wait.min(MAX_WAIT);
        if wait.is_zero() { self } else { Self { wait, ..self }.with("wait", &in_millis(wait)) }
    }

    fn carrying(self, body: &ClaimRequest) -> Self {
        let json = serde_json::to_vec(body).expect("a claim is plain data");
        Self { body: Some(json.into()), ..self }
    }
}

fn in_millis(duration: Duration) -> String {
    format!("{}ms", duration.as_nanos().div_ceil(1_000_000))
}

async fn exchange(route: &Route, call: &ApiRequest) -> reqwest::Result<(StatusCode, Bytes)> {
    let mut request = route
        .http
        .request(call.method.clone(), [&route.server, call.path_and_query.as_str()].concat())
        .header(AUTHORIZATION, route.authorization.clone())
        .timeout(call.wait + ANSWER_TIMEOUT);
    if let Some(body) = &call.body {
        let json = HeaderValue::from_static("application/json");
        request = request.header(CONTENT_TYPE, json).body(body.clone());
    }
    let response = request.send().await?;
    Ok((response.status(), response.bytes().await?))
}

fn interpret(route: &Route, status: StatusCode, body: Bytes) -> Result<Bytes> {
    if status.is_success() {
        return Ok(body);
    }
    if let Ok(problem) = serde_json::from_slice::<Problem>(&body) {
        return Err(problem.into());
    }
    // An answer that is not a known problem document comes from a proxy, such as a service mesh, or
    // from a newer operator.
    let text = String::from_utf8_lossy(&body[..body.len().min(300)]);
    let message = format!("{} answered {status}: {}", route.server, printable(text.trim()));
    let passing = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS];
    Err(if status.is_server_error() || passing.contains(&status) {
        Error::unreachable(message)
    } else {
        Error::refused(message)
    })
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| {
        let error = error.to_string();
        Error::refused(format!("the server does not answer as dlock does: {}", printable(&error)))
    })
}

fn transport_error(route: &Route, error: reqwest::Error) -> Error {
    let mut cause = error.source().unwrap_or(&error);
    // An I/O error's `source` skips the error that it wraps.
    while let Some(deeper) = match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => cause.source(),
    } {
        cause = deeper;
    }
    let server = &route.server;
    let described = match cause.downcast_ref::<rustls::Error>() {
        Some(rustls::Error::InvalidCertificate(_)) => Error::refused(format!(
            "cannot trust the operator at {server}: {cause}; check the CA file"
        )),
        _ => Error::unreachable(format!("cannot reach the operator at {server}: {cause}")),
    };
    described.with_source(error)
}
