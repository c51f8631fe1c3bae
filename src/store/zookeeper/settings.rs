//! The settings node that every client of one root shares, and the tokens, which count from that
//! node's creation.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::task::unconstrained;
use zookeeper_client as zk;

use super::fault::{if_present, is_race};
use super::first_use::rules_out_loss;
use super::format::{FORMAT, OLD_FORMAT, seal, unreadable, unseal};
use super::layout::Layout;
use crate::lock::{Error, Instant, Result, Token};
use crate::store::{Config, DEFAULT_MAX_LEASE, TokenOffsets, needs_upgrade};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootSettings {
    /// Drawn at random when the root was prepared.
    pub id: u64,
    pub max_lease: Duration,
    curator: bool,
    pub pause: Option<Pause>,
    /// See [`crate::store::Epoch::has_moved`].
    pub has_moved: bool,
    pub offsets: TokenOffsets,
    /// If set, the positions after the write that stored these settings get tokens above this
    /// floor. The writer cannot know its transaction's number in advance, so readers work out the
    /// offset.
    pub floor: Option<Token>,
}

/// A pause in grants. It ends once some process has waited out its whole length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    /// Chosen at random, to tell one pause from another.
    pub id: u64,
    pub length: Duration,
    /// As far as anyone knows, no lock was ever granted under this root.
    pub is_first_use: bool,
}

#[derive(Deserialize)]
struct OldSettings {
    id: u64,
    max_lease: Duration,
    curator: bool,
}

/// The settings as they were read, and a watch on them.
pub struct WatchedSettings {
    pub settings: RootSettings,
    pub stat: zk::Stat,
    pub changed: BoxFuture<'static, ()>,
    format: u8,
}

impl WatchedSettings {
    /// None if the root is not prepared.
    pub async fn read(client: &zk::Client, layout: &Layout) -> Result<Option<Self>> {
        let read = if_present(client.get_and_watch_data(&layout.settings()).await)?;
        let Some((data, stat, watcher)) = read else { return Ok(None) };
        let (mut settings, format) = RootSettings::decode(&data, layout)?;
        if let Some(floor) = settings.floor.take() {
            settings.offsets.lift(Origin::from(&stat).token(stat.mzxid)?, floor);
        }
        let changed = unconstrained(watcher.changed()).map(drop).boxed();
        Ok(Some(Self { settings, stat, changed, format }))
    }

    /// Replaces the settings, and says whether they were still as they had been read.
    pub async fn replace(
        &mut self,
        client: &zk::Client,
        layout: &Layout,
        new: &RootSettings,
    ) -> Result<bool> {
        match client.set_data(&layout.settings(), &seal(new), Some(self.stat.version)).await {
            Err(error) if is_race(&error) => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }
}

/// The transaction and the time at which the settings node was created. Tokens count from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    zxid: i64,
    micros: i64,
}

impl Origin {
    pub fn first_token(self) -> Token {
        self.micros.try_into().unwrap_or(0)
    }

    /// The token for a transaction: the origin's time in microseconds, plus the rise in transaction
    /// number since. The time is included because transaction numbers start again on a rebuilt
    /// ensemble, and the clock does not.
    pub fn token(self, zxid: i64) -> Result<Token> {
        let token = Token::try_from(self.micros.saturating_add(zxid - self.zxid)).ok();
        token.filter(|token| *token < 1 << 53).ok_or_else(|| {
            Error::Full("the ensemble's transaction numbers have outgrown fencing tokens".into())
        })
    }
}

impl From<&zk::Stat> for Origin {
    fn from(stat: &zk::Stat) -> Self {
        Self { zxid: stat.czxid, micros: stat.ctime.saturating_mul(1000) }
    }
}

/// What a process remembers of its root, by which it tells lost data from first use.
#[derive(Default)]
pub struct RootHistory {
    /// As it was last read.
    pub max_lease: Option<Duration>,
    origin: Option<Origin>,
    longest_lease: Duration,
    grants_resume: Instant,
}

impl RootHistory {
    /// Notes the root's settings. `now` must be after they were read.
    pub fn note(&mut self, origin: Origin, max_lease: Duration, now: Instant) {
        if self.origin.replace(origin).is_some_and(|known| known != origin) {
            tracing::warn!("dlock's nodes in ZooKeeper were lost, so new grants pause");
            self.grants_resume = now + self.longest_lease;
        }
        self.max_lease = Some(max_lease);
        self.longest_lease = self.longest_lease.max(max_lease);
    }

