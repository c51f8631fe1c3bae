//! Why something did not work, in kinds that callers treat differently.

use std::error::Error as StdError;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use itertools::Itertools;

use super::QueueStatus;

/// The result of anything that dlock does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a lock could not be taken, kept or released. No message holds a password.
///
/// The message is complete, and names the cause. Where a driver or the operating system reported
/// that cause, [`source`](StdError::source) returns their error, for a program to inspect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is wrong, and will be wrong next time too.
    #[error("{0}")]
    Invalid(String),
    /// The wait ended before the lock was granted.
    #[error("not acquired: {0}")]
    NotAcquired(Box<QueueStatus>),
    /// The claim is gone. Another claim may hold the lock already.
    #[error("the lock was lost: {0}")]
    Lost(String),
    /// Renewals are refused. The next waiter gets the lock when this claim is released or expires.
    #[error("the lock was revoked: {0}")]
    Revoked(String),
    /// The claim with this id belongs to somebody else.
    #[error("the claim belongs to another owner")]
    NotOwner,
    /// A stated limit was reached; the message names it.
    #[error("{0}")]
    Full(String),
    /// No answer came. The request may or may not have taken effect, and can be repeated.
    #[error(transparent)]
    Unreachable(Message),
    /// The server answered but refused, because of a password, a certificate, a privilege or a
    /// setting.
    #[error(transparent)]
    Refused(Message),
    /// Stored data is damaged or from a newer release. It is never read as a free lock.
    #[error("{0}")]
    Corrupt(String),
}

impl Error {
    /// An [`Error::Unreachable`].
    pub fn unreachable(message: impl Into<Message>) -> Self {
        Self::Unreachable(message.into())
    }

    /// An [`Error::Refused`].
    pub fn refused(message: impl Into<Message>) -> Self {
        Self::Refused(message.into())
    }

    /// Sets the source of an [`Error::Unreachable`] or an [`Error::Refused`]. The other kinds are
    /// dlock's own findings, and have none.
    #[must_use]
    pub fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        match self {
            Self::Unreachable(message) => Self::Unreachable(message.with_source(source)),
            Self::Refused(message) => Self::Refused(message.with_source(source)),
            error => error,
        }
    }
}

/// An error's text, and the lower error that caused it, if any. It can be used as a `str`.
#[derive(Clone)]
pub struct Message {
    text: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Message {
    pub(crate) fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// Another text with the same source.
    pub(crate) fn reworded(&self, text: String) -> Self {
        Self { text, source: self.source.clone() }
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self { text, source: None }
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Message> for String {
    fn from(message: Message) -> Self {
        message.text
    }
}

impl From<Error> for Message {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable(message) | Error::Refused(message) => message,
            error => error.to_string().into(),
        }
    }
}

impl Deref for Message {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

/// Sources cannot be compared, so only the texts are.
impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Message {}

impl fmt::Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.text, formatter)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.text, formatter)
    }
}

impl StdError for Message {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Shows an error and its causes on one line. It stops at an [`Error`], whose message already names
/// its cause.
pub fn with_causes(error: &(dyn StdError + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source().filter(|_| !error.is::<Error>()))
        .join(": ")
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("cannot start")]
    struct Context(#[source] Error);

    #[test]
    fn the_source_is_kept_and_is_shown_once() {
        let cause = io::Error::new(io::ErrorKind::TimedOut, "too slow");
        let error = Error::unreachable(format!("no answer: {cause}")).with_source(cause);
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::TimedOut));
        assert_eq!(with_causes(&Context(error)), "cannot start: no answer: too slow");
    }
}
