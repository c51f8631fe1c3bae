//! Not built yet.

use std::sync::Arc;

use super::{Backend, Config};
use crate::lock::{Error, Result};

/// Not built yet.
pub fn open(_config: &Config) -> Result<Arc<dyn Backend>> {
    Err(Error::Invalid("the zookeeper store is not built yet".into()))
}
