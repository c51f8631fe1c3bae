//! Asking the API server about a token.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::sync::Semaphore;

use super::budget::ReviewBudgets;
use crate::api::problem::{Problem, ProblemType};
use crate::api::token::TokenPayload;
use crate::api::wire::AUDIENCE;
use crate::lock::{Instant, with_causes};
use crate::server::clock::wall_clock;
use crate::{host, metrics};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a rejection or a failed review is reused, so that a caller's retries do not each cost a
/// review.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// How many tokens with no known signature may await review. Anybody can send such tokens, and each
/// stays in memory until its review ends.
pub const MAX_UNSIGNED_PENDING: usize = 1024;
/// Limits the rate of rejected tokens with no known signature. Each rejection moves
/// `rejections_end` on by this much. While that is over `REJECTIONS_AHEAD` in the future, such
/// tokens are not reviewed.
const TIME_PER_REJECTION: Duration = Duration::from_millis(100);
const REJECTIONS_AHEAD: Duration = Duration::from_secs(10);

static REVIEWS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Tokens that the claim API asked the API server about, by its verdict.";
    metrics::counter("dlock_api_token_reviews_total", help, &["verdict"])
});

#[derive(Clone, Debug)]
pub enum ReviewResult {
    Accepted,
    Rejected(Arc<str>),
    NoAnswer(Arc<str>),
}

impl ReviewResult {
    pub fn into_result(self) -> Result<(), Problem> {
        match self {
            Self::Accepted => Ok(()),
            Self::Rejected(why) => {
                Err(unauthenticated(format!("the API server rejects the token: {why}")))
            }
            Self::NoAnswer(why) => Err(ProblemType::Unavailable
                .because(format!("the API server cannot check the token now: {why}"))),
        }
    }
}

pub struct Reviewer {
    reviews: Api<TokenReview>,
    pub budgets: ReviewBudgets,
    signed_permits: Arc<Semaphore>,
    /// Tokens with no known signature have their own queue, so that forged ones do not delay those
    /// that are signed.
    unsigned_permits: Arc<Semaphore>,
    unsigned_slots: Arc<Semaphore>,
    /// When the rejections so far would have ended, at the allowed rate.
    rejections_end: Arc<Mutex<Instant>>,
}

impl Reviewer {
    pub fn new(client: kube::Client, per_namespace: NonZeroUsize) -> Self {
        Self {
            reviews: Api::all(client),
            budgets: ReviewBudgets::new(per_namespace),
            signed_permits: Arc::new(Semaphore::new(32)),
            unsigned_permits: Arc::new(Semaphore::new(8)),
            unsigned_slots: Arc::new(Semaphore::new(MAX_UNSIGNED_PENDING)),
            rejections_end: Arc::default(),
        }
    }

    /// Returns a future that reviews the token, and gives the result and until when it may be
    /// reused.
    pub fn review(
        &self,
        token: &str,
        payload: TokenPayload,
        is_signed: bool,
    ) -> Result<impl Future<Output = (ReviewResult, Instant)> + use<>, Problem> {
        let place = (!is_signed).then(|| self.unsigned_slots.clone().try_acquire_owned());
        let place = place.transpose().map_err(|_| {
            let why = format!("{MAX_UNSIGNED_PENDING} tokens with no known signature await review");
            ProblemType::Unavailable.because(why)
        })?;
        // Without a signature, the namespace in a token could be anybody's.
        let budget = is_signed.then(|| self.budgets.spend(&payload.binding.namespace, host::now()));
        let (reviews, rejections_end) = (self.reviews.clone(), self.rejections_end.clone());
        let permits = if is_signed { &self.signed_permits } else { &self.unsigned_permits }.clone();
        let spec = TokenReviewSpec {
            audiences: Some(vec![AUDIENCE.into()]),
            token: token.to_owned().into(),
        };
        Ok(async move {
            let _slot = place;
            let budget = match budget.transpose() {
                Ok(budget) => budget,
                // This counts as no answer, so that the signature still serves to renew and release.
                Err(why) => {
                    return (ReviewResult::NoAnswer(why.into()), host::now() + ASK_AGAIN_AFTER);
                }
            };
            let ask = async {
                let _turn = match &budget {
                    Some(budget) => Some(budget.permits.acquire().await),
                    None => None,
                };
                let _permit = permits.acquire().await;
                if !is_signed && *rejections_end.lock() > host::now() + REJECTIONS_AHEAD {
                    return None;
                }
                let review = TokenReview { spec, ..Default::default() };
                Some(reviews.create(&PostParams::default(), &review).await)
            };
            let Some(answer) = tokio::time::timeout(TIMEOUT, ask).await.transpose() else {
                let why =
                    "the limit of 10 rejected tokens a second with no known signature is reached";
                return (ReviewResult::NoAnswer(why.into()), host::now() + ASK_AGAIN_AFTER);
            };
            let review_result = match answer {
                Ok(Ok(review)) => judge(review.status.unwrap_or_default(), &payload),
                Ok(Err(kube::Error::Api(status))) => ReviewResult::NoAnswer(status.message.into()),
                Ok(Err(error)) => ReviewResult::NoAnswer(with_causes(&error).into()),
                Err(_) => {
                    ReviewResult::NoAnswer(format!("no answer came within {TIMEOUT:?}").into())
                }
            };
            if !is_signed && matches!(review_result, ReviewResult::Rejected(_)) {
                let mut end = rejections_end.lock();
                *end = host::now().max(*end) + TIME_PER_REJECTION;
            }
            if let (Some(budget), ReviewResult::NoAnswer(_)) = (&budget, &review_result) {
                budget.refund();
            }
            let (label, stands_for) = match review_result {
                ReviewResult::Accepted => ("accepted", time_left(&payload, wall_clock())),
                ReviewResult::Rejected(_) => ("rejected", Duration::ZERO),
                ReviewResult::NoAnswer(_) => ("none", Duration::ZERO),
            };
            REVIEWS.with_label_values(&[label]).inc();
            (review_result, host::now() + stands_for.max(ASK_AGAIN_AFTER))
        })
    }
}

fn judge(status: TokenReviewStatus, payload: &TokenPayload) -> ReviewResult {
    let user = status.user.and_then(|user| user.username);
    // An authenticator that ignores audiences returns none, so ours must be listed explicitly.
    let is_for_us = status.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    let binding = &payload.binding;
    let claimed = format!("system:serviceaccount:{}:{}", binding.namespace, binding.account.name);
    if status.authenticated == Some(true) && is_for_us && user == Some(claimed) {
        return ReviewResult::Accepted;
    }
    ReviewResult::Rejected(status.error.as_deref().unwrap_or("it is not a ServiceAccount's").into())
}

/// How long the token stays valid. However far behind this machine's clock is, that is never more
/// than the lifetime that it was issued with.
fn time_left(payload: &TokenPayload, now: u64) -> Duration {
    Duration::from_secs(payload.exp.saturating_sub(now.max(payload.nbf)))
}

pub(super) fn unauthenticated(why: impl Into<String>) -> Problem {
    ProblemType::Unauthenticated.because(why)
}