    /// The longest lease of the roots that this process has seen, if it has seen any.
    pub fn longest_lease(&self) -> Option<Duration> {
        self.origin.map(|_| self.longest_lease)
    }

    /// How much longer a holder whose node was lost may be at work.
    pub fn paused_for(&self, now: Instant) -> Option<Duration> {
        (now < self.grants_resume).then(|| self.grants_resume - now)
    }
}

impl RootSettings {
    /// Reads the settings, making or upgrading them if need be. `lost_lease` is the longest lease
    /// of an earlier root that this process remembers.
    ///
    /// Upgrading this node shuts clients of format 1 out: they watch it, and stop when they cannot
    /// read it.
    pub async fn prepare(
        client: &zk::Client,
        layout: &Layout,
        acls: zk::Acls<'static>,
        config: &Config,
        id: u64,
        lost_lease: Option<Duration>,
    ) -> Result<WatchedSettings> {
        const TRIES: usize = 8;
        client.sync("/").await?;
        for _ in 0..TRIES {
            let Some(mut found) = WatchedSettings::read(client, layout).await? else {
                let max_lease = config.max_lease.unwrap_or(DEFAULT_MAX_LEASE);
                let length = lost_lease.unwrap_or(max_lease.max(DEFAULT_MAX_LEASE));
                let pause = Some(Pause { id, length, is_first_use: lost_lease.is_none() });
                let new = Self { id, max_lease, curator: layout.curator, pause, ..Self::default() };
                let made = new.create(client, layout, acls).await;
                made.or_else(|error| if is_race(&error) { Ok(()) } else { Err(error) })?;
                continue;
            };
            if found.format == OLD_FORMAT && !config.upgrades {
                return Err(needs_upgrade());
            }
            let mut due = found.settings.clone();
            due.max_lease = config.max_lease.unwrap_or(due.max_lease);
            // The process that created the root cancels the pause if it can prove a true first use.
            // If it may not read the ensemble's other nodes, the pause stays.
            if due.id == id
                && due.pause.is_some_and(|pause| pause.is_first_use)
                && rules_out_loss(client, &layout.root, found.stat.ctime).await == Ok(true)
            {
                due.pause = None;
            }
            if found.format == FORMAT && due == found.settings {
                return Ok(found);
            }
            found.replace(client, layout, &due).await?;
        }
        Err(zk::Error::BadVersion.into())
    }

    /// The settings, and the format that they are in.
    fn decode(data: &[u8], layout: &Layout) -> Result<(Self, u8)> {
        let is_sound = |it: &Self| {
            it.offsets.are_sound()
                && it.floor < Some(1 << 52)
                && it.pause.is_none_or(|pause| pause.length.as_secs() < 1 << 32)
        };
        let current = unseal(FORMAT, data).filter(is_sound).map(|settings| (settings, FORMAT));
        let old = unseal(OLD_FORMAT, data).map(|OldSettings { id, max_lease, curator }| {
            (Self { id, max_lease, curator, ..Self::default() }, OLD_FORMAT)
        });
        let (settings, format) = current.or(old).ok_or_else(|| unreadable(&layout.settings()))?;
        if settings.curator == layout.curator {
            return Ok((settings, format));
        }
        // Clients with and without Curator compatibility spell a key's path differently, and would
        // not exclude each other.
        let with = if settings.curator { "with" } else { "without" };
        Err(Error::Invalid(format!(
            "this ZooKeeper root is used {with} Curator compatibility: \
             every client of it must choose the same"
        )))
    }

    async fn create(
        self,
        client: &zk::Client,
        layout: &Layout,
        acls: zk::Acls<'static>,
    ) -> Result<(), zk::Error> {
        let options = zk::CreateMode::Persistent.with_acls(acls);
        // Making a root that exists would still need the right to create in its parent.
        if !layout.root.is_empty() && client.check_stat(&layout.root).await?.is_none() {
            client.mkdir(&layout.root, &options).await?;
        }
        let mut multi = client.new_multi_writer();
        multi.add_create(&layout.settings(), &seal(&self), &options)?;
        multi.add_create(&layout.zxid(), &[], &options)?;
        multi.add_create(&layout.heartbeats(), &[], &options)?;
        multi.commit().await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn fuzzed_settings_are_refused_or_fit_the_layout() {
        let layout = Layout::new(None, false).unwrap();
        let sample =
            seal(&RootSettings { id: 7, max_lease: DEFAULT_MAX_LEASE, ..RootSettings::default() });
        fuzz::checksummed(&[sample], |data| match RootSettings::decode(data, &layout) {
            Ok((settings, _)) => assert!(!settings.curator),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }
}
