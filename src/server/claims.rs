//! Joining, renewing and releasing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::{HeaderMap, StatusCode};

use super::auth::{AuthProof, Caller};
use super::claim_api::ClaimApi;
use super::grants::ClaimName;
use super::input::{self, ClaimPath, ClaimQuery, RawPath, ReleaseQuery};
use super::listener::assign_connection;
use super::locks::{LockAccess, RequestTarget};
use super::paths::CLAIM;
use super::quota::CallKind;
use super::timings::Timeline;
use crate::api::problem::{Problem, ProblemType};
use crate::api::wire::{ClaimAnswer, ClaimRequest};
use crate::client::extension::{CHECK_INTERVAL, WaitExtension};
use crate::history::{Moment, Row};
use crate::host;
use crate::lock::{ClaimMode, ClaimStatus, Error, Grant, Instant, Request, Ticket, Token, detail};
use crate::store::Wait;

/// Join the queue, or renew
///
/// Answers when the claim is granted or `wait` ends. It is safe to repeat. With `fencingToken` it
/// only renews that grant. With `queue=false` it answers up to one lease or pause later, if only a
/// holder that looks dead, or a pause, is in the way.
#[utoipa::path(
    put,
    path = CLAIM,
    tag = "locks",
    params(ClaimPath, ClaimQuery),
    request_body = Option<ClaimRequest>,
    responses(
        (status = 200, description = "Held", body = ClaimAnswer),
        (status = 202, description = "Waiting; ask again within a lease", body = ClaimAnswer),
        (status = 409, description = "With queue=false: not granted in time", body = Problem,
            content_type = "application/problem+json"),
        (status = 410, description = "The claim is gone or revoked", body = Problem,
            content_type = "application/problem+json"),
        (status = 413, description = "The body is above 16 KiB", body = Problem,
            content_type = "application/problem+json"),
    )
)]
pub async fn claim(
    State(api): State<Arc<ClaimApi>>,
    path: RawPath<ClaimPath>,
    request: axum::extract::Request,
) -> Result<(StatusCode, Json<ClaimAnswer>), Problem> {
    let arrived = host::now();
    let (head, body) = request.into_parts();
    let (name, id) = input::claim_path(path)?;
    let (caller, proof) = api.authenticator.caller_in(&name.namespace, &head).await?;
    let query: ClaimQuery = input::query(&head.uri)?;
    let asked = input::claim_request(body).await?;
    let intent = if asked.fencing_token.is_some() { LockAccess::Renew } else { LockAccess::Join };
    if intent == LockAccess::Join {
        assign_connection(&head, &caller.namespace)?;
    }
    let (ticket, token) = (caller.ticket(&id), asked.fencing_token);
    let claim_name = api.grants.name(&name, query.tag.as_deref(), &ticket);
    let note_refusal = |problem: &Problem| api.grants.refused(&claim_name, token, problem);
    let target = api.locks.target(&name, query.tag.as_deref(), &caller, intent).await;
    let target = target.inspect_err(note_refusal)?;
    api.locks.check_not_inherited(&target, &ticket).await.inspect_err(note_refusal)?;
    let agent = head.headers.get(http::header::USER_AGENT);
    let is_dlock = agent.is_some_and(|agent| agent == crate::api::wire::USER_AGENT);
    let claiming = ClaimCall {
        api: &api,
        caller: &caller,
        target,
        ticket,
        name: &claim_name,
        arrived,
        is_dlock,
    };
    let status = match token {
        Some(token) => {
            claiming.renew(token, asked.ready.unwrap_or(true)).await.map(ClaimStatus::Held)
        }
        None => {
            claiming.check_proof(proof, &head.headers).await?;
            claiming.join(asked, &query).await
        }
    };
    match status.inspect_err(note_refusal)? {
        ClaimStatus::Held(grant) => Ok((StatusCode::OK, Json(ClaimAnswer::Held(grant.into())))),
        ClaimStatus::Waiting(queue) => {
            Ok((StatusCode::ACCEPTED, Json(ClaimAnswer::Waiting(queue.into()))))
        }
        ClaimStatus::Busy(queue) => Err(Error::NotAcquired(Box::new(queue)).into()),
    }
}

