//! Taking the engine's steps on one key.
//!
//! Earlier releases look only at a key's main Lease, and refuse the key if that is in format 2. To
//! keep them out, the main Lease must exist for as long as the key has an entry. No entry is
//! returned to the engine until that is certain.

use std::sync::Arc;

use futures::FutureExt;
use kube::api::ListParams;

use super::format::{LeaseContents, LeaseDraft, LeaseLocation, StoredLease};
use super::index::{KeyLeases, Snapshot};
use super::requests::{ListFreshness, by_name};
use super::shared::Shared;
use super::upgrade;
use super::watch::Selection;
use crate::lock::{Error, Key, Result, Token, Version};
use crate::store::{Action, Entry, EntryId, Outcome, Read, Step, Value};

/// Up to this many entries are read by name, one after the other. A list takes one round trip, but
/// makes the server match every Lease of the namespace.
const MOST_GETS: usize = 3;
/// A process that watches more keys than this avoids lists.
const MOST_KEYS_TO_LIST: usize = 1000;
/// A fresh read of a key's head covers this many more entries, in case some have just gone.
const SPARE_ENTRIES: usize = 16;

pub struct KeySteps<'a> {
    shared: &'a Arc<Shared>,
    key: &'a Key,
    location: LeaseLocation,
    /// Whether this exchange has written to the key. If so, a read that is as new as that write
    /// counts as fresh.
    has_written: bool,
}

impl<'a> KeySteps<'a> {
    pub fn new(shared: &'a Arc<Shared>, key: &'a Key) -> Self {
        Self { shared, key, location: shared.location(key), has_written: false }
    }

    pub fn namespace(&self) -> &str {
        &self.location.namespace
    }

    /// Takes one step. A refusal counts as final only if the API server is ready, because one that
    /// is starting refuses everybody until it has loaded its RBAC rules.
    pub async fn take(&mut self, action: &Action) -> Result<Outcome> {
        match self.try_action(action).await {
            Err(Error::Refused(why)) if self.shared.requests.connection.is_unready().await => Err(
                Error::Unreachable(why.reworded(format!("{why}; it does not report itself ready"))),
            ),
            // The server may have become ready only since it refused, so try once more.
            Err(Error::Refused(_)) => Box::pin(self.try_action(action)).await,
            outcome => outcome,
        }
    }

    async fn try_action(&mut self, action: &Action) -> Result<Outcome> {
        let written =
            |id: Option<EntryId>| id.map_or(Outcome::Missed, |id| Outcome::Written(id, None));
        match action {
            Action::Append { value, ahead_after } => self.append(value, *ahead_after).await,
            Action::Update(id, value) => {
                let draft = LeaseDraft::At(value, id.position);
                let version = self.write(&id.handle, Some(id.version), &draft).await?;
                Ok(written(version.map(|version| EntryId { version, ..id.clone() })))
            }
            Action::MoveBack(id, value) => {
                Ok(written(self.put_at_back(&id.handle, Some(id.version), value).await?))
            }
            Action::Remove(id) => {
                let emptied = self.empty(&id.handle, Some(id.version)).await?;
                self.has_written |= emptied;
                Ok(if emptied { Outcome::Removed } else { Outcome::Missed })
            }
            Action::Read(read) => {
                let read = Read { fresh: read.fresh && !self.has_written, ..read.clone() };
                if let Some(entries) = self.read_by_name(&read).await? {
                    return Ok(Outcome::Read(entries));
                }
                let read = Read { fresh: read.fresh && !self.refresh_by_writing().await?, ..read };
                let snapshot = self.snapshot(&read).await?;
                Ok(Outcome::Read(self.entries(snapshot, &read, self.shared.scope.upgrades).await?))
            }
        }
    }

    async fn write(
        &mut self,
        name: &str,
        over: Option<Version>,
        draft: &LeaseDraft<'_>,
    ) -> Result<Option<Version>> {
        let version = self.shared.write((self.key, &self.location), name, over, draft).await?;
        self.has_written |= version.is_some();
        Ok(version)
    }

