//! Where things are kept: everything is in one hash.
//!
//! So the marker cannot outlive the records, whatever deletes, evicts or migrates it, and a batch
//! of any keys is one script call on Cluster too.

use bytes::Bytes;

use crate::lock::{Error, Key, Result, Version};
use crate::store::Stored;

pub const HASH: &str = "dlock:store";
pub const RECORD_PREFIX: &str = "k:";
/// A record starts with its version, padded to the length of 2^53.
const VERSION_DIGITS: usize = 16;

pub fn field(key: &Key) -> String {
    [RECORD_PREFIX, key.as_stored()].concat()
}

pub fn key_of(field: &[u8]) -> Option<Key> {
    str::from_utf8(field).ok()?.strip_prefix(RECORD_PREFIX).map(Key::from_stored)
}

/// The HSCAN pattern for keys that start with `prefix`.
pub fn pattern(prefix: &str) -> String {
    let mut pattern = String::from(RECORD_PREFIX);
    for c in prefix.chars() {
        if matches!(c, '*' | '?' | '[' | ']' | '\\') {
            pattern.push('\\');
        }
        pattern.push(c);
    }
    pattern + "*"
}

/// A key's channel is this and its field. Unlike keys, channels span a server's databases.
pub fn channel_prefix(database: u32) -> String {
    format!("dlock:{database}:")
}

pub fn digits(mut version: Version) -> [u8; VERSION_DIGITS] {
    let mut digits = [0; VERSION_DIGITS];
    for digit in digits.iter_mut().rev() {
        (*digit, version) = (b'0' + (version % 10) as u8, version / 10);
    }
    digits
}

pub fn decode(bytes: Vec<u8>) -> Result<Stored> {
    let digits = bytes.get(..VERSION_DIGITS).filter(|digits| digits.iter().all(u8::is_ascii_digit));
    let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    let version = version
        .ok_or_else(|| Error::Corrupt("the stored record is damaged: it has no version".into()))?;
    Ok(Stored { version, value: Bytes::from(bytes).slice(VERSION_DIGITS..) })
}
