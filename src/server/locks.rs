//! Which lock a request means, and whether its caller may use it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::RwLock;
use tokio::task::JoinSet;

use super::auth::Caller;
use crate::api::DistributedLockSpec;
use crate::api::problem::{Problem, ProblemType};
use crate::catalog::{Catalog, LockName, LockObject, NotReady, Reason, ResolvedLock};
use crate::host;
use crate::lock::{Instant, Key, Ticket, detail, printable};
use crate::store::Backend;

/// How long a request waits for a lock that was applied a moment ago to reach the cache.
const CACHE_LAG: Duration = Duration::from_millis(500);
const SWEEP_EVERY: Duration = Duration::from_secs(30);

/// The catalog, and the deleted locks whose claims may still be alive.
pub struct Locks {
    pub catalog: Arc<Catalog>,
    history: RwLock<LockHistory>,
}

#[derive(Default)]
struct LockHistory {
    seen: HashMap<LockName, Arc<LockObject>>,
    deleted: HashMap<LockName, (Arc<LockObject>, Instant)>,
}

/// What a request wants of a lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockAccess {
    Join,
    Renew,
    Read,
}

/// The lock, backend and key that a request is for.
#[derive(Clone)]
pub struct RequestTarget {
    pub lock: Arc<LockObject>,
    pub backend: Arc<dyn Backend>,
    pub key: Key,
}

impl RequestTarget {
    /// Whether the lock is one that is claimed through the API.
    pub fn takes_claims(&self) -> bool {
        let spec = self.lock.spec.as_ref().ok();
        spec.is_none_or(|spec| spec.holder.is_none() && spec.pod_selector.is_none())
    }

    fn new(lock: Arc<LockObject>, place: ResolvedLock, tag: Option<&str>) -> Result<Self, Problem> {
        Ok(Self { lock, key: place.key_for(tag)?, backend: place.backend })
    }
}

impl Locks {
    pub fn start(catalog: Arc<Catalog>, upkeep: &mut JoinSet<()>) -> Arc<Self> {
        let locks = Arc::new(Self { catalog, history: RwLock::default() });
        upkeep.spawn(locks.clone().keep_history());
        locks
    }

    async fn keep_history(self: Arc<Self>) {
        let (mut changes, mut sweeps) =
            (self.catalog.changes(), tokio::time::interval(SWEEP_EVERY));
        loop {
            tokio::select! {
                Some(name) = changes.next() => {
                    let current = self.catalog.lock(&name);
                    self.history.write().note(name, current, host::now());
                }
                _ = sweeps.tick() => {
                    let now = host::now();
                    self.history.write().deleted.retain(|_, (_, until)| now < *until);
                }
            }
        }
    }

    /// Checks that `caller` may use the lock, and finds its backend and key.
    pub async fn target(
        &self,
        name: &LockName,
        tag: Option<&str>,
        caller: &Caller,
        intent: LockAccess,
    ) -> Result<RequestTarget, Problem> {
        let give_up_at = host::now() + CACHE_LAG;
        let (lock, place) = loop {
            match self.admit(name, caller, intent) {
                Err(problem) if may_be_cache_lag(&problem) && host::now() < give_up_at => {
                    tokio::time::sleep(CACHE_LAG / 25).await;
                }
                Err(problem)
                    if problem.kind == ProblemType::NotFound && intent == LockAccess::Renew =>
                {
                    return Err(deleted(name));
                }
                result => break result?,
            }
        };
        RequestTarget::new(lock, place, tag)
    }

    /// Checks again after a wait. Fails if the lock was deleted meanwhile, or stopped allowing
    /// `caller`.
    pub fn readmit(&self, target: &RequestTarget, caller: &Caller) -> Result<(), Problem> {
        match self.catalog.lock(&target.lock.name) {
            Some(lock) if lock.uid == target.lock.uid && !lock.deleting => {
                check_claimant(&lock, caller)
            }
            _ => Err(deleted(&target.lock.name)),
        }
    }

    fn admit(
        &self,
        name: &LockName,
        caller: &Caller,
        intent: LockAccess,
    ) -> Result<(Arc<LockObject>, ResolvedLock), Problem> {
        let lock = self.catalog.lock(name).ok_or_else(|| not_found(name))?;
        if intent != LockAccess::Read {
            if lock.deleting {
                return Err(not_found(name));
            }
            check_claimant(&lock, caller)?;
        }
        // A backend that only failed its last health check still gets the request, since it may
        // work.
        let place = match intent {
            LockAccess::Join => self.catalog.resolve(&lock)?,
            LockAccess::Renew | LockAccess::Read => self.catalog.locate(&lock)?,
        };
        Ok((lock, place))
    }