    async fn empty(&self, name: &str, over: Option<Version>) -> Result<bool> {
        self.shared.empty((self.key, &self.location), name, over).await
    }

    /// Brings a large cache up to date by writing an empty Lease, which the cache must report before
    /// it is read again. Returns false if a list is the better way to a fresh read.
    ///
    /// Each write that times out leads to a fresh read. If those were lists of many Leases, they
    /// would keep an overloaded API server overloaded.
    async fn refresh_by_writing(&mut self) -> Result<bool> {
        let cache = self.shared.watchers.of_scope(self.shared, Some(self.namespace()));
        let keys = cache.map_or(0, |cache| cache.look_at_all(|keys| keys.len()));
        if keys <= MOST_KEYS_TO_LIST || !self.shared.scope.upgrades {
            return Ok(false);
        }
        self.has_written |= match self.empty(&self.new_name(), None).await {
            // A ResourceQuota may forbid another Lease.
            Err(error) if !matches!(error, Error::Unreachable(_)) => false,
            written => written?,
        };
        Ok(self.has_written)
    }

    fn new_name(&self) -> String {
        self.location.name_with(format_args!("{:016x}", rand::random::<u64>()))
    }

    async fn put_at_back(
        &mut self,
        name: &str,
        over: Option<Version>,
        value: &Value,
    ) -> Result<Option<EntryId>> {
        let draft = LeaseDraft::AtBack(value, self.shared.requests.latest_version());
        let version = self.write(name, over, &draft).await?;
        Ok(version.map(|version| EntryId {
            position: version,
            version,
            handle: name.into(),
            token_offset: 0,
        }))
    }

    /// Appends an entry. This takes at most three round trips, unless it races with an upgrade or
    /// the janitor.
    async fn append(&mut self, value: &Value, ahead_after: Option<Token>) -> Result<Outcome> {
        self.shared.watchers.count_append(self.shared, &self.location);
        let (mut reusable, mut empty_main) = (None, None);
        if let Some((name, version)) = self.shared.janitor.take_spare(&self.location) {
            reusable = Some((name, Some(version)));
        } else {
            match self.main_lease().await? {
                None => reusable = Some((self.location.name.as_str().into(), None)),
                // An empty main Lease is not reused. Others may race for it, and a distant process
                // would always lose.
                Some(main) => empty_main = main.is_empty().then_some(main.version),
            }
        }
        let mut id = match reusable {
            Some((name, over)) => self.put_at_back(&name, over, value).await?,
            None => None,
        };
        let id = loop {
            if let Some(id) = id {
                break id;
            }
            id = self.put_at_back(&self.new_name(), None, value).await?;
        };

        let after = ahead_after.unwrap_or(id.position - 1);
        let read = Read { after, fresh: false, ..Read::ALL };
        let keep_main = async {
            let Some(version) = empty_main else { return Ok(false) };
            self.empty(&self.location.name, Some(version)).await
        };
        let offsets = self.shared.offsets.prefetch(&self.shared.requests, self.namespace()).map(Ok);
        let (snapshot, is_kept, ()) = futures::try_join!(self.snapshot(&read), keep_main, offsets)?;
        let was_unguarded = snapshot.main.is_none();
        let entries = self.entries(snapshot, &read, !is_kept).await?;
        // While there was no main Lease, an earlier release could have taken and released the lock
        // with a higher token than this entry's. So the entry needs a new position.
        if was_unguarded
            && let Some(moved) = self.put_at_back(&id.handle, Some(id.version), value).await?
        {
            return Ok(Outcome::appended(moved, self.snapshot(&read).await?.entries));
        }
        Ok(Outcome::appended(id, entries))
    }

