//! Two replicas of the operator elect among pods and serve `holder` locks: a storm of faults,
//! recovery, and then one failover that must be prompt.

mod api_server;
mod faults;
mod operator;
mod pipelines;
mod pods;
mod shards;
mod witness;

use std::sync::Arc;
use std::time::Duration;

use dlock::Client;
use dlock::host::Host;
use dlock::lock::Key;
use dlock::store::ChangeFeed;
use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use self::api_server::{ApiServer, Kind};
use self::operator::Replica;
use self::pods::Pod;
use self::shards::{FIRST_SHARD, SHARDS};
use crate::Run;
use crate::history::Attempt;
use crate::machine::{Machine, World};
use crate::network::{PATHS, Path};
use crate::store::Database;
use crate::workers::{Log, Worker};

/// The keys of the election and of the `holder` locks.
const WEB: &str = "team/web";
const DEPLOY: &str = "team/deploy";
/// Under this key, a pod counts as holding until it has stopped.
const WEB_AT_WORK: &str = "team/web, at work";
/// Under this key, programs meet the `holder` locks that no outage of the operator may end.
const DEPLOY_WITH_PROGRAMS: &str = "team/deploy, with programs";

/// The names of the elections, which are also their pods' `app` labels.
const ELECTIONS: [&str; 2] = ["web", "twin"];
const PODS: usize = 3;
const PIPELINES: usize = 2;
const STORM: Duration = Duration::from_secs(20);
/// A lock that nobody can get for this long after the storm is stuck.
const RECOVERY: Duration = Duration::from_secs(90);
/// What "at once" may take: a few messages.
const AT_ONCE: Duration = Duration::from_millis(300);

/// What may fail in one run, and so what is promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FaultProfile {
    /// One replica at a time. No mark, grant or place in a queue may be lost.
    OneReplica,
    /// The backend and the ways to it. Marks must go before a program can get the key.
    Backend,
    /// Anything, all at once. No program competes with a pod, since nobody may be left to unmark it.
    Everything,
}

struct Cluster {
    world: Arc<World>,
    weather: FaultProfile,
    lease: Duration,
    permits: u32,
    /// Whether a second election and a pipeline want the election's key too.
    shares_key: bool,
    has_shards: bool,
    api: Arc<ApiServer>,
    /// The built-in backend, which elects the reconciler.
    leases: Arc<Database>,
    /// The locks' backend, which may be the built-in one.
    database: Arc<Database>,
    pods: Mutex<Vec<Arc<Pod>>>,
    history: Mutex<Vec<Attempt>>,
}

pub async fn run(world: Arc<World>, shares_key: bool, has_shards: bool) -> Run {
    let cluster = Cluster::new(world, shares_key, has_shards);
    let (world, log) = (&cluster.world, Log::default());
    let mut replicas = [(); 2].map(|()| Replica::start(&cluster));
    let (users, programs) = (cluster.start_users(), cluster.start_programs(&log));
    sleep(world.part_of(cluster.lease, 30..100)).await;
    let mut faults = 0;
    while world.now() < STORM {
        faults += 1;
        faults::strike(&cluster, &mut replicas).await;
    }
    *world.stormy.lock() = false;
    programs.iter().for_each(|program| program.kill());
    if cluster.expect("every pipeline finishes", RECOVERY, users.wait()).await {
        match has_shards {
            true => cluster.calm_with_shards(&mut replicas).await,
            false => cluster.calm().await,
        }
    }

    replicas.iter().for_each(|replica| replica.machine.kill());
    let mut history = log.history();
    if cluster.weather == FaultProfile::Everything {
        history.iter_mut().for_each(|attempt| attempt.key = DEPLOY_WITH_PROGRAMS.into());
    }
    let programs_grants = history.iter().filter(|attempt| attempt.work.is_some()).count();
    let grants = programs_grants + cluster.api.witness.grants();
    history.append(&mut cluster.history.lock());
    history.extend(cluster.pods.lock().drain(..).flat_map(|pod| pod.history()));
    // A replica that fails just as the other has come back restarts a revoked holder's wait.
    let longest_idle = Duration::from_secs(10) + cluster.lease * 2;
    Run { history, events: world.events(), grants, faults, longest_idle }
}

impl Cluster {
    fn new(world: Arc<World>, shares_key: bool, has_shards: bool) -> Arc<Self> {
        use FaultProfile::*;
        let weather = *world.one_of(&[OneReplica, Backend, Everything, Everything]);
        *world.lossy.lock() = match weather {
            OneReplica => &[],
            Backend => &[Path::Database],
            Everything => PATHS,
        };
        let lease = Duration::from_secs(match weather {
            // With less, a takeover may come too late.
            OneReplica => 8,
            Backend => 4,
            Everything => world.pick(2..5),
        });
        let (api, permits) = (ApiServer::new(&world), *world.one_of(&[1, 1, 1, 2]));
        let permits = if has_shards { 1 } else { permits };
        let leases =
            Database::new(&world, Path::ApiServer, ChangeFeed::Complete, Duration::from_secs(3600));
        let mut database = leases.clone();
        if weather == Backend || world.percent(60) {
            let (feed, limit) = (
                *world.one_of(&[
                    ChangeFeed::Hints,
                    ChangeFeed::Hints,
                    ChangeFeed::Hints,
                    ChangeFeed::None,
                ]),
                lease * 3 / 2,
            );
            database = Database::new(&world, Path::Database, feed, limit);
            let limit = format!("{}ms", limit.as_millis());
            let spec =
                json!({"url": "redis://db", "namespaceSelector": {}, "maxLeaseDuration": limit});
            api.create(Kind::Backend, "db", json!({"spec": spec}));
        }
        api.create(Kind::Namespace, "kube-system", json!({}));
        let (pods, history) = Default::default();
        let cluster = Self {
            world,
            weather,
            lease,
            permits,
            shares_key,
            has_shards,
            api,
            leases,
            database,
            pods,
            history,
        };
        let feed = cluster.database.feed();
        cluster
            .world
            .tell(&format!("{weather:?} fails; {permits} permits, {lease:?}, feed {feed:?}"));
        Arc::new(cluster)
    }

