//! A tenant that fills its limits on the claim API, and callers with no token who flood that API
//! and the metrics port.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use clap::{Args, FromArgMatches};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::support::{Dialer, HttpsConnection, Replica, eventually};

/// How many connections take claims, and then renew some of them over and over.
const CLAIMERS: usize = 128;
const RENEWED_BY_EACH: usize = 8;
const WAITERS_PER_KEY: usize = 16;
/// How many connections of the flood finish their requests. The others never do.
const FLOOD_ASKERS: usize = 32;
/// How many connections flood the metrics port, which is several times its limit.
const METRICS_FLOOD: usize = 256;
const FLOOD_PAUSE: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy)]
pub struct Limits {
    pub locks: usize,
    claims: usize,
    waits: usize,
    connections: usize,
    anonymous: usize,
}

impl Limits {
    pub fn defaults_divided_by(divisor: usize) -> Self {
        let command = dlock::server::ServerOptions::augment_args(clap::Command::new("operator"));
        let matches = command.get_matches_from(["operator"]);
        let server = dlock::server::ServerOptions::from_arg_matches(&matches).unwrap();
        let catalog = dlock::catalog::Limits::DEFAULT;
        Self {
            locks: catalog.locks / divisor,
            claims: server.max_claims_per_namespace.get() / divisor,
            waits: server.max_waits_per_namespace.get() / divisor,
            connections: server.max_connections_per_namespace.get() / divisor,
            anonymous: server.max_anonymous_connections.get() / divisor,
        }
    }

    pub fn flags(&self) -> [String; 5] {
        [
            format!("--max-locks-per-namespace={}", self.locks),
            format!("--max-claims-per-namespace={}", self.claims),
            format!("--max-waits-per-namespace={}", self.waits),
            format!("--max-connections-per-namespace={}", self.connections),
            format!("--max-anonymous-connections={}", self.anonymous),
        ]
    }
}

/// Goes on until it is dropped. It has a thread of its own, so that it does not hold up the
/// client whose times are measured.
pub struct Load(Option<Runtime>);

struct Tenant {
    dialer: Dialer,
    lock_path: String,
    token: String,
    /// The different bodies of the answers that named a limit.
    refusals: Mutex<Vec<String>>,
    queued: AtomicUsize,
}

/// One of the tenant's connections, which it opens again when it must.
struct Caller {
    tenant: Arc<Tenant>,
    connection: Option<HttpsConnection>,
}

impl Load {
    /// The lock that it claims, which needs a long lease.
    pub const LOCK: &str = "busy";

