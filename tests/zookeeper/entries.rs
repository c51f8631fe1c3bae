//! The store by itself: batches, nodes that move, watches, and the cost of a long queue.

use std::collections::HashSet;
use std::sync::Arc;

use dlock::lock::{Claim, Key, StoredClaim, WallTime};
use dlock::store::{
    Action, Change, Compatibility, Config, EntryId, Interest, Lifetime, Notify, Outcome, Read,
    Step, Store, Value, zookeeper,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::fixture::*;
use crate::support::{Direction, Proxy};

/// One process's store, and what it reports.
struct Process {
    store: Arc<dyn Store>,
    changes: UnboundedReceiver<Change>,
}

impl Process {
    fn new(config: &Config) -> Self {
        let (store, (sink, changes)) = (zookeeper::open(config).unwrap(), unbounded_channel());
        store.report_to(Arc::new(move |change| drop(sink.send(change))));
        Self { store, changes }
    }

    async fn take(&self, steps: impl IntoIterator<Item = (&Key, Action)>) -> Vec<Outcome> {
        let step = |(key, action): (&Key, _)| Step { key: key.clone(), action, notify: Notify::No };
        let steps: Vec<_> = steps.into_iter().map(step).collect();
        let answer = self.store.exchange(0, &steps).await.unwrap();
        answer.outcomes.into_iter().map(Result::unwrap).collect()
    }

    async fn write(&self, key: &Key, action: Action) -> EntryId {
        written(self.take([(key, action)]).await.remove(0))
    }

    async fn remove(&self, key: &Key, id: EntryId) {
        assert_eq!(self.take([(key, Action::Remove(id))]).await, [Outcome::Removed]);
    }

    async fn read(&self, key: &Key, read: Read) -> Vec<u64> {
        match self.take([(key, Action::Read(read))]).await.remove(0) {
            Outcome::Read(entries) => entries.iter().map(|entry| entry.id.position).collect(),
            other => panic!("{other:?}"),
        }
    }

    async fn hear(&mut self) -> Change {
        tokio::time::timeout(PATIENCE, self.changes.recv()).await.expect("no news").unwrap()
    }
}

fn value(lifetime: Lifetime) -> Value {
    let claim = Claim::new(request("any", LONG), WallTime(0));
    Value { lifetime, ..Value::new(&StoredClaim::from(claim)) }
}

fn append() -> Action {
    Action::Append { value: value(Lifetime::Renewed), ahead_after: Some(0) }
}

fn renew(id: &EntryId) -> Action {
    Action::Update(id.clone(), value(Lifetime::Renewed))
}

fn written(outcome: Outcome) -> EntryId {
    match outcome {
        Outcome::Written(id, _) => id,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_missed_step_fails_no_other_and_positions_follow_the_steps() {
    let process = Process::new(&config(&new_root()));
    let [missed, renewed, new, busy] = ["missed", "renewed", "new", "busy"].map(key);
    let stale = process.write(&missed, append()).await;
    process.write(&missed, renew(&stale)).await;
    let (held, moved) =
        (process.write(&renewed, append()).await, process.write(&busy, append()).await);

    let mut outcomes = (process.take([
        (&missed, Action::Remove(stale)),
        (&renewed, renew(&held)),
        (&new, append()),
        (&busy, append()),
        (&busy, Action::MoveBack(moved, value(Lifetime::Unchanged))),
        (&busy, append()),
    ]))
    .await;
    assert_eq!(outcomes.remove(0), Outcome::Missed);
    let positions: Vec<_> = outcomes.into_iter().map(|outcome| written(outcome).position).collect();
    assert_eq!(process.read(&renewed, Read::ALL).await, [held.position]);
    assert_eq!(process.read(&new, Read::ALL).await, positions[1..2]);
    assert_eq!(process.read(&busy, Read::ALL).await, positions[2..]);
}

#[tokio::test]
async fn a_node_that_keeps_moving_is_never_missed_or_reported_as_removed() {
    let (config, key) = (config(&new_root()), key("lock"));
    let [first, second, mut reader, mut follower] = [(); 4].map(|()| Process::new(&config));
    let mut holder = first.write(&key, append()).await;
    let waiter = reader.write(&key, append()).await;
    let (both, known) = ([holder.position, waiter.position], vec![holder.clone(), waiter.clone()]);
    reader.store.set_interest(&key, Interest::Entries(vec![holder.clone()]));
    follower.store.set_interest(&key, Interest::Key);
    assert_eq!(follower.hear().await, Change::Touched(key.clone()));
    assert_eq!(follower.read(&key, Read::ALL).await, both);

    let moving = async {
        for owner in [&second, &first].into_iter().cycle().take(100) {
            holder = owner.write(&key, renew(&holder)).await;
        }
    };
    let reading = async {
        let ahead = Read { up_to: waiter.position, fresh: false, ..Read::ALL };
        let named = Read { known: Some(known), ..ahead.clone() };
        for read in [Read::ALL, ahead, named].into_iter().cycle().take(60) {
            assert_eq!(reader.read(&key, read).await, both);
        }
    };
    tokio::join!(moving, reading);

    let last = Change::Written(key.clone(), both[0], Some(holder.version));
    while let change = reader.hear().await
        && change != last
    {
        assert!(matches!(change, Change::Written(..)), "{change:?}");
    }
    reader.remove(&key, waiter).await;
    while let change = follower.hear().await
        && change != Change::Removed(key.clone(), both[1])
    {
        assert_eq!(change, Change::Written(key.clone(), both[0], None));
    }
    first.remove(&key, holder).await;
    assert_eq!(reader.hear().await, Change::Removed(key, both[0]));
}

#[tokio::test]
async fn a_read_of_a_whole_key_shows_an_entry_that_keeps_going_to_the_back() {
    let (config, key) = (config(&new_root()), key("lock"));
    let (mover, reader) = (Process::new(&config), Process::new(&config));
    let mut id = mover.write(&key, append()).await;
    let moving = async {
        for _ in 0..200 {
            id = mover.write(&key, Action::MoveBack(id, value(Lifetime::Unchanged))).await;
        }
    };
    let reading = async {
        let mut reads = 0;
        while reads < 100 {
            match reader.take([(&key, Action::Read(Read::ALL))]).await.remove(0) {
                Outcome::Read(entries) => assert_eq!(entries.len(), 1),
                Outcome::Missed => continue,
                other => panic!("{other:?}"),
            }
            reads += 1;
        }
    };
    tokio::join!(moving, reading);
}

#[tokio::test]
async fn beside_curator_a_lifetime_decides_the_session_and_the_sequence() {
    let (url, key) = (new_root(), key("lock"));
    let config = Config { compatibility: Some(Compatibility::Curator), ..config(&url) };
    let (owner, other) = (Process::new(&config), Process::new(&config));
    let (plain, mut id) = (plain_client(&url).await, owner.write(&key, append()).await);
    let (position, session) = (id.position, owner.store.session().unwrap());
    for (writer, lifetime, session, end) in [
        (&other, Lifetime::Unchanged, session, "-lock-0000000000"),
        (&owner, Lifetime::Persistent, 0, "-lock-0000000000"),
        (&owner, Lifetime::Heartbeat, session, "-lock-0000000000"),
        (&owner, Lifetime::Finished, 0, "-kept"),
    ] {
        id = writer.write(&key, Action::Update(id, value(lifetime))).await;
        let [name] = &plain.list_children("/lock").await.unwrap()[..] else {
            panic!("no one node")
        };
        let stat = plain.check_stat(&format!("/lock/{name}")).await.unwrap().unwrap();
        assert_eq!(stat.ephemeral_owner.cast_unsigned(), session, "{lifetime:?}");
        assert!(name.ends_with(end), "{lifetime:?}: {name}");
        assert_eq!(other.read(&key, Read::ALL).await, [position]);
    }
}

/// The bytes that a waiter exchanges for a renewal and its grant, with `others` on each side of it.
async fn cost_of_a_handover(others: usize) -> u64 {
    let (url, key) = (new_root(), key("lock"));
    let (proxy, proxied) = Proxy::for_url(&url);
    let (crowd, mut waiter) = (Process::new(&config(&url)), Process::new(&config(&proxied)));
    // As in the engine's batches, which read what is ahead only once.
    let unread = || Action::Append { value: value(Lifetime::Renewed), ahead_after: None };
    let join = async || crowd.take((0..others).map(|_| (&key, unread()))).await;
    let mut ahead: Vec<_> = join().await.into_iter().map(written).collect();
    let own = waiter.write(&key, append()).await;
    join().await;
    let holder = ahead.pop().unwrap();
    crowd.take(ahead.into_iter().map(|id| (&key, Action::Remove(id)))).await;
    assert_eq!(crowd.read(&key, Read::ALL).await.len(), others + 2);

    let bytes = || proxy.bytes(Direction::ToServer) + proxy.bytes(Direction::ToClient);
    let (before, front) = (bytes(), Read { up_to: own.position, ..Read::ALL });
    waiter.store.set_interest(&key, Interest::Entries(vec![holder.clone()]));
    let own = waiter.write(&key, renew(&own)).await;
    let in_the_way = Read { known: Some(vec![holder.clone(), own.clone()]), ..front.clone() };
    assert_eq!(waiter.read(&key, in_the_way).await, [holder.position, own.position]);
    crowd.remove(&key, holder.clone()).await;
    assert_eq!(waiter.hear().await, Change::Removed(key.clone(), holder.position));
    assert_eq!(waiter.read(&key, front).await, [own.position]);
    bytes() - before
}

#[tokio::test]
async fn a_handover_costs_no_more_in_a_long_queue() {
    let (short, long) = (cost_of_a_handover(10).await, cost_of_a_handover(500).await);
    println!("a handover took {short} bytes in a short queue, and {long} in a long one");
    assert!(long < short * 3 / 2, "{long} bytes against {short}");
}

async fn keys_are_watched_again_after_a_reconnection(count: usize) {
    let url = new_root();
    let (proxy, proxied) = Proxy::for_url(&url);
    let (writer, mut follower) = (Process::new(&config(&url)), Process::new(&config(&proxied)));
    let keys: HashSet<_> = (0..count).map(|number| key(&format!("lock-{number}"))).collect();
    keys.iter().for_each(|key| follower.store.set_interest(key, Interest::Key));
    let mut hear_of = async |mut keys: HashSet<Key>, expected: fn(Key) -> Change| {
        while !keys.is_empty() {
            let change = follower.hear().await;
            if let Some(key) = change.key().filter(|key| change == expected((*key).clone())) {
                keys.remove(key);
            }
        }
    };
    hear_of(keys.clone(), Change::Touched).await;
    proxy.disconnect();
    hear_of(keys.clone(), Change::Touched).await;

    let some: HashSet<_> = keys.into_iter().take(100).collect();
    writer.take(some.iter().map(|key| (key, append()))).await;
    hear_of(some, Change::Appended).await;
}

#[tokio::test]
async fn a_few_keys_are_watched_again_after_a_reconnection() {
    keys_are_watched_again_after_a_reconnection(10).await;
}

/// The client library cannot restore so many watches, so this takes a new session.
#[tokio::test]
async fn ten_thousand_keys_are_watched_again_after_a_reconnection() {
    keys_are_watched_again_after_a_reconnection(10_000).await;
}
