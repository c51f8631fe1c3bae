//! Walking over the records.

use std::collections::HashSet;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use redis::cmd;

use super::Shared;
use super::connection::Connection;
use super::layout::{self, HASH};
use crate::lock::{Error, Key, Result};
use crate::store::Stored;

const PAGE_SIZE: usize = 500;

type Entry = (Key, Result<Stored>);
/// A name and a value.
type Field = (Vec<u8>, Vec<u8>);

struct Scan {
    /// Its own, because a cursor means nothing to another server.
    connection: Connection,
    pattern: String,
    /// None after the last page.
    cursor: Option<u64>,
    /// HSCAN may give a field more than once.
    seen: HashSet<Key>,
}

pub fn list(shared: Arc<Shared>, prefix: &str) -> BoxStream<'static, Result<Entry>> {
    let pattern = layout::pattern(prefix);
    let pages = async move {
        let connection = shared.locator.primary().await?.connection;
        let scan = Scan { connection, pattern, cursor: Some(0), seen: HashSet::new() };
        Ok::<_, Error>(stream::try_unfold(scan, Scan::next_page))
    };
    let entries = |page: Vec<Entry>| stream::iter(page.into_iter().map(Ok));
    stream::once(pages).try_flatten().map_ok(entries).try_flatten().boxed()
}

impl Scan {
    async fn next_page(mut self) -> Result<Option<(Vec<Entry>, Self)>> {
        let Some(cursor) = self.cursor else { return Ok(None) };
        let mut command = cmd("HSCAN");
        command.arg(HASH).arg(cursor).arg("MATCH").arg(&self.pattern).arg("COUNT").arg(PAGE_SIZE);
        let answer = self.connection.call_on_key(&command, None).await?;
        let (cursor, fields): (u64, Vec<Field>) = self.connection.parse(answer)?;
        self.cursor = Some(cursor).filter(|&cursor| cursor != 0);
        let page = fields.into_iter().filter_map(|(field, stored)| {
            let key = layout::key_of(&field).filter(|key| self.seen.insert(key.clone()))?;
            Some((key, layout::decode(stored)))
        });
        Ok(Some((page.collect(), self)))
    }
}
