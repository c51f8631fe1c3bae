//! Upgrading from the released binary, which `DLOCK_RELEASED` names.

#[path = "../support/mod.rs"]
mod support;

mod helm;
mod journal;
mod locks;
mod replica;
mod service;
mod storage;
mod stores;

use std::path::PathBuf;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug)]
enum Version {
    Released,
    New,
}

impl Version {
    fn binary(self) -> PathBuf {
        match self {
            Self::Released => std::env::var_os("DLOCK_RELEASED")
                .expect("DLOCK_RELEASED must name the released dlock; `make test` builds it")
                .into(),
            Self::New => support::env::dlock_binary(),
        }
    }
}
