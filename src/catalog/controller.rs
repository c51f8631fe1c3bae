//! One task for each `LockBackend`: it connects, checks the server, and follows edits.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::backend::{BackendObject, ConnectionSettings, Secrets};
use super::binding::{BindingWait, DesiredBinding, Registry, StorageLocation};
use super::link::BackendLink;
use super::measured::{BackendMetrics, Operation};
use super::mover::{FormerStorage, StorageMover};
use super::state::{BackendRoute, BackendState, ControllerHandle, DesiredBackend};
use super::{Catalog, NotReady, Reason};
use crate::lock::Error;
use crate::store::{Backend, Health, moved_away};

const CHECK_EVERY: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the binding is checked again, so that it is restored if someone deletes it by hand.
const CONFIRM_BINDING_EVERY: Duration = Duration::from_secs(120);

#[derive(Clone)]
struct OpenBackend {
    source: ConnectionSettings,
    backend: Arc<dyn Backend>,
    metrics: BackendMetrics,
}

/// The connection that claims go through.
struct ActiveBackend {
    connection: OpenBackend,
    link: Arc<BackendLink>,
    location: StorageLocation,
    max_lease: Duration,
    confirmed: Instant,
}

pub(super) struct BackendController {
    catalog: Arc<Catalog>,
    name: String,
    registry: Registry,
    mover: StorageMover,
    active: Option<ActiveBackend>,
    /// The connection for the newest settings. It replaces the active one only once it works.
    newest: Option<OpenBackend>,
    state: BackendState,
    missed_a_check: bool,
}

impl BackendController {
    pub fn new(catalog: Arc<Catalog>, name: String) -> Self {
        let (namespace, me) = (&catalog.settings.namespace, catalog.replica.clone());
        let registry = Registry::new(catalog.client(), namespace, &name, me);
        let (mover, state) =
            (StorageMover::new(catalog.clone(), name.clone()), BackendState::connecting());
        Self {
            catalog,
            name,
            registry,
            mover,
            active: None,
            newest: None,
            state,
            missed_a_check: false,
        }
    }

    /// Ends when the catalog closes, or when nothing is left of a deleted backend.
    pub async fn run(mut self, mut wanted: watch::Receiver<Option<DesiredBackend>>) {
        let closing = self.catalog.closing.clone();
        loop {
            let now_wanted = wanted.borrow_and_update().clone();
            tokio::select! {
                biased;
                () = closing.cancelled() => return self.sign_off().await,
                _ = wanted.changed() => {}
                () = self.serve(now_wanted) => if self.catalog.forget_backend(&self.name) {
                    return;
                },
            }
        }
    }

    /// Checks the backend for ever, or cleans up and returns if it was deleted. `run` may drop this
    /// future at any await.
    async fn serve(&mut self, wanted: Option<DesiredBackend>) {
        let Some(wanted) = wanted else { return self.shut_down().await };
        loop {
            let outcome = match &wanted.source {
                Ok(source) => self.check(source).await,
                Err(problem) => {
                    (self.newest, self.state.health) = (None, None);
                    Err(problem.clone())
                }
            };
            let unanswered =
                matches!(&outcome, Err(why) if why.reason == Reason::BackendUnreachable);
            // The first unanswered check is not published, because that would rewrite the status of
            // every lock on the backend. A second one in a row is.
            self.missed_a_check =
                unanswered && self.state.failure.is_none() && !self.missed_a_check;
            let pause = if outcome.is_ok() { CHECK_EVERY } else { RETRY_EVERY };
            if !self.missed_a_check {
                self.state.failure = outcome.err();
                self.state.describes = Some(wanted.version.clone());
                self.publish();
            }
            sleep(pause).await;
        }
    }

    async fn check(&mut self, source: &ConnectionSettings) -> Result<(), NotReady> {
        let paused_until = self.state.paused_until.take();
        self.state.health = None;
        let connection = self.connect(source).await?;
        let silent = || Error::unreachable(format!("no answer in {CHECK_TIMEOUT:?}"));
        let health = connection.metrics.timed(Operation::Health, connection.backend.health());
        let health = timeout(CHECK_TIMEOUT, health).await;
        let health = health.unwrap_or_else(|_| Err(silent()))?;
        self.state.paused_until =
            pause_end(paused_until, health.paused_for, self.catalog.host.wall().timestamp());
        self.state.health = Some(health.clone());

        let (wait, left) = match self.adopt(connection, &health).await? {
            None if health.has_moved => {
                return Err(NotReady::new(Reason::BackendMoving, moved_away().to_string()));
            }
            None => return Ok(()),
            Some(BindingWait::Preparation) => ("the new one is being prepared".into(), None),
            Some(BindingWait::Replica(advice)) => (advice, None),
            Some(BindingWait::Leases(left)) => {
                ("grants resume when the leases on the old one have run out".into(), Some(left))
            }
        };
        self.state.paused_until =
            pause_end(paused_until, left, self.catalog.host.wall().timestamp());
        let message = format!("the storage or its keys have changed, and {wait}");
        Err(NotReady::new(Reason::BackendMoving, message))
    }

