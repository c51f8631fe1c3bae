//! Hearing of other processes' writes: a channel for each key, on a connection of its own.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Value, cmd};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, interval_at, sleep};

use super::connection::{Connection, unreachable};
use super::locate::in_time;
use super::url::Address;
use super::{Shared, layout};
use crate::lock::{Error, Key, Result};
use crate::store::{Change, ChangeSink};

/// How often the connection is tested, and idle channels are left. A busy key's waiters come and
/// go far more often, and must not subscribe each time.
const TIDY_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(500);
const REFUSED_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Feed {
    pub sink: OnceLock<ChangeSink>,
    primary: watch::Sender<Option<Address>>,
    channels: Mutex<Channels>,
    joined: Notify,
    started: OnceLock<()>,
}

#[derive(Default)]
struct Channels {
    wanted: HashSet<Key>,
    /// Subscribed, or in `to_join`.
    kept: HashSet<Key>,
    to_join: Vec<Key>,
}

impl Feed {
    pub fn report(&self, change: Change) {
        if let Some(sink) = self.sink.get() {
            sink(change);
        }
    }

    /// Moves to this server, if it is a new one.
    pub fn follow(&self, primary: &Address) {
        self.primary.send_if_modified(|old| old.replace(primary.clone()).as_ref() != Some(primary));
    }

    /// Returns true when [`run`] must be started.
    pub fn set_interest(&self, key: &Key, interested: bool) -> bool {
        let mut channels = self.channels.lock();
        if !interested {
            channels.wanted.remove(key);
            return false;
        }
        channels.wanted.insert(key.clone());
        if channels.kept.insert(key.clone()) {
            channels.to_join.push(key.clone());
            self.joined.notify_one();
        }
        self.started.set(()).is_ok()
    }
}

pub async fn run(shared: Arc<Shared>) {
    let mut primary = shared.feed.primary.subscribe();
    loop {
        let address = primary.borrow_and_update().clone();
        let listening = async {
            let Some(address) = address else { return std::future::pending().await };
            let Err(error) = listen(&shared, &address).await;
            tracing::debug!(%error, "not hearing of changes; waiters poll meanwhile");
            let is_refusal = matches!(error, Error::Refused(_));
            sleep(if is_refusal { REFUSED_DELAY } else { RETRY_DELAY }).await;
        };
        tokio::select! {
            () = listening => {}
            _ = primary.changed() => {}
        }
    }
}

async fn listen(shared: &Shared, address: &Address) -> Result<std::convert::Infallible> {
    let feed = &shared.feed;
    {
        let mut channels = feed.channels.lock();
        channels.kept = channels.wanted.clone();
        channels.to_join = channels.wanted.iter().cloned().collect();
    }
    feed.joined.notify_one();
    let mut connection = in_time(address, shared.locator.dialer()?.dial(address)).await?;
    let mut tidy = interval_at(Instant::now() + TIDY_INTERVAL, TIDY_INTERVAL);
    tidy.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut heard = true;
    loop {
        tokio::select! {
            message = connection.receive() => {
                heard = true;
                match message? {
                    Value::Array(parts) => {
                        change(&shared.channel_prefix, parts).into_iter().for_each(|c| feed.report(c));
                    }
                    other => connection.parse(other)?,
                }
            }
            () = feed.joined.notified() => {
                let keys = std::mem::take(&mut feed.channels.lock().to_join);
                queue(shared, &mut connection, "SUBSCRIBE", &keys);
            }
            _ = tidy.tick() => {
                if !std::mem::take(&mut heard) {
                    return Err(unreachable(address, "went silent"));
                }
                queue(shared, &mut connection, "UNSUBSCRIBE", &feed.channels.lock().take_idle());
                connection.queue(&cmd("PING"));
            }
        }
    }
}

impl Channels {
    fn take_idle(&mut self) -> Vec<Key> {
        self.to_join.retain(|key| self.wanted.contains(key));
        self.kept.extract_if(|key| !self.wanted.contains(key)).collect()
    }
}

fn queue(shared: &Shared, connection: &mut Connection, verb: &str, keys: &[Key]) {
    let channel = |key| [&*shared.channel_prefix, &layout::field(key)].concat();
    if !keys.is_empty() {
        connection.queue(cmd(verb).arg(keys.iter().map(channel).collect::<Vec<_>>()));
    }
}

fn change(channel_prefix: &str, parts: Vec<Value>) -> Option<Change> {
    let [Value::BulkString(kind), Value::BulkString(channel), body] =
        <[_; 3]>::try_from(parts).ok()?
    else {
        return None;
    };
    let key = layout::key_of(channel.strip_prefix(channel_prefix.as_bytes())?)?;
    match (&kind[..], body) {
        (b"subscribe", _) => Some(Change::Touched(key)),
        (b"message", Value::BulkString(body)) if !body.is_empty() => {
            let stored = layout::decode(body).ok()?;
            let record = Some(stored.value).filter(|record| !record.is_empty());
            Some(Change::Written(key, stored.version, record))
        }
        (b"message", _) => Some(Change::Touched(key)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn a_fuzzed_message_is_ignored_or_reports_what_it_holds() {
        let (prefix, key) = (layout::channel_prefix(0), Key::from_stored("a key"));
        let message = format!("message\n{prefix}{}\n{:016}record", layout::field(&key), 7);
        fuzz::bytes(vec![message.into()], |bytes| {
            let parts =
                bytes.splitn(3, |byte| *byte == b'\n').map(|part| Value::BulkString(part.into()));
            if let Some(Change::Written(key, version, record)) = change(&prefix, parts.collect()) {
                let head = format!("message\n{prefix}{}\n{version:016}", layout::field(&key),);
                assert_eq!([head.as_bytes(), &record.unwrap_or_default()].concat(), bytes);
            }
        });
    }
}
