//! Converting the client library's errors into dlock's.

use zookeeper_client as zk;

use crate::lock::{Error, Result};

impl From<zk::Error> for Error {
    fn from(error: zk::Error) -> Self {
        use zk::Error::*;
        let refused = |cause: &str| Self::refused(format!("ZooKeeper {cause}"));
        let described = match &error {
            NoNode | NodeExists | BadVersion => {
                Self::Unreachable("the lock's nodes kept changing".into())
            }
            AuthFailed => refused("refused authentication: check the user and password"),
            NoAuth => refused("denied access to a node: check the user, the password and its ACL"),
            InvalidAcl => refused("refused the ACL: acl=creator needs a password or a certificate"),
            Unimplemented => refused("lacks an operation: dlock needs version 3.6 or later"),
            NoChildrenForEphemerals => refused("has an ephemeral node where the lock should be"),
            QuotaExceeded => Self::Full("a ZooKeeper quota is used up".into()),
            BadArguments(_) => Self::Invalid(format!("ZooKeeper: {error}")),
            _ => no_answer(&error),
        };
        described.with_source(error)
    }
}

pub fn no_answer(cause: impl std::fmt::Display) -> Error {
    Error::unreachable(format!("ZooKeeper did not answer: {cause}"))
}

/// Whether a write failed because another client had changed the nodes.
pub fn is_race(error: &zk::Error) -> bool {
    matches!(error, zk::Error::NoNode | zk::Error::NodeExists | zk::Error::BadVersion)
}

/// Turns the error for a missing node into `None`.
pub fn if_present<T>(answer: Result<T, zk::Error>) -> Result<Option<T>> {
    match answer {
        Err(zk::Error::NoNode) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}
