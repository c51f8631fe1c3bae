//! Reading format 1, in which one record held every claim of a key. Stores use it to upgrade.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use serde::Deserialize;

use super::codec::{check, damaged, parse, unknown_format, unseal};
use super::{Claim, ClaimMode, Ending, HeartbeatRef, Holding, Request, Result, Ticket, Token};
use super::{Version, WallTime};

const PLAIN: u8 = 1;
/// The format byte of a long record, whose requests were compressed.
const PACKED: u8 = PLAIN | 0x80;
const MAX_UNPACKED_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct OldRequest {
    ticket: Ticket,
    holder: CompactString,
    mode: ClaimMode,
    permits: u32,
    priority: i32,
    lease: Duration,
    heartbeat: Option<HeartbeatRef>,
    ready: bool,
    details: BTreeMap<CompactString, CompactString>,
}

#[derive(Deserialize)]
struct OldState {
    _renewal_id: (u64, u64),
    renewed_at: WallTime,
    /// The token, the time of the grant, whether the holder is ready, and why the grant is ending.
    holding: Option<(Option<Token>, WallTime, bool, Option<Ending>)>,
}

/// Decodes a record that is stored at `version`, and returns its holders and then its waiters.
pub fn decode(bytes: &[u8], version: Version) -> Result<Vec<Claim>> {
    let old: Vec<(OldRequest, OldState)> = match unseal(bytes)? {
        (PLAIN, body) => parse(body)?,
        (PACKED, body) => unpack(body)?,
        (format, _) => return Err(unknown_format(format)),
    };
    let claims: Vec<_> = old.into_iter().map(|old| convert(old, version)).collect();
    if claims.is_empty() || !claims.is_sorted_by_key(|claim| claim.holding.is_none()) {
        return Err(damaged("its record is not a queue"));
    }
    claims.iter().try_for_each(check)?;
    Ok(claims)
}

fn unpack(body: &[u8]) -> Result<Vec<(OldRequest, OldState)>> {
    let (size, requests, states): (usize, &[u8], Vec<OldState>) = parse(body)?;
    let requests = lz4_flex::block::decompress(requests, size.min(MAX_UNPACKED_BYTES));
    let unusable = || damaged("its record cannot be unpacked");
    let requests: Vec<OldRequest> = parse(&requests.map_err(|_| unusable())?)?;
    if requests.len() != states.len() {
        return Err(unusable());
    }
    Ok(requests.into_iter().zip(states).collect())
}

fn convert((old, state): (OldRequest, OldState), version: Version) -> Claim {
    let request = Request {
        ticket: old.ticket,
        holder: old.holder,
        mode: old.mode,
        permits: old.permits,
        priority: old.priority,
        lease: old.lease,
        heartbeat: old.heartbeat,
        hold_for: None,
        preempt_after: None,
        ready: old.ready,
        details: old.details,
    };
    // The write that made a grant did not store its token, which was that write's version.
    let holding = state.holding.map(|(token, since, ready, ending)| {
        Box::new(Holding { token: token.unwrap_or(version), since, ready, ending })
    });
    Claim { holding, ..Claim::new(Arc::new(request), state.renewed_at) }
}