    /// Every backend and key that may hold a claim made under this name, including those of a
    /// recently deleted lock. Access is not checked, because the owner of a claim may always
    /// release it.
    pub fn release_targets(
        &self,
        name: &LockName,
        tag: Option<&str>,
    ) -> Result<Vec<RequestTarget>, Problem> {
        let target = |lock: Arc<LockObject>| {
            let place = self.catalog.locate(&lock)?;
            RequestTarget::new(lock, place, tag)
        };
        let current = self.catalog.lock(name);
        let earlier = self.history.read().earlier(name, current.as_deref());
        match (current, earlier) {
            (None, None) => Err(not_found(name)),
            (Some(lock), None) | (None, Some(lock)) => Ok(vec![target(lock)?]),
            (Some(lock), Some(earlier)) => {
                Ok([target(lock)?].into_iter().chain(target(earlier)).collect())
            }
        }
    }

    /// Fails if the claim was made through a lock that was deleted, and whose name a new lock has
    /// taken.
    pub async fn check_not_inherited(
        &self,
        target: &RequestTarget,
        ticket: &Ticket,
    ) -> Result<(), Problem> {
        let name = &target.lock.name;
        let Some(earlier) = self.history.read().earlier(name, Some(&target.lock)) else {
            return Ok(());
        };
        let record = target.backend.inspect(&target.key).await?;
        let claim = record.find(&ticket.id).filter(|claim| claim.request.ticket == *ticket);
        match claim.and_then(|claim| claim.request.detail(detail::LOCK_UID)) {
            Some(uid) if uid == earlier.uid => Err(deleted(name)),
            _ => Ok(()),
        }
    }
}

impl LockHistory {
    fn note(&mut self, name: LockName, current: Option<Arc<LockObject>>, now: Instant) {
        let before = match &current {
            Some(lock) => self.seen.insert(name.clone(), lock.clone()),
            None => self.seen.remove(&name),
        };
        if let Some(before) = before.filter(|before| is_other(before, current.as_deref())) {
            let lease = before.spec.as_ref().map_or(Duration::ZERO, DistributedLockSpec::lease);
            self.deleted.insert(name, (before, now + lease + SWEEP_EVERY));
        }
    }

    /// The last deleted lock with this name. It is still in `seen` until `note` has handled the
    /// deletion.
    fn earlier(&self, name: &LockName, current: Option<&LockObject>) -> Option<Arc<LockObject>> {
        let unnoted = self.seen.get(name).filter(|seen| is_other(seen, current));
        unnoted.or_else(|| Some(&self.deleted.get(name)?.0)).cloned()
    }
}

fn is_other(lock: &LockObject, current: Option<&LockObject>) -> bool {
    current.is_none_or(|current| current.uid != lock.uid)
}

fn check_claimant(lock: &LockObject, caller: &Caller) -> Result<(), Problem> {
    let spec = lock.spec.as_ref().map_err(Clone::clone)?;
    let (name, account) = (&lock.name, &caller.account);
    let why = if spec.holder.is_some() {
        format!("lock {name} has a holder, so it takes no claims; claim another with the same key")
    } else if spec.pod_selector.is_some() {
        format!("lock {name} has a podSelector, so it takes no claims")
    } else if spec.service_account_names.as_ref().is_some_and(|names| !names.contains(account)) {
        format!("ServiceAccount {account} is not in the serviceAccountNames of lock {name}")
    } else {
        return Ok(());
    };
    Err(ProblemType::Forbidden.because(why))
}

fn may_be_cache_lag(problem: &Problem) -> bool {
    matches!(problem.kind, ProblemType::NotFound | ProblemType::Refused | ProblemType::Unavailable)
}

fn not_found(name: &LockName) -> Problem {
    let (namespace, name) = (printable(&name.namespace), printable(&name.name));
    let why =
        format!("there is no DistributedLock \"{name}\" in namespace {namespace}: create it first");
    ProblemType::NotFound.because(why)
}

fn deleted(name: &LockName) -> Problem {
    ProblemType::Revoked
        .because(format!("the DistributedLock {} was deleted", printable(&name.to_string())))
}

impl From<NotReady> for Problem {
    fn from(not_ready: NotReady) -> Self {
        let kind = match not_ready.reason {
            Reason::NamespaceNotAllowed => ProblemType::Forbidden,
            Reason::TooManyLocks | Reason::TooManyHeartbeats => ProblemType::Full,
            Reason::Connecting | Reason::BackendUnreachable | Reason::BackendMoving => {
                ProblemType::Unavailable
            }
            _ => ProblemType::Refused,
        };
        kind.because(&*not_ready.message)
    }
}
