//! The one case in which a bounded wait goes past its limit.
//!
//! A dead holder is removed, and a pause is ended, only by a process that has watched it for the
//! whole lease or pause. If every caller left on time, callers with short limits would never get
//! the lock.

use std::time::Duration;

use crate::lock::{ClaimMode, HolderInfo, Instant, QueueStatus, Request};

/// How often an extended wait checks whether its reason still holds.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(300);
/// Time for the grant to be made and to arrive, after the lease or pause is over.
const MARGIN: Duration = Duration::from_secs(1);

/// How far one wait has been extended. A dead holder and a pause can each extend it only once.
#[derive(Debug, Default)]
pub struct WaitExtension {
    for_dead_holder: Option<Instant>,
    for_pause: Option<Instant>,
}

impl WaitExtension {
    /// Until when a claim should go on waiting after its limit has passed. `None` if it must give
    /// up.
    pub fn until(
        &mut self,
        request: &Request,
        queue: &QueueStatus,
        now: Instant,
    ) -> Option<Instant> {
        if queue.worth_watching.is_none() && !has_room(request, &queue.holders) {
            return None;
        }
        let end = |left: Duration| now + left + MARGIN;
        self.for_dead_holder = self.for_dead_holder.or(queue.worth_watching.map(end));
        self.for_pause = self.for_pause.or(queue.paused_for.map(end));
        self.for_dead_holder.max(self.for_pause).filter(|until| now < *until)
    }
}

/// Whether the claim could hold beside these holders.
fn has_room(request: &Request, holders: &[HolderInfo]) -> bool {
    let is_unlimited = request.mode == ClaimMode::Shared && request.permits == 1;
    holders.iter().all(|holder| holder.mode == request.mode)
        && (is_unlimited || holders.len() < request.permits as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::WallTime;

    const LEASE: Duration = Duration::from_secs(15);

    fn at(seconds: u64) -> Instant {
        Instant(Duration::from_secs(seconds))
    }

    fn held() -> QueueStatus {
        let holder = HolderInfo {
            name: "other".into(),
            token: 7,
            slot: None,
            mode: ClaimMode::Exclusive,
            since: WallTime(0),
            cluster: None,
            kept_until: None,
        };
        let holders = vec![holder];
        QueueStatus { position: 1, holders, lease: LEASE, paused_for: None, worth_watching: None }
    }

    #[test]
    fn a_holder_that_looks_dead_is_watched_for_one_lease_and_only_while_it_does() {
        let (request, mut extension) = (Request::new("id", "me", LEASE), WaitExtension::default());
        let dead = QueueStatus { worth_watching: Some(LEASE), ..held() };
        assert_eq!(extension.until(&request, &dead, at(0)), Some(at(16)));
        assert_eq!(extension.until(&request, &dead, at(10)), Some(at(16)));
        assert_eq!(extension.until(&request, &held(), at(11)), None);
        assert_eq!(extension.until(&request, &dead, at(16)), None);
    }

    #[test]
    fn a_pause_counts_only_if_no_live_holder_is_in_the_way() {
        let (request, mut extension) = (Request::new("id", "me", LEASE), WaitExtension::default());
        let paused = QueueStatus { paused_for: Some(LEASE), ..held() };
        assert_eq!(extension.until(&request, &paused, at(0)), None);
        let semaphore = Request { permits: 2, ..request };
        assert_eq!(extension.until(&semaphore, &paused, at(0)), Some(at(16)));
        // The pause is over, and the grant is on its way.
        assert_eq!(extension.until(&semaphore, &held(), at(15)), Some(at(16)));
    }
}
