//! Which request goes where, and how problems are sent.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, StatusCode};
use prometheus::IntCounterVec;

use super::claim_api::ClaimApi;
use super::paths::{CLAIM, LOCK};
use super::{claims, listener, openapi, state};
use crate::api::problem::{Problem, ProblemType};
use crate::metrics;

pub const PROBLEM_JSON: &str = "application/problem+json";

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Requests to the claim API, by method and HTTP status.";
    metrics::counter("dlock_api_requests_total", help, &["method", "code"])
});

pub fn router(api: Arc<ClaimApi>, extra: Router) -> Router {
    let claim = async |api, path, request| counted("PUT", claims::claim(api, path, request).await);
    let release =
        async |api, path, request| counted("DELETE", claims::release(api, path, request).await);
    let read = async |api, path, request| counted("GET", state::read(api, path, request).await);
    let document = ([(CONTENT_TYPE, "application/json")], Bytes::from(openapi()));
    Router::new()
        .route(CLAIM, put(claim).delete(release))
        .route(LOCK, get(read))
        .route("/openapi.json", get(document))
        .with_state(api)
        .merge(extra.layer(from_fn(listener::count_body)))
        .fallback(async || {
            ProblemType::NotFound.because("there is no such route; /openapi.json lists them")
        })
        .method_not_allowed_fallback(async |method: Method| {
            let why =
                format!("this route does not take {method}; the Allow header says what it does");
            ProblemType::MethodNotAllowed.because(why)
        })
        .layer(from_fn(listener::count_request))
}

fn counted(method: &str, answer: impl IntoResponse) -> Response {
    let response = answer.into_response();
    REQUESTS.with_label_values(&[method, response.status().as_str()]).inc();
    response
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        let mut response = (status, axum::Json(&self)).into_response();
        let mut set =
            |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        set(CONTENT_TYPE, PROBLEM_JSON);
        match self.kind {
            ProblemType::Unauthenticated => set(WWW_AUTHENTICATE, "Bearer"),
            ProblemType::Full | ProblemType::Unavailable => set(RETRY_AFTER, "1"),
            _ => None,
        };
        response
    }
}
