//! Finds the primary among the URL's hosts, when there is no Sentinel or Cluster to name it.

use itertools::Itertools;

use super::host::{LocatedPrimary, OtherHosts, open, summarize};
use crate::lock::Result;
use crate::store::all_hosts::ask_all;
use crate::store::failover::{self, DEPOSED, PrimaryCandidate};
use crate::store::redis::connection::{Dialer, unreachable};
use crate::store::redis::url::HostPort;

pub async fn primary(
    dialer: &Dialer,
    hosts: &[HostPort],
    accepts_deposed: bool,
) -> Result<LocatedPrimary> {
    let answers = ask_all(hosts.iter().map(|host| open(dialer, host)), |tried| {
        let (_, survey) = tried.as_ref().ok()?;
        let marker = survey.marker.as_ref();
        let is_known = marker.is_some_and(|marker| marker.belongs_to(&survey.server));
        let may_be_replaced = !is_known && !survey.is_promoted()
            || marker.is_some_and(|marker| marker.lineage.is_unfenced())
            || accepts_deposed;
        (survey.server.is_primary && (accepts_deposed || !survey.is_deposed()))
            .then_some(may_be_replaced)
    });
    let (mut primaries, mut stopped, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    for tried in answers.await {
        match tried {
            Ok((connection, survey)) if !survey.server.is_primary => {
                errors.push(unreachable(&connection.address, "is a replica"));
                stopped.push(survey.server.run_id);
            }
            Ok((connection, survey)) if survey.is_deposed() && !accepts_deposed => {
                errors.push(unreachable(&connection.address, format!("is not used: {DEPOSED}")));
                stopped.extend(survey.marker.map(|marker| marker.run_id));
            }
            Ok(primary) => primaries.push(primary),
            Err(error) => errors.push(error),
        }
    }
    if primaries.is_empty() {
        return Err(summarize(errors));
    }
    let mut other_primaries =
        primaries.into_iter().unique_by(|(_, survey)| survey.server.run_id.clone()).collect();
    let (connection, survey) =
        failover::take_successor(&mut other_primaries, |(connection, survey)| {
            let storage_id = survey.marker.as_ref().map(|marker| marker.storage_id.clone());
            PrimaryCandidate {
                host: connection.address.to_string(),
                storage_id: storage_id.unwrap_or_default(),
                generation: survey.generation(),
            }
        })?;
    Ok(LocatedPrimary {
        connection,
        survey,
        witnesses: Vec::new(),
        others: OtherHosts { stopped, other_primaries },
    })
}
