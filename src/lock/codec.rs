//! A record as bytes: a format version, the claims in postcard, and a CRC-32 of both.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{Beat, Claim, Error, Holding, Record, Request, Result, Version, WallTime};

const FORMAT: u8 = 1;
/// The same claims with their requests compressed, so that a long queue fits in a Lease.
const PACKED_FORMAT: u8 = FORMAT | 0x80;
const SIZES_TO_PACK: Range<usize> = 96 << 10..16 << 20;
/// Far above any backend's limit, and far below what would overflow a sum of times.
const LONGEST_LEASE: Duration = Duration::from_secs(1 << 40);
const TYPICAL_CLAIM_BYTES: usize = 96;

impl Request {
    /// About how much a claim adds to its record.
    pub(super) fn stored_bytes(&self) -> usize {
        const BEAT_AND_TIME: usize = 24;
        let size = postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default());
        size.unwrap_or(TYPICAL_CLAIM_BYTES) + BEAT_AND_TIME
    }
}

impl Record {
    /// How much the record may grow when its waiters are granted.
    pub fn bytes_to_reserve(&self) -> usize {
        const HOLDING_BYTES: usize = 16;
        self.waiters().len() * HOLDING_BYTES
    }

    /// The bytes that a store keeps.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(TYPICAL_CLAIM_BYTES * self.claims.len());
        bytes.push(FORMAT);
        let mut bytes = postcard::to_extend(&self.claims, bytes).expect("a vector takes any claim");
        if SIZES_TO_PACK.contains(&bytes.len()) {
            bytes = pack(&self.claims);
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads what the write `version` stored.
    pub fn decode(bytes: &[u8], version: Version) -> Result<Self> {
        let damaged = |how: &str| Error::Corrupt(format!("the stored record is damaged: {how}"));
        let (checked, sum) = bytes.split_last_chunk().ok_or_else(|| damaged("it is too short"))?;
        let (&format, body) = checked.split_first().ok_or_else(|| damaged("it is too short"))?;
        if format != FORMAT && format != PACKED_FORMAT {
            return Err(Error::Corrupt(format!(
                "the stored record has format {format}, and this release reads format {FORMAT}: \
                 it is from a newer dlock, or damaged"
            )));
        }
        if crc32fast::hash(checked) != u32::from_le_bytes(*sum) {
            return Err(damaged("its checksum is wrong"));
        }
        let (claims, rest): (Vec<Claim>, _) = match format {
            PACKED_FORMAT => unpack(body).ok_or_else(|| damaged("it cannot be unpacked"))?,
            _ => postcard::take_from_bytes(body).map_err(|error| damaged(&error.to_string()))?,
        };
        if claims.is_empty()
            || !rest.is_empty()
            || !claims.is_sorted_by_key(|c| c.holding.is_none())
        {
            return Err(damaged("it is not a queue"));
        }
        let is_endless = |request: &Request| {
            let of_heartbeat = request.heartbeat.as_ref().map(|heartbeat| heartbeat.lease);
            request.lease.max(of_heartbeat.unwrap_or_default()) > LONGEST_LEASE
        };
        if claims.iter().any(|claim| is_endless(&claim.request)) {
            return Err(damaged("it has an impossible lease"));
        }
        let mut record = Self { claims };
        record.number_grants(version);
        Ok(record)
    }
}

/// What renewals and grants change stays uncompressed, so that they cannot swell a full record.
fn pack(claims: &[Claim]) -> Vec<u8> {
    let requests: Vec<_> = claims.iter().map(|claim| &claim.request).collect();
    let requests = postcard::to_stdvec(&requests).expect("a vector takes any request");
    let states: Vec<_> = claims.iter().map(|c| (c.beat, c.renewed_at, &c.holding)).collect();
    let packed = (requests.len(), bytes::Bytes::from(lz4_flex::block::compress(&requests)), states);
    postcard::to_extend(&packed, vec![PACKED_FORMAT]).expect("a vector takes any claim")
}

fn unpack(body: &[u8]) -> Option<(Vec<Claim>, &[u8])> {
    type State = (Beat, WallTime, Option<Box<Holding>>);
    let ((size, requests, states), rest): ((usize, &[u8], Vec<State>), _) =
        postcard::take_from_bytes(body).ok()?;
    let requests = lz4_flex::block::decompress(requests, size.min(SIZES_TO_PACK.end)).ok()?;
    let requests: Vec<Arc<Request>> = postcard::from_bytes(&requests).ok()?;
    let claim =
        |(request, (beat, renewed_at, holding))| Claim { request, beat, renewed_at, holding };
    (requests.len() == states.len())
        .then(|| (requests.into_iter().zip(states).map(claim).collect(), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_lease_is_damage() {
        let request = Request::new("a", "a", Duration::MAX).into();
        let claim =
            Claim { request, beat: Beat::default(), renewed_at: WallTime(0), holding: None };
        let bytes = Record { claims: vec![claim] }.encode();
        assert!(matches!(Record::decode(&bytes, 1), Err(Error::Corrupt(_))));
    }

    #[test]
    fn a_thousand_pods_fit_in_a_lease_and_read_back() {
        let claim = |n: u64| {
            let [id, uid] = [(); 2].map(|()| format!("{:036x}", rand::random::<u128>()));
            let pod = format!("checkout-6d5f7c9b8d-{}", &uid[10..15]);
            let mut request = Request::new(&id, &pod, Duration::from_secs(15));
            request.ticket.owner = format!("checkout/{uid}").into();
            let details =
                [("pod", format!("shop/{pod}")), ("podUid", uid), ("lockUid", "7".repeat(36))];
            request.details = details.map(|(name, value)| (name.into(), value.into())).into();
            let (beat, renewed_at) = (Beat { writer: u64::MAX, count: n }, WallTime(1 << 41));
            Claim { request: request.into(), beat, renewed_at, holding: None }
        };
        let record = Record { claims: (0..1000).map(claim).collect() };
        let bytes = record.encode();
        assert!(bytes.len() + record.bytes_to_reserve() < 160 << 10, "{}", bytes.len());
        assert_eq!(Record::decode(&bytes, 1), Ok(record));
    }
}
