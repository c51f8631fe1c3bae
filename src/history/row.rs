//! One grant in a history, and how two reports of it are joined.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::lock::{Claim, ClaimMode, Slot, Token, WallTime, detail};

/// A revocation's reason is cut to this length.
const MOST_REASON_BYTES: usize = 256;

/// The causes that can be found without the reconciler's plans, which name many more.
pub mod cause {
    /// Nobody saw how the grant ended.
    pub const UNKNOWN: &str = "Unknown";
    /// The holder released the lock.
    pub const RELEASED: &str = "Released";
    /// The holder's lease ran out.
    pub const NOT_RENEWED: &str = "NotRenewed";
    /// The backend no longer had the claim.
    pub const LOST: &str = "Lost";
    /// The holder's renewals were refused.
    pub const REVOKED: &str = "Revoked";
}

/// When something happened. Of two reports, the lesser is the better one: an exact time beats an
/// estimate, and otherwise the earlier time was taken closer to the event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Moment {
    /// The time is from the process that did it.
    At(WallTime),
    /// The time is from a process that noticed it afterwards.
    About(WallTime),
}

impl Moment {
    /// The time, whether or not it is an estimate.
    pub fn time(self) -> WallTime {
        let (Self::At(time) | Self::About(time)) = self;
        time
    }
}

/// One grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// The fencing token, or 0 for the holder of a foreign lock.
    pub token: Token,
    /// The holder's name. It is empty if the reporter saw only renewals, which carry no name.
    pub holder: CompactString,
    /// The holder's pod as `<namespace>/<name>`, unless the holder is named after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<CompactString>,
    /// The cluster whose operator made the claim, unless it is this cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<CompactString>,
    /// Whether the claim was shared.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// The holder's slot, if the lock has several permits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Slot>,
    /// When the lock was granted.
    pub since: Moment,
    /// How the grant ended, once it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
}

/// How a grant ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// When it ended.
    pub time: Moment,
    /// Why, in the word that Events use.
    pub cause: CompactString,
    /// What a revoked holder was told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<CompactString>,
}

impl Row {
    /// A grant that has not ended, of an exclusive holder in this cluster.
    pub fn new(token: Token, holder: &str, since: Moment) -> Self {
        let holder = holder.into();
        Self {
            token,
            holder,
            pod: None,
            cluster: None,
            shared: false,
            slot: None,
            since,
            end: None,
        }
    }

    /// The grant of `claim`, as the operator of `own_cluster` reports it.
    pub fn of(claim: &Claim, own_cluster: &str, since: Moment) -> Self {
        let request = &claim.request;
        let cluster = request.detail(detail::CLUSTER).filter(|cluster| *cluster != own_cluster);
        Self {
            cluster: cluster.map(Into::into),
            shared: request.mode == ClaimMode::Shared,
            slot: claim.slot,
            ..Self::new(claim.token().unwrap_or(0), &request.holder, since)
        }
        .in_pod(request.detail(detail::POD))
    }

    /// Names the holder's pod, given as `<namespace>/<name>`.
    #[must_use]
    pub fn in_pod(self, pod: Option<&str>) -> Self {
        let is_namesake = |pod: &str| pod.rsplit('/').next() == Some(self.holder.as_str());
        let pod = pod.filter(|pod| !is_namesake(pod)).map(Into::into);
        Self { pod, ..self }
    }

    /// Whether `later` is another report of this grant.
    pub(super) fn is_reported_by(&self, later: &Self) -> bool {
        // Foreign holders have no token, so their grants are told apart by name and time.
        let overlaps = || self.end.as_ref().is_none_or(|end| later.since.time() <= end.time.time());
        self.token == later.token && (self.token != 0 || self.holder == later.holder && overlaps())
    }

    /// Takes from `other` whatever it knows better.
    pub(super) fn join(&mut self, other: Self) {
        if self.holder.is_empty() {
            self.holder = other.holder;
        }
        self.pod = self.pod.take().or(other.pod);
        self.cluster = self.cluster.take().or(other.cluster);
        self.shared |= other.shared;
        self.slot = self.slot.or(other.slot);
        self.since = self.since.min(other.since);
        self.end = self.end.take().into_iter().chain(other.end).reduce(End::join);
    }
}

impl End {
    /// An end with a reason that is cut to fit.
    pub fn new(time: Moment, cause: &str, reason: Option<&str>) -> Self {
        let reason = reason.filter(|reason| !reason.is_empty()).map(|reason| {
            let mut start =
                CompactString::from(&reason[..reason.floor_char_boundary(MOST_REASON_BYTES)]);
            if start.len() < reason.len() {
                start.push('…');
            }
            start
        });
        Self { time, cause: cause.into(), reason }
    }

    fn join(self, other: Self) -> Self {
        let time = self.time.min(other.time);
        Self { time, ..if other.rank() > self.rank() { other } else { self } }
    }

    /// How well this report explains the end. A revoked holder also releases, and the claim of a
    /// stopped pod is also gone, so the causes that only say so rank below the others.
    fn rank(&self) -> (u8, bool, bool) {
        let detail = match self.cause.as_str() {
            cause::UNKNOWN => 0,
            cause::RELEASED | cause::NOT_RENEWED | cause::LOST => 1,
            cause::REVOKED => 2,
            _ => 3,
        };
        // A claim that is simply gone is taken to be released, which is the weakest of guesses.
        (detail, matches!(self.time, Moment::At(_)), self.cause != cause::RELEASED)
    }
}
