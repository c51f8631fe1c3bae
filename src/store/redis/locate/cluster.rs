//! Finds the Cluster node that has dlock's hash, according to a majority of the primaries.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use itertools::Itertools;
use redis::{Value, cmd, from_redis_value_ref};

use super::host::{LocatedPrimary, in_time, summarize};
use super::locator::Locator;
use super::redirect::{Redirect, announced};
use super::witness::Witness;
use crate::lock::{Error, Result};
use crate::store::redis::connection::{Connection, Dialer, unreachable};
use crate::store::redis::layout::HASH;
use crate::store::redis::survey::Survey;
use crate::store::redis::url::HostPort;

const MAX_REDIRECTS: usize = 4;

/// Part of the answer to CLUSTER SLOTS.
struct SlotRange {
    slots: std::ops::RangeInclusive<u16>,
    /// The nodes that serve these slots, with the primary first.
    nodes: Vec<HostPort>,
}

pub async fn primary(locator: &Locator, dialer: &Dialer) -> Result<LocatedPrimary> {
    let mut errors = Vec::new();
    let seeds = locator.seeds();
    // Each seed has a head start on the next, so that a large Cluster is not asked all at once.
    let mut tries: FuturesUnordered<_> = (seeds.iter().zip(0..))
        .map(|(seed, place): (&HostPort, u64)| async move {
            if place > 0 {
                tokio::time::sleep(std::time::Duration::from_millis(50 * place)).await;
            }
            from_seed(locator, dialer, seed).await
        })
        .collect();
    while let Some(found) = tries.next().await {
        match found {
            Ok(primary) => return Ok(primary),
            Err(error) => errors.push(error),
        }
    }
    Err(summarize(errors))
}

async fn from_seed(locator: &Locator, dialer: &Dialer, seed: &HostPort) -> Result<LocatedPrimary> {
    let mut primary = in_time(seed, follow_redirects(dialer, seed)).await?;
    let address = primary.connection.address.clone();
    let (slot, ranges) = in_time(&address, slots(&mut primary.connection)).await?;
    *locator.learned.lock() = ranges.iter().flat_map(|range| &range.nodes).cloned().collect();
    let owner = ranges.iter().find(|range| range.slots.contains(&slot));
    let owner =
        &owner.ok_or_else(|| unreachable(&address, "knows no owner of dlock's slot"))?.nodes[0];
    let others: Vec<_> =
        ranges.iter().map(|range| &range.nodes[0]).filter(|&node| node != owner).unique().collect();
    // The slot's owner and `to_go_on` other primaries are a majority, which is enough to continue
    // an epoch. But a deposed owner and its successor each count themselves, so both could have
    // such a majority. Starting an epoch therefore takes so many witnesses that fewer than
    // `to_go_on` are left for the old owner.
    let to_go_on = others.len().div_ceil(2);
    let Survey { marker, server, .. } = &primary.survey;
    let needed = match marker {
        Some(marker) if marker.belongs_to(server) => to_go_on,
        _ => others.len().min(others.len() + 1 - to_go_on),
    };
    let mut tries: FuturesUnordered<_> =
        others.into_iter().map(|node| witness(dialer, node, owner)).collect();
    let mut errors = vec![unreachable(&address, "lacks the word of a majority of the primaries")];
    while primary.witnesses.len() < needed {
        match tries.next().await {
            Some(Ok(witness)) => primary.witnesses.push(witness),
            Some(Err(error)) => errors.push(error),
            None => return Err(summarize(errors)),
        }
    }
    if primary.connection.asking {
        primary.witnesses.push(witness(dialer, owner, &address).await?);
    }
    Ok(primary)
}

async fn follow_redirects(dialer: &Dialer, seed: &HostPort) -> Result<LocatedPrimary> {
    let mut next = Redirect { to: seed.clone(), asking: false };
    for _ in 0..MAX_REDIRECTS {
        let mut connection = dialer.dial(&next.to).await?;
        connection.asking = next.asking;
        let answer = connection.call_on_key(&Survey::command(), None).await?;
        let Some(redirect) = Redirect::read(&answer, &next.to) else {
            let survey = Survey::read(&mut connection, answer).await?;
            return Ok(LocatedPrimary {
                connection,
                survey,
                witnesses: Vec::new(),
                others: Default::default(),
            });
        };
        next = redirect;
    }
    Err(Error::Unreachable("the Redis Cluster's nodes disagree on who has dlock's slot".into()))
}

/// Connects to `node` as a witness. Fails unless the node redirects requests for the hash to
/// `primary`.
async fn witness(dialer: &Dialer, node: &HostPort, primary: &HostPort) -> Result<Witness> {
    in_time(node, async {
        let mut connection = dialer.dial(node).await?;
        let question = cmd("EXISTS").arg(HASH).take();
        let answer = connection.call(&question).await?;
        match Redirect::read(&answer, node) {
            Some(redirect) if redirect.to == *primary => {
                Ok(Witness { connection, question, answer })
            }
            Some(_) => Err(unreachable(node, "names another primary")),
            None => {
                connection.parse::<()>(answer).and(Err(unreachable(node, "claims dlock's slot")))
            }
        }
    })
    .await
}

/// The hash's slot, and who serves each slot.
async fn slots(connection: &mut Connection) -> Result<(u16, Vec<SlotRange>)> {
    connection.queue(cmd("CLUSTER").arg("KEYSLOT").arg(HASH));
    connection.queue(cmd("CLUSTER").arg("SLOTS"));
    let slot = connection.receive_as().await?;
    let ranges: Vec<Value> = connection.receive_as().await?;
    let ranges = ranges.iter().map(|range| SlotRange::read(range, &connection.address));
    Ok((slot, ranges.collect::<Option<_>>().ok_or_else(|| connection.unexpected())?))
}

impl SlotRange {
    fn read(range: &Value, speaker: &HostPort) -> Option<Self> {
        let [first, last, nodes @ ..] = range.as_sequence()? else { return None };
        let nodes = nodes.iter().map(|node| {
            let [host, port, ..] = node.as_sequence()? else { return None };
            let host: Option<String> = from_redis_value_ref(host).ok()?;
            Some(announced(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?, speaker))
        });
        Some(Self {
            slots: from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?,
            nodes: nodes.collect::<Option<Vec<_>>>().filter(|nodes| !nodes.is_empty())?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn fuzzed_answers_give_no_range_without_a_primary() {
        let speaker = HostPort { name: "seed".into(), port: 1 };
        let range = b"*4\r\n:0\r\n:99\r\n*2\r\n$1\r\na\r\n:7\r\n*2\r\n$-1\r\n:8\r\n";
        fuzz::bytes(
            vec![range.into(), b"-MOVED 5 [::1]:7\r\n".into(), b"-ASK 5 :7\r\n".into()],
            |bytes| {
                let Ok(answer) = redis::parse_redis_value(bytes) else { return };
                assert!(
                    SlotRange::read(&answer, &speaker).is_none_or(|range| !range.nodes.is_empty())
                );
                assert!(
                    Redirect::read(&answer, &speaker).is_none_or(|next| !next.to.name.is_empty())
                );
            },
        );
    }
}
