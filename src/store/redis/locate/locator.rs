//! The servers to ask for the primary, and how to log in to them.

use itertools::Itertools;
use parking_lot::Mutex;

use crate::lock::Result;
use crate::store::redis::connection::Dialer;
use crate::store::redis::tls;
use crate::store::redis::url::{HostPort, RedisUrl};
use crate::store::{Tls, password};

pub struct Locator {
    pub target: RedisUrl,
    tls: Tls,
    /// The Sentinels or Cluster nodes that were discovered from other nodes, in case the hosts in
    /// the URL go away.
    pub(super) learned: Mutex<Vec<HostPort>>,
}

impl Locator {
    pub fn new(target: RedisUrl, tls: Tls) -> Self {
        Self { target, tls, learned: Mutex::default() }
    }

    pub fn dialer(&self) -> Result<Dialer> {
        let RedisUrl { login, database, password_file, .. } = &self.target;
        let tls = tls::connector(&self.target, &self.tls)?;
        let mut dialer = Dialer { tls, login: login.clone(), database: *database };
        if let Some(path) = password_file {
            dialer.login.password = Some(password::read(path)?);
        }
        Ok(dialer)
    }

    pub(super) fn seeds(&self) -> Vec<HostPort> {
        self.target.hosts.iter().chain(&*self.learned.lock()).unique().cloned().collect()
    }
}
