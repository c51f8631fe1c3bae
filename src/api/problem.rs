//! The claim API's errors, as RFC 9457 problem documents, and the [`Error`] that each one is.

use serde::{Deserialize, Serialize};

use super::wire::Queue;
use crate::lock::{Error, printable};

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub struct Problem {
    /// What programs go by.
    #[serde(rename = "type")]
    pub kind: ProblemType,
    /// The same for every problem of this type.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// The cause, for people.
    pub detail: String,
    /// With `busy`: what stood in the way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Box<Queue>>,
}

/// The types of problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[allow(missing_docs, reason = "the titles below say what each means")]
pub enum ProblemType {
    #[serde(rename = "urn:dlock:invalid")]
    Invalid,
    #[serde(rename = "urn:dlock:unauthenticated")]
    Unauthenticated,
    #[serde(rename = "urn:dlock:forbidden")]
    Forbidden,
    #[serde(rename = "urn:dlock:not-owner")]
    NotOwner,
    #[serde(rename = "urn:dlock:not-found")]
    NotFound,
    #[serde(rename = "urn:dlock:method-not-allowed")]
    MethodNotAllowed,
    #[serde(rename = "urn:dlock:busy")]
    Busy,
    #[serde(rename = "urn:dlock:lost")]
    Lost,
    #[serde(rename = "urn:dlock:revoked")]
    Revoked,
    #[serde(rename = "urn:dlock:too-large")]
    TooLarge,
    #[serde(rename = "urn:dlock:full")]
    Full,
    #[serde(rename = "urn:dlock:refused")]
    Refused,
    #[serde(rename = "urn:dlock:corrupt")]
    Corrupt,
    #[serde(rename = "urn:dlock:unavailable")]
    Unavailable,
}

impl ProblemType {
    fn status_and_title(self) -> (u16, &'static str) {
        match self {
            Self::Invalid => (400, "The request is invalid"),
            Self::Unauthenticated => (401, "The token is missing or not valid"),
            Self::Forbidden => (403, "The caller may not use this lock"),
            Self::NotOwner => (403, "The claim belongs to another owner"),
            Self::NotFound => (404, "Not found"),
            Self::MethodNotAllowed => (405, "Method not allowed"),
            Self::Busy => (409, "The lock was not acquired"),
            Self::Lost => (410, "The lock was lost"),
            Self::Revoked => (410, "The lock was revoked"),
            Self::TooLarge => (413, "The body is too large"),
            Self::Full => (429, "A limit was reached"),
            Self::Refused => (502, "The backend cannot be used as it is set up"),
            Self::Corrupt => (502, "The stored lock cannot be read"),
            Self::Unavailable => (503, "Unavailable for now; repeat the request"),
        }
    }

    /// A problem of this type.
    pub fn because(self, detail: impl Into<String>) -> Problem {
        let (status, title) = self.status_and_title();
        Problem { kind: self, title: title.into(), status, detail: detail.into(), queue: None }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(why) => ProblemType::Invalid.because(why),
            Error::NotAcquired(queue) => {
                let problem = ProblemType::Busy.because(queue.to_string());
                Self { queue: Some(Box::new((*queue).into())), ..problem }
            }
            Error::Lost(why) => ProblemType::Lost.because(why),
            Error::Revoked(why) => ProblemType::Revoked.because(why),
            Error::NotOwner => ProblemType::NotOwner
                .because("another pod or ServiceAccount made the claim with this id"),
            Error::Full(why) => ProblemType::Full.because(why),
            Error::Unreachable(why) => ProblemType::Unavailable.because(why),
            Error::Refused(why) => ProblemType::Refused.because(why),
            Error::Corrupt(why) => ProblemType::Corrupt.because(why),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        let why = printable(&problem.detail).into_owned();
        match problem.kind {
            ProblemType::Invalid | ProblemType::TooLarge => Self::Invalid(why),
            ProblemType::Busy => match problem.queue {
                Some(queue) => Self::NotAcquired(Box::new((*queue).into())),
                None => Self::refused(why),
            },
            ProblemType::Lost => Self::Lost(why),
            ProblemType::Revoked => Self::Revoked(why),
            ProblemType::NotOwner => Self::NotOwner,
            ProblemType::Full => Self::Full(why),
            ProblemType::Unavailable => Self::unreachable(why),
            ProblemType::Corrupt => Self::Corrupt(why),
            ProblemType::Unauthenticated
            | ProblemType::Forbidden
            | ProblemType::NotFound
            | ProblemType::MethodNotAllowed
            | ProblemType::Refused => Self::refused(why),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::lock::{ClaimMode, HolderInfo, QueueStatus, WallTime};

    #[test]
    fn every_error_crosses_the_wire_unchanged() {
        let holder = HolderInfo {
            name: "a".into(),
            token: 7,
            slot: Some(1),
            mode: ClaimMode::Shared,
            since: WallTime(1_001),
            cluster: Some("east".into()),
            kept_until: Some(WallTime(2_002)),
        };
        let queue = QueueStatus {
            position: 2,
            holders: vec![holder],
            lease: Duration::from_secs(15),
            paused_for: Some(Duration::from_secs(3)),
            worth_watching: Some(Duration::from_secs(4)),
        };
        let why = || "why".to_owned();
        for error in [
            Error::Invalid(why()),
            Error::NotAcquired(Box::new(queue)),
            Error::Lost(why()),
            Error::Revoked(why()),
            Error::NotOwner,
            Error::Full(why()),
            Error::unreachable(why()),
            Error::refused(why()),
            Error::Corrupt(why()),
        ] {
            let json = serde_json::to_string(&Problem::from(error.clone())).unwrap();
            assert_eq!(Error::from(serde_json::from_str::<Problem>(&json).unwrap()), error);
        }
    }
}
