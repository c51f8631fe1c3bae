//! Refusing a path on which another program uses a recipe that cannot share it with dlock.

use zookeeper_client as zk;

use super::fault::if_present;
use crate::lock::{Error, Result, printable};

/// A kazoo lock waits for dlock only if it has the right `extra_lock_patterns`. Its node does not
/// show those, so the user vouches for them by ending the lock's identifier with this.
const KAZOO_SEES_DLOCK: &str = "+dlock";
const CURATOR_SEMAPHORE: &str = "Curator's semaphore";

/// Checks another program's ephemeral node that has a sequence number.
pub fn check_node(parent: &str, name: &str, data: &[u8]) -> Result<()> {
    if name.contains("lock__") {
        if data.ends_with(KAZOO_SEES_DLOCK.as_bytes()) {
            return Ok(());
        }
        return Err(Error::refused(format!(
            "a kazoo lock on {} may not wait for dlock: give it extra_lock_patterns=[\"-lock-\"], \
             and end its identifier with {KAZOO_SEES_DLOCK} to say that it has them",
            printable(parent)
        )));
    }
    // Each of these recipes sorts names by its own word, and so puts dlock's nodes last.
    let recipe = match name {
        _ if name.contains("lock-") => return Ok(()),
        _ if name.contains("latch-") => "Curator's LeaderLatch",
        _ if name.contains("__READ__") || name.contains("__WRIT__") => "Curator's read-write lock",
        _ if name.contains("lease-") => CURATOR_SEMAPHORE,
        _ => "a recipe that dlock does not know",
    };
    Err(refusal(parent, recipe))
}

/// Refuses a path that a semaphore of Curator or kazoo uses. A semaphore's nodes have no sequence,
/// and a nested lock could have the same name as one. So each name that fits is checked with one
/// more request.
pub async fn check_children(client: &zk::Client, parent: &str, names: &[String]) -> Result<()> {
    if names.iter().any(|name| name == "leases") {
        let leases = if_readable(client.list_children(&format!("{parent}/leases")).await)?;
        if leases.iter().flatten().any(|name| name.contains("-lease-")) {
            return Err(refusal(parent, CURATOR_SEMAPHORE));
        }
    }
    let is_uuid = |name: &&String| name.len() == 32 && name.bytes().all(|b| b.is_ascii_hexdigit());
    if let Some(name) = names.iter().find(is_uuid) {
        let stat = if_readable(client.check_stat(&format!("{parent}/{name}")).await)?;
        if stat.flatten().is_some_and(|stat| stat.ephemeral_owner != 0) {
            return Err(refusal(parent, "kazoo's Semaphore"));
        }
    }
    Ok(())
}

fn if_readable<T>(answer: Result<T, zk::Error>) -> Result<Option<T>> {
    match answer {
        Err(zk::Error::NoAuth) => Ok(None),
        answer => if_present(answer),
    }
}

fn refusal(parent: &str, recipe: &str) -> Error {
    Error::refused(format!(
        "{} is used by {recipe}, which cannot share a path with dlock: only Curator's \
         InterProcessMutex and LeaderSelector, and kazoo's locks, can",
        printable(parent)
    ))
}
