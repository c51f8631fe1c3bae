//! The task that lists and watches Leases, and keeps a watcher's copy of them up to date.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::connection::{describe, is_status};
use super::format::{self, FORMAT_LABEL, LeaseLocation, StoredLease};
use super::janitor;
use super::requests::{ListFreshness, by_name};
use super::restore::DeletedLease;
use super::shared::Shared;
use super::watch::{RunningWatcher, Selection, WatchState, Watcher};
use crate::lock::{BackOff, Key, Result, Token, Version};
use crate::store::Change;

/// A watch is reopened if it stays silent for this long while it has yet to report a write that is
/// known to have happened.
const LONGEST_LAG: Duration = Duration::from_secs(1);
/// If this many reopenings bring no event, the watch will never report the write, and the Leases
/// are listed again.
const MOST_REOPENINGS: u32 = 3;
/// The server ends a watch after five minutes, so one that is silent for longer is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(310);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const RETRY: BackOff = BackOff::new(FIRST_RETRY, Duration::from_secs(2));

struct WatchTask {
    shared: Arc<Shared>,
    watcher: Arc<Watcher>,
    /// The Leases that are being put back. Each one's task is sent the version at which the watch
    /// next reports that Lease.
    restoring: HashMap<(LeaseLocation, String), oneshot::Sender<Version>>,
    reopenings: u32,
}

impl WatchTask {
    async fn run(mut self) {
        let (mut from, mut failures) = (None, 0);
        loop {
            let next = match from {
                None => self.list().await.map(Some),
                Some(version) => self.watch(version).await,
            };
            match next {
                Ok(next) => (from, failures) = (next, 0),
                Err(error) => {
                    tracing::debug!(%error, "the watch on Leases failed");
                    from = from.and(self.watcher.state.borrow().seen_up_to);
                    self.watcher.state.send_modify(|state| state.failure = Some(error));
                    let _ = timeout(RETRY.delay(failures), self.watcher.needed.notified()).await;
                    failures += 1;
                }
            }
        }
    }

    fn selected(&self) -> (Option<String>, ListParams) {
        let labelled = |selector: &str| ListParams::default().labels(selector);
        match &self.watcher.selection {
            Selection::All(namespace) => (namespace.clone(), labelled(FORMAT_LABEL)),
            Selection::Key(_, location) => {
                (Some(location.namespace.clone()), labelled(&location.selector()))
            }
            Selection::Entry(_, location, id) => {
                (Some(location.namespace.clone()), by_name(&id.handle))
            }
        }
    }

    async fn list(&mut self) -> Result<Version> {
        let (watcher, (namespace, options)) = (&self.watcher, self.selected());
        let (is_first, expected) = (!watcher.has_listed(), watcher.expected.load(Relaxed));
        let is_wide = matches!(watcher.selection, Selection::All(_));
        let age = if is_first && !is_wide { ListFreshness::Seen } else { ListFreshness::Fresh };
        let (leases, version) =
            self.shared.requests.list(namespace.as_deref(), options, age).await?;
        for (location, leases) in &leases {
            leases.all().for_each(|lease| self.notify_janitor(location, lease));
        }
        // Stop expecting a version that is beyond this list. The server has not reached it, so
        // waiting for it could take for ever.
        let _ =
            watcher.expected.compare_exchange(expected, expected.min(version), Relaxed, Relaxed);
        watcher.state.send_replace(WatchState { seen_up_to: Some(version), leases, failure: None });
        match &watcher.selection {
            Selection::All(_) => self.shared.report(Change::Resync),
            Selection::Entry(key, location, id) if is_first => {
                let now = watcher.look(location, |leases| leases.get(&id.handle).cloned());
                if now.as_ref().is_none_or(|now| now.version != id.version) {
                    self.report(key, Some(id.position), now.as_ref());
                }
            }
            Selection::Key(key, _) | Selection::Entry(key, ..) => {
                self.shared.report(Change::Touched(key.clone()));
            }
        }

        self.reopenings = 0;
        Ok(version)
    }

