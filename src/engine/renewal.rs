//! The loop that renews a grant, for both guards and heartbeats.

use std::future::Future;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;

use crate::host::Host;
use crate::lock::{Deadline, Error, Grant, Instant, Result};

/// Tokio's timers stop while the machine is suspended, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Why a grant could not be renewed, and by when its work must have stopped.
pub struct Loss {
    /// The cause.
    pub error: Error,
    /// The final deadline for the work.
    pub deadline: Deadline,
}

/// Renews `grant`, whose request was sent at `sent`, until that is refused or comes too late.
///
/// Each new deadline goes to `renewed`. `renew_now` asks for a renewal ahead of time.
pub async fn keep<Try: Future<Output = Result<Grant>>>(
    host: &dyn Host,
    (sent, grant): (Instant, Grant),
    renew_now: &Notify,
    renew: impl Fn() -> Try,
    renewed: impl Fn(Deadline),
) -> Loss {
    let (mut deadline, mut lease) = (Deadline::new(sent, &grant), grant.lease);
    let mut next_try = deadline.renew_at;
    let mut last_error = None;
    // A slow try is not given up when the next one starts: either may be the one that answers.
    let mut tries = FuturesUnordered::new();
    loop {
        let now = host.now();
        if now >= deadline.warn_at {
            let cause =
                last_error.map_or_else(|| "no answer came".to_owned(), |e: Error| e.to_string());
            return Loss {
                error: Error::Lost(format!("it was not renewed in time: {cause}")),
                deadline,
            };
        }
        if now >= next_try {
            let answer = renew();
            tries.push(async move { (now, answer.await) });
            next_try = now + lease / 5;
        }
        let alarm = next_try.min(deadline.warn_at).min(now + LONGEST_SLEEP);
        let (sent, answer) = tokio::select! {
            biased;
            Some(done) = tries.next() => done,
            () = renew_now.notified(), if tries.is_empty() => {
                next_try = now;
                continue;
            }
            () = host.sleep_until(alarm) => continue,
        };
        let now = host.now();
        match answer {
            // The lock counts as lost from `warn_at` on, even if a late renewal succeeds.
            Ok(_) if now >= deadline.warn_at => {}
            // A failover can lose the write that gave the claim its slot, and another may replace it.
            Ok(answer) if answer.slot != grant.slot => {
                let error = Error::Lost("the backend lost its slot".into());
                return Loss { error, deadline: deadline.cut_short(now) };
            }
            Ok(grant) => {
                tries.clear();
                (deadline, lease, last_error) = (Deadline::new(sent, &grant), grant.lease, None);
                next_try = deadline.renew_at;
                renewed(deadline);
            }
            Err(error @ Error::Revoked(_)) => return Loss { error, deadline },
            Err(error @ (Error::Lost(_) | Error::NotOwner)) => {
                return Loss { error, deadline: deadline.cut_short(now) };
            }
            Err(error) => {
                tracing::debug!(%error, "a renewal failed");
                next_try = next_try.min(now + lease / 60);
                last_error = Some(error);
            }
        }
    }
}