    fn owes_availability(&self) -> bool {
        self.weather == FaultProfile::OneReplica
    }

    fn longest_lease(&self) -> Duration {
        self.lease * 3 / 2
    }

    /// The key on which programs compete with pods.
    fn contested_key(&self) -> &'static str {
        if self.has_shards { FIRST_SHARD } else { WEB }
    }

    fn create_lock(&self, name: &str, mut spec: Value) -> String {
        spec["leaseDuration"] = format!("{}s", self.lease.as_secs()).into();
        if !Arc::ptr_eq(&self.database, &self.leases) {
            spec["backendRef"] = json!({"name": "db"});
        }
        self.api.create(Kind::Lock, name, json!({"spec": spec}))
    }

    fn create_election(&self, name: &str) {
        let selector = json!({"matchLabels": {"app": name}});
        let mut spec = json!({"key": "web", "podSelector": selector, "permits": self.permits});
        if self.has_shards {
            spec["shards"] = SHARDS.into();
        }
        self.create_lock(name, spec);
    }

    /// Kubelets, pipelines and an administrator, who all stop after the storm.
    fn start_users(self: &Arc<Self>) -> TaskTracker {
        let (users, cluster) = (TaskTracker::new(), self.clone());
        for app in &ELECTIONS[..=usize::from(self.shares_key)] {
            self.create_election(app);
            for index in 0..PODS {
                users.spawn(pods::keep(self.clone(), app, index));
            }
        }
        for index in 0..PIPELINES {
            let key = if self.shares_key && index == 0 { WEB } else { DEPLOY };
            users.spawn(pipelines::keep_deploying(self.clone(), index, key));
        }
        users.spawn(async move {
            while cluster.wait_in_the_storm(50..300).await {
                faults::administer(&cluster).await;
            }
        });
        users.close();
        users
    }

    /// Sleeps for so many hundredths of a lease, and says whether the storm goes on.
    async fn wait_in_the_storm(&self, percent: std::ops::Range<u64>) -> bool {
        sleep(self.world.part_of(self.lease, percent)).await;
        self.world.is_stormy()
    }

    /// Programs that claim the same keys in the backend itself.
    fn start_programs(&self, log: &Log) -> Vec<Arc<Machine>> {
        let start = |lock: (&'static str, u32)| {
            let machine = Machine::new(&self.world);
            let worker = Worker {
                name: "a program".into(),
                client: Client::on_host(self.database.engine(&machine, false), machine.host()),
                machine: machine.clone(),
                locks: vec![lock],
                lease: self.lease,
                log: log.clone(),
            };
            machine.spawn(worker.work_through_the_storm().boxed());
            machine
        };
        let locks = [(self.contested_key(), self.permits), (DEPLOY, 1)].into_iter();
        locks
            .filter(|(key, _)| self.weather != FaultProfile::Everything || *key == DEPLOY)
            .map(start)
            .collect()
    }

    /// Records a broken promise of progress unless `event` comes in time.
    async fn expect(&self, what: &str, limit: Duration, event: impl Future<Output = ()>) -> bool {
        let asked = self.world.now();
        let came = timeout(limit, event).await.is_ok();
        if !came {
            let worker = format!("{what} within {limit:?}");
            let attempt = Attempt { worker, asked, must_succeed: true, ..Attempt::default() };
            self.history.lock().push(attempt);
            for key in [self.contested_key(), DEPLOY].map(Key::from_stored) {
                self.world.tell(&format!("{key} is left as {:?}", self.database.record(&key)));
            }
        }
        came
    }

    /// Waits until every permit has a pod, other than the one with this UID.
    async fn elected_without(&self, uid: &str) {
        let is_full = || {
            let marked = self.api.witness.marked();
            marked.iter().filter(|spell| spell.uid != uid).count() == self.permits as usize
        };
        self.api.until(Kind::Pod, || is_full().then_some(())).await;
    }

    /// Waits until the marks are as `elected` awaits them, and have stayed the same for a while.
    async fn settled(&self, elected: impl AsyncFn()) {
        let tokens = || self.api.witness.marked().iter().map(|s| s.token).collect::<Vec<_>>();
        loop {
            elected().await;
            let before = tokens();
            sleep(faults::LONGEST_OUTAGE).await;
            if tokens() == before {
                return;
            }
        }
    }

    /// Once the election has settled, its holder fails with or without proof.
    async fn calm(&self) {
        let settled = self.settled(async || self.elected_without("").await);
        if !self.expect("the election settles", RECOVERY, settled).await {
            return;
        }
        let holder = self.api.witness.marked().remove(0);
        let pod = self.pods.lock().iter().find(|pod| pod.is(&holder)).cloned().unwrap();
        let wait = if self.world.percent(50) {
            pod.report_last_exit();
            Duration::ZERO
        } else {
            pod.fail_readiness();
            self.longest_lease()
        };
        self.expect("a successor is marked", wait + AT_ONCE, self.elected_without(&holder.uid))
            .await;
    }
}
