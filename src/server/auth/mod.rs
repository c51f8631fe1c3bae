//! Authenticates requests.
//!
//! The API server reviews each token once, and an accepted token is remembered until it expires.
//! While the API server does not answer, a valid signature is enough to keep existing claims alive.

mod budget;
mod keys;
mod review;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use compact_str::{CompactString, format_compact};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use http::request::Parts;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::keys::SigningKeys;
use self::review::{ReviewResult, Reviewer, unauthenticated};
use super::ServerOptions;
use super::listener::assign_connection;
use crate::api::problem::{Problem, ProblemType};
use crate::api::token::{BoundObject, TokenPayload};
use crate::api::wire::AUDIENCE;
use crate::host;
use crate::lock::{Instant, Ticket, printable};

const MAX_TOKEN_BYTES: usize = 8 * 1024;
const MAX_REMEMBERED: usize = 50_000;
/// How long a request with a validly signed token waits for the review, before it goes ahead on the
/// signature alone.
const REVIEW_WAIT: Duration = Duration::from_millis(250);
const SWEEP_EVERY: Duration = Duration::from_secs(60);

/// A ServiceAccount, and the pod that its token was made for.
#[derive(Debug)]
pub struct Caller {
    pub namespace: String,
    pub account: String,
    pub pod: Option<BoundObject>,
    owner: CompactString,
}

impl Caller {
    fn new(payload: &TokenPayload) -> Self {
        let binding = payload.binding.clone();
        // The owner includes a UID, because names repeat over time and in clusters that share a
        // backend.
        let uid = &binding.pod.as_ref().unwrap_or(&binding.account).uid;
        let owner = format_compact!("{}/{uid}", binding.account.name);
        Self {
            namespace: binding.namespace,
            account: binding.account.name,
            pod: binding.pod,
            owner,
        }
    }

    /// The ticket for this caller's claim `id`.
    pub fn ticket(&self, id: &str) -> Ticket {
        Ticket { id: id.into(), owner: self.owner.clone() }
    }
}

/// How a caller's token was verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthProof {
    /// The API server accepted its token.
    Review,
    /// The API server has not answered, but the token carries its signature.
    Signature,
}

pub struct Authenticator {
    reviewer: Reviewer,
    keys: Arc<SigningKeys>,
    /// The checks are keyed by the token's digest, so that no token stays in memory.
    checks: Mutex<HashMap<[u8; 32], Arc<TokenCheck>>>,
}

/// One review of a token, which every request with that token shares.
struct TokenCheck {
    caller: Arc<Caller>,
    started: Instant,
    is_signed: bool,
    /// The result of the review, and until when it may be reused.
    review: Shared<BoxFuture<'static, (ReviewResult, Instant)>>,
}

impl TokenCheck {
    fn is_over(&self, now: Instant) -> bool {
        self.review.peek().is_some_and(|(_, until)| now >= *until)
    }

    fn is_accepted(&self) -> bool {
        matches!(self.review.peek(), Some((ReviewResult::Accepted, _)))
    }

    async fn proof(&self) -> Result<AuthProof, Problem> {
        if self.is_accepted() {
            return Ok(AuthProof::Review);
        }
        if !self.is_signed {
            return self.review.clone().await.0.into_result().map(|()| AuthProof::Review);
        }
        let time_limit = self.started + REVIEW_WAIT - host::now();
        match tokio::time::timeout(time_limit, self.review.clone()).await {
            Err(_) | Ok((ReviewResult::NoAnswer(_), _)) => Ok(AuthProof::Signature),
            Ok((review_result, _)) => review_result.into_result().map(|()| AuthProof::Review),
        }
    }
}

