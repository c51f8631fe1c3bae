//! The primary among hosts that nobody arbitrates.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use itertools::Itertools;

use super::{Primary, open_primary, summarize};
use crate::lock::{Error, Result};
use crate::store::redis::connection::Dialer;
use crate::store::redis::url::Address;

/// How long the other hosts have to say that they are primaries too.
const RIVAL_TIMEOUT: Duration = Duration::from_millis(200);

pub async fn primary(dialer: &Dialer, hosts: &[Address]) -> Result<Primary> {
    let mut tries: FuturesUnordered<_> =
        hosts.iter().map(|host| open_primary(dialer, host)).collect();
    let mut errors = Vec::new();
    let first = loop {
        match tries.next().await {
            Some(Ok(primary)) => break primary,
            Some(Err(error)) => errors.push(error),
            None => return Err(summarize(errors)),
        }
    };
    let rivals: Vec<_> = tries.take_until(tokio::time::sleep(RIVAL_TIMEOUT)).collect().await;
    let mut primaries: Vec<_> = std::iter::once(first)
        .chain(rivals.into_iter().flatten())
        .unique_by(|primary| primary.survey.server.run_id.clone())
        .collect();
    let superseded: Vec<_> =
        primaries.iter().flat_map(|p| p.survey.server.former_replication_id.clone()).collect();
    primaries.retain(|primary| !superseded.contains(&primary.survey.server.replication_id));
    primaries.into_iter().exactly_one().map_err(|several| {
        let names = several.map(|primary| primary.connection.address.to_string()).sorted();
        Error::Unreachable(format!(
            "the Redis hosts {} are each a primary: make all but one a replica",
            names.format(" and ")
        ))
    })
}
