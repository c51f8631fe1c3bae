//! Finds the primary that a majority of all the Sentinels name.
//!
//! Any two majorities have a Sentinel in common. So once any process has found the new primary and
//! begun to time the pause, no process can get a majority for the old one.

use std::collections::{HashMap, HashSet};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use redis::{Value, cmd};

use super::host::{LocatedPrimary, in_time, open_primary, summarize};
use super::locator::Locator;
use super::witness::Witness;
use crate::lock::{Error, Result, printable};
use crate::store::redis::connection::{Connection, Dialer, refused};
use crate::store::redis::url::{HostPort, Login, RedisUrl};

struct Vote {
    witness: Witness,
    sentinel_id: String,
    primary: HostPort,
    peers: Vec<HostPort>,
}

pub async fn primary(locator: &Locator, dialer: &Dialer, name: &str) -> Result<LocatedPrimary> {
    let ask = |address: HostPort| async move {
        in_time(&address, ask(&locator.target, dialer, &address, name)).await
    };
    let mut asked: HashSet<_> = locator.seeds().into_iter().collect();
    let mut tries: FuturesUnordered<_> = asked.iter().cloned().map(ask).collect();
    // A Sentinel that has just started knows no peers, and alone would look like a majority. So the
    // total is never less than the number of Sentinels that this process already knows.
    let mut total = locator.target.hosts.len().max(locator.learned.lock().len());
    let (mut voters, mut errors) = (HashSet::new(), Vec::new());
    let mut tally: HashMap<HostPort, Vec<Witness>> = HashMap::new();
    while let Some(vote) = tries.next().await {
        let vote = match vote {
            Ok(vote) if voters.insert(vote.sentinel_id.clone()) => vote,
            Ok(_same_by_another_name) => continue,
            Err(error) => {
                errors.push(error);
                continue;
            }
        };
        total = total.max(vote.peers.len() + 1).max(voters.len());
        tries
            .extend(vote.peers.iter().filter(|&peer| asked.insert(peer.clone())).cloned().map(ask));
        let mut everyone = vote.peers;
        everyone.push(vote.witness.connection.address.clone());
        let witnesses = tally.entry(vote.primary.clone()).or_default();
        witnesses.push(vote.witness);
        if witnesses.len() > total / 2 {
            let witnesses = std::mem::take(witnesses);
            *locator.learned.lock() = everyone;
            return Ok(LocatedPrimary { witnesses, ..open_primary(dialer, &vote.primary).await? });
        }
    }
    let agreed = tally.values().map(Vec::len).max().unwrap_or(0);
    let name = printable(name);
    let shortfall = format!("only {agreed} of {total} Sentinels agree on the primary \"{name}\"");
    errors.insert(0, Error::unreachable(shortfall));
    Err(summarize(errors))
}

async fn ask(target: &RedisUrl, dialer: &Dialer, address: &HostPort, name: &str) -> Result<Vote> {
    let question = cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).take();
    let open = async |login: &Login| -> Result<(Connection, Value)> {
        let dialer = Dialer { tls: dialer.tls.clone(), login: login.clone(), database: 0 };
        let mut connection = dialer.dial(address).await?;
        connection.queue(&question);
        connection.queue(cmd("SENTINEL").arg("MYID"));
        connection.queue(cmd("SENTINEL").arg("SENTINELS").arg(name));
        let answer = connection.receive().await?;
        Ok((connection, answer))
    };
    let (mut connection, mut answer) = open(&target.sentinel_login).await?;
    if matches!(&answer, Value::ServerError(error) if error.code() == "NOAUTH") {
        (connection, answer) = open(&dialer.login).await?;
    }
    let Some((host, port)) = connection.parse(answer.clone())? else {
        return Err(refused(address, format!("watches no primary named \"{}\"", printable(name))));
    };
    let sentinel_id = connection.receive_as().await?;
    let peers: Vec<HashMap<String, String>> = connection.receive_as().await?;
    let peers = peers.iter().map(|peer| {
        Some(HostPort { name: peer.get("ip")?.clone(), port: peer.get("port")?.parse().ok()? })
    });
    let peers = peers.collect::<Option<_>>().ok_or_else(|| connection.unexpected())?;
    let witness = Witness { connection, question, answer };
    Ok(Vote { witness, sentinel_id, primary: HostPort { name: host, port }, peers })
}
