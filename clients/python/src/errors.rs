//! The library's errors as the package's exceptions.

use std::any::Any;
use std::time::Duration;

use pyo3::exceptions::PyEOFError;
use pyo3::prelude::*;

mod exceptions {
    use pyo3::import_exception;

    import_exception!(dlock._errors, Corrupt);
    import_exception!(dlock._errors, Error);
    import_exception!(dlock._errors, Full);
    import_exception!(dlock._errors, Invalid);
    import_exception!(dlock._errors, LockLost);
    import_exception!(dlock._errors, LockRevoked);
    import_exception!(dlock._errors, NotAcquired);
    import_exception!(dlock._errors, NotOwner);
    import_exception!(dlock._errors, Refused);
    import_exception!(dlock._errors, Unreachable);
}

/// Why work on the library's thread failed.
#[derive(Clone)]
pub enum Failure {
    Library(dlock::Error),
    Panic(String),
    /// The stream of shards has ended.
    NoMoreShards,
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Library(dlock::Error::Invalid(message.into()))
    }

    pub fn lost(cause: &str) -> Self {
        Self::Library(dlock::Error::Lost(cause.into()))
    }

    pub fn closed() -> Self {
        Self::invalid("the client is closed")
    }

    pub fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Self::Panic(text.or(panic.downcast_ref().copied()).unwrap_or("it panicked").into())
    }
}

impl From<dlock::Error> for Failure {
    fn from(error: dlock::Error) -> Self {
        Self::Library(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Library(error) => error,
            Failure::NoMoreShards => return PyEOFError::new_err("there are no more shards"),
            Failure::Panic(text) => {
                return exceptions::Error::new_err(format!("a bug in dlock: {text}"));
            }
        };
        let raise = match error {
            dlock::Error::Invalid(_) => exceptions::Invalid::new_err,
            dlock::Error::NotAcquired(_) => exceptions::NotAcquired::new_err,
            dlock::Error::Lost(_) => exceptions::LockLost::new_err,
            dlock::Error::Revoked(_) => exceptions::LockRevoked::new_err,
            dlock::Error::NotOwner => exceptions::NotOwner::new_err,
            dlock::Error::Full(_) => exceptions::Full::new_err,
            dlock::Error::Unreachable(_) => exceptions::Unreachable::new_err,
            dlock::Error::Refused(_) => exceptions::Refused::new_err,
            dlock::Error::Corrupt(_) => exceptions::Corrupt::new_err,
            _ => exceptions::Error::new_err,
        };
        raise(error.to_string())
    }
}

/// The value of the duration argument `name`.
pub fn duration(name: &str, seconds: Option<f64>) -> Result<Option<Duration>, Failure> {
    let convert = |seconds| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            Failure::invalid(format!("{name} must be finite and not negative, but is {seconds} s"))
        })
    };
    seconds.map(convert).transpose()
}

/// The value of the argument `timeout`, for which infinity means no limit.
pub fn time_limit(seconds: Option<f64>) -> Result<Option<Duration>, Failure> {
    duration("timeout", seconds.filter(|seconds| *seconds != f64::INFINITY))
}

/// The value of the whole-number argument `name`.
pub fn number<T: TryFrom<i64>>(name: &str, value: i64) -> Result<T, Failure> {
    value.try_into().map_err(|_| Failure::invalid(format!("{name} is out of range: {value}")))
}
