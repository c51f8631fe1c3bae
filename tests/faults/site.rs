//! Everything that one backend's run takes place on.

use std::cell::{OnceCell, RefCell};
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use dlock::store::Config;
use futures::future::join_all;
use itertools::Itertools;
use serde_json::json;

use crate::backends::{self, Servers};
use crate::bell::Bell;
use crate::holders::Holder;
use crate::locks::{
    ACCOUNT, CLIENTS, COMMON, ELECTED, ELECTED_PAIR, ELECTED_SHARDS, FAR_LIBRARY, LEADER, LEASE,
    LockUse, NIGHTLY, PARTITIONS, SHARDS, lease_text,
};
use crate::network::Network;
use crate::plan::{Harm, Target};
use crate::support::{Clock, Cluster, Operator, Process, Replica, Store, eventually};
use crate::tenants;

const PATIENCE: Duration = Duration::from_secs(90);
const BACKEND: &str = "under-test";
/// Each holder's way, whether it talks to the backend itself, and its round trip in milliseconds.
const HOLDERS: [(&str, LockUse, bool, u64); 12] = [
    ("library-1", LockUse::Library, true, 0),
    ("library-2", LockUse::Library, true, 0),
    ("api-1", LockUse::ClaimApi, false, 0),
    ("api-2", LockUse::ClaimApi, false, 40),
    ("run-backend", LockUse::RunOnBackend, true, 0),
    ("run-server", LockUse::RunThroughOperator, false, 0),
    ("sidecar-1", LockUse::Sidecar, true, 40),
    ("sidecar-2", LockUse::Sidecar, false, 0),
    (FAR_LIBRARY, LockUse::Library, true, 150),
    ("python", LockUse::Python, true, 0),
    ("java", LockUse::Java, true, 0),
    ("go", LockUse::Go, false, 0),
];

/// What faults may take apart, each part on its own.
pub struct Machines {
    pub operators: Operators,
    pub cluster: Cluster,
    pub backend: Backend,
}

impl Machines {
    /// libfaketime reaches neither etcd nor a static `dlock`, and a step that does nothing is no fault.
    /// Servers that elect their leader have no promotions.
    pub fn impossible_faults(&self) -> Vec<(Target, Harm)> {
        let processes: [(Target, &Process); 2] = [
            (Target::Backend, self.backend.servers.all()[0].process()),
            (Target::Operator, &*self.operators.replicas[0]),
        ];
        let on_true_time = processes.into_iter().filter(|(_, process)| !Clock::reaches(process));
        let of_replicas = [Harm::Split, Harm::Return, Harm::Restore].map(|h| (Target::Backend, h));
        let of_replicas = of_replicas.into_iter().filter(|_| self.backend.url.is_none());
        on_true_time.map(|(target, _)| (target, Harm::StepClock)).chain(of_replicas).collect()
    }
}

pub struct Backend {
    pub servers: Box<dyn Servers>,
    pub clock: Clock,
    /// How many seconds the clock is ahead between faults. It never falls: tokens rest on that.
    pub clock_lead: i64,
    /// Where an administrator confirms a promotion, unless the servers elect their leader.
    pub url: Option<String>,
}

pub struct Operators {
    pub replicas: Vec<Replica>,
    /// Each replica's own.
    pub to_api_server: Vec<Network>,
    /// For both, since they share a LockBackend.
    pub to_backend: Network,
    pub clock: Clock,
}

/// Those who want locks.
pub struct Users {
    pub holders: Vec<Holder>,
    pub operator: Operator,
    pub bell: Bell,
    /// The name of the LockBackend.
    pub backend: Option<&'static str>,
}

