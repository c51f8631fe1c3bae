//! A key's background work: watching, removing dead claims, and telling followers.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::future::{BoxFuture, join_all, try_join_all};
use futures::stream::FuturesUnordered;
use zookeeper_client as zk;

use super::fault::{Fault, Try, if_present};
use super::heartbeat;
use super::keys::Keys;
use super::node::{Node, is_kept};
use super::session::Session;
use super::slot::{Slot, State};
use crate::lock::{Error, HeartbeatRef, Instant, Record, Result};
use crate::store::Following;

/// How long an empty key is remembered, and how long a joiner has to finish its own reordering.
const MOMENT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(250);
const NEVER: Instant = Instant(Duration::MAX);

/// What a watch is on: a node's name, or none for the parent's children.
type Target = Option<Arc<str>>;

pub async fn run(keys: Arc<Keys>, slot: Arc<Slot>) {
    let idle_since = keys.host.now();
    let mut tender = Tender {
        keys,
        slot,
        session: None,
        watched: HashSet::new(),
        watches: FuturesUnordered::new(),
        must_look: false,
        just_left: None,
        heartbeats: HashMap::new(),
        disorder_since: None,
        told: None,
        idle_since,
        revision: 0,
    };
    loop {
        // Boxed, so that an idle key costs little memory.
        let due = match Box::pin(tender.round()).await {
            Ok(due) => due,
            Err(fault) => tender.recover(fault),
        };
        let retire_at = tender.retire_at();
        if retire_at <= tender.keys.host.now() && tender.keys.retire(&tender.slot) {
            return tender.remove_parent().await;
        }
        tender.sleep(due.min(retire_at.max(tender.keys.host.now() + MOMENT))).await;
    }
}

struct Tender {
    keys: Arc<Keys>,
    slot: Arc<Slot>,
    session: Option<Arc<Session>>,
    watched: HashSet<Target>,
    watches: FuturesUnordered<BoxFuture<'static, (Target, zk::EventType)>>,
    must_look: bool,
    /// A node that a release here has deleted, and will soon take out of the line.
    just_left: Target,
    /// The heartbeats that claims here live by, and whether each looks over.
    heartbeats: HashMap<HeartbeatRef, (Following, Arc<AtomicBool>)>,
    disorder_since: Option<Instant>,
    /// What followers were last told.
    told: Option<Result<Arc<Record>>>,
    /// When the line last changed, and its revision then.
    idle_since: Instant,
    revision: u64,
}

impl Tender {
    /// Does what is due, and says when more will be.
    async fn round(&mut self) -> Try<Instant> {
        let session = self.keys.link.session().await?;
        if self.session.replace(session.clone()).is_some_and(|old| !Arc::ptr_eq(&old, &session)) {
            self.slot.state.lock().in_doubt = true;
        }
        let work = async {
            self.catch_up(&session).await?;
            self.watch_nodes(&session).await?;
            self.tell(None);
            self.stand_in_for_renewals(&session).await?;
            self.remove_orphans(&session).await?;
            let next_expiry = self.remove_expired(&session).await?;
            Ok(next_expiry.min(self.finish_reordering(&session).await?))
        };
        session.during(work).await
    }

    fn recover(&mut self, fault: Fault) -> Instant {
        let pause = match fault {
            Fault::Raced => Duration::ZERO,
            Fault::Interrupted(_) => RETRY,
            Fault::Final(error) => {
                self.tell(Some(error));
                MOMENT
            }
        };
        self.slot.state.lock().in_doubt = true;
        self.keys.host.now() + pause
    }

    async fn sleep(&mut self, until: Instant) {
        let over = self.session.as_ref().map(|session| session.over.clone());
        let over = over.filter(|_| !self.watches.is_empty());
        tokio::select! {
            Some((target, event)) = self.watches.next() => {
                self.note(target, event);
            }
            () = self.slot.wake.notified() => {}
            () = self.keys.host.sleep_until(until) => {}
            Some(()) = futures::future::OptionFuture::from(over.map(|over| over.cancelled_owned())) => {
                self.watches.clear();
                self.watched.clear();
            }
        }
    }

    fn note(&mut self, target: Target, event: zk::EventType) {
        let state = self.slot.state.lock();
        if target.is_some() && target == state.leaving && event == zk::EventType::NodeDeleted {
            self.just_left = target.clone();
        } else {
            // A node whose data changed is read when it is watched again.
            self.must_look |= target.is_none() || event != zk::EventType::NodeDataChanged;
        }
        self.watched.remove(&target);
    }

