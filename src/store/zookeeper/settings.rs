//! The node that every client of one root shares, and the tokens that count from its creation.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zookeeper_client as zk;

use super::fault::{if_present, is_race};
use super::layout::Layout;
use super::node::{FORMAT, OLD_FORMAT, seal, unreadable, unseal};
use crate::lock::{Error, Instant, Result, Token};
use crate::store::{Config, DEFAULT_MAX_LEASE, needs_upgrade};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// Drawn at random when the root was prepared.
    pub id: u64,
    pub max_lease: Duration,
    curator: bool,
}

/// When the root was prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    zxid: i64,
    micros: i64,
}

impl Origin {
    pub fn first_token(self) -> Token {
        self.micros.try_into().unwrap_or(0)
    }

    /// Transaction numbers start again on an ensemble that was rebuilt, and the clock does not.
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
pub struct History {
    /// As it was last read.
    pub max_lease: Option<Duration>,
    origin: Option<Origin>,
    longest_lease: Duration,
    grants_resume: Instant,
}

impl History {
    /// Notes the root's settings. `now` must be after they were read.
    pub fn note(&mut self, origin: Origin, max_lease: Duration, now: Instant) {
        if self.origin.replace(origin).is_some_and(|known| known != origin) {
            tracing::warn!("dlock's nodes in ZooKeeper were lost, so new grants pause");
            self.grants_resume = now + self.longest_lease;
        }
        self.max_lease = Some(max_lease);
        self.longest_lease = self.longest_lease.max(max_lease);
    }

    /// How much longer a holder whose node was lost may be at work.
    pub fn paused_for(&self, now: Instant) -> Option<Duration> {
        (now < self.grants_resume).then(|| self.grants_resume - now)
    }
}

impl Settings {
    /// Reads the settings, making or upgrading them if need be.
    ///
    /// Clients of format 1 watch this node, and stop when they cannot read it.
    pub async fn prepare(
        client: &zk::Client,
        layout: &Layout,
        acls: zk::Acls<'static>,
        config: &Config,
        id: u64,
    ) -> Result<(Self, Origin)> {
        const TRIES: usize = 8;
        let path = layout.settings();
        client.sync("/").await?;
        for _ in 0..TRIES {
            let written = match if_present(client.get_data(&path).await)? {
                Some((data, stat)) => {
                    let (stored, format) = Self::decode(&data, layout)?;
                    let max_lease = config.max_lease.unwrap_or(stored.max_lease);
                    if format == FORMAT && max_lease == stored.max_lease {
                        return Ok((stored, Origin::from(&stat)));
                    }
                    if format == OLD_FORMAT && !config.upgrades {
                        return Err(needs_upgrade());
                    }
                    let data = seal(&Self { max_lease, ..stored });
                    client.set_data(&path, &data, Some(stat.version)).await.map(drop)
                }
                None => {
                    let max_lease = config.max_lease.unwrap_or(DEFAULT_MAX_LEASE);
                    Self { id, max_lease, curator: layout.curator }
                        .create(client, layout, acls)
                        .await
                }
            };
            written.or_else(|error| if is_race(&error) { Ok(()) } else { Err(error) })?;
        }
        Err(zk::Error::BadVersion.into())
    }

    /// The settings, and the format that they are in.
    pub fn decode(data: &[u8], layout: &Layout) -> Result<(Self, u8)> {
        let read = |format| Some((unseal::<Self>(format, data)?, format));
        let (settings, format) =
            read(FORMAT).or(read(OLD_FORMAT)).ok_or_else(|| unreadable(&layout.settings()))?;
        if settings.curator == layout.curator {
            return Ok((settings, format));
        }
        // The two spell a key's path differently, and would not exclude each other.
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
        let sample = seal(&Settings { id: 7, max_lease: DEFAULT_MAX_LEASE, curator: false });
        fuzz::checksummed(&[sample], |data| match Settings::decode(data, &layout) {
            Ok((settings, _)) => assert!(!settings.curator),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }
}
