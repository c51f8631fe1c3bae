//! Finds the primary, and the witnesses that can later confirm that it is still the primary.

mod cluster;
mod host;
mod locator;
mod redirect;
mod sentinel;
mod standalone;
pub mod witness;

pub use self::host::{LocatedPrimary, OtherHosts, in_time};
pub use self::locator::Locator;
use super::url::Topology;
use crate::lock::Result;

impl Locator {
    /// Finds the primary and connects to it, without writing anything.
    pub async fn primary(&self) -> Result<LocatedPrimary> {
        self.search(false).await
    }

    /// Like `primary`, but with `accepts_deposed` a standalone server that was deposed may be
    /// chosen too.
    pub async fn search(&self, accepts_deposed: bool) -> Result<LocatedPrimary> {
        let dialer = self.dialer()?;
        match &self.target.topology {
            Topology::Standalone => {
                standalone::primary(&dialer, &self.target.hosts, accepts_deposed).await
            }
            Topology::Sentinel(name) => sentinel::primary(self, &dialer, name).await,
            Topology::Cluster => cluster::primary(self, &dialer).await,
        }
    }
}