    /// A recent copy of the main Lease, which is first upgraded to format 2 if necessary.
    async fn main_lease(&self) -> Result<Option<StoredLease>> {
        let (location, cache) =
            (&self.location, self.shared.watchers.cache(self.shared, &self.location));
        let find = |leases: &KeyLeases| leases.get(&location.name).cloned();
        let main = match cache.filter(|cache| cache.has_listed()) {
            Some(cache) => cache.look(location, find),
            // Unlike a get, a list returns the server's latest version, which is a close lower
            // bound on the new entry's position.
            None => {
                let list = self.shared.requests.list(
                    Some(&location.namespace),
                    by_name(&location.name),
                    ListFreshness::Any,
                );
                list.await?.0.get(location).and_then(find)
            }
        };
        if main.as_ref().is_some_and(StoredLease::stops_its_key) {
            return upgrade::run(self.shared, self.key, location).await;
        }
        Ok(main)
    }

    /// Gets the entries in `read.known` one by one. Returns `None` if a list or the cache is the
    /// better way, or if one of their Leases is missing or in format 1.
    async fn read_by_name(&self, read: &Read) -> Result<Option<Vec<Entry>>> {
        let cache = self.shared.watchers.cache(self.shared, &self.location);
        let few = read.known.as_ref().filter(|known| (1..=MOST_GETS).contains(&known.len()));
        let Some(mut known) = few.filter(|_| read.fresh || cache.is_none()).cloned() else {
            return Ok(None);
        };
        known.sort_by_key(|id| id.position);
        let mut entries = Vec::new();
        for id in known {
            let Some(lease) = self.shared.requests.get(&self.location, &id.handle).await? else {
                return Ok(None);
            };
            match &lease.contents {
                LeaseContents::Unreadable(error) => return Err(error.clone()),
                LeaseContents::Format1 { .. } => return Ok(None),
                _ => self.shared.expect(&self.location, lease.version),
            }
            entries.extend(lease.entry().filter(|entry| entry.id.position == id.position));
        }
        entries.retain(|entry| (read.after + 1..=read.up_to).contains(&entry.id.position));
        entries.truncate(read.limit.unwrap_or(usize::MAX));
        Ok(Some(entries))
    }

    /// The entries of a snapshot, or of a later one if the key had to be upgraded.
    ///
    /// With `keeps_main`, this also makes sure that the main Lease outlasts the entries. The
    /// janitor deletes that Lease only after a read that showed its latest version and no entry. An
    /// entry that is older than that version shows in every such read, and so prevents the
    /// deletion. If all the entries are newer, a janitor may have read before they were added. The
    /// main Lease is then rewritten, so that the janitor's conditional deletion fails.
    async fn entries(
        &self,
        mut snapshot: Snapshot,
        read: &Read,
        keeps_main: bool,
    ) -> Result<Vec<Entry>> {
        loop {
            let Snapshot { main, entries } = snapshot;
            let oldest = entries.first().map(|entry| entry.id.position).filter(|_| keeps_main);
            let is_settled = match (main, oldest) {
                (Some(StoredLease { contents: LeaseContents::Format1 { .. }, .. }), _) => false,
                (Some(main), Some(oldest)) if main.is_empty() && main.version < oldest => {
                    self.empty(&main.name, Some(main.version)).await?
                }
                (None, Some(_)) => self.empty(&self.location.name, None).await?,
                _ => true,
            };
            if is_settled {
                return Ok(entries);
            }
            // The main Lease is in format 1 or has just changed, so a later snapshot is needed.
            let main = upgrade::run(self.shared, self.key, &self.location).await?;
            if main.is_none() && oldest.is_some() {
                self.empty(&self.location.name, None).await?;
            }
            snapshot = self.snapshot(read).await?;
        }
    }

