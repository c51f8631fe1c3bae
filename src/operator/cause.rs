//! Why a grant ends.

/// Why a grant ended. The name is used as the reason in conditions and Events, and as a metric
/// label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    PodStopped,
    PodNotReady,
    PodDeleted,
    PodDeselected,
    /// The pod's node has stopped renewing its Lease.
    NodeSilent,
    /// The pod's sidecar holds the lock, but its application has not been running for a lease.
    ApplicationDown,
    /// A waiting pod was taken out of the queue in favour of a better candidate.
    Outranked,
    /// Another pod was elected after an outage had unmarked this one.
    Replaced,
    Handover,
    PermitsChanged,
    /// A healthy pod gives up a shard, to even out the pods' shares.
    Rebalanced,
    /// After an edit of `shards`, the object no longer has the lock that the claim is on.
    ShardsChanged,
    Revoked,
    NotRenewed,
    Lost,
    Expired,
    Released,
    LockDeleted,
    /// The lock no longer resolves to the backend and key that the claim is on.
    LockChanged,
}

impl Cause {
    /// The causes that are not the holder's fault. A pod that is unmarked for one of them is
    /// preferred in the next election.
    pub const OUTAGES: [Self; 3] = [Self::NotRenewed, Self::Lost, Self::LockChanged];

    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// A clause that explains the cause in messages.
    pub fn explanation(self) -> &'static str {
        self.words().1
    }

    /// Whether the grant was taken from a holder that had not finished with it.
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Revoked | Self::NotRenewed | Self::Lost | Self::LockChanged)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::PodStopped => ("PodStopped", "the pod's containers stopped"),
            Self::PodNotReady => ("PodNotReady", "the pod is not ready"),
            Self::PodDeleted => ("PodDeleted", "the pod was deleted"),
            Self::PodDeselected => ("PodDeselected", "the pod no longer matches the selector"),
            Self::NodeSilent => ("NodeSilent", "the pod's node has stopped renewing its Lease"),
            Self::ApplicationDown => ("ApplicationDown", "the application is not running"),
            Self::Outranked => ("Outranked", "another pod is a better candidate"),
            Self::Replaced => ("Replaced", "another pod was elected after an outage"),
            Self::Handover => ("Handover", "a handover was asked for"),
            Self::PermitsChanged => ("PermitsChanged", "the number of permits changed"),
            Self::Rebalanced => ("Rebalanced", "another pod has fewer shards"),
            Self::ShardsChanged => ("ShardsChanged", "the number of shards changed"),
            Self::Revoked => ("Revoked", "the grant was revoked"),
            Self::NotRenewed => ("NotRenewed", "the claim could not be renewed in time"),
            Self::Lost => ("Lost", "the backend no longer has the claim"),
            Self::Expired => ("Expired", "the time in holdFor is used up"),
            Self::Released => ("Released", "the holder released it"),
            Self::LockDeleted => ("LockDeleted", "the lock was deleted"),
            Self::LockChanged => ("LockChanged", "the lock's backend or spec no longer allows it"),
        }
    }
}
