//! Finds the primary, and the witnesses that can later confirm that it is still the primary.

mod cluster;
mod sentinel;
mod standalone;
pub mod witness;

use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;

use self::witness::Witness;
use super::connection::{Connection, Dialer, refused, unreachable};
use super::survey::Survey;
use super::tls;
use super::url::{HostPort, RedisUrl, Topology};
use crate::lock::{Error, Result};
use crate::store::{Tls, password};

/// The time limit for connecting to one server and getting its first answers.
const HOST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Locator {
    pub target: RedisUrl,
    tls: Tls,
    /// The Sentinels or Cluster nodes that were discovered from other nodes, in case the hosts in
    /// the URL go away.
    learned: Mutex<Vec<HostPort>>,
}

pub struct LocatedPrimary {
    pub connection: Connection,
    pub survey: Survey,
    /// Empty unless Sentinels or other Cluster primaries elect the primary.
    pub witnesses: Vec<Witness>,
    pub others: OtherHosts,
}

/// What the URL's other hosts turned out to be.
#[derive(Default)]
pub struct OtherHosts {
    /// The run ids of the hosts that are replicas, or were deposed.
    pub stopped: Vec<String>,
    /// Servers that the chosen primary has replaced, but that still act as primaries.
    pub other_primaries: Vec<(Connection, Survey)>,
}

impl Locator {
    pub fn new(target: RedisUrl, tls: Tls) -> Self {
        Self { target, tls, learned: Mutex::default() }
    }

    pub fn dialer(&self) -> Result<Dialer> {
        let RedisUrl { login, database, password_file, .. } = &self.target;
        let tls = tls::connector(&self.target, &self.tls)?;
        let mut dialer = Dialer { tls, login: login.clone(), database: *database };
        if let Some(path) = password_file {
            dialer.login.password = Some(password::read(path)?);
        }
        Ok(dialer)
    }

    /// Finds the primary and connects to it, without writing anything.
    pub async fn primary(&self) -> Result<LocatedPrimary> {
        self.search(false).await
    }

    /// Like `primary`, but with `accepts_deposed` a standalone server that was deposed may be
    /// chosen too.
    pub async fn search(&self, accepts_deposed: bool) -> Result<LocatedPrimary> {
        let dialer = self.dialer()?;
        match &self.target.topology {
            Topology::Standalone => {
                standalone::primary(&dialer, &self.target.hosts, accepts_deposed).await
            }
            Topology::Sentinel(name) => sentinel::primary(self, &dialer, name).await,
            Topology::Cluster => cluster::primary(self, &dialer).await,
        }
    }

    fn seeds(&self) -> Vec<HostPort> {
        self.target.hosts.iter().chain(&*self.learned.lock()).unique().cloned().collect()
    }
}

/// Connects to a server outside any Cluster, which must be a primary.
async fn open_primary(dialer: &Dialer, address: &HostPort) -> Result<LocatedPrimary> {
    let (connection, survey) = open(dialer, address).await?;
    if !survey.server.is_primary {
        return Err(unreachable(address, "is a replica"));
    }
    Ok(LocatedPrimary { connection, survey, witnesses: Vec::new(), others: OtherHosts::default() })
}

/// Connects to a server outside any Cluster.
async fn open(dialer: &Dialer, address: &HostPort) -> Result<(Connection, Survey)> {
    in_time(address, async {
        let mut connection = dialer.dial(address).await?;
        let answer = connection.call_on_key(&Survey::command(), None).await?;
        let use_cluster = || refused(address, "is a Cluster node: use redis+cluster://");
        if cluster::Redirect::read(&answer, address).is_some() {
            return Err(use_cluster());
        }
        let survey = Survey::read(&mut connection, answer).await?;
        if survey.server.in_cluster {
            return Err(use_cluster());
        }
        Ok((connection, survey))
    })
    .await
}

pub async fn in_time<T>(address: &HostPort, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(unreachable(address, format!("did not answer in {HOST_TIMEOUT:?}")));
    tokio::time::timeout(HOST_TIMEOUT, work).await.unwrap_or_else(late)
}

/// Combines the errors from several servers. An error other than `Unreachable` is preferred,
/// because it says more about what is wrong.
fn summarize(errors: Vec<Error>) -> Error {
    let all = errors.iter().map(Error::to_string).unique().join("; ");
    // Among unreachable servers, one whose error has a source is preferred.
    let rank = |error: &Error| match error {
        Error::Unreachable(_) => 1 + u8::from(std::error::Error::source(error).is_none()),
        _ => 0,
    };
    match errors.into_iter().min_by_key(rank) {
        Some(Error::Unreachable(first)) => Error::Unreachable(first.reworded(all)),
        answered => answered.unwrap_or_else(|| Error::unreachable(all)),
    }
}
