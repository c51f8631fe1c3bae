//! The programs that hold locks. This executable becomes one of them, in the run's directory.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use dlock::client::Progress;
use dlock::{Client, Guard, Lock};
use futures::StreamExt;
use futures::future::join_all;
use nix::sys::signal::{SigSet, Signal};
use tokio::time::sleep;

use crate::cues::Cues;
use crate::health;
use crate::journal::{Journal, now};
use crate::locks::{
    ACCOUNT, CROWDED, Claim, ELECTED, FAR_LIBRARY, LEASE, LockUse, MUTEX, PARTITIONS, READ_WRITE,
    ROTA, SEMAPHORE, SHARDS, permits,
};

pub const COMMAND: &str = "--as-command";
pub const LIBRARY: &str = "--as-library";
const BETWEEN_WRITES: Duration = Duration::from_millis(40);
/// Jobs end on it, so that their releases and the next claims share writes.
const BEAT: Duration = Duration::from_millis(100);
/// Enough to keep a queue on each tagged key.
const TASKS: [(&str, usize); 3] = [(MUTEX, 1), (SEMAPHORE, 3), (READ_WRITE, 5)];
/// Two near libraries with this many claims each make a queue that the engine reads in ranges.
const CROWD: usize = 11;
/// Each member reads the group ten times in a lease, so not every library takes part.
const SHARD_MEMBERS: [&str; 3] = ["library-1", "library-2", "api-1"];
/// The far library's job in a crowd, which takes renewals.
pub const FAR_JOB: Duration = LEASE.saturating_add(Duration::from_millis(500));

pub fn some_ms(range: Range<u64>) -> Duration {
    Duration::from_millis(rand::random_range(range))
}

/// The command under `dlock run`. It knows nothing of deadlines, and only SIGKILL stops it.
pub fn command(claim: &str) {
    SigSet::from(Signal::SIGTERM).thread_block().expect("block SIGTERM");
    let slot = env::var("DLOCK_SLOT").expect("a slot").parse().expect("a number");
    let claim = Claim::parse(claim).expect("a claim").in_slot(slot);
    let token = env::var("DLOCK_FENCING_TOKEN").expect("a token").parse().expect("a number");
    let (journal, cues) = (Journal::open(Path::new(".")), Cues::new(Path::new(".")));
    let end = now() + some_ms(50..250);
    loop {
        journal.write(&claim, token, now());
        if now() >= end && !(claim.lock == MUTEX && cues.has_long_job(&claim.worker)) {
            return;
        }
        thread::sleep(BETWEEN_WRITES / 4);
    }
}

/// A long-lived program that takes several locks over and over through one client.
#[tokio::main(flavor = "current_thread")]
pub async fn library(worker: &str, namespace: &str) {
    let way =
        if env::var_os("DLOCK_BACKEND").is_some() { LockUse::Library } else { LockUse::ClaimApi };
    let library = Library {
        worker,
        way,
        client: Client::from_env().await.expect("a client").in_namespace(namespace),
        journal: Journal::open(Path::new(".")),
        cues: Cues::new(Path::new(".")),
    };
    // A claim through the API costs several times more, and cannot be for a lock that elects pods.
    let is_direct = way == LockUse::Library;
    // The far one would slow every queue down to its own pace.
    let has_extras = is_direct && worker != FAR_LIBRARY;
    let rota = ROTA.into_iter().chain(is_direct.then_some(ELECTED)).collect();
    let untagged = library.contend(rota, false, false);
    let tasks = TASKS.into_iter().flat_map(|(lock, count)| {
        (0..if has_extras { count } else { 1 }).map(move |index| (lock, index > 0))
    });
    let tagged = tasks.map(|(lock, is_extra)| library.contend(vec![lock], true, is_extra));
    let crowd = (0..if has_extras { CROWD } else { is_direct.into() }).map(|_| library.crowd());
    let probe = async {
        if is_direct {
            health::probe(worker, namespace, &library.journal).await;
        }
    };
    let shards = async {
        if SHARD_MEMBERS.contains(&worker) {
            library.split_shards().await;
        }
    };
    tokio::join!(untagged, join_all(tagged), join_all(crowd), probe, library.transfers(), shards);
}

struct Library<'a> {
    worker: &'a str,
    way: LockUse,
    client: Client,
    journal: Journal,
    cues: Cues,
}

