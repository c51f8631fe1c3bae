//! Limits on open connections: of each namespace, of all together, and of anonymous callers.
//!
//! A connection is anonymous until it shows a valid token, and then counts towards that token's
//! namespace if there is room. At the limit on anonymous connections, an old one is closed to make
//! room, and authenticated ones never are. Refusing new connections instead would let a flood lock
//! out the tenants, because their connections begin as anonymous too.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::quota::full;
use crate::by_address::ByAddress;
use crate::lock::{Error, Result};
use crate::metrics;

/// At the limit, an address with more anonymous connections than this is treated as a flood, and
/// they may be closed at once.
const USUAL_PER_ADDRESS: usize = 2;
/// How long a connection from any other address has to show its token before it may be closed.
const TIME_TO_SHOW_TOKEN: Duration = Duration::from_secs(1);

static OPEN: LazyLock<[IntGauge; 2]> = LazyLock::new(|| {
    let help = "Connections to the claim API and the webhook, as their limits count them.";
    let open = metrics::gauge("dlock_api_connections", help, &["caller"]);
    ["anonymous", "authenticated"].map(|caller| open.with_label_values(&[caller]))
});

static EVICTIONS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Connections that were closed at the limit of --max-anonymous-connections.";
    metrics::counter("dlock_api_evictions_total", help, &[]).with_label_values::<&str>(&[])
});

pub struct ConnectionLimits {
    pub anonymous: usize,
    pub per_namespace: usize,
    /// The limit for all namespaces together.
    pub authenticated: usize,
}

pub struct Connections {
    limits: ConnectionLimits,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    anonymous: ByAddress<Evictable>,
    authenticated: usize,
    by_namespace: HashMap<CompactString, usize>,
}

struct Evictable {
    since: Instant,
    evicted: CancellationToken,
}

/// Counts as `weight` connections until it is dropped.
pub struct Permit {
    connections: Arc<Connections>,
    id: u64,
    address: IpAddr,
    weight: usize,
    namespace: OnceLock<CompactString>,
    /// Cancelled when the permit's connection must close.
    pub evicted: CancellationToken,
}

impl Connections {
    pub fn new(limits: ConnectionLimits) -> Arc<Self> {
        Arc::new(Self { limits, counts: Mutex::default() })
    }

    /// Counts a new connection, as anonymous.
    pub fn open(self: &Arc<Self>, address: IpAddr) -> Permit {
        self.permit(address, 1, CancellationToken::new())
    }

    /// Whether to leave new connections in the kernel's queue for now. When another replica stops,
    /// its clients all arrive at once, and must not evict each other before they can show their
    /// tokens.
    pub fn is_crowded(&self, now: Instant) -> bool {
        let counts = self.counts.lock();
        counts.anonymous.weight() >= self.limits.anonymous
            && counts.anonymous.busiest().is_some_and(|(_, source)| {
                let mut permits = source.connections();
                source.weight <= USUAL_PER_ADDRESS
                    && permits.all(|permit| now < permit.since + TIME_TO_SHOW_TOKEN)
            })
    }

    fn permit(
        self: &Arc<Self>,
        address: IpAddr,
        weight: usize,
        evicted: CancellationToken,
    ) -> Permit {
        let mut counts = self.counts.lock();
        while counts.anonymous.weight() + weight > self.limits.anonymous
            && let Some(oldest) = counts.anonymous.evict()
        {
            oldest.evicted.cancel();
            EVICTIONS.inc();
        }
        let evictable = |_| Evictable { since: Instant::now(), evicted: evicted.clone() };
        let id = counts.anonymous.insert(address, weight, evictable);
        counts.publish();
        let namespace = OnceLock::new();
        Permit { connections: self.clone(), id, address, weight, namespace, evicted }
    }
}

impl Counts {
    fn publish(&self) {
        for (gauge, count) in OPEN.iter().zip([self.anonymous.weight(), self.authenticated]) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }
}

impl Permit {
    /// Returns a further permit for something on this connection that takes as much memory as
    /// `weight` connections. That permit also begins as anonymous, and evicting it closes the
    /// connection.
    pub fn extra(&self, weight: usize) -> Self {
        self.connections.permit(self.address, weight, self.evicted.clone())
    }

    fn is_anonymous(&self) -> bool {
        self.namespace.get().is_none()
    }

    /// Counts this permit towards `namespace`, unless it already has one. If a limit is reached,
    /// this fails and the permit stays anonymous.
    pub fn assign(&self, namespace: &str) -> Result<()> {
        let Connections { limits, counts } = &*self.connections;
        if !self.is_anonymous() {
            return Ok(());
        }
        let mut counts = counts.lock();
        let used = counts.by_namespace.get(namespace).copied().unwrap_or(0);
        if used + self.weight > limits.per_namespace {
            return Err(full(namespace, limits.per_namespace, "connections"));
        }
        if counts.authenticated + self.weight > limits.authenticated {
            return Err(Error::Full(format!(
                "this replica is at the limit of {} connections (--max-connections)",
                limits.authenticated
            )));
        }
        // Another request on the same connection may have assigned the permit meanwhile.
        if self.namespace.set(namespace.into()).is_ok() {
            counts.anonymous.remove(self.address, self.id);
            counts.by_namespace.insert(namespace.into(), used + self.weight);
            counts.authenticated += self.weight;
            counts.publish();
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.connections.counts.lock();
        counts.anonymous.remove(self.address, self.id);
        if let Some(namespace) = self.namespace.take() {
            counts.authenticated -= self.weight;
            let left = counts.by_namespace.remove(&namespace).unwrap_or(0) - self.weight;
            counts.by_namespace.extend((left > 0).then_some((namespace, left)));
        }
        counts.publish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(n: u8) -> IpAddr {
        [192, 0, 2, n].into()
    }

    fn with_room_for(anonymous: usize) -> Arc<Connections> {
        Connections::new(ConnectionLimits { anonymous, per_namespace: 2, authenticated: 3 })
    }

    #[test]
    fn a_crowd_of_clients_waits_its_turn_and_a_flood_does_not_hold_up_the_queue() {
        let (connections, start) = (with_room_for(4), Instant::now());
        let crowd = [1, 2, 3, 4].map(|n| connections.open(address(n)));
        assert!(connections.is_crowded(start));
        assert!(!connections.is_crowded(Instant::now() + TIME_TO_SHOW_TOKEN));
        drop(crowd);
        let _flood = [1, 1, 1, 2].map(|n| connections.open(address(n)));
        assert!(!connections.is_crowded(start));
    }

    #[test]
    fn a_large_body_counts_against_its_own_address_and_nothing_is_left_behind() {
        let connections = with_room_for(8);
        let [quiet, tenant, loud] = [1, 2, 3].map(|n| connections.open(address(n)));
        tenant.assign("a").unwrap();
        let bodies = [loud.extra(4), loud.extra(4)];
        let is_evicted = [&quiet, &tenant, &loud].map(|permit| permit.evicted.is_cancelled());
        assert_eq!(is_evicted, [false, false, true]);
        drop((quiet, tenant, loud, bodies));
        let counts = connections.counts.lock();
        assert_eq!((counts.anonymous.weight(), counts.authenticated), (0, 0));
        assert!(counts.anonymous.busiest().is_none() && counts.by_namespace.is_empty());
    }
}