    /// Claims are watched for long enough to see them expire, even if nobody waits any more.
    fn retire_at(&mut self) -> Instant {
        let (now, mut state) = (self.keys.host.now(), self.slot.state.lock());
        if std::mem::replace(&mut self.revision, state.revision) != state.revision {
            self.idle_since = now;
        }
        let session = self.session.as_ref().filter(|session| !session.over.is_cancelled());
        let nodes = state.line.nodes();
        // A node for which the session had no room is persistent.
        let renewed_here = |node: &Node| {
            let has_lease = node.request().heartbeat.is_none() && !is_kept(&node.claim);
            node.stamp.session == 0 && has_lease && self.keys.made(node.claim.beat)
        };
        let is_own = |node: &Node| {
            session.is_some_and(|own| own.id() == node.stamp.session || renewed_here(node))
        };
        if !state.followers.is_empty() || nodes.iter().any(is_own) {
            return NEVER;
        }
        let ours = nodes.iter().filter(|node| !node.is_foreign());
        let longest = ours.map(|node| node.request().lease).max().unwrap_or_default();
        let retire_at = self.idle_since + longest + MOMENT;
        // Nodes of a session that is over go with it, and a damaged key stays so.
        if retire_at <= now && (session.is_none() || matches!(self.told, Some(Err(_)))) {
            state.in_doubt = false;
        }
        retire_at
    }

    /// By default the server deletes only 10,000 empty containers a minute, and the rest pile up.
    async fn remove_parent(self) {
        let is_empty = {
            let state = self.slot.state.lock();
            state.line.nodes().is_empty() && state.parent_is_missing() == Some(false)
        };
        // Beside Curator, the parent may be another program's.
        if let Some(session) = self.session.filter(|session| is_empty && !session.layout.curator) {
            // It fails if the key is in use again, so it shares no transaction.
            let delete = session.client.delete(&self.slot.parent, None);
            session.over.run_until_cancelled(delete).await;
        }
    }

    async fn catch_up(&mut self, session: &Session) -> Try<()> {
        let (in_doubt, followed) = {
            let mut state = self.slot.state.lock();
            if state.in_doubt {
                (state.leaving, self.just_left) = (None, None);
            }
            (std::mem::take(&mut state.in_doubt), !state.followers.is_empty())
        };
        if in_doubt {
            // They may be those of an earlier session.
            self.watches.clear();
            self.watched.clear();
        }
        let newly_followed = followed && !self.watched.contains(&None);
        if newly_followed {
            self.keep_watch(session, None, session.watch_children(&self.slot.parent).await?);
        }
        let must_look = std::mem::take(&mut self.must_look);
        if in_doubt || newly_followed && self.told.is_none() {
            self.slot.look_afresh(session).await?;
        } else if must_look || newly_followed {
            self.slot.look(session).await?;
        }
        Ok(())
    }

    fn keep_watch(&mut self, session: &Session, target: Target, watcher: zk::OneshotWatcher) {
        let event = session.event(watcher);
        self.watched.insert(target.clone());
        self.watches.push(Box::pin(async move { (target, event.await) }));
    }

    async fn watch_nodes(&mut self, session: &Session) -> Try<()> {
        let mut names = worth_watching(&self.slot.state.lock(), session.id());
        names.retain(|name| {
            let target = Some(name.clone());
            !self.watched.contains(&target) && target != self.just_left
        });
        let paths: Vec<_> = names.iter().map(|name| self.slot.path(name)).collect();
        let reads: Vec<_> = paths.iter().map(|p| session.client.get_and_watch_data(p)).collect();
        let mut fits = true;
        for ((name, path), answer) in names.into_iter().zip(&paths).zip(join_all(reads).await) {
            let Some((data, stat, watcher)) = if_present(answer)? else {
                fits = false;
                continue;
            };
            self.keep_watch(session, Some(name), watcher);
            fits &= session.parse(path, &data, &stat)?.is_some_and(|node| self.slot.refresh(node));
        }
        if !fits {
            self.slot.look(session).await?;
        }
        Ok(())
    }

    fn tell(&mut self, error: Option<Error>) {
        let (news, listeners) = {
            let mut state = self.slot.state.lock();
            if state.followers.is_empty() {
                self.told = error.map(Err);
                return;
            }
            // The first follower came during this round, and the next will look for it.
            if error.is_none() && !self.watched.contains(&None) {
                return;
            }
            let news = error.map_or_else(|| Ok(Arc::new(state.line.record())), Err);
            let newcomers = std::mem::take(&mut state.newcomers);
            let listeners: Vec<_> = match self.told.as_ref() == Some(&news) {
                true => {
                    newcomers.iter().filter_map(|id| state.followers.get(id)).cloned().collect()
                }
                false => state.followers.values().cloned().collect(),
            };
            (news, listeners)
        };
        for listener in listeners {
            listener(&self.slot.key, news.clone());
        }
        self.told = Some(news);
    }

    fn nodes(&self, wanted: impl Fn(&Node) -> bool) -> Vec<Node> {
        self.slot.state.lock().line.nodes().iter().filter(|node| wanted(node)).cloned().collect()
    }

    /// A claim that lives by a heartbeat has no renewal to write down when its grant began, and
    /// a copy that a repeated join left of it would never expire.
    async fn stand_in_for_renewals(&mut self, session: &Session) -> Try<()> {
        for node in self.nodes(|node| node.request().heartbeat.is_some()) {
            let copies = self.slot.delete_copies(&self.slot.state.lock().line, &node);
            if !copies.is_empty() {
                return self.slot.commit(session, copies).await;
            }
            if node.holds() && node.claim.holding.is_none() {
                self.slot.set(session, &node, node.granted_claim(), false).await?;
            }
        }
        Ok(())
    }