impl Library<'_> {
    /// An extra task works only in a hurry.
    async fn contend(&self, locks: Vec<&str>, tagged: bool, is_extra: bool) {
        for &lock in locks.iter().cycle().skip(rand::random_range(..locks.len())) {
            while is_extra && !self.cues.must_hurry() {
                sleep(BEAT * 5).await;
            }
            let tag = tagged.then(|| if lock == MUTEX { self.cues.tag() } else { 0 });
            let claim = Claim { tag, ..Claim::new(self.worker, self.way, lock) };
            self.take(claim).await;
            let hurries = self.way == LockUse::Library && self.worker != FAR_LIBRARY;
            let longest_rest = match (tagged, lock) {
                (true, _) if hurries && self.cues.must_hurry() => continue,
                // Here a victim needs a successor.
                (true, MUTEX) => 2000,
                (true, _) => 4000,
                (false, _) => 6000,
            };
            sleep(some_ms(0..longest_rest)).await;
        }
    }

    async fn crowd(&self) {
        loop {
            match self.cues.must_crowd() {
                true => self.take(Claim::new(self.worker, self.way, CROWDED)).await,
                false => sleep(BEAT * 5).await,
            }
        }
    }

    /// Two transfers that begin together and name their accounts in opposite orders would deadlock
    /// if the locks were taken as named.
    async fn transfers(&self) {
        loop {
            let from = rand::random_range(0..3);
            let to = (from + rand::random_range(1..3)) % 3;
            tokio::join!(self.transfer([from, to]), self.transfer([to, from]));
            sleep(some_ms(0..6000)).await;
        }
    }

    async fn transfer(&self, accounts: [u32; 2]) {
        let claims = accounts
            .map(|tag| Claim { tag: Some(tag), ..Claim::new(self.worker, self.way, ACCOUNT) });
        let [from, to] = claims.each_ref().map(|claim| self.lock(claim));
        let guard = from.and(to).acquire().await.expect("both accounts");
        let writes = claims.iter().zip(guard.tokens());
        join_all(writes.map(|(claim, (_, token))| self.work(claim, token, &guard))).await;
    }

    /// Each shard is given up after a while, so that every round of faults meets new grants.
    async fn split_shards(&self) {
        let shards = self.lock(&Claim::new(self.worker, self.way, PARTITIONS)).shards(SHARDS);
        let serve = async |guard: dlock::Result<Guard>| {
            let (guard, end) = (guard.expect("a shard"), now() + some_ms(1000..8000));
            let claim =
                Claim { tag: guard.shard(), ..Claim::new(self.worker, self.way, PARTITIONS) };
            let mut time = now();
            // A request to hand the shard over looks like a loss, so none is noted.
            while guard.is_held() && time < end {
                self.journal.write(&claim, guard.token(), time);
                sleep(BETWEEN_WRITES).await;
                time = now();
            }
        };
        shards.for_each_concurrent(None, serve).await;
    }

    async fn take(&self, mut claim: Claim) {
        match self.acquire(&mut claim).await {
            Ok(guard) => self.work(&claim.in_slot(guard.slot()), guard.token(), &guard).await,
            Err(dlock::Error::NotAcquired(_) | dlock::Error::Unreachable(_)) => {}
            Err(error) => panic!("{claim}: {error:?}"),
        }
    }

    fn lock(&self, claim: &Claim) -> Lock {
        let mut lock = self.client.lock(&claim.lock).holder(self.worker);
        lock = lock.lease(LEASE).permits(permits(&claim.lock));
        if let Some(tag) = claim.tag {
            lock = lock.tag(&tag.to_string());
        }
        if claim.shared { lock.shared() } else { lock }
    }

    /// It notes in `claim` which priority it chose, and when it was in the queue.
    async fn acquire(&self, claim: &mut Claim) -> dlock::Result<Guard> {
        let mut lock = self.lock(claim);
        match rand::random_range(0..40) {
            0 => return lock.try_acquire().await,
            1 => return lock.acquire_within(some_ms(1..100)).await,
            2 => claim.priority = 1,
            _ => {}
        }
        let queued = Arc::new(OnceLock::new());
        // A claim that reports nothing joins in another way, which needs its faults too.
        if rand::random_bool(0.75) {
            let queued = queued.clone();
            lock = lock.on_progress(move |progress| {
                if let Progress::Waiting(_) = progress {
                    queued.get_or_init(now);
                }
            });
        }
        let guard = lock.priority(claim.priority).acquire().await;
        claim.queued = queued.get().copied();
        guard
    }

    async fn work(&self, claim: &Claim, token: u64, guard: &Guard) {
        let end = match (self.worker, &*claim.lock) {
            (FAR_LIBRARY, CROWDED) => now() + FAR_JOB,
            _ => BEAT.mul_f64((now().div_duration_f64(BEAT) + 0.2).ceil()),
        };
        let lasts = || {
            claim.lock == MUTEX
                && self.cues.has_long_job(self.worker)
                && claim.tag == Some(self.cues.tag())
        };
        loop {
            // Read before the check: the library cannot stop a write once the check has passed.
            let time = now();
            if !guard.is_held() {
                return self.journal.note_loss(claim, token, now());
            }
            self.journal.write(claim, token, time);
            if time >= end && !lasts() {
                return;
            }
            sleep(if time < end { BETWEEN_WRITES.min(end - time) } else { BETWEEN_WRITES }).await;
        }
    }
}
