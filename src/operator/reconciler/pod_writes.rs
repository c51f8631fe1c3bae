//! Combines the marks that several locks want on one pod into one write.
//!
//! Every write is conditional on the pod's version, so if they were sent separately, all but one
//! would conflict. A batch is sent in the same round of planning that made it, and is conditional
//! on the version that those plans saw.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::location::LockId;
use super::write_limiter::WriteClass;
use crate::lock::Instant;
use crate::operator::pods::{Marking, Pod};

/// How long a mark waits for a write to the same pod that is under way. A write that hangs must not
/// hold up the others.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct PodWrites {
    /// What this round has planned, by the pod's UID.
    unsent: BTreeMap<CompactString, MarkBatch>,
    /// By the pod's UID, the version that a write under way depends on, and when it was sent.
    in_flight: HashMap<CompactString, (u64, Instant)>,
}

pub struct MarkBatch {
    pub pod: Arc<Pod>,
    /// Each marking, with the name of its lock.
    pub markings: Vec<(CompactString, Marking)>,
    /// For each marking, the lock that asked for it and the class of write that it counts as, if
    /// it counts as one.
    pub callers: Vec<(LockId, Option<WriteClass>)>,
}

impl MarkBatch {
    fn accepts(&self, pod: &Pod, lock: &str) -> bool {
        self.pod.version == pod.version && self.markings.iter().all(|(other, _)| other != lock)
    }
}

impl PodWrites {
    /// If a write to this version of the pod is under way, returns until when a new mark should
    /// wait for it. When that write changes the pod, the lock is woken sooner.
    pub fn busy_until(&self, pod: &Pod, now: Instant) -> Option<Instant> {
        let (version, sent) = self.in_flight.get(&pod.id.uid)?;
        Some(*sent + LONGEST_WAIT).filter(|until| *version == pod.version && now < *until)
    }

    /// Whether this round has a write that the lock's marking can join. It cannot if the write is
    /// for another version of the pod, or already has a marking for the same lock name. That happens
    /// when an object has taken the name of one that is closing.
    pub fn can_join(&self, pod: &Pod, lock: &str) -> bool {
        self.unsent.get(&pod.id.uid).is_some_and(|batch| batch.accepts(pod, lock))
    }

    /// Adds one lock's marking to this round's write. Returns the marking if it must be sent
    /// separately.
    pub fn add(&mut self, single: MarkBatch) -> Option<MarkBatch> {
        let Some(batch) = self.unsent.get_mut(&single.pod.id.uid) else {
            return self.unsent.insert(single.pod.id.uid.clone(), single);
        };
        if !single.markings.iter().all(|(lock, _)| batch.accepts(&single.pod, lock)) {
            return Some(single);
        }
        batch.markings.extend(single.markings);
        batch.callers.extend(single.callers);
        None
    }

    /// Takes this round's batches, which count as under way from now on.
    pub fn take_unsent(&mut self, now: Instant) -> Vec<MarkBatch> {
        let unsent = std::mem::take(&mut self.unsent);
        self.in_flight
            .extend(unsent.iter().map(|(uid, batch)| (uid.clone(), (batch.pod.version, now))));
        unsent.into_values().collect()
    }

    pub fn note_end(&mut self, pod: &Pod) {
        // The watch can show a write before its answer arrives, and the next write may be under way
        // by then. Comparing versions keeps that one from being forgotten.
        if self.in_flight.get(&pod.id.uid).is_some_and(|(version, _)| *version == pod.version) {
            self.in_flight.remove(&pod.id.uid);
        }
    }
}
