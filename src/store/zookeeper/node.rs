//! One claim's node, and its stored format.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zookeeper_client::Stat;

use super::layout::name;
use super::settings::Origin;
use crate::lock::{
    Beat, Claim, Ending, Error, Holding, Instant, Key, Record, Request, Result, Token, WallTime,
    printable,
};

const FORMAT: u8 = 1;
/// Another program's claim lasts as long as its session, and never looks dead.
pub const FOREIGN_LEASE: Duration = Duration::from_secs(u32::MAX as u64);

/// A format version, the value in postcard, and a CRC-32 of both.
pub fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![FORMAT]).expect("a vector takes any value");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8], path: &str) -> Result<T> {
    let value = bytes
        .split_last_chunk()
        .filter(|(checked, sum)| crc32fast::hash(checked) == u32::from_le_bytes(**sum))
        .and_then(|(checked, _)| checked.strip_prefix(&[FORMAT]))
        .and_then(|body| postcard::from_bytes(body).ok());
    value.ok_or_else(|| {
        Error::Corrupt(format!(
            "the node {} is not in format {FORMAT}: it is damaged, or from a newer dlock or \
             another program",
            printable(path)
        ))
    })
}

/// Where a write puts a claim in the line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Place {
    /// At the back: the place is the number of this very write.
    Last,
    At(Token),
    /// Out of the line, on its way to the back.
    Aside,
}

#[derive(Serialize, Deserialize)]
struct Content {
    place: Place,
    /// None in the write that joins.
    arrival: Option<Token>,
    /// Only where the path does not tell it.
    key: Option<Key>,
    /// A [`Record`] of this one claim.
    record: Vec<u8>,
}

/// The data of a node that joins.
pub fn first_data(claim: Claim, key: Option<Key>) -> Vec<u8> {
    let record = Record { claims: vec![claim] }.encode();
    seal(&Content { place: Place::Last, arrival: None, key, record })
}

/// A node as it was last read or written.
#[derive(Clone, Debug)]
pub struct Node {
    pub name: Arc<str>,
    /// It has no holding until a write follows its grant.
    pub claim: Claim,
    /// Its place in the line, which is also its token. None while it stands aside.
    pub place: Option<Token>,
    /// Its first place.
    pub arrival: Token,
    pub key: Option<Key>,
    pub stamp: Stamp,
    /// When this process first saw its present beat.
    pub seen: Instant,
    /// When this process first saw it hold.
    pub since: Option<WallTime>,
}

/// What the server says of a node's last write.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub zxid: i64,
    pub version: i32,
    /// The session that it ends with; 0 if it is persistent.
    pub session: i64,
}

impl From<&Stat> for Stamp {
    fn from(stat: &Stat) -> Self {
        Self { zxid: stat.mzxid, version: stat.version, session: stat.ephemeral_owner }
    }
}

impl Node {
    /// `now` must be after the data was written.
    pub fn decode(
        path: &str,
        data: &[u8],
        stamp: Stamp,
        origin: Origin,
        now: Instant,
    ) -> Result<Self> {
        let Content { place, arrival, key, record } = unseal(data, path)?;
        let written = origin.token(stamp.zxid)?;
        let place = match place {
            Place::Last => Some(written),
            Place::At(place) if place < 1 << 53 => Some(place),
            Place::At(_) => {
                let path = printable(path);
                return Err(Error::Corrupt(format!("the node {path} has an impossible token")));
            }
            Place::Aside => None,
        };
        let claim = Record::decode(&record, written)?.claims.swap_remove(0);
        let (name, arrival) = (last_name(path).into(), arrival.unwrap_or(written));
        Ok(Self { name, claim, place, arrival, key, stamp, seen: now, since: None })
    }

