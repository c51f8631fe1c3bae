//! What a `DistributedLock` asks for, in the terms that plans use.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use compact_str::CompactString;

use super::pods::{Selector, shard_name, split_shard_name};
use crate::api::HoldFor;
use crate::catalog::LockObject;
use crate::lock::{Claim, ClaimMode, MIN_LEASE, Token};

/// On a pod, or on a lock with a `holder`: higher goes first.
pub const PRIORITY_ANNOTATION: &str = "dlock.dev/priority";

#[derive(Clone, Debug, Default)]
pub struct LockSpec {
    pub namespace: CompactString,
    /// The name that the lock's marks go by. For a shard, it is not [`LockSpec::object_name`].
    pub name: CompactString,
    pub uid: CompactString,
    pub lease: Duration,
    pub permits: u32,
    pub preempt_after: Option<Duration>,
    pub kind: LockKind,
}

/// Who takes the lock.
#[derive(Clone, Debug, Default)]
pub enum LockKind {
    Elected(Election),
    Named(NamedHolder),
    /// Programs claim the lock through the API.
    #[default]
    Claimed,
}

#[derive(Clone, Debug, Default)]
pub struct Election {
    pub selector: Selector,
    pub handover: Option<Handover>,
    /// Whether the object elects a pod for each of its shards, and none for the key without a tag.
    pub has_shards: bool,
}

#[derive(Clone, Debug, Default)]
pub struct NamedHolder {
    pub name: CompactString,
    /// How long the grant lasts. `None` means for ever.
    pub hold_for: Option<Duration>,
    pub mode: ClaimMode,
    pub priority: i32,
}

/// A request to end one grant. It names the grant's token, so that it moves the lock only once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handover {
    /// The token of the grant to end.
    pub token: Token,
    /// The pod to elect; none for the best other candidate.
    pub to: Option<String>,
}

impl Handover {
    /// The annotation on the lock that carries the request, as `<token>` or `<token>:<pod>`.
    pub const ANNOTATION: &str = "dlock.dev/handover";

    fn parse(text: &str) -> Option<Self> {
        let (token, to) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        Some(Self { token: token.trim().parse().ok()?, to: to.map(|pod| pod.trim().to_owned()) })
    }
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.token)?;
        self.to.iter().try_for_each(|pod| write!(f, ":{pod}"))
    }
}

impl LockSpec {
    /// The name of the `DistributedLock`.
    pub fn object_name(&self) -> &str {
        split_shard_name(&self.name).0
    }

    /// The shard's number, if this is one shard of an object.
    pub fn shard(&self) -> Option<u32> {
        split_shard_name(&self.name).1
    }

    pub fn has_shards(&self) -> bool {
        matches!(&self.kind, LockKind::Elected(election) if election.has_shards)
    }

    /// The spec of one of this lock's shards, which is an election of one pod.
    pub fn for_shard(&self, shard: u32) -> Self {
        let mut spec = Self { name: shard_name(&self.name, shard), permits: 1, ..self.clone() };
        if let LockKind::Elected(election) = &mut spec.kind {
            (election.handover, election.has_shards) = (None, false);
        }
        spec
    }
}

impl Election {
    /// The handover that ends this claim.
    pub fn hands_over(&self, claim: &Claim) -> Option<&Handover> {
        self.handover.as_ref().filter(|handover| claim.token() == Some(handover.token))
    }
}

impl LockKind {
    pub fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }
}

impl From<&LockObject> for LockSpec {
    /// An object whose spec cannot be read gets a spec with no holder, selector or permits.
    fn from(lock: &LockObject) -> Self {
        let bare = Self {
            namespace: lock.name.namespace.clone(),
            name: lock.name.name.clone(),
            uid: lock.uid.as_str().into(),
            lease: MIN_LEASE,
            ..Self::default()
        };
        let Ok(spec) = &lock.spec else { return bare };
        let kind = match (&spec.holder, &spec.pod_selector) {
            (Some(holder), _) => LockKind::Named(NamedHolder {
                name: holder.into(),
                hold_for: spec.hold_for.and_then(|hold_for| match hold_for {
                    HoldFor::Duration(duration) => Some(duration),
                    HoldFor::Forever => None,
                }),
                mode: spec.mode.into(),
                priority: parse_priority(&lock.annotations).unwrap_or(0),
            }),
            (None, Some(selector)) => LockKind::Elected(Election {
                selector: selector.clone().try_into().unwrap_or_default(),
                handover: lock
                    .annotations
                    .get(Handover::ANNOTATION)
                    .and_then(|t| Handover::parse(t)),
                has_shards: spec.shards.is_some(),
            }),
            (None, None) => LockKind::Claimed,
        };
        let preempt_after = spec.preempt_after.map(Into::into);
        Self { lease: spec.lease(), permits: spec.permits, preempt_after, kind, ..bare }
    }
}

/// Reads the priority from these annotations. The error is a warning for their author.
pub fn parse_priority(annotations: &BTreeMap<String, String>) -> Result<i32, String> {
    let Some(text) = annotations.get(PRIORITY_ANNOTATION) else { return Ok(0) };
    // The highest priority is kept for a successor that was chosen by name.
    text.trim().parse().map(|priority: i32| priority.min(i32::MAX - 1)).map_err(|_| {
        let start: String = text.chars().take(40).collect();
        format!(
            "the annotation {PRIORITY_ANNOTATION} is {start:?}, and counts as 0: \
             give a whole number from {} to {}",
            i32::MIN,
            i32::MAX
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn fuzzed_annotations_are_refused_or_read_back() {
        fuzz::texts(&["7", " 7 : web-1\n", "-2147483648"], |text| {
            if let Some(handover) = Handover::parse(text) {
                assert_eq!(Handover::parse(&handover.to_string()), Some(handover));
            }
            if let Err(advice) = parse_priority(&[(PRIORITY_ANNOTATION.into(), text.into())].into())
            {
                fuzz::assert_safe_to_show(advice);
            }
        });
    }
}
