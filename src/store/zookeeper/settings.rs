//! The node that every client of one root shares, and the tokens that count from its creation.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zookeeper_client as zk;

use super::fault::{Fault, Try, if_present};
use super::layout::Layout;
use super::node::{seal, unseal};
use crate::lock::{Error, Result, Token};
use crate::store::DEFAULT_MAX_LEASE;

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

impl Settings {
    /// Reads the settings, making them if need be. A given `max_lease` replaces the stored one.
    pub async fn prepare(
        client: &zk::Client,
        layout: &Layout,
        acls: zk::Acls<'static>,
        max_lease: Option<Duration>,
        id: u64,
    ) -> Try<(Self, Origin)> {
        const TRIES: usize = 8;
        let path = layout.settings();
        client.sync("/").await?;
        for _ in 0..TRIES {
            let written = match if_present(client.get_data(&path).await)? {
                Some((data, stat)) => {
                    let stored = Self::decode(&data, layout)?;
                    let Some(max_lease) = max_lease.filter(|max| *max != stored.max_lease) else {
                        return Ok((stored, Origin::from(&stat)));
                    };
                    let data = seal(&Self { max_lease, ..stored });
                    client.set_data(&path, &data, Some(stat.version)).await.map(drop)
                }
                None => {
                    let max_lease = max_lease.unwrap_or(DEFAULT_MAX_LEASE);
                    Self { id, max_lease, curator: layout.curator }
                        .create(client, layout, acls)
                        .await
                }
            };
            match written.map_err(Fault::from) {
                Ok(()) | Err(Fault::Raced) => {}
                Err(fault) => return Err(fault),
            }
        }
        Err(Fault::Raced)
    }

    pub fn decode(data: &[u8], layout: &Layout) -> Result<Self> {
        let settings: Self = unseal(data, &layout.settings())?;
        if settings.curator == layout.curator {
            return Ok(settings);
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
            Ok(settings) => assert!(!settings.curator),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }
}