pub async fn build(store: Store, directory: &Path) -> (Machines, Users) {
    let clock = Clock::new();
    let (servers, mut cluster) = if store == Store::Kubernetes {
        let etcd = backends::start(store, &clock).await;
        let urls = etcd.all().iter().map(|member| member.url()).join(",");
        (etcd, Cluster::private_on(&urls, &[]).await)
    } else {
        tokio::join!(backends::start(store, &clock), Cluster::private(&[]))
    };
    let api_server = cluster.api_server().address();
    let mut operator = Operator::install(&cluster).await;
    let backend = (store != Store::Kubernetes).then_some(BACKEND);
    let addresses = if backend.is_some() { servers.addresses() } else { vec![api_server] };

    let to_backend = Network::to(&addresses);
    if let Some(name) = backend {
        initialise(&backends::url(store, &addresses)).await;
        let url = backends::url(store, &to_backend.addresses());
        operator.apply_backend(name, json!({"url": url, "maxLeaseDuration": lease_text()})).await;
    }
    create_locks(&operator, backend).await;
    let operators = start_operators(&mut operator, api_server, to_backend).await;

    let namespace = operator.namespace();
    let token = namespace.token("default", Some("dlock"), None).await;
    fs::write(directory.join("token"), token).expect("write the token");
    fs::write(directory.join("ca.crt"), operator.ca().await).expect("write the CA");
    let replicas = operators.replicas.iter().map(Replica::address).collect_vec();
    let mut holders = Vec::new();
    for (name, way, is_direct, distance) in HOLDERS {
        let network = Network::to(if is_direct { &addresses } else { &replicas });
        network.set_distance(Duration::from_millis(distance));
        let mut paths = network.addresses();
        paths
            .rotate_left(holders.len() % 2 * usize::from(store != Store::Kubernetes || !is_direct));
        let mut variables = if is_direct {
            vec![("DLOCK_BACKEND", backends::url(store, &paths))]
        } else {
            vec![
                ("DLOCK_SERVER", paths.iter().map(|path| format!("https://{path}")).join(",")),
                ("DLOCK_TOKEN_FILE", "token".into()),
                ("DLOCK_CA_FILE", "ca.crt".into()),
            ]
        };
        if is_direct && store == Store::Kubernetes {
            let server = format!("https://{}", paths[0]);
            let kubeconfig = namespace.kubeconfig_for("dlock", Some(&server)).await;
            variables.push(("KUBECONFIG", kubeconfig.display().to_string()));
        }
        holders.push(Holder {
            name: name.into(),
            way,
            network,
            is_direct,
            namespace: namespace.name().into(),
            variables,
            directory: directory.into(),
            process: RefCell::default(),
            surprise: OnceCell::new(),
        });
    }
    let elects = matches!(store, Store::Kubernetes | Store::ZooKeeper);
    let url = (!elects).then(|| backends::url(store, &addresses));
    let machines =
        Machines { operators, cluster, backend: Backend { servers, clock, clock_lead: 0, url } };
    (machines, Users { holders, operator, bell: Bell::default(), backend })
}

/// With the short limit from the start, since a lowered one keeps the long pause for a while.
async fn initialise(url: &str) {
    let config = Config { max_lease: Some(LEASE), ..Config::new(url.parse().expect("a URL")) };
    let backend = dlock::engine::connect(&config).await.expect("a backend");
    eventually("the backend to be prepared", PATIENCE, async || backend.init().await).await;
}

async fn create_locks(operator: &Operator, backend: Option<&str>) {
    let create = async |lock| {
        let mut spec = tenants::spec(lock, backend);
        if lock == ELECTED_SHARDS {
            spec["shards"] = SHARDS.into();
        }
        if [ELECTED, ELECTED_PAIR, ELECTED_SHARDS].contains(&lock) {
            let [(label, value)] = tenants::LABELS else { unreachable!() };
            spec["podSelector"] = json!({"matchLabels": {*label: value}});
        }
        operator.apply_lock(lock, spec).await;
    };
    let others =
        [LEADER, CLIENTS, NIGHTLY, ACCOUNT, PARTITIONS, ELECTED, ELECTED_PAIR, ELECTED_SHARDS];
    join_all(COMMON.into_iter().chain(others).map(create)).await;
}

async fn start_operators(
    operator: &mut Operator,
    api_server: SocketAddr,
    to_backend: Network,
) -> Operators {
    let clock = Clock::new();
    operator.set_env(clock.variables());
    let to_api_server = vec![Network::to(&[api_server]), Network::to(&[api_server])];
    let starts = to_api_server.iter().map(|to| operator.start_with(Some(&to.paths[0]), &[]));
    Operators { replicas: join_all(starts).await, to_api_server, to_backend, clock }
}