/// Release, or leave the queue
///
/// It is safe to repeat.
#[utoipa::path(
    delete,
    path = CLAIM,
    tag = "locks",
    params(ClaimPath, ReleaseQuery),
    responses((status = 204, description = "The claim is gone"))
)]
pub async fn release(
    State(api): State<Arc<ClaimApi>>,
    path: RawPath<ClaimPath>,
    request: axum::extract::Request,
) -> Result<StatusCode, Problem> {
    let (head, _) = request.into_parts();
    let (name, id) = input::claim_path(path)?;
    let (caller, _) = api.authenticator.caller_in(&name.namespace, &head).await?;
    let query: ReleaseQuery = input::query(&head.uri)?;
    let ticket = caller.ticket(&id);
    let targets = api.locks.release_targets(&name, query.tag.as_deref())?;
    let (asked_at, mut has_waited_here) = (api.locks.catalog.host().wall(), false);
    for target in &targets {
        let _turn = api.quotas.turn(&target.lock, CallKind::RenewOrRelease).await;
        target.backend.release(&target.key, &ticket, query.keep_for).await?;
        let counter = api.quotas.counter(&name.namespace, &target.key, &ticket);
        let timeline = counter.release(query.keep_for, host::now());
        timeline.release(target.lock.backend_name(), host::now());
        has_waited_here |= matches!(timeline, Timeline::Waiting { .. });
    }
    let claim_name = api.grants.name(&name, query.tag.as_deref(), &ticket);
    if !api.grants.released(&claim_name, asked_at)
        && !has_waited_here
        && let Some(target) = targets.iter().find(|target| target.takes_claims())
    {
        let pod = caller.pod.as_ref().map(|pod| format!("{}/{}", caller.namespace, pod.name));
        api.grants.left(target, pod.as_deref());
    }
    Ok(StatusCode::NO_CONTENT)
}

/// One PUT of a claim, from a caller that is allowed to use the lock.
struct ClaimCall<'a> {
    api: &'a ClaimApi,
    caller: &'a Caller,
    target: RequestTarget,
    ticket: Ticket,
    name: &'a ClaimName,
    arrived: Instant,
    /// Whether the caller is dlock's own client, which never repeats a join once it has taken a
    /// grant.
    is_dlock: bool,
}

