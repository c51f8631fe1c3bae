//! Turning a key's one Lease in format 1 into a Lease for each claim.
//!
//! The main Lease is frozen first, which shuts earlier releases out and keeps its record. Then the
//! entries are written, and last the main Lease is emptied. Any process can finish an upgrade that
//! another began.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::ListParams;

use super::format::{LeaseContents, LeaseDraft, LeaseLocation, StoredLease};
use super::requests::ListFreshness;
use super::shared::Shared;
use crate::lock::{Key, Result, Token, Version};
use crate::store::{Content, Entry, EntryId, Read, Value, needs_upgrade};

const AT_ONCE: usize = 8;

/// One claim from a record in format 1, and the Lease that it goes into.
struct PlannedLease {
    name: String,
    value: Value,
    /// A holder gets a fixed position, below any that an append can get. A waiter has `None`, and
    /// goes to the back.
    position: Option<Token>,
}

fn plan(location: &LeaseLocation, record: &Bytes, written: Version) -> Result<Vec<PlannedLease>> {
    let claims = if record.is_empty() { vec![] } else { Value::from_format_1(record, written)? };
    let planned = |(number, (value, holds)): (u64, (Value, bool))| {
        let name = location.name_with(format_args!("{written}-{number}"));
        PlannedLease { name, value, position: holds.then_some(number) }
    };
    Ok((1..).zip(claims).map(planned).collect())
}

/// The entries that an upgrade would make, for a listing.
pub fn preview(location: &LeaseLocation, record: &Bytes, written: Version) -> Result<Vec<Entry>> {
    let entry = |(number, planned): (u64, PlannedLease)| {
        let position = planned.position.unwrap_or(written + number);
        let id =
            EntryId { position, version: written, handle: planned.name.into(), token_offset: 0 };
        Entry { id, content: Ok(Content::Claim(planned.value.bytes)) }
    };
    Ok((1..).zip(plan(location, record, written)?).map(entry).collect())
}

/// Upgrades the key if it needs that, and gives its main Lease in format 2, if it has one.
pub async fn run(
    shared: &Arc<Shared>,
    key: &Key,
    location: &LeaseLocation,
) -> Result<Option<StoredLease>> {
    loop {
        let Some(main) = shared.requests.get(location, &location.name).await? else {
            return Ok(None);
        };
        match &main.contents {
            LeaseContents::Unreadable(error) => return Err(error.clone()),
            LeaseContents::Format1 { .. } if !shared.scope.upgrades => return Err(needs_upgrade()),
            LeaseContents::Format1 { record, written, is_frozen } => {
                // A damaged record fails here, and is left as it is.
                let plan = plan(location, record, *written)?;
                if !is_frozen {
                    let draft = LeaseDraft::Frozen(*written);
                    shared.write((key, location), &main.name, Some(main.version), &draft).await?;
                } else if write_entries(shared, (key, location), (&main, *written), &plan).await? {
                    shared.empty((key, location), &main.name, Some(main.version)).await?;
                }
            }
            _ => {
                shared.expect(location, main.version);
                return Ok(Some(main));
            }
        }
    }
}

/// Writes the planned entries. Returns true once all are there, and false if the caller must read
/// the main Lease and try again.
///
/// Each Lease is created empty, and filled only over a version that was listed while the main Lease
/// was still frozen. If this process stalls while another finishes the upgrade and a claim ends,
/// the late write misses, and cannot bring that claim back.
async fn write_entries(
    shared: &Arc<Shared>,
    (key, location): (&Key, &LeaseLocation),
    (frozen, written): (&StoredLease, Version),
    plan: &[PlannedLease],
) -> Result<bool> {
    let options = ListParams::default().labels(&location.selector());
    let (mut index, _) =
        shared.requests.list(Some(&location.namespace), options, ListFreshness::Seen).await?;
    let leases = index.remove(location).unwrap_or_default();
    if leases.get(&location.name).is_none_or(|main| main.version != frozen.version) {
        return Ok(false);
    }
    let missing = plan.iter().filter(|planned| leases.get(&planned.name).is_none());
    let creations: Vec<_> = missing
        .map(|planned| shared.write((key, location), &planned.name, None, &LeaseDraft::Empty))
        .collect();
    if !creations.is_empty() {
        let _: Vec<_> = stream::iter(creations).buffer_unordered(AT_ONCE).try_collect().await?;
        return Ok(false);
    }
    for PlannedLease { name, value, position } in plan {
        let Some(empty) = leases.get(name).filter(|lease| lease.is_empty()) else { continue };
        let at_back = LeaseDraft::AtBack(value, shared.requests.latest_version());
        let draft = position.map_or(at_back, |position| LeaseDraft::At(value, position));
        if shared.write((key, location), name, Some(empty.version), &draft).await?.is_none() {
            return Ok(false);
        }
    }
    // An entry may have been appended in a race with an earlier release, before the record was last
    // written. That release may have given out higher tokens since, so the entry needs a new
    // position. Moving it is safe, because no read has returned it yet.
    let is_planned = |lease: &StoredLease| plan.iter().any(|planned| planned.name == lease.name);
    let early = leases.snapshot(location, &Read { up_to: written, ..Read::ALL })?.entries;
    for lease in early.iter().filter_map(|entry| leases.get(&entry.id.handle)) {
        let Some(value) = lease.value().filter(|_| !is_planned(lease)) else { continue };
        let draft = LeaseDraft::AtBack(&value, shared.requests.latest_version());
        if shared.write((key, location), &lease.name, Some(lease.version), &draft).await?.is_none()
        {
            return Ok(false);
        }
    }
    Ok(true)
}
