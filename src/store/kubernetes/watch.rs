//! Watching dlock's Leases in one namespace, or in all.
//!
//! kube's own watcher does not say how far it has got, and the store must know that.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{Stream, TryStreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::connection::{describe, is_status};
use super::format::{self, Contents, FORMAT_LABEL};
use super::{Shared, janitor};
use crate::lock::{Error, Key, Result, Version};
use crate::store::Change;

pub const PAGE: u32 = 500;
const LONGEST_REQUEST: Duration = Duration::from_secs(30);
/// A watch that has been silent about this process's own write for this long is made again.
const LONGEST_LAG: Duration = Duration::from_secs(1);
/// The server ends a watch after five minutes, so one that is silent for longer is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(310);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

pub struct Watcher {
    state: watch::Sender<State>,
    /// The latest version that this process wrote.
    expected: AtomicU64,
    /// Somebody waits for the watch, so it should not rest after a failure.
    needed: Notify,
}

#[derive(Default)]
struct State {
    /// Every change up to this version was reported. None before the first list.
    seen_up_to: Option<Version>,
    leases: HashMap<Key, Contents>,
    failure: Option<Error>,
}

impl Watcher {
    /// Without `lists_all` it learns only of Leases that change from now on.
    pub fn start(shared: &Arc<Shared>, namespace: Option<String>, lists_all: bool) -> Arc<Self> {
        let state = watch::Sender::default();
        let watcher = Arc::new(Self { state, expected: AtomicU64::new(0), needed: Notify::new() });
        shared.spawn(
            Task { shared: shared.clone(), watcher: watcher.clone(), namespace, lists_all }.run(),
        );
        watcher
    }

    /// Notes a write of this process, which the watch owes a report of.
    pub fn expect(&self, version: Version) -> Version {
        self.expected.fetch_max(version, Ordering::Relaxed);
        version
    }

    pub fn last_seen(&self, key: &Key) -> Option<Contents> {
        self.state.borrow().leases.get(key).cloned()
    }

    pub fn everything(&self) -> Vec<(Key, Contents)> {
        self.state.borrow().leases.clone().into_iter().collect()
    }

    pub async fn started(&self) -> Result<()> {
        self.until(|state| state.seen_up_to.is_some()).await
    }

    /// Waits until everything up to this process's last write was reported.
    pub async fn catch_up(&self) -> Result<()> {
        let expected = self.expected.load(Ordering::Relaxed);
        self.until(|state| state.seen_up_to >= Some(expected)).await
    }

    /// Waits until the deletion of a Lease that was found missing has been reported.
    pub async fn see_gone(&self, key: &Key) -> Result<()> {
        self.catch_up().await?;
        let Some(last) = self.last_seen(key).filter(|last| last.value != Ok(None)) else {
            return Ok(());
        };
        // The deletion has a later version, so a watch that stays silent now is behind.
        self.expect(last.version + 1);
        self.until(|state| state.leases.get(key).is_none_or(|now| now.version != last.version))
            .await
    }