impl ClaimCall<'_> {
    async fn renew(&self, token: Token, ready: bool) -> Result<Grant, Problem> {
        let RequestTarget { lock, backend, key } = &self.target;
        let _turn = self.api.quotas.turn(lock, CallKind::RenewOrRelease).await;
        let called = host::now();
        let grant = backend.renew(key, &self.ticket, token, ready).await;
        let lease = match (&grant, &lock.spec) {
            (Ok(grant), _) => Some(grant.lease),
            // This refusal proves that the caller holds, so it is reported even if another replica
            // made the grant.
            (Err(Error::Revoked(_)), Ok(spec)) => Some(spec.lease()),
            _ => None,
        };
        if let Some(lease) = lease {
            self.api.grants.renewed(self.name, &self.target, token, lease);
        }
        let grant = grant?;
        let counter = self.api.quotas.counter(&self.caller.namespace, key, &self.ticket);
        counter.hold(lock.backend_name(), grant.lease, host::now());
        Ok(counted_from_arrival(grant, called - self.arrived))
    }

    /// Requires a review by the API server before a new claim. A signature alone cannot show that
    /// the token's pod still exists.
    async fn check_proof(&self, proof: AuthProof, headers: &HeaderMap) -> Result<(), Problem> {
        if proof == AuthProof::Signature && !self.is_in_queue().await? {
            self.api.authenticator.await_review(headers).await?;
        }
        Ok(())
    }

    /// Releases and refuses the claim of an injected pod that is shutting down.
    ///
    /// While a `preStop` hook runs, an injected `dlock run` goes on waiting although its pod was
    /// deleted, and must not be granted the lock and start the application. This applies only to
    /// dlock's own client, because other code in the pod may be repeating a join for a claim that
    /// holds.
    async fn check_not_leaving(&self) -> Result<(), Problem> {
        let (catalog, lock) = (&self.api.locks.catalog, &self.target.lock.name.name);
        let pod = self.caller.pod.as_ref().filter(|_| self.is_dlock);
        if pod.is_none_or(|pod| catalog.leaving_pods.read().get(&*pod.uid) != Some(lock)) {
            return Ok(());
        }
        self.target.backend.release(&self.target.key, &self.ticket, None).await?;
        Err(ProblemType::Unavailable
            .because("this pod is shutting down, so it is not given the lock"))
    }

    async fn is_in_queue(&self) -> Result<bool, Problem> {
        let _turn = self.api.quotas.turn(&self.target.lock, CallKind::JoinOrRead).await;
        let record = self.target.backend.inspect(&self.target.key).await?;
        Ok(record.find(&self.ticket.id).is_some_and(|claim| claim.request.ticket == self.ticket))
    }

    async fn join(&self, asked: ClaimRequest, query: &ClaimQuery) -> Result<ClaimStatus, Problem> {
        let (ClaimApi { quotas, locks, .. }, namespace) = (self.api, &self.caller.namespace);
        self.check_not_leaving().await?;
        let request = Arc::new(self.request(asked)?);
        let counter = quotas.counter(namespace, &self.target.key, &self.ticket);
        let mut open_wait = quotas.open_wait(namespace, query.wait)?;
        let may_exist = match counter.reserve(query.wait + request.lease, host::now()) {
            Ok(was_counted) => was_counted,
            // The limit applies only to new claims, and this one may have joined through another
            // replica.
            Err(_) if self.is_in_queue().await? => true,
            Err(full) => return Err(full.into()),
        };
        let wait = match query.queue {
            Some(false) => Wait::ThenGiveUp(query.wait),
            _ => Wait::ThenStay(query.wait),
        };
        let mut status = self.wait_for_grant(&request, wait).await;
        let mut extension = WaitExtension::default();
        while let Ok(ClaimStatus::Busy(queue)) = &status
            && extension.until(&request, queue, host::now()).is_some()
        {
            if open_wait.is_none() {
                // If the namespace is at its limit on waits, answer at once that the lock is busy.
                let Ok(opened) = quotas.open_wait(namespace, CHECK_INTERVAL) else { break };
                open_wait = opened;
            }
            status = self.try_again(&request).await;
        }
        match &status {
            Ok(ClaimStatus::Held(grant)) => {
                counter.hold(self.target.lock.backend_name(), grant.lease, host::now());
                self.report_grant(&request, grant);
            }
            Ok(ClaimStatus::Waiting(_)) | Err(Error::Unreachable(_)) => {
                counter.keep(request.lease, host::now());
            }
            // Refusing this request does not end a claim that an earlier one made.
            Err(_) if may_exist => counter.keep(request.lease, host::now()),
            Ok(ClaimStatus::Busy(_)) | Err(_) => counter.clear(),
        }
        if open_wait.is_some()
            && let Err(refusal) = locks.readmit(&self.target, self.caller)
        {
            // The lock was deleted, or closed to this caller, during the wait. Release only a claim
            // that still waits, because an earlier answer may have told a holder to start work.
            if matches!(status, Ok(ClaimStatus::Waiting(_))) {
                self.target.backend.release(&self.target.key, &self.ticket, None).await?;
            }
            return Err(refusal);
        }
        self.check_not_leaving().await?;
        match status? {
            ClaimStatus::Waiting(_) if matches!(wait, Wait::ThenGiveUp(_)) => {
                let why = "this replica is shutting down; the claim keeps its place, so ask again";
                Err(ProblemType::Unavailable.because(why))
            }
            status => Ok(status),
        }
    }

    fn report_grant(&self, request: &Request, grant: &Grant) {
        let since = Moment::At(self.api.locks.catalog.host().wall());
        let row = Row::new(grant.token, &request.holder, since).in_pod(request.detail(detail::POD));
        let row = Row { shared: request.mode == ClaimMode::Shared, slot: grant.slot, ..row };
        self.api.grants.granted(self.name, &self.target, row, grant.lease);
    }

    /// Makes the claim, and waits for its grant. If this replica shuts down meanwhile, it renews
    /// the claim and answers at once, so that the caller has a whole lease in which to reach
    /// another replica.
    async fn wait_for_grant(
        &self,
        request: &Arc<Request>,
        wait: Wait,
    ) -> Result<ClaimStatus, Error> {
        if wait.duration().is_zero() {
            return self.ask(request, wait).await;
        }
        match self.api.closing.run_until_cancelled(self.ask(request, wait)).await {
            Some(status) => status,
            None => self.ask(request, Wait::ThenStay(Duration::ZERO)).await,
        }
    }

    /// Makes one more try in an extended wait. The claim is out of the queue between tries, so that
    /// a caller who hangs up does not become the next dead holder.
    async fn try_again(&self, request: &Arc<Request>) -> Result<ClaimStatus, Error> {
        match self.api.closing.run_until_cancelled(tokio::time::sleep(CHECK_INTERVAL)).await {
            Some(()) => self.ask(request, Wait::ThenGiveUp(Duration::ZERO)).await,
            None => Err(Error::Unreachable("this replica is shutting down; ask again".into())),
        }
    }

    async fn ask(&self, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus, Error> {
        // A call that waits takes no permit, because it would hold it for the whole wait. The limit
        // on waits bounds those calls instead.
        let _turn = match wait.duration().is_zero() {
            true => Some(self.api.quotas.turn(&self.target.lock, CallKind::JoinOrRead).await),
            false => None,
        };
        let delay = host::now() - self.arrived;
        Ok(match self.target.backend.claim(&self.target.key, request, wait).await? {
            ClaimStatus::Held(grant) => ClaimStatus::Held(counted_from_arrival(grant, delay)),
            status => status,
        })
    }

    fn request(&self, asked: ClaimRequest) -> Result<Request, Problem> {
        let (caller, lock) = (self.caller, &self.target.lock);
        let spec = lock.spec.as_ref().map_err(Clone::clone)?;
        let mut details = BTreeMap::from([
            (detail::CLUSTER.into(), self.api.locks.catalog.cluster().name.as_str().into()),
            (detail::LOCK_UID.into(), lock.uid.as_str().into()),
        ]);
        if let Some(pod) = &caller.pod {
            details
                .insert(detail::POD.into(), [&*caller.namespace, "/", &*pod.name].concat().into());
            details.insert(detail::POD_UID.into(), pod.uid.as_str().into());
        }
        let own_name = caller.pod.as_ref().map_or(&caller.account, |pod| &pod.name);
        Ok(Request {
            ticket: self.ticket.clone(),
            holder: asked.holder.as_ref().unwrap_or(own_name).into(),
            mode: asked.mode.map(Into::into).unwrap_or_default(),
            permits: spec.permits,
            priority: asked.priority.unwrap_or(0),
            lease: spec.lease(),
            heartbeat: None,
            hold_for: None,
            preempt_after: spec.preempt_after.map(Into::into),
            ready: asked.ready.unwrap_or(true),
            details,
        })
    }
}

/// Makes a grant's validity count from the request's arrival. The backend counts it from its own
/// call, which began `delay` later. A short delay is not added, so that a prompt answer is valid
/// for exactly a lease.
fn counted_from_arrival(grant: Grant, delay: Duration) -> Grant {
    if delay > grant.lease / 10 {
        Grant { valid_for: grant.valid_for + delay, ..grant }
    } else {
        grant
    }
}
