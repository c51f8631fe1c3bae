//! Connecting to one server, and what a search for the primary finds.

use std::time::Duration;

use itertools::Itertools;

use super::redirect::Redirect;
use super::witness::Witness;
use crate::lock::{Error, Result};
use crate::store::redis::connection::{Connection, Dialer, refused, unreachable};
use crate::store::redis::survey::Survey;
use crate::store::redis::url::HostPort;

/// The time limit for connecting to one server and getting its first answers.
const HOST_TIMEOUT: Duration = Duration::from_secs(3);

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

/// Connects to a server outside any Cluster, which must be a primary.
pub(super) async fn open_primary(dialer: &Dialer, address: &HostPort) -> Result<LocatedPrimary> {
    let (connection, survey) = open(dialer, address).await?;
    if !survey.server.is_primary {
        return Err(unreachable(address, "is a replica"));
    }
    Ok(LocatedPrimary { connection, survey, witnesses: Vec::new(), others: OtherHosts::default() })
}

/// Connects to a server outside any Cluster.
pub(super) async fn open(dialer: &Dialer, address: &HostPort) -> Result<(Connection, Survey)> {
    in_time(address, async {
        let mut connection = dialer.dial(address).await?;
        let answer = connection.call_on_key(&Survey::command(), None).await?;
        let use_cluster = || refused(address, "is a Cluster node: use redis+cluster://");
        if Redirect::read(&answer, address).is_some() {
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
pub(super) fn summarize(errors: Vec<Error>) -> Error {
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
