//! Records in the old and the new storage that a `LockBackend` is moving between them.
//!
//! The old storage then refuses clients that still use it directly. The new storage waits for their
//! leases to run out, and gives higher fencing tokens than the old one did.

use std::sync::Arc;
use std::time::Duration;

use kube::core::SelectorExt;
use tokio::time::timeout;

use super::Catalog;
use crate::lock::{Error, Result, Token};
use crate::store::{Backend, Health, Move};

/// The time limit for closing the old storage, which may be dead and must not hold up the move.
const LONGEST_LEAVING: Duration = Duration::from_secs(5);
const LONGEST_PREPARATION: Duration = Duration::from_secs(120);

/// A storage that this replica has stopped using.
#[derive(Clone)]
pub(super) struct FormerStorage {
    pub backend: Arc<dyn Backend>,
    pub storage_id: String,
    pub max_lease: Duration,
}

/// One replica's part in the moves of one backend.
pub(super) struct StorageMover {
    catalog: Arc<Catalog>,
    name: String,
    progress: MoveProgress,
    /// Storages that a move reopened and then gave up, and that could not be closed again yet.
    /// They outlast the move, because their direct clients work beside the real holders.
    abandoned: Vec<FormerStorage>,
}

#[derive(Default)]
struct MoveProgress {
    former: Option<FormerStorage>,
    /// Whether the former storage has confirmed that it refuses all grants and renewals.
    is_closed: bool,
    /// Whether this replica has begun to leave the former storage, and so may have closed it.
    has_left: bool,
    /// A storage that an earlier move had closed, and that this move has opened again.
    reopened: Option<FormerStorage>,
    /// The longest lease of any storage that this move has abandoned. Every later pause covers it.
    abandoned_lease: Duration,
    /// Whether an abandoned storage may have renewed a lease since the last pause began.
    needs_new_pause: bool,
    /// The id of the storage that this replica has paused. `prepared` is the one it has prepared.
    paused: Option<String>,
    prepared: Option<String>,
    /// An upper bound on the former storage's fencing tokens, if this replica knows one.
    floor: Option<Token>,
}

impl StorageMover {
    pub fn new(catalog: Arc<Catalog>, name: String) -> Self {
        Self { catalog, name, progress: MoveProgress::default(), abandoned: Vec::new() }
    }

    pub fn begin(&mut self, former: FormerStorage) {
        self.progress = MoveProgress { former: Some(former), ..MoveProgress::default() };
    }

    /// Forgets any move in progress. It is called once this replica is using a storage.
    pub fn finish(&mut self) {
        self.progress = MoveProgress::default();
    }

    pub fn has_prepared(&self, storage_id: &str) -> bool {
        self.progress.prepared.as_deref() == Some(storage_id)
    }

    /// If `new` is a different storage from the former one, closes the former storage and pauses
    /// `new` until the old leases have run out. If the move is being undone instead, reopens the
    /// former storage and returns true.
    pub async fn leave_for(&mut self, health: &Health, new: &Arc<dyn Backend>) -> Result<bool> {
        self.close_abandoned(&health.storage_id).await;
        let Some(FormerStorage { backend, storage_id, max_lease }) = self.progress.former.clone()
        else {
            return Ok(false);
        };
        let max_lease = max_lease.max(self.progress.abandoned_lease);
        if health.has_moved && storage_id != health.storage_id {
            self.progress.reopened = Some(FormerStorage {
                backend: new.clone(),
                storage_id: health.storage_id.clone(),
                max_lease: health.max_lease,
            });
        }
        let new = &**new;
        if storage_id == health.storage_id {
            // Leases may be granted here again. If the move is repeated, the other storage needs a
            // fresh pause that covers them.
            self.progress.paused = None;
            let is_undone = match health.has_moved {
                true => self.progress.has_left,
                false => self.progress.needs_new_pause,
            };
            if is_undone {
                // The other storage may have given out tokens meanwhile, so raise the floor.
                self.raise_floor(self.clock());
                self.pause(new, max_lease).await?;
                (self.progress.is_closed, self.progress.prepared) = (false, None);
            }
            return Ok(is_undone);
        }
        if self.progress.needs_new_pause
            || self.progress.paused.as_ref() != Some(&health.storage_id)
        {
            self.pause(new, max_lease).await?;
            self.progress.paused = Some(health.storage_id.clone());
            self.progress.has_left = true;
        }
        if self.progress.is_closed || self.is_used_by_others(&storage_id) {
            return Ok(false);
        }
        match within(LONGEST_LEAVING, backend.record_move(&Move::Away)).await {
            Ok(token) => {
                self.raise_floor(token.max(self.clock()));
                // The former storage could renew leases until this moment, so restart the pause.
                self.pause(new, max_lease).await?;
                self.progress.is_closed = true;
            }
            Err(error) => tracing::warn!(
                backend = self.name, %error,
                "cannot close the old storage; unless a later try does, stop its direct clients"
            ),
        }
        Ok(false)
    }