    /// Returns once the operator has refused the tenant at each limit, and the flood has begun.
    pub async fn start(
        replica: &Replica,
        ca: &str,
        namespace: &str,
        token: String,
        limits: Limits,
    ) -> Self {
        dlock::server::raise_open_file_limit();
        let dialer = Dialer::new(replica.address(), ca);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let load = Self(Some(builder.worker_threads(1).enable_all().build().unwrap()));
        let runtime = load.0.as_ref().unwrap();
        let tenant = Arc::new(Tenant {
            dialer: dialer.as_host(2),
            lock_path: format!("/v1/namespaces/{namespace}/locks/{}", Self::LOCK),
            token,
            refusals: Mutex::default(),
            queued: AtomicUsize::new(0),
        });
        let caller = || Caller { tenant: tenant.clone(), connection: None };

        // One claim on each key holds it, and so does not wait.
        let keys = limits.waits / WAITERS_PER_KEY + 1;
        for n in 0..keys * (WAITERS_PER_KEY + 1) {
            runtime.spawn(caller().wait(n, n % keys));
            // A larger burst of new connections from one address would be taken for a flood.
            while n > tenant.queued.load(Ordering::Relaxed) + CLAIMERS.min(limits.anonymous / 2) {
                sleep(FLOOD_PAUSE).await;
            }
        }
        tenant.wait_for_refusal("--max-waits-per-namespace").await;
        for n in 0..CLAIMERS.min((limits.connections - limits.waits) / 2) {
            runtime.spawn(caller().claim_and_renew(n));
        }
        tenant.wait_for_refusal("--max-claims-per-namespace").await;
        for _ in limits.waits..limits.connections {
            runtime.spawn(caller().idle());
        }
        tenant.wait_for_refusal("--max-connections-per-namespace").await;

        let flooding = dialer.as_host(3);
        for _ in 0..limits.anonymous * 2 {
            runtime.spawn(leave_headers_unfinished(flooding.clone()));
        }
        for _ in 0..FLOOD_ASKERS {
            runtime.spawn(ask_without_token(flooding.clone(), format!("GET {}", tenant.lock_path)));
        }
        let metrics = Dialer::new(replica.metrics_address(), ca).as_host(3);
        for _ in 0..METRICS_FLOOD {
            runtime.spawn(leave_scrapes_unfinished(metrics.clone()));
        }
        load
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Tenant {
    async fn wait_for_refusal(&self, flag: &str) {
        let is_seen = async || self.refusals.lock().iter().any(|refusal| refusal.contains(flag));
        eventually(flag, PATIENCE, is_seen).await;
        eprintln!("the tenant has reached {flag}");
    }
}

impl Caller {
    /// The body of a successful answer. After any other it pauses.
    async fn send(&mut self, method: &str, rest: &str, body: &str) -> Option<Value> {
        let Tenant { dialer, lock_path, token, refusals, .. } = &*self.tenant;
        let exchange = async {
            let connection = match &mut self.connection {
                Some(open) => open,
                none => none.insert(dialer.open().await?),
            };
            connection.send(&format!("{method} {lock_path}{rest}"), token, body).await
        };
        match exchange.await {
            Ok((200 | 202, body)) => return serde_json::from_str(&body).ok(),
            Ok((204, _)) => return Some(Value::Null),
            Ok((429, body)) if !refusals.lock().contains(&body) => refusals.lock().push(body),
            Ok(_) => {}
            Err(_) => self.connection = None,
        }
        sleep(RETRY).await;
        None
    }

    async fn wait(mut self, n: usize, key: usize) {
        let claim = format!("/claims/waiter-{n}?tag=queue-{key}");
        let joined = loop {
            if let Some(answer) = self.send("PUT", &claim, "").await {
                break answer;
            }
        };
        self.tenant.queued.fetch_add(1, Ordering::Relaxed);
        // Waits of different lengths do not all end at once.
        let wait = format!("{claim}&wait={}s", 150 + n % 150);
        if joined["state"] == "Waiting" {
            loop {
                self.send("PUT", &wait, "").await;
            }
        }
    }

    /// Takes new claims whenever there is room, and renews some when there is none. It has the others
    /// kept, or on a slow machine they would stop counting before it reaches the limit.
    async fn claim_and_renew(mut self, n: usize) {
        let mut renewals: Vec<(String, String)> = Vec::new();
        for tag in 0.. {
            let claim = format!("/claims/holder?tag={n}-{tag}");
            let grant = loop {
                if let Some(grant) = self.send("PUT", &claim, "").await {
                    break grant;
                }
                for (claim, renewal) in &renewals {
                    self.send("PUT", claim, renewal).await;
                }
            };
            if renewals.len() < RENEWED_BY_EACH {
                renewals.push((claim, json!({"fencingToken": grant["fencingToken"]}).to_string()));
            } else {
                self.send("DELETE", &format!("{claim}&keepFor=1h"), "").await;
            }
        }
    }

    async fn idle(mut self) {
        loop {
            self.send("GET", "", "").await;
            sleep(Duration::from_secs(30)).await;
        }
    }
}

async fn leave_headers_unfinished(dialer: Dialer) {
    let head = format!("GET / HTTP/1.1\r\nx-padding: {}", "x".repeat(16_000));
    loop {
        if let Ok(mut connection) = dialer.open().await
            && connection.write(&head).await.is_ok()
        {
            connection.closed().await;
        }
        sleep(RETRY).await;
    }
}

async fn leave_scrapes_unfinished(dialer: Dialer) {
    let head = format!("GET /metrics HTTP/1.1\r\nx-padding: {}", "x".repeat(8_000));
    loop {
        if let Ok(mut connection) = dialer.tcp().await
            && connection.write_all(head.as_bytes()).await.is_ok()
        {
            let _ = connection.read_to_end(&mut Vec::new()).await;
        }
        sleep(RETRY).await;
    }
}

async fn ask_without_token(dialer: Dialer, request: String) {
    loop {
        if let Ok(mut connection) = dialer.open().await {
            while connection.send(&request, "", "").await.is_ok() {
                sleep(FLOOD_PAUSE).await;
            }
        }
        sleep(FLOOD_PAUSE).await;
    }
}