    /// Removes the claims whose heartbeat is over. The heartbeat's own tender ends that.
    async fn remove_orphans(&mut self, session: &Session) -> Try<()> {
        let nodes = self.nodes(|node| node.request().heartbeat.is_some() && !is_kept(&node.claim));
        let used: HashSet<_> = nodes.iter().flat_map(|node| &node.request().heartbeat).collect();
        self.heartbeats.retain(|reference, _| used.contains(reference));
        for reference in used {
            let (keys, slot) = (&self.keys, &self.slot);
            let (_, looks_over) = (self.heartbeats.entry(reference.clone()))
                .or_insert_with(|| follow_heartbeat(keys, slot, reference));
            if !looks_over.load(Ordering::SeqCst) {
                continue;
            }
            // Read after the claims, it is no older than they are.
            let life = keys.slot(&reference.key)?;
            life.look_afresh(session).await?;
            if life.state.lock().line.record().find(heartbeat::life(reference)).is_some() {
                looks_over.store(false, Ordering::SeqCst);
                continue;
            }
            let orphans =
                nodes.iter().filter(|n| n.request().heartbeat.as_ref() == Some(reference));
            remove(slot, session, orphans).await?;
        }
        Ok(())
    }

    async fn remove_expired(&mut self, session: &Session) -> Try<Instant> {
        let (now, wall) = (self.keys.host.now(), self.keys.host.wall());
        let is_due = |node: &Node| node.expiry(now, wall).is_some_and(|expiry| expiry <= now);
        let paths: Vec<_> = self.nodes(is_due).iter().map(|n| self.slot.path(&n.name)).collect();
        if !paths.is_empty() {
            // Most were renewed unwatched, and a read costs less than a delete that fails.
            let reads: Vec<_> = paths.iter().map(|path| session.client.get_data(path)).collect();
            let mut fits = true;
            for (path, answer) in paths.iter().zip(join_all(reads).await) {
                let found =
                    if_present(answer)?.map(|(data, stat)| session.parse(path, &data, &stat));
                fits &= found.transpose()?.flatten().is_some_and(|node| self.slot.refresh(node));
            }
            if !fits {
                self.slot.look(session).await?;
            }
            remove(&self.slot, session, self.nodes(is_due).iter()).await?;
        }
        let line = &self.slot.state.lock().line;
        Ok(line.nodes().iter().filter_map(|node| node.expiry(now, wall)).min().unwrap_or(NEVER))
    }

    /// For a joiner that died half-way.
    async fn finish_reordering(&mut self, session: &Session) -> Try<Instant> {
        if self.slot.state.lock().line.out_of_turn().is_empty() {
            self.disorder_since = None;
            return Ok(NEVER);
        }
        let now = self.keys.host.now();
        let due = *self.disorder_since.get_or_insert(now) + MOMENT;
        if due <= now {
            self.disorder_since = None;
            self.slot.restore_order(session).await?;
        }
        Ok(due)
    }
}

/// Those in the way of this process's first waiter, since its others cannot hold before that one.
fn worth_watching(state: &State, session: i64) -> Vec<Arc<str>> {
    let line = &state.line;
    let is_local =
        |node: &Node| node.stamp.session == session || state.callers.contains_key(node.claim.id());
    let first = line.waiters().iter().position(is_local);
    let in_the_way = first.map(|index| line.in_the_way(&line.waiters()[index]));
    // Seeing each renewal of the holders is what dates their expiry exactly.
    let holders = (first == Some(0) || !state.followers.is_empty()).then(|| line.holders());
    let nodes = in_the_way.into_iter().chain(holders).flatten();
    let names: HashSet<_> = nodes.map(|node| node.name.clone()).collect();
    names.into_iter().collect()
}

fn follow_heartbeat(
    keys: &Arc<Keys>,
    slot: &Arc<Slot>,
    reference: &HeartbeatRef,
) -> (Following, Arc<AtomicBool>) {
    let looks_over = Arc::new(AtomicBool::new(false));
    let (life, slot, flag) =
        (heartbeat::life(reference).to_owned(), Arc::downgrade(slot), looks_over.clone());
    let listener = move |_: &_, record: Result<Arc<Record>>| {
        if record.is_ok_and(|record| record.find(&life).is_none())
            && let Some(slot) = slot.upgrade()
        {
            flag.store(true, Ordering::SeqCst);
            slot.wake.notify_one();
        }
    };
    (keys.follow(&reference.key, Arc::new(listener)), looks_over)
}

async fn remove(slot: &Slot, session: &Session, nodes: impl Iterator<Item = &Node>) -> Try<()> {
    let deletes: Vec<_> =
        nodes.map(|node| session.write(slot.write(vec![slot.delete(node)]))).collect();
    match try_join_all(deletes).await?.pop().and_then(|written| written.listing) {
        Some(listing) => slot.absorb(session, listing, None).await,
        None => Ok(()),
    }
}
