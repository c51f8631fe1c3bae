//! Why a call failed, in the form that `dev.dlock.Failure` reads.

use dlock::Error;

#[derive(Clone)]
pub enum Failure {
    Library(Error),
    /// The client or the guard is closed.
    Closed(&'static str),
    Interrupted,
    Panicked,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl Failure {
    /// The kind, a space, and the message.
    pub fn encode(&self) -> String {
        match self {
            Self::Library(error) => format!("{} {error}", kind(error)),
            Self::Closed(what) => format!("closed the {what} is closed"),
            Self::Interrupted => "interrupted the wait for the lock was interrupted".into(),
            Self::Panicked => {
                "other dlock has a bug: standard error has the panic's message".into()
            }
        }
    }
}

fn kind(error: &Error) -> &'static str {
    match error {
        Error::Invalid(_) => "invalid",
        Error::NotAcquired(_) => "not-acquired",
        Error::Lost(_) => "lost",
        Error::Revoked(_) => "revoked",
        Error::NotOwner => "not-owner",
        Error::Full(_) => "full",
        Error::Unreachable(_) => "unreachable",
        Error::Refused(_) => "refused",
        Error::Corrupt(_) => "corrupt",
        _ => "other",
    }
}
