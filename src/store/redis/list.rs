//! Lists keys and their entries by scanning the hash.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::batch::{MAX_BATCH, RedisBatch};
use super::connection::Connection;
use super::layout;
use super::locate::LocatedPrimary;
use super::scan::Scan;
use super::session::Session;
use super::shared::Shared;
use crate::lock::{Error, Key, Result};
use crate::store::{Action, Entry, Notify, Outcome, Read, Step};

type ListedKey = (Key, Result<Vec<Entry>>);

pub fn list(shared: Arc<Shared>, prefix: &str) -> BoxStream<'static, Result<ListedKey>> {
    let scan = Scan::new(prefix);
    let pages = async move {
        let LocatedPrimary { connection, survey, .. } = shared.locator.primary().await?;
        if survey.marker.is_some_and(|marker| marker.upgrading) {
            // Opening a session finishes the upgrade, or fails if this process may not upgrade.
            Session::open(shared, false).await?;
        }
        Ok::<_, Error>(stream::try_unfold((scan, connection), |(mut scan, mut connection)| async {
            let Some(page) = scan.next_page(&mut connection).await? else { return Ok(None) };
            Ok::<_, Error>(Some((read_queues(&mut connection, page).await?, (scan, connection))))
        }))
    };
    let queues = |page: Vec<ListedKey>| stream::iter(page.into_iter().map(Ok));
    stream::once(pages).try_flatten().map_ok(queues).try_flatten().boxed()
}

async fn read_queues(
    connection: &mut Connection,
    page: Vec<(Key, Vec<u8>)>,
) -> Result<Vec<ListedKey>> {
    let (mut queues, mut reads) = (Vec::new(), Vec::new());
    for (key, stored) in page {
        match layout::decode_entry(stored) {
            Some(only) => queues.push((key, Ok(vec![only]))),
            None => reads.push(Step { key, action: Action::Read(Read::ALL), notify: Notify::No }),
        }
    }
    for steps in reads.chunks(MAX_BATCH) {
        let batch =
            RedisBatch { steps, stamp: None, replication: "", replicas: 0, channel_prefix: "" };
        let reply = batch.send(connection).await?.ok_or_else(|| connection.unexpected())?;
        for (step, outcome) in steps.iter().zip(reply.outcomes) {
            match outcome {
                Ok(Outcome::Read(entries)) if !entries.is_empty() => {
                    queues.push((step.key.clone(), Ok(entries)));
                }
                Ok(_emptied_since_the_scan) => {}
                Err(error) => queues.push((step.key.clone(), Err(error))),
            }
        }
    }
    Ok(queues)
}