    async fn until(&self, reached: impl Fn(&State) -> bool) -> Result<()> {
        let mut states = self.state.subscribe();
        if reached(&states.borrow_and_update()) {
            return Ok(());
        }
        self.needed.notify_waiters();
        while states.changed().await.is_ok() {
            let state = states.borrow_and_update();
            if reached(&state) {
                break;
            }
            state.failure.clone().map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

struct Task {
    shared: Arc<Shared>,
    watcher: Arc<Watcher>,
    namespace: Option<String>,
    lists_all: bool,
}

impl Task {
    async fn run(self) {
        let (mut from, mut retry) = (None, FIRST_RETRY);
        loop {
            let next = match from {
                None => self.list().await.map(Some),
                Some(version) => self.watch(version).await,
            };
            match next {
                Ok(next) => (from, retry) = (next, FIRST_RETRY),
                Err(error) => {
                    tracing::debug!(%error, "the watch on Leases failed");
                    from = from.and(self.watcher.state.borrow().seen_up_to);
                    self.watcher.state.send_modify(|state| state.failure = Some(error));
                    let _ = timeout(retry, self.watcher.needed.notified()).await;
                    retry = (retry * 2).min(LONGEST_RETRY);
                }
            }
        }
    }

    async fn list(&self) -> Result<Version> {
        let size = if self.lists_all { PAGE } else { 1 };
        let mut pages = pin!(pages(self.shared.clone(), self.namespace.clone(), size));
        let (mut leases, mut version) = (HashMap::new(), 0);
        while let Some(page) = pages.try_next().await? {
            version = page.version;
            if !self.lists_all {
                break;
            }
            leases.extend(page.leases.into_iter().inspect(|(key, found)| self.note(key, found)));
        }
        self.watcher.state.send_replace(State { seen_up_to: Some(version), leases, failure: None });
        self.report(Change::Resync);
        Ok(version)
    }

    /// Gives the version to go on from, or none when it is too old and a list is needed.
    async fn watch(&self, mut from: Version) -> Result<Option<Version>> {
        let leases = self.shared.connection.leases(self.namespace.as_deref())?;
        let (options, start) = (WatchParams::default().labels(FORMAT_LABEL), from.to_string());
        let events = stream::once(leases.watch(&options, &start)).try_flatten();
        let (mut events, opened) = (pin!(events), tokio::time::Instant::now());
        let (mut silence, mut owed) = (Duration::ZERO, false);
        loop {
            let Ok(event) = timeout(LONGEST_LAG, events.try_next()).await else {
                silence += LONGEST_LAG;
                if owed || silence > LONGEST_SILENCE {
                    self.shared.connection.discard();
                    // Resuming would not help where the owed write will never show.
                    return Ok((!owed || from.to_string() != start).then_some(from));
                }
                owed = self.watcher.expected.load(Ordering::Relaxed) > from;
                continue;
            };
            (silence, owed) = (Duration::ZERO, false);
            let (lease, deleted) = match event {
                Ok(Some(WatchEvent::Added(lease) | WatchEvent::Modified(lease))) => (lease, false),
                Ok(Some(WatchEvent::Deleted(lease))) => (lease, true),
                Ok(Some(WatchEvent::Bookmark(mark))) => {
                    from = from.max(format::version(&Some(mark.metadata.resource_version))?);
                    self.watcher.state.send_modify(|state| state.seen_up_to = Some(from));
                    continue;
                }
                Ok(None) => {
                    // A proxy may end every watch at once.
                    tokio::time::sleep_until(opened + FIRST_RETRY * 5).await;
                    return Ok(Some(from));
                }
                Ok(Some(WatchEvent::Error(status))) if status.code == 410 => return Ok(None),
                Ok(Some(WatchEvent::Error(status))) => {
                    return Err(describe(kube::Error::Api(status)));
                }
                Err(error) if is_status(&error, 410) => return Ok(None),
                Err(error) => return Err(describe(error)),
            };
            from = format::version(&lease.metadata.resource_version)?;
            self.watcher.state.send_modify(|state| {
                self.apply(state, &lease, deleted);
                (state.seen_up_to, state.failure) = (Some(from), None);
            });
        }
    }

    fn apply(&self, state: &mut State, lease: &Lease, deleted: bool) {
        let Some(key) = format::key_of(lease, &self.shared.scope.default_namespace) else { return };
        let mut contents = Contents::of(lease, &key);
        let version = contents.version;
        if deleted {
            self.shared.janitor.note(&key, version, false, Duration::ZERO);
            // The event has the deletion's version, and a token may be that of the last write.
            contents.version = state.leases.remove(&key).map_or(version, |last| last.version);
            return self.report(match contents.stored() {
                Ok(Some(last)) => Change::Vanished(key, last),
                _ => Change::Written(key, version, None),
            });
        }
        self.note(&key, &contents);
        state.leases.insert(key.clone(), contents.clone());
        self.report(match contents.value {
            Ok(value) => Change::Written(key, version, value),
            Err(_) => Change::Touched(key),
        });
    }

    fn note(&self, key: &Key, contents: &Contents) {
        let empty = contents.value == Ok(None);
        self.shared.janitor.note(key, contents.version, empty, janitor::OTHERS_DELAY);
    }

    fn report(&self, change: Change) {
        if let Some(sink) = self.shared.sink.get() {
            sink(change);
        }
    }
}

pub struct Page {
    version: Version,
    pub leases: Vec<(Key, Contents)>,
}

/// dlock's Leases, as they are at one version.
pub fn pages(
    shared: Arc<Shared>,
    namespace: Option<String>,
    size: u32,
) -> impl Stream<Item = Result<Page>> {
    let first = ListParams::default().labels(FORMAT_LABEL).limit(size);
    stream::try_unfold(Some(first), move |options| {
        let (shared, namespace) = (shared.clone(), namespace.clone());
        async move {
            let Some(options) = options else { return Ok(None) };
            let leases = shared.connection.leases(namespace.as_deref())?;
            let late = |_| Error::Unreachable("the API server did not list Leases in time".into());
            let list = timeout(LONGEST_REQUEST, leases.list(&options))
                .await
                .map_err(late)?
                .map_err(describe)?;
            let read = |lease: &Lease| {
                let key = format::key_of(lease, &shared.scope.default_namespace)?;
                let contents = Contents::of(lease, &key);
                Some((key, contents))
            };
            let version = format::version(&list.metadata.resource_version)?;
            let page = Page { version, leases: list.items.iter().filter_map(read).collect() };
            let more = list.metadata.continue_.filter(|token| !token.is_empty());
            Ok(Some((page, more.map(|token| options.continue_token(&token)))))
        }
    })
}