    async fn snapshot(&self, read: &Read) -> Result<Snapshot> {
        let (location, wants_cache) = (&self.location, !read.fresh || read.limit.is_some());
        let cache = if wants_cache { self.shared.caught_up_cache(location).await? } else { None };
        let in_cache = |read: &Read| {
            // If the cache shows an unreadable Lease, ask the server instead. The damage may have
            // removed the labels that the watch selects by, so that the cache would miss a repair.
            cache.as_ref()?.look(location, |leases| leases.snapshot(location, read)).ok()
        };
        let mut snapshot = if read.fresh {
            // The server cannot sort by position, and so cannot apply the limit. The cache shows
            // roughly where the head of the queue ends, and the list stops there.
            let last = read.limit.and_then(|limit| {
                let longer =
                    in_cache(&Read { limit: Some(limit + SPARE_ENTRIES), ..read.clone() })?;
                Some(longer.entries.get(limit + SPARE_ENTRIES - 1)?.id.position)
            });
            let head =
                self.list(&Read { up_to: last.unwrap_or(read.up_to), ..read.clone() }).await?;
            let is_short = last.is_some() && Some(head.entries.len()) < read.limit;
            if is_short { self.list(read).await? } else { head }
        } else if let Some(snapshot) = in_cache(read) {
            if cache.as_ref().is_some_and(|cache| matches!(cache.selection, Selection::All(_))) {
                return Ok(snapshot);
            }
            snapshot
        } else {
            self.list(read).await?
        };
        // A main Lease in format 1, or a damaged one, lacks the labels that select a key's Leases.
        if snapshot.main.is_none() {
            let main = self.shared.requests.get(location, &location.name).await?;
            match main.as_ref().map(|main| &main.contents) {
                Some(LeaseContents::Unreadable(error)) => return Err(error.clone()),
                Some(LeaseContents::Format1 { .. }) => snapshot.main = main,
                // The main Lease was created after the snapshot, perhaps by an upgrade whose
                // entries the snapshot missed.
                Some(_) => {
                    self.shared.expect(location, main.map_or(0, |main| main.version));
                    return Box::pin(self.snapshot(read)).await;
                }
                None => {}
            }
        }
        Ok(snapshot)
    }

    /// Lists the range on the server. If the list lacks an entry that a watcher has, this waits for
    /// the watcher to confirm that the entry has ended. Its Lease may have been deleted by hand,
    /// and be about to be put back.
    async fn list(&self, read: &Read) -> Result<Snapshot> {
        let (location, age) =
            (&self.location, if read.fresh { ListFreshness::Fresh } else { ListFreshness::Seen });
        let range = Read { limit: None, ..read.clone() };
        // Without bounds, the list also shows a Lease whose bounds are damaged.
        let selector = match (read.after, read.up_to) {
            (0, Read::END) => location.selector(),
            (after, up_to) => location.selector_for(after, up_to),
        };
        'again: loop {
            let options = ListParams::default().labels(&selector);
            let (mut index, version) =
                self.shared.requests.list(Some(&location.namespace), options, age).await?;
            let listed = index.remove(location).unwrap_or_default();
            self.shared
                .expect(location, listed.all().map(|lease| lease.version).max().unwrap_or(0));
            for watcher in self.shared.watchers.of_key(self.shared, location) {
                let watched = watcher.look(location, |leases| leases.snapshot(location, &range));
                for Entry { id, .. } in watched.unwrap_or_default().entries {
                    let is_missing = id.position <= version && listed.get(&id.handle).is_none();
                    if is_missing && watcher.outlives(location, &id, version).await? {
                        continue 'again;
                    }
                }
            }
            return listed.snapshot(location, read);
        }
    }
}

impl Shared {
    /// Takes steps that are all on one key.
    pub(super) async fn take_steps(self: &Arc<Self>, steps: &[Step]) -> Vec<Result<Outcome>> {
        let (mut key, mut outcomes) = (KeySteps::new(self, &steps[0].key), Vec::new());
        for step in steps {
            outcomes.push(key.take(&step.action).await);
        }
        let ids = outcomes.iter_mut().flatten().flat_map(Outcome::ids_mut).collect();
        if let Err(error) = self.offsets.apply(&self.requests, key.namespace(), ids).await {
            outcomes.fill(Err(error));
        }
        outcomes
    }
}