impl Authenticator {
    pub async fn start(
        options: &ServerOptions,
        client: kube::Client,
        upkeep: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let keys = SigningKeys::start(client.clone(), upkeep).await;
        let reviewer = Reviewer::new(client, options.max_token_reviews_per_namespace);
        let this = Arc::new(Self { reviewer, keys, checks: Mutex::default() });
        let swept = this.clone();
        upkeep.spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
                let now = host::now();
                swept.checks.lock().retain(|_, check| !check.is_over(now));
                swept.reviewer.budgets.sweep(now);
            }
        });
        this
    }

    /// Authenticates a request for a lock in `namespace`. From then on the request's connection
    /// counts towards the limit of the caller's namespace, if there is room.
    pub async fn caller_in(
        &self,
        namespace: &str,
        head: &Parts,
    ) -> Result<(Arc<Caller>, AuthProof), Problem> {
        let check = self.check(bearer_token(&head.headers)?)?;
        // Assign the connection before the review if the signature is valid. While it is anonymous,
        // it could be closed to make room for others.
        if check.is_signed {
            let _ = assign_connection(head, &check.caller.namespace);
        }
        let proof = check.proof().await?;
        let _ = assign_connection(head, &check.caller.namespace);
        if check.caller.namespace != namespace {
            let (own, other) = (&check.caller.namespace, printable(namespace));
            let why = format!("the token is from namespace {own}, and the lock is in {other}");
            return Err(ProblemType::Forbidden.because(why));
        }
        Ok((check.caller.clone(), proof))
    }

    /// Fails unless the API server itself accepts the request's token.
    pub async fn await_review(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let review = self.check(bearer_token(headers)?)?.review.clone();
        review.await.0.into_result()
    }

    fn check(&self, token: &str) -> Result<Arc<TokenCheck>, Problem> {
        let name = digest(&SHA256, token.as_bytes()).as_ref().try_into().expect("32 bytes");
        let now = host::now();
        let status = |checks: &HashMap<[u8; 32], Arc<TokenCheck>>| {
            checks.get(&name).filter(|check| !check.is_over(now)).cloned()
        };
        if let Some(check) = status(&self.checks.lock()) {
            return Ok(check);
        }
        let payload = read_payload(token)?;
        let is_signed = self.keys.vouch_for(token, &payload);
        let mut checks = self.checks.lock();
        if let Some(check) = status(&checks) {
            return Ok(check);
        }
        let caller = Arc::new(Caller::new(&payload));
        let review = self.reviewer.review(token, payload, is_signed)?.boxed().shared();
        // The review runs in a task, so that it finishes even if every request that waits for it
        // gives up.
        tokio::spawn(review.clone());
        let check = Arc::new(TokenCheck { caller, started: now, is_signed, review });
        if checks.len() >= MAX_REMEMBERED {
            make_room(&mut checks, now);
        }
        checks.insert(name, check.clone());
        Ok(check)
    }
}

/// Shrinks the cache. Tokens that were not accepted go first, so that a flood of them cannot push
/// out good ones.
fn make_room(checks: &mut HashMap<[u8; 32], Arc<TokenCheck>>, now: Instant) {
    checks.retain(|_, check| check.is_accepted() && !check.is_over(now));
    let excess = checks.len().saturating_sub(MAX_REMEMBERED * 9 / 10);
    checks.extract_if(|_, _| true).take(excess).for_each(drop);
}

fn bearer_token(headers: &HeaderMap) -> Result<&str, Problem> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match header.and_then(|header| header.split_once(' ')) {
        Some((_, token)) if token.len() > MAX_TOKEN_BYTES => {
            Err(unauthenticated(format!("the token is above the limit of {MAX_TOKEN_BYTES} bytes")))
        }
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(unauthenticated(format!(
            "send \"Authorization: Bearer\" and a ServiceAccount token with the audience {AUDIENCE}"
        ))),
    }
}

fn read_payload(token: &str) -> Result<TokenPayload, Problem> {
    let payload = TokenPayload::read(token).filter(has_possible_names);
    payload.filter(|payload| payload.aud.iter().any(|audience| audience == AUDIENCE)).ok_or_else(
        || {
            unauthenticated(format!(
                "this is not a ServiceAccount token with the audience {AUDIENCE}; project one into \
             the pod, or run: kubectl create token default --audience {AUDIENCE}"
            ))
        },
    )
}

/// Whether the token's names are short enough to be real. They are kept in memory before the token
/// is verified, so their size must be bounded.
fn has_possible_names(payload: &TokenPayload) -> bool {
    let binding = &payload.binding;
    let mut objects = binding.pod.iter().chain([&binding.account]);
    binding.namespace.len() <= 63
        && objects.all(|object| object.name.len() <= 253 && object.uid.len() <= 128)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use serde_json::json;

    use super::*;

    fn unsigned_token(account: &str) -> String {
        let payload = json!({
            "iss": "here", "aud": ["dlock"], "nbf": 1000, "exp": 2000,
            "kubernetes.io": {"namespace": "a", "serviceaccount": {"name": account, "uid": "c"}},
        });
        format!("e30.{}.", URL_SAFE_NO_PAD.encode(payload.to_string()))
    }

    #[tokio::test]
    async fn tokens_that_nobody_signed_take_little_memory() {
        crate::store::install_crypto();
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap());
        let client = kube::Config::new(url.parse().unwrap()).try_into().unwrap();
        let (reviewer, keys) = (Reviewer::new(client, std::num::NonZeroUsize::MIN), Arc::default());
        let authenticator = Authenticator { reviewer, keys, checks: Mutex::default() };
        let refusal =
            |account: &str| Some(authenticator.check(&unsigned_token(account)).err()?.kind);

        assert_eq!(refusal(&"x".repeat(254)), Some(ProblemType::Unauthenticated));
        for n in 0..review::MAX_UNSIGNED_PENDING {
            assert_eq!(refusal(&format!("{n:0253}")), None);
        }
        assert_eq!(refusal("one-more"), Some(ProblemType::Unavailable));
        assert_eq!(authenticator.checks.lock().len(), review::MAX_UNSIGNED_PENDING);
    }
}