    /// The node of a Curator or kazoo lock, whose data is the client's address or identifier.
    pub fn foreign(path: &str, data: &[u8], stat: &Stat, origin: Origin) -> Result<Self> {
        const SHOWN: usize = 64;
        let name = last_name(path);
        let program = if name.contains("lock__") { "kazoo" } else { "Curator" };
        let who = match String::from_utf8_lossy(&data[..data.len().min(SHOWN)]) {
            text if text.is_empty() => format!("session {:#x}", stat.ephemeral_owner),
            text => printable(&text).into_owned(),
        };
        let request = Request::new(name, &format!("{program} ({who})"), FOREIGN_LEASE);
        let claim = Claim {
            request: Arc::new(request),
            beat: Beat::default(),
            renewed_at: WallTime(stat.ctime.try_into().unwrap_or(0)),
            holding: None,
        };
        let arrival = origin.token(stat.czxid)?;
        let (name, place, stamp, seen) =
            (name.into(), Some(arrival), stat.into(), Instant::default());
        Ok(Self { name, claim, place, arrival, key: None, stamp, seen, since: None })
    }

    /// The node's data with this claim in it, at this place.
    pub fn data(&self, claim: Claim, place: Place) -> Vec<u8> {
        let record = Record { claims: vec![claim] }.encode();
        seal(&Content { place, arrival: Some(self.arrival), key: self.key.clone(), record })
    }

    pub fn same_place(&self) -> Place {
        self.place.map_or(Place::Aside, Place::At)
    }

    pub fn request(&self) -> &Request {
        &self.claim.request
    }

    pub fn is_foreign(&self) -> bool {
        !name::is_ours(&self.name)
    }

    pub fn holds(&self) -> bool {
        self.since.is_some()
    }

    /// Its claim, with the grant that its place implies.
    pub fn granted_claim(&self) -> Claim {
        let mut claim = self.claim.clone();
        if let Some(since) = self.since {
            let token = if self.is_foreign() { Some(0) } else { self.place };
            let ready = claim.request.ready;
            let holding = || Box::new(Holding { token, since, ready, ending: None });
            claim.holding.get_or_insert_with(holding);
        }
        claim
    }

    /// When it will have expired, unless it is renewed. None if it lives by something else.
    pub fn expiry(&self, now: Instant, wall: WallTime) -> Option<Instant> {
        match self.claim.ending() {
            Some(&Ending::KeptUntil(until)) => {
                Some((now + (until - wall)).min(self.seen + (until - self.claim.renewed_at)))
            }
            _ if self.is_foreign() || self.request().heartbeat.is_some() => None,
            _ => Some(self.seen + self.request().lease),
        }
    }

    /// Keeps what was observed of an earlier reading of the same node.
    pub fn follows(&mut self, earlier: &Self) {
        self.since = earlier.since;
        if self.claim.beat == earlier.claim.beat {
            self.seen = earlier.seen;
        }
    }
}

/// Whether it was released, and keeps the lock taken for a while.
pub fn is_kept(claim: &Claim) -> bool {
    matches!(claim.ending(), Some(Ending::KeptUntil(_)))
}

pub fn last_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn a_fuzzed_node_is_refused_or_reads_back() {
        let stat = Stat {
            czxid: 1,
            mzxid: 2,
            pzxid: 1,
            ctime: 1,
            mtime: 1,
            version: 0,
            cversion: 0,
            aversion: 0,
            ephemeral_owner: 1,
            data_length: 0,
            num_children: 0,
        };
        let origin = Origin::from(&stat);
        let decode = |data: &[u8]| {
            Node::decode("/a/_dl_1", data, Stamp::from(&stat), origin, Instant::default())
        };
        let claim = Node::foreign("/a/lock-1", b"", &stat, origin).unwrap().claim;
        let first = first_data(claim.clone(), Some(Key::from_stored("a")));
        let at = |place| decode(&first).unwrap().data(claim.clone(), Place::At(place));
        fuzz::checksummed(&[at(7), at(1 << 53), first.clone()], |data| {
            match decode(data) {
                Ok(node) => {
                    assert!(node.place < Some(1 << 53));
                    let again = decode(&node.data(node.claim.clone(), node.same_place())).unwrap();
                    assert_eq!(
                        (again.claim, again.place, again.arrival),
                        (node.claim, node.place, node.arrival)
                    );
                }
                Err(error) => assert!(matches!(error, Error::Corrupt(_))),
            }
            let foreign = Node::foreign("/a/lock-1", data, &stat, origin).unwrap();
            fuzz::assert_safe_to_show(&foreign.request().holder);
        });
    }
}
