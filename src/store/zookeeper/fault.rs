//! What went wrong with one try, and whether another is worth making.

use zookeeper_client as zk;

use crate::lock::Error;

pub type Try<T> = Result<T, Fault>;

#[derive(Clone, Debug)]
pub enum Fault {
    /// A node was not as expected, and nothing was written.
    Raced,
    /// The connection or the session broke. A write may have been made.
    Interrupted(String),
    /// Trying again at once will not help.
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<zk::Error> for Fault {
    fn from(error: zk::Error) -> Self {
        use zk::Error::*;
        let refused = |cause: &str| Self::Final(Error::Refused(format!("ZooKeeper {cause}")));
        match error {
            NoNode | NodeExists | BadVersion => Self::Raced,
            AuthFailed => refused("refused authentication: check the user and password"),
            NoAuth => refused("denied access to a node: check the user, the password and its ACL"),
            InvalidAcl => refused("refused the ACL: acl=creator needs a password or a certificate"),
            Unimplemented => refused("lacks an operation: dlock needs version 3.6 or later"),
            NoChildrenForEphemerals => refused("has an ephemeral node where the lock should be"),
            QuotaExceeded => Self::Final(Error::Full("a ZooKeeper quota is used up".into())),
            BadArguments(_) => Self::Final(Error::Invalid(format!("ZooKeeper: {error}"))),
            _ => Self::Interrupted(error.to_string()),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Raced => Self::Unreachable("the lock's nodes kept changing".into()),
            Fault::Interrupted(cause) => {
                Self::Unreachable(format!("ZooKeeper did not answer: {cause}"))
            }
            Fault::Final(error) => error,
        }
    }
}

/// Turns a missing node into none.
pub fn if_present<T>(answer: Result<T, zk::Error>) -> Try<Option<T>> {
    match answer {
        Ok(found) => Ok(Some(found)),
        Err(zk::Error::NoNode) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
