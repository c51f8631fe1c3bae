//! Not built yet.

use std::sync::Arc;

use super::{Config, RecordStore};
use crate::lock::{Error, Result};

/// Not built yet.
pub fn open(_config: &Config) -> Result<Arc<dyn RecordStore>> {
    Err(Error::Invalid("the postgres store is not built yet".into()))
}