    /// Closes a reopened storage again if the move no longer leads there, since the direct clients
    /// that were left on it would otherwise resume. If that fails, the next call tries again.
    ///
    /// A storage that was open before the move stays open: a mistyped URL may have named one that
    /// others use.
    async fn close_abandoned(&mut self, wanted: &str) {
        if let Some(storage) = self.progress.reopened.take_if(|it| it.storage_id != wanted) {
            self.abandoned.push(storage);
        }
        // The caller may be dropped at any await, so a storage stays listed until it is dealt with.
        for storage in self.abandoned.clone() {
            if storage.storage_id == wanted {
                self.progress.reopened = Some(storage.clone());
            } else if !self.is_used_by_others(&storage.storage_id) && !self.close(&storage).await {
                continue;
            }
            self.abandoned.retain(|other| other.storage_id != storage.storage_id);
        }
    }

    /// Tries to close an abandoned storage, and returns whether it is closed.
    async fn close(&mut self, storage: &FormerStorage) -> bool {
        self.progress.needs_new_pause |= storage.max_lease > self.progress.abandoned_lease;
        self.progress.abandoned_lease = self.progress.abandoned_lease.max(storage.max_lease);
        match within(LONGEST_LEAVING, storage.backend.record_move(&Move::Away)).await {
            Ok(token) => {
                self.raise_floor(token);
                self.progress.needs_new_pause = true;
                true
            }
            Err(error) => {
                tracing::warn!(
                    backend = self.name, %error,
                    "cannot close the storage of a move that was given up, and will try again; \
                     stop its direct clients"
                );
                false
            }
        }
    }

    async fn pause(&mut self, new: &dyn Backend, max_lease: Duration) -> Result<()> {
        self.open(new, Some(max_lease)).await?;
        self.progress.needs_new_pause = false;
        Ok(())
    }

    /// Makes sure that the new storage is open, with tokens above those of the old one.
    pub async fn prepare(&mut self, health: &Health, new: &dyn Backend) -> Result<()> {
        self.raise_floor(self.clock());
        self.open(new, None).await?;
        self.progress.prepared = Some(health.storage_id.clone());
        Ok(())
    }

    async fn open(&self, new: &dyn Backend, pause: Option<Duration>) -> Result<Token> {
        let floor = self.progress.floor.unwrap_or_else(|| self.clock());
        let here = Move::Here { floor, pause, namespaces: self.namespaces() };
        within(LONGEST_PREPARATION, new.record_move(&here)).await
    }

    fn raise_floor(&mut self, token: Token) {
        self.progress.floor = self.progress.floor.max(Some(token));
    }

    fn clock(&self) -> Token {
        self.catalog.host.wall().token_floor()
    }

    fn is_used_by_others(&self, storage_id: &str) -> bool {
        self.catalog.controllers.read().iter().any(|(name, controller)| {
            let used = controller.state.route.as_ref().map(|route| &*route.storage_id);
            *name != self.name && used == Some(storage_id)
        })
    }

    /// The namespaces that may use the backend.
    fn namespaces(&self) -> Vec<String> {
        let backend = self.catalog.backends.read().get(&self.name).cloned();
        let Some(Ok((_, selector))) = backend.as_ref().map(|backend| &backend.spec) else {
            return Vec::new();
        };
        let all = self.catalog.namespaces.read();
        all.iter()
            .filter(|(_, labels)| selector.matches(labels))
            .map(|(name, _)| name.clone())
            .collect()
    }
}

async fn within(limit: Duration, work: impl Future<Output = Result<Token>>) -> Result<Token> {
    let late = |_| Err(Error::unreachable(format!("no answer in {limit:?}")));
    timeout(limit, work).await.unwrap_or_else(late)
}
