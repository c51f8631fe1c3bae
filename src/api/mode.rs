//! Exclusive or shared, as JSON has it.

use serde::{Deserialize, Deserializer, Serialize};

use crate::lock;

/// Whom a holder tolerates beside itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub enum Mode {
    /// Takes one of the lock's permits.
    #[default]
    Exclusive,
    /// Holds beside other shared holders.
    Shared,
}

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.trim().to_ascii_lowercase().as_str() {
            "exclusive" => Ok(Self::Exclusive),
            "shared" => Ok(Self::Shared),
            _ => Err(serde::de::Error::custom("the mode must be Exclusive or Shared")),
        }
    }
}

impl From<lock::ClaimMode> for Mode {
    fn from(mode: lock::ClaimMode) -> Self {
        match mode {
            lock::ClaimMode::Exclusive => Self::Exclusive,
            lock::ClaimMode::Shared => Self::Shared,
        }
    }
}
