//! A record as bytes: a format version, the claims in postcard, and a CRC-32 of both.

use super::{Claim, Error, Record, Request, Result, Version};

const FORMAT: u8 = 1;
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
    /// The bytes that a store keeps.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(TYPICAL_CLAIM_BYTES * self.claims.len());
        bytes.push(FORMAT);
        let mut bytes = postcard::to_extend(&self.claims, bytes).expect("a vector takes any claim");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads what the write `version` stored.
    pub fn decode(bytes: &[u8], version: Version) -> Result<Self> {
        let damaged = |how: &str| Error::Corrupt(format!("the stored record is damaged: {how}"));
        let (checked, sum) = bytes.split_last_chunk().ok_or_else(|| damaged("it is too short"))?;
        let (&format, body) = checked.split_first().ok_or_else(|| damaged("it is too short"))?;
        if format != FORMAT {
            return Err(Error::Corrupt(format!(
                "the stored record has format {format}, and this release reads format {FORMAT}: \
                 it is from a newer dlock, or damaged"
            )));
        }
        if crc32fast::hash(checked) != u32::from_le_bytes(*sum) {
            return Err(damaged("its checksum is wrong"));
        }
        let (claims, rest): (Vec<Claim>, _) =
            postcard::take_from_bytes(body).map_err(|error| damaged(&error.to_string()))?;
        if claims.is_empty()
            || !rest.is_empty()
            || !claims.is_sorted_by_key(|c| c.holding.is_none())
        {
            return Err(damaged("it is not a queue"));
        }
        let mut record = Self { claims };
        record.number_grants(version);
        Ok(record)
    }
}
