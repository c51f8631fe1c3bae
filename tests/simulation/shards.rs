//! Programs that split shards through the library, while they come, leave and fail. Each shard is
//! checked as a lock of its own. Afterwards the shares must be even and stay as they are, and a new
//! program must move as few shards as it can.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dlock::Guard;
use dlock::host::Host;
use futures::FutureExt;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::Run;
use crate::history::Attempt;
use crate::machine::{Place, World};
use crate::store::Database;
use crate::workers::{Log, Worker, work};

const LOCK: &str = "partitions";
const LEASE: Duration = Duration::from_secs(2);
const FOR_EVER: Duration = Duration::from_secs(3600);
const FAULTS: usize = 6;
/// It covers the engine's longest wait for a lost answer, a pause, and then the moves.
const RECOVERY: Duration = Duration::from_secs(24);
/// A holder that ignores the request to hand over keeps its shard for up to a lease.
const TIME_TO_JOIN: Duration = Duration::from_secs(5);

struct Member {
    worker: Worker,
    leave: CancellationToken,
    /// The token of each shard that it works on.
    working: Arc<Mutex<BTreeMap<u32, u64>>>,
}

struct Group {
    world: Arc<World>,
    database: Arc<Database>,
    log: Log,
    shards: u32,
    members: Vec<Member>,
    started: usize,
}

pub async fn run(world: Arc<World>) -> Run {
    let (database, shards) = (Database::any(&world, LEASE), world.pick(1..10) as u32);
    let (log, members) = (Log::default(), Vec::new());
    let mut group = Group { world: world.clone(), database, log, shards, members, started: 0 };
    world.tell(&format!("{shards} shards"));
    (0..world.pick(1..4)).for_each(|_| group.add());
    for _ in 0..FAULTS {
        sleep(world.part_of(LEASE, 0..100)).await;
        group.strike();
    }
    *world.stormy.lock() = false;
    sleep(RECOVERY).await;

    let settled = group.expect_even_shares();
    sleep(LEASE * 2).await;
    group.expect("no shard moves while the members stay", group.tokens() == settled);
    group.add();
    sleep(TIME_TO_JOIN).await;
    let moved = group.expect_even_shares().into_iter().filter(|held| !settled.contains(held));
    let fewest = shards as usize / group.members.len();
    group.expect("a new member moves as few shards as it can", moved.count() == fewest);

    let run = Run::of(&world, &group.log, FAULTS, Duration::MAX);
    group.members.iter().for_each(|member| member.worker.machine.kill());
    run
}

impl Group {
    fn add(&mut self) {
        self.started += 1;
        let (name, place) = (format!("member {}", self.started), Place::default());
        self.world.tell(&format!("{name} starts"));
        let worker = Worker::direct(&self.world, &self.database, place, name, LEASE, &self.log);
        let member = Member { worker, leave: CancellationToken::new(), working: Arc::default() };
        let Member { worker, leave, working } = &member;
        let (program, working, count) = (worker.clone(), working.clone(), self.shards);
        let taking_part = leave.clone().run_until_cancelled_owned(async move {
            let mut shards = program.client.lock(LOCK).lease(LEASE).shards(count);
            while let Some(guard) = shards.next().await {
                let serving = serve(program.clone(), guard.unwrap(), working.clone());
                program.machine.spawn(serving.boxed());
            }
        });
        worker.machine.spawn(taking_part.map(drop).boxed());
        self.members.push(member);
    }

    fn strike(&mut self) {
        let index = self.world.pick(0..self.members.len() as u64) as usize;
        match self.world.pick(0..6) {
            0 => self.add(),
            1 | 2 if self.members.len() > 1 => {
                let (Member { worker, leave, .. }, dies) =
                    (self.members.remove(index), self.world.percent(50));
                self.world.tell(&format!("{} goes; it dies: {dies}", worker.name));
                if dies { worker.machine.kill() } else { leave.cancel() }
            }
            _ => self.world.tell(&self.members[index].worker.suffer(&self.database, true)),
        }
    }

    /// Each shard that a member works on, with its token.
    fn tokens(&self) -> Vec<(u32, u64)> {
        self.members.iter().flat_map(|member| member.working.lock().clone()).sorted().collect()
    }

    fn expect_even_shares(&self) -> Vec<(u32, u64)> {
        let (tokens, share) = (self.tokens(), self.shards as usize / self.members.len());
        let shares = self.members.iter().map(|member| member.working.lock().len()).collect_vec();
        self.world.tell(&format!("the shares are {shares:?}"));
        self.expect("each shard is held", tokens.iter().map(|held| held.0).eq(0..self.shards));
        self.expect("the shares are even", shares.iter().all(|n| (share..=share + 1).contains(n)));
        tokens
    }

    /// The checker reports an unmet expectation as a broken promise of progress.
    fn expect(&self, what: &str, is_met: bool) {
        let (key, asked) = (what.into(), self.world.now());
        let attempt = Attempt { key, asked, must_succeed: !is_met, ..Attempt::default() };
        self.log.begin(attempt, &self.members[0].worker.machine);
    }
}

/// Works on a shard. Half of the time it stops when asked, and otherwise only at the deadline.
async fn serve(worker: Worker, guard: Guard, working: Arc<Mutex<BTreeMap<u32, u64>>>) {
    let (world, shard, token) = (&worker.machine.world, guard.shard().unwrap(), guard.token());
    let (key, name) = (guard.key().to_string(), worker.name.clone());
    let attempt =
        Attempt { key, worker: name, permits: 1, asked: world.now(), ..Attempt::default() };
    let entry = worker.log.begin(attempt, &worker.machine);
    working.lock().insert(shard, token);
    let mut command = tokio::spawn(work(entry.clone(), token, guard.lease_state(), FOR_EVER));
    if world.percent(50) {
        guard.lost().await;
        command.abort();
    }
    let _ = (&mut command).await;
    if worker.machine.now() < guard.lease_state().borrow().deadline.stop_by {
        entry.write(token);
    }
    working.lock().retain(|number, held| (*number, *held) != (shard, token));
}
