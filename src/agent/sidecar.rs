//! `dlock sidecar`: campaigns beside an application, and tells it over HTTP who leads.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::probes::{self, Prober, Probes};
use super::run::RELEASE_TIMEOUT;
use super::say;
use super::target::{LockRoute, LockTarget};
use crate::api::wire::LockState;
use crate::client::{Guard, Progress};
use crate::host::Host;
use crate::lock::{Error, Token};
use crate::progress::ProgressReporter;
use crate::store::Pace;

const RETRY: Duration = Duration::from_secs(1);
const LONG_POLL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct SidecarState {
    guard: Option<Guard>,
    /// The token of this sidecar's last grant. The backend may still show that grant after it has
    /// ended, and the sidecar must not then report itself as the leader.
    own_token: Option<Token>,
    /// The first holder that the backend shows.
    seen: Option<(String, Token)>,
}

type SharedState = Arc<Mutex<SidecarState>>;

impl SidecarState {
    fn held(&self) -> Option<&Guard> {
        self.guard.as_ref().filter(|guard| guard.is_held())
    }

    fn describe(&self) -> Json<Value> {
        let other = self.seen.as_ref().filter(|(_, token)| Some(*token) != self.own_token);
        let other = other.map(|(name, _)| name.as_str());
        Json(json!({ "name": self.held().map(Guard::holder).or(other).unwrap_or_default() }))
    }

    fn see(&mut self, state: Option<LockState>) {
        let mut holders = state.into_iter().flat_map(|state| state.holders);
        let leader = holders.find(|holder| holder.kept_until.is_none());
        self.seen = leader.map(|holder| (holder.name, holder.fencing_token));
    }
}

/// Runs until SIGTERM or SIGINT, and then releases the lock.
///
/// The readiness probe on `probe_socket` passes once the claim has been in the queue, so that a
/// rollout stops at a pod that cannot reach its lock.
pub async fn run(
    target: LockTarget,
    listener: TcpListener,
    probe_socket: Option<&Path>,
) -> anyhow::Result<()> {
    // The kubelet probes the application itself, so the sidecar has none of its probes to run.
    let prober = Prober::new(Probes::default(), String::new());
    if let Some(path) = probe_socket {
        probes::socket::serve(prober.clone(), path)?;
    }
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let election = SharedState::default();
    let router = Router::new()
        .route("/", get(async |State(election): State<SharedState>| election.lock().describe()))
        .route("/leader", get(leader))
        .route("/healthz", get(async || "ok\n"))
        .with_state(election.clone());
    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        result = axum::serve(listener, router).into_future() => result.context("cannot serve"),
        error = campaign(&target, &election, &prober) => Err(error).with_context(|| target.key().to_string()),
        never = follow(&target, &election) => match never {},
    };
    election.lock().guard = None;
    let _ = tokio::time::timeout(RELEASE_TIMEOUT, target.client.flush()).await;
    result
}

async fn leader(State(election): State<SharedState>) -> (StatusCode, Json<Value>) {
    let election = election.lock();
    match election.held() {
        Some(guard) => {
            let mut answer = json!({ "name": guard.holder(), "fencingToken": guard.token() });
            guard.slots().flatten().for_each(|slot| answer["slot"] = slot.into());
            (StatusCode::OK, Json(answer))
        }
        None => (StatusCode::SERVICE_UNAVAILABLE, election.describe()),
    }
}

/// Acquires the lock, and again whenever it is lost. Returns only for an error that retrying cannot
/// fix.
async fn campaign(target: &LockTarget, election: &SharedState, prober: &Prober) -> Error {
    let (key, progress_reporter) = (target.key(), ProgressReporter::new(target.key(), false));
    let mut last_refusal = None;
    loop {
        let listeners = (prober.clone(), progress_reporter.clone());
        let lock = (target.claim)(&target.locks[0]).on_progress(move |progress| {
            let (prober, reporter) = &listeners;
            prober.note(progress);
            reporter.report(progress);
        });
        let guard = match lock.acquire().await {
            Ok(guard) => guard,
            Err(error @ Error::Invalid(_)) => return error,
            // The missing DistributedLock or permission may still be created, so the sidecar keeps
            // trying while the application runs.
            Err(error) => {
                prober.note(Progress::Retrying(&error));
                if last_refusal.replace(error.clone()).as_ref() != Some(&error) {
                    say(format_args!("{key}: {error}; trying again"));
                }
                tokio::time::sleep(RETRY).await;
                continue;
            }
        };
        prober.note_grant();
        say(format_args!("leading {key} with fencing token {}", guard.token()));
        let (lost, lease_state) = (guard.lost(), guard.lease_state());
        election.lock().own_token = Some(guard.token());
        election.lock().guard = Some(guard);
        say(format_args!("{key}: {}", lost.await));
        // The application has until `stop_by` to notice the loss. Dropping the guard sooner would
        // release the lock while the application may still be working.
        let stop_by = lease_state.borrow().deadline.stop_by;
        <dyn Host>::system().sleep_until(stop_by).await;
        election.lock().guard = None;
    }
}

/// Keeps the leader's name up to date. While the lock cannot be read, no leader is recorded.
async fn follow(target: &LockTarget, election: &SharedState) -> Infallible {
    match &target.route {
        LockRoute::Backend(backend) => {
            let election = election.clone();
            let _following = backend.follow(
                target.key(),
                Pace::Prompt,
                Arc::new(move |_, record| {
                    election.lock().see(record.ok().map(|record| (&*record).into()))
                }),
            );
            std::future::pending().await
        }
        LockRoute::Operator(remote) => {
            let mut version = None;
            loop {
                let asking = remote.state(target.key(), version.as_deref(), LONG_POLL);
                let state = tokio::time::timeout(LONG_POLL + RETRY * 2, asking)
                    .await
                    .ok()
                    .and_then(Result::ok);
                // One failed long poll, as when an operator replica restarts, does not mean that
                // the leader has changed. The name is kept while the sidecar asks once more.
                if state.is_none() && version.take().is_some() {
                    continue;
                }
                version = state.as_ref().map(|state| state.version.clone());
                election.lock().see(state);
                if version.is_none() {
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }
}
