//! Entries as rows in MySQL or MariaDB.

mod connect;
mod dialect;
mod literals;
mod tls;
mod write;

use std::sync::Arc;

pub(crate) use self::connect::Servers;
use super::sql::{Flavor, SqlStore, Table};
use super::{Compatibility, Config, ForeignLocks, Store};
use crate::lock::Result;

/// The tables that the store needs, as a script for the `mysql` client.
pub const SCHEMA: &str = include_str!("schema.sql");

/// The store for a `mysql://` URL. It connects when first used.
pub fn open(config: &Config) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(SqlStore::new(Servers::new(config)?, config)))
}

/// The locks that other programs keep in a table there.
pub fn foreign(kind: Compatibility, config: &Config) -> Result<Arc<dyn ForeignLocks>> {
    Ok(Arc::new(Table::new(kind, config, Servers::new(config)?, Flavor::MySql)?))
}
