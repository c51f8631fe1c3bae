//! Exit statuses, and the printing of the error that ends a command.

use std::process::ExitCode;

use crate::lock::{Error, with_causes};
use crate::stderr::say;

/// Any failure that has no status of its own.
pub const FAILURE: u8 = 1;
/// The arguments are wrong.
pub const USAGE: u8 = 2;
/// The backend, the operator or the API server cannot be used.
pub const UNUSABLE: u8 = 69;
/// The lock was not acquired in time.
pub const NOT_ACQUIRED: u8 = 75;
/// The lock was lost.
pub const LOST: u8 = 76;

/// Prints an error with its causes, and gives the status for its kind.
pub fn report(error: &anyhow::Error) -> ExitCode {
    say(format_args!("{}", with_causes(&**error)));
    ExitCode::from(match error.downcast_ref::<Error>() {
        Some(Error::Invalid(_)) => USAGE,
        Some(Error::NotAcquired(_)) => NOT_ACQUIRED,
        Some(Error::Lost(_) | Error::Revoked(_)) => LOST,
        Some(_) => UNUSABLE,
        None if error.is::<kube::Error>() => UNUSABLE,
        None => FAILURE,
    })
}
