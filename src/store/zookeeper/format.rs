//! The format version and the checksum that each of dlock's nodes has.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lock::{self, Error, printable};

pub const FORMAT: u8 = 2;
pub const OLD_FORMAT: u8 = 1;

pub fn seal(value: &impl Serialize) -> Vec<u8> {
    lock::seal(FORMAT, value)
}

/// The value in `data`, if that is sound and in this `format`.
pub fn unseal<T: DeserializeOwned>(format: u8, data: &[u8]) -> Option<T> {
    let (found, body) = lock::unseal(data).ok()?;
    postcard::from_bytes(body).ok().filter(|_| found == format)
}

pub fn unreadable(path: &str) -> Error {
    Error::Corrupt(format!(
        "the node {} is not in format {FORMAT}: it is damaged, or from a newer dlock or another \
         program",
        printable(path)
    ))
}