    async fn connect(&mut self, source: &ConnectionSettings) -> Result<OpenBackend, NotReady> {
        let active = self.active.as_ref().map(|active| &active.connection);
        let known = active.into_iter().chain(&self.newest).find(|known| known.source == *source);
        let connection = match known {
            Some(known) => known.clone(),
            None => {
                let backend = (self.catalog.connect)(source.config()).await?;
                OpenBackend {
                    source: source.clone(),
                    backend,
                    metrics: BackendMetrics::new(&self.name),
                }
            }
        };
        Ok(self.newest.insert(connection).clone())
    }

    /// Routes claims through `new`, which has passed its health check. If that is not safe yet,
    /// returns what to wait for.
    async fn adopt(
        &mut self,
        new: OpenBackend,
        health: &Health,
    ) -> Result<Option<BindingWait>, NotReady> {
        let ConnectionSettings { key_scope, compatibility, ref table, max_lease, .. } = new.source;
        let storage_id = health.storage_id.clone();
        let desired = DesiredBinding {
            location: StorageLocation {
                storage_id,
                key_scope,
                compatibility,
                table: table.clone(),
            },
            max_lease: max_lease.min(health.max_lease),
            in_use: self.active.as_ref().is_some_and(|old| old.connection.source == new.source),
            is_prepared: self.mover.has_prepared(&health.storage_id),
        };
        if !desired.in_use
            && self.active.as_ref().is_some_and(|old| old.location != desired.location)
        {
            self.stop(moving());
        }
        if self.mover.leave_for(health, &new.backend).await? {
            return Ok(Some(BindingWait::Preparation));
        }

        let covering = self.active.as_ref();
        let covering = covering
            .filter(|old| old.location == desired.location && old.max_lease >= desired.max_lease);
        let mut confirmed = covering.map(|old| old.confirmed);
        if confirmed.is_none_or(|then| then.elapsed() > CONFIRM_BINDING_EVERY) {
            match self.registry.advance(Some(&desired)).await {
                Ok(None) => confirmed = Some(Instant::now()),
                Ok(Some(wait)) => {
                    self.stop(moving());
                    if matches!(wait, BindingWait::Preparation) {
                        self.mover.prepare(health, &*new.backend).await?;
                    }
                    return Ok(Some(wait));
                }
                // The binding was confirmed before, so the backend stays in use while the API
                // server is down.
                Err(error) if confirmed.is_some() => {
                    tracing::debug!(backend = self.name, "{error:#}");
                }
                Err(error) => {
                    return Err(NotReady::new(Reason::NotRegistered, format!("{error:#}")));
                }
            }
        }

        let link = match self.active.take() {
            None => Arc::new(BackendLink::new(new.backend.clone(), new.metrics.clone())),
            Some(old) if desired.in_use => old.link,
            Some(old) => {
                old.link.switch_to(new.backend.clone());
                self.retire(old.connection.backend, old.max_lease);
                old.link
            }
        };
        self.mover.finish();
        let DesiredBinding { location, max_lease, .. } = desired;
        let confirmed = confirmed.unwrap_or_else(Instant::now);
        self.active = Some(ActiveBackend { connection: new, link, location, max_lease, confirmed });
        Ok(None)
    }

    /// Closes the active link, so that this replica grants and renews nothing more in its location.
    fn stop(&mut self, why: NotReady) {
        if let Some(active) = self.active.take() {
            active.link.close();
            let (backend, storage_id) =
                (active.connection.backend.clone(), active.location.storage_id);
            self.mover.begin(FormerStorage { backend, storage_id, max_lease: active.max_lease });
            self.retire(active.connection.backend, Duration::ZERO);
            self.state.failure = Some(why);
            self.publish();
        }
    }

