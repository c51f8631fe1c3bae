//! What a handover and a renewal cost the server in a short queue and in a long one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dlock::client::Progress;
use dlock::store::DEFAULT_MAX_LEASE;
use dlock::{Client, Guard};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::report::{Better, Report, Row, Samples, Target};
use crate::site::Site;
use crate::support::{Direction, Proxy, Store};

const SHORT: usize = 10;
const LONG: usize = 1000;
/// The SQL servers allow 300 connections, so in the long queue their waiters share clients.
const MOST_SQL_CLIENTS: usize = 250;
/// A long lease keeps the renewals that fall within a handover few.
const LEASE: Duration = DEFAULT_MAX_LEASE;
/// How often each waiter renews its claim.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(LEASE.as_secs() * 3 / 10);
const ROUNDS: usize = 7;
const HANDOVERS: usize = 5;
const SETTLING_TIME: Duration = Duration::from_millis(300);

pub async fn run(report: &mut Report) {
    for store in Store::ALL {
        let (short, long) = (measure(store, SHORT).await, measure(store, LONG).await);
        let measures = ["bytes for a renewal", "bytes for a handover", "ms for a handover"];
        for ((measure, short), long) in measures.into_iter().zip(short).zip(long) {
            let measure = format!("{measure}, with {LONG} waiters");
            let row = Row::new(&measure, crate::label(store), Better::Lower, long);
            let row = row.against(&format!("{SHORT} waiters"), short);
            report.add(row.aiming_at(Target::TimesPeer(1.0 / 1.5)));
        }
    }
}

/// The bytes of a renewal, the bytes of a handover, and the milliseconds of a handover.
async fn measure(store: Store, length: usize) -> [Samples; 3] {
    let site = Site::new(store).await;
    let (proxy, url) = Proxy::for_url(&site.url());
    let bytes = || (proxy.bytes(Direction::ToServer) + proxy.bytes(Direction::ToClient)) as f64;
    let is_sql = matches!(store, Store::Postgres | Store::MySql);
    let mut clients = Vec::new();
    for _ in 0..=if is_sql { length.min(MOST_SQL_CLIENTS) } else { length } {
        clients.push(site.client(site.at(&url).await));
    }
    let mut clients = clients.iter().cycle();
    let mut next_client = || clients.next().unwrap();
    let mut holder = next_client().lock("queue").lease(LEASE).acquire().await.unwrap();
    let mut waiters = VecDeque::new();
    let mut top_up = async |waiters: &mut VecDeque<_>| {
        while waiters.len() < length {
            waiters.push_back(join(next_client()).await);
        }
        sleep(SETTLING_TIME).await;
    };

    top_up(&mut waiters).await;
    let before = bytes();
    sleep(RENEWAL_INTERVAL).await;
    let renewals = bytes() - before;

    let (mut traffic, mut times) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        top_up(&mut waiters).await;
        let (before, began) = (bytes(), Instant::now());
        for _ in 0..HANDOVERS {
            holder.release().await.unwrap();
            holder = waiters.pop_front().unwrap().await.unwrap();
        }
        let took = began.elapsed();
        // The other waiters renew meanwhile, at the rate that was measured above.
        let background = renewals * took.div_duration_f64(RENEWAL_INTERVAL);
        traffic.0.push((bytes() - before - background) / HANDOVERS as f64);
        times.0.push(took.as_secs_f64() * 1000.0 / HANDOVERS as f64);
    }
    waiters.iter().for_each(JoinHandle::abort);
    holder.release().await.unwrap();
    sleep(SETTLING_TIME).await;
    [Samples(vec![renewals / (length + 1) as f64]), traffic, times]
}

/// Returns once the new waiter is in the queue.
async fn join(client: &Client) -> JoinHandle<Guard> {
    let joined = Arc::new(Notify::new());
    let lock = client.lock("queue").lease(LEASE).on_progress({
        let joined = joined.clone();
        move |progress| {
            if let Progress::Waiting(_) = progress {
                joined.notify_one();
            }
        }
    });
    let waiter = tokio::spawn(async { lock.acquire().await.unwrap() });
    joined.notified().await;
    waiter
}
