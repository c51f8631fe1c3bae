//! A claim together with the means to reach it, and its release.

use std::sync::Arc;
use std::time::Duration;

use super::inner::ClientInner;
use crate::lock::{Error, Key, Request, Result};

/// A claim, with the client and key that are needed to renew or release it.
#[derive(Clone)]
pub(super) struct ClaimTarget {
    pub shared: Arc<ClientInner>,
    pub key: Key,
    pub request: Arc<Request>,
}

impl ClaimTarget {
    /// Tries to release the claim for up to a lease, after which it has expired anyway.
    pub(super) async fn release(&self, keep_for: Option<Duration>, lease: Duration) -> Result<()> {
        let ClientInner { claims, host, .. } = &*self.shared;
        let mut sent = host.now();
        let (end, mut answer_timeout) = (sent + lease, lease / 4);
        loop {
            let releasing = claims.release(&self.key, &self.request.ticket, keep_for);
            let error = match host.before(end.min(sent + answer_timeout), releasing).await {
                Some(Err(error @ Error::Unreachable(_))) => error,
                Some(result) => return result,
                None => {
                    answer_timeout *= 2;
                    Error::Unreachable("the release got no answer".into())
                }
            };
            if host.now() >= end {
                return Err(error);
            }
            host.sleep(lease / 60).await;
            sent = host.now();
        }
    }
}