    /// Keeps an old connection open for `linger`, so that claims that are tied to its session have
    /// time to move to the new connection's heartbeat.
    fn retire(&self, backend: Arc<dyn Backend>, linger: Duration) {
        let closing = self.catalog.closing.clone();
        self.catalog.spawn(async move {
            closing.run_until_cancelled(sleep(linger)).await;
            backend.flush().await;
        });
    }

    async fn shut_down(&mut self) {
        self.stop(NotReady::no_backend(&self.name));
        (self.newest, self.state) = (None, BackendState::connecting());
        self.catalog.publish(&self.name, self.state.clone());
        super::measured::forget(&self.name);
        loop {
            match self.registry.advance(None).await {
                Ok(None) => return,
                Ok(Some(BindingWait::Leases(left))) => sleep(left).await,
                Ok(Some(_)) | Err(_) => sleep(CHECK_EVERY).await,
            }
        }
    }

    async fn sign_off(mut self) {
        self.stop(NotReady::new(Reason::Connecting, "this replica is shutting down"));
        if let Err(error) = self.registry.advance(None).await {
            tracing::warn!(backend = self.name, "cannot sign off: {error:#}");
        }
    }

    fn publish(&mut self) {
        self.state.route = self.active.as_ref().map(|active| BackendRoute {
            link: active.link.clone(),
            storage_id: active.location.storage_id.clone(),
            key_scope: active.location.key_scope,
            max_lease: active.max_lease,
        });
        let (ready, paused) = (self.state.failure.is_none(), self.state.paused_until.is_some());
        super::measured::show_state(&self.name, ready, paused);
        self.catalog.publish(&self.name, self.state.clone());
    }
}

fn moving() -> NotReady {
    NotReady::new(Reason::BackendMoving, "the storage or its keys have changed")
}

/// The time at which a pause ends. The `announced` time is kept while it is about right, so that
/// the status is not rewritten at every check.
fn pause_end(
    announced: Option<Timestamp>,
    left: Option<Duration>,
    now: Timestamp,
) -> Option<Timestamp> {
    let end = now.checked_add(left? + Duration::from_secs(1)).ok()?;
    announced.filter(|old| old.duration_since(end).abs().as_secs() < 2).or(Some(end))
}

impl Catalog {
    /// Sends each backend controller its current settings, and starts one for each new backend.
    pub(super) fn update_controllers(self: &Arc<Self>) {
        if self.built_in.get().is_none() {
            return;
        }
        let mut controllers = self.controllers.write();
        let (backends, secrets) = (self.backends.read(), self.secrets.read());
        let secrets = Secrets { namespace: &self.settings.namespace, by_name: &secrets };
        let wanted_of = |object: &Arc<BackendObject>| DesiredBackend {
            version: (object.uid.clone(), object.generation),
            source: match &object.spec {
                Ok((spec, _)) => ConnectionSettings::new(spec, &secrets),
                Err(problem) => Err(problem.clone()),
            },
        };
        for (name, controller) in controllers.iter() {
            let wanted = backends.get(name).map(wanted_of);
            if *controller.wanted.borrow() != wanted {
                controller.wanted.send_replace(wanted);
            }
        }
        for (name, object) in backends.iter() {
            controllers.entry(name.clone()).or_insert_with(|| {
                let (wanted, receiver) = watch::channel(Some(wanted_of(object)));
                self.spawn(BackendController::new(self.clone(), name.clone()).run(receiver));
                ControllerHandle { wanted, state: BackendState::connecting() }
            });
        }
    }

    pub(super) fn publish(&self, name: &str, state: BackendState) {
        let old = {
            let mut controllers = self.controllers.write();
            let Some(controller) = controllers.get_mut(name) else { return };
            std::mem::replace(&mut controller.state, state.clone())
        };
        if old.failure != state.failure {
            match &state.failure {
                Some(why) if why.reason == Reason::Connecting => {}
                Some(why) => tracing::warn!(backend = name, cause = %why, "a backend is not ready"),
                None => tracing::info!(backend = name, "a backend is ready"),
            }
        }
        if (&old.route, &old.failure) != (&state.route, &state.failure) {
            self.notify_locks(|lock| lock.backend_ref() == Some(name));
        }
        if old != state {
            self.backends_changed.send_replace(());
        }
    }

    /// Removes the controller of a deleted backend, and returns true. If the backend has been
    /// created again meanwhile, returns false, and the controller must carry on.
    pub(super) fn forget_backend(&self, name: &str) -> bool {
        let mut controllers = self.controllers.write();
        let deleted =
            controllers.get(name).is_some_and(|controller| controller.wanted.borrow().is_none());
        deleted && controllers.remove(name).is_some()
    }
}
