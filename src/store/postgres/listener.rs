//! Hearing of other processes' writes: by LISTEN where that works, and by polling until it does.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::Executor;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::notice::{self, channel};
use crate::lock::Key;
use crate::store::Change;
use crate::store::sql::{Marker, Pool};

const PROBE_CHANNEL: &str = "dlock_probe";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that has been quiet for this long is asked whether it is alive.
const QUIET: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(300);
const FASTEST_POLL: Duration = Duration::from_millis(20);
/// Polling slows down as keys are added, so that it never reads more than 5,000 a second.
const POLL_PER_KEY: Duration = Duration::from_micros(200);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Listener {
    pool: Arc<Pool>,
    options: Vec<PgConnectOptions>,
    interests: Mutex<HashSet<Key>>,
    hearing: AtomicBool,
    /// There is a new interest, or hearing has stopped.
    may_need_polling: Notify,
}

impl Listener {
    pub fn new(pool: Arc<Pool>, options: Vec<PgConnectOptions>) -> Arc<Self> {
        let (interests, hearing, may_need_polling) = Default::default();
        Arc::new(Self { pool, options, interests, hearing, may_need_polling })
    }

    pub fn set_interest(&self, key: &Key, interested: bool) {
        if !interested {
            self.interests.lock().remove(key);
        } else if self.interests.lock().insert(key.clone()) && !self.is_hearing() {
            self.may_need_polling.notify_one();
        }
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.keep_listening(), self.poll_while_deaf());
    }

    fn is_hearing(&self) -> bool {
        self.hearing.load(Ordering::SeqCst)
    }

    fn touch_all(&self) {
        let keys = self.interests.lock().clone();
        keys.into_iter().for_each(|key| self.pool.primary.report(Change::Touched(key)));
    }

    async fn poll_while_deaf(&self) {
        loop {
            let keys = u32::try_from(self.interests.lock().len()).unwrap_or(u32::MAX);
            if keys == 0 || self.is_hearing() {
                self.may_need_polling.notified().await;
            } else {
                sleep(FASTEST_POLL + POLL_PER_KEY * keys).await;
                self.touch_all();
            }
        }
    }

    async fn keep_listening(&self) {
        let mut sightings = self.pool.primary.sighting.subscribe();
        let mut retry = FIRST_RETRY;
        loop {
            let sighting = sightings.borrow_and_update().clone();
            let listen_then_rest = async {
                let Some(sighting) = sighting else { return std::future::pending().await };
                let Err(error) = self.listen(sighting.host, &sighting.marker).await;
                tracing::debug!(%error, "not hearing notifications; polling instead");
                retry = if self.go_deaf() { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
                sleep(retry).await;
            };
            tokio::select! {
                () = listen_then_rest => {}
                _ = sightings.changed() => drop(self.go_deaf()),
            }
        }
    }

    /// Says whether it was hearing.
    fn go_deaf(&self) -> bool {
        let was_hearing = self.hearing.swap(false, Ordering::SeqCst);
        self.may_need_polling.notify_one();
        was_hearing
    }

    async fn listen(&self, host: usize, marker: &Marker) -> Result<Infallible, Failure> {
        let mut listener = timeout(ANSWER_TIMEOUT, self.subscribe(host, marker)).await??;
        self.hearing.store(true, Ordering::SeqCst);
        self.touch_all();
        loop {
            let Ok(heard) = timeout(QUIET, listener.try_recv()).await else {
                timeout(ANSWER_TIMEOUT, listener.execute("SELECT 1")).await??;
                continue;
            };
            // News of every key is passed on: interest in one may be just about to be declared.
            let heard = heard?.ok_or("the connection was lost")?;
            if let Some(change) = notice::read(heard.payload(), marker.epoch_start) {
                self.pool.primary.report(change);
            }
        }
    }

    /// A pooler accepts LISTEN and then delivers nothing, so it takes a probe to know.
    async fn subscribe(&self, host: usize, marker: &Marker) -> Result<PgListener, Failure> {
        let connections = PgPoolOptions::new().max_connections(1).max_lifetime(None);
        let connections =
            connections.idle_timeout(None).connect_lazy_with(self.options[host].clone());
        let mut listener = PgListener::connect_with(&connections).await?;
        listener.eager_reconnect(false);
        listener.listen(PROBE_CHANNEL).await?;
        let probe = rand::random::<u64>().to_string();
        // Behind a pooler this usually reaches the server process that was just left listening.
        let script = format!(
            "SET LOCAL synchronous_commit = off; UNLISTEN {PROBE_CHANNEL}; \
             NOTIFY {PROBE_CHANNEL}, '{probe}';"
        );
        self.pool.run(&script).await?;
        while listener.try_recv().await?.ok_or("the connection was lost")?.payload() != probe {}
        listener.listen(&channel(marker)).await?;
        Ok(listener)
    }
}
