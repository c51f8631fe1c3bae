//! Scanning the hash for keys, a page at a time.

use std::collections::HashSet;

use redis::cmd;

use super::connection::Connection;
use super::layout::{self, HASH};
use crate::lock::{Key, Result};

const PAGE_SIZE: usize = 500;

/// The name and the value of one field of the hash.
pub(super) type HashField = (Vec<u8>, Vec<u8>);

/// An HSCAN over the `k:` fields, of which each key has one. It must stay on one connection,
/// because a cursor means nothing to another server.
pub struct Scan {
    pub(super) pattern: String,
    /// None after the last page.
    pub(super) cursor: Option<u64>,
    /// HSCAN may give a field more than once.
    pub(super) seen: HashSet<Key>,
}

impl Scan {
    pub fn new(prefix: &str) -> Self {
        Self { pattern: layout::pattern(prefix), cursor: Some(0), seen: HashSet::new() }
    }

    /// The next page of keys, each with the value of its field, or `None` after the last page.
    pub async fn next_page(
        &mut self,
        connection: &mut Connection,
    ) -> Result<Option<Vec<(Key, Vec<u8>)>>> {
        let Some(cursor) = self.cursor else { return Ok(None) };
        let mut command = cmd("HSCAN");
        command.arg(HASH).arg(cursor).arg("MATCH").arg(&self.pattern).arg("COUNT").arg(PAGE_SIZE);
        let answer = connection.call_on_key(&command, None).await?;
        let (cursor, fields): (u64, Vec<HashField>) = connection.parse(answer)?;
        self.cursor = Some(cursor).filter(|&cursor| cursor != 0);
        let page = fields.into_iter().filter_map(|(field, stored)| {
            Some((layout::key_of(&field).filter(|key| self.seen.insert(key.clone()))?, stored))
        });
        Ok(Some(page.collect()))
    }
}