    /// Follows one watch until it ends. Returns the version to resume from, or `None` if a new list
    /// is needed.
    async fn watch(&mut self, mut from: Version) -> Result<Option<Version>> {
        self.restoring.retain(|_, restoration| !restoration.is_closed());
        let connection = self.shared.requests.connection.clone();
        let (link, _permit) = connection.link_for_watch().await?;
        let (namespace, ListParams { label_selector, field_selector, .. }) = self.selected();
        let options = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        let (leases, start) = (link.leases(namespace.as_deref()), from.to_string());
        let events = stream::once(leases.watch(&options, &start)).try_flatten();
        let mut events = pin!(events.take_until(link.replaced.cancelled()));
        let (opened, mut silence, mut owed) = (Instant::now(), Duration::ZERO, false);
        loop {
            let Ok(event) = timeout(LONGEST_LAG, events.try_next()).await else {
                silence += LONGEST_LAG;
                if owed || silence > LONGEST_SILENCE {
                    connection.check();
                    self.reopenings += 1;
                    return Ok((self.reopenings <= MOST_REOPENINGS).then_some(from));
                }
                owed = self.watcher.expected.load(Relaxed) > from;
                continue;
            };
            match event {
                Ok(Some(WatchEvent::Added(lease) | WatchEvent::Modified(lease))) => {
                    from = self.apply(&lease, false)?;
                }
                Ok(Some(WatchEvent::Deleted(lease))) => from = self.apply(&lease, true)?,
                Ok(Some(WatchEvent::Bookmark(mark))) => {
                    from = from.max(format::version(&Some(mark.metadata.resource_version))?);
                    self.watcher.state.send_modify(|state| {
                        (state.seen_up_to, state.failure) = (Some(from), None)
                    });
                }
                Ok(None) => {
                    // A proxy may end each watch as soon as it opens, so wait a little to avoid a
                    // busy loop.
                    tokio::time::sleep_until(opened + FIRST_RETRY * 5).await;
                    return Ok(Some(from));
                }
                Ok(Some(WatchEvent::Error(status))) if status.code == 410 => return Ok(None),
                Ok(Some(WatchEvent::Error(status))) => {
                    return Err(describe(kube::Error::Api(status)));
                }
                Err(error) if is_status(&error, 410) => return Ok(None),
                Err(error) => return Err(describe(error)),
            }
            (silence, owed, self.reopenings) = (Duration::ZERO, false, 0);
        }
    }

    /// Applies one event to the cache and reports it. Returns the event's version.
    fn apply(&mut self, lease: &Lease, is_deleted: bool) -> Result<Version> {
        let (location, name) = (LeaseLocation::of_lease(lease), lease.name_any());
        let mut before = self.watcher.look(&location, |leases| leases.get(&name).cloned());
        if let Some(before) = &mut before {
            self.shared.requests.keep_position(before);
        }
        let now = self.shared.requests.parse(lease)?;
        let (version, key) =
            (now.version, now.key.clone().or_else(|| before.as_ref()?.key.clone()));
        let lease = (location, name);
        if let Some(restoration) = self.restoring.remove(&lease) {
            let _ = restoration.send(version);
        }
        let (location, name) = &lease;
        let kept = if is_deleted {
            self.shared.janitor.note(location, name, version, None);
            before.clone().filter(|last| self.restore(location, last))
        } else {
            self.notify_janitor(location, &now);
            Some(now)
        };
        self.watcher.state.send_modify(|state| {
            (state.seen_up_to, state.failure) = (Some(version), None);
            state.set(location, name, kept.clone());
        });
        if let Some(key) = key.filter(|_| kept != before) {
            if before.as_ref().is_some_and(StoredLease::stops_its_key) {
                self.shared.report(Change::Touched(key.clone()));
            }
            self.report(&key, before.and_then(|before| before.position()), kept.as_ref());
        }
        Ok(version)
    }

    /// Begins to put a deleted Lease back. False if it had no claim.
    fn restore(&mut self, location: &LeaseLocation, last: &StoredLease) -> bool {
        let Some(deleted) = DeletedLease::new(location, last) else { return false };
        let (sender, next_report) = oneshot::channel();
        self.restoring.insert((location.clone(), last.name.to_string()), sender);
        let restore = deleted.restore(self.shared.clone(), self.watcher.clone(), next_report);
        tokio::spawn(self.shared.stopped.clone().run_until_cancelled_owned(restore));
        true
    }

    fn notify_janitor(&self, location: &LeaseLocation, lease: &StoredLease) {
        let delay =
            (lease.is_empty() && self.shared.scope.upgrades).then_some(janitor::OTHERS_DELAY);
        self.shared.janitor.note(location, &lease.name, lease.version, delay);
    }

    fn report(&self, key: &Key, position_before: Option<Token>, now: Option<&StoredLease>) {
        let position = now.and_then(StoredLease::position);
        if now.is_some_and(StoredLease::stops_its_key) {
            return self.shared.report(Change::Touched(key.clone()));
        }
        if let Some(before) = position_before.filter(|before| position != Some(*before)) {
            self.shared.report(Change::Removed(key.clone(), before));
        }
        if let Some(position) = position {
            self.shared.report(Change::Written(key.clone(), position, now.map(|now| now.version)));
        }
    }
}

impl Watcher {
    pub fn start(shared: &Arc<Shared>, selection: Selection) -> RunningWatcher {
        let stopped = shared.stopped.child_token();
        let watcher = Arc::new(Self {
            selection,
            state: watch::Sender::default(),
            expected: AtomicU64::new(0),
            needed: Notify::new(),
            stopped: stopped.clone(),
        });
        let (shared, restoring) = (shared.clone(), HashMap::new());
        let task = WatchTask { shared, watcher: watcher.clone(), restoring, reopenings: 0 };
        tokio::spawn(stopped.clone().run_until_cancelled_owned(task.run()));
        RunningWatcher { watcher, _stop: stopped.drop_guard() }
    }
}
