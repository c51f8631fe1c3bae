//! Kubernetes Events: what they say, and sending them.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use k8s_openapi::api::events::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource};

use super::plan::HolderChange;
use super::pods::PodRef;
use super::spec::LockSpec;
use crate::api::DistributedLock;
use crate::lock::printable;

/// If more changes of holder than this are pending, one summary Event reports them all.
const MOST_SEPARATE_EVENTS: usize = 4;

pub struct Event {
    regarding: ObjectReference,
    is_warning: bool,
    reason: &'static str,
    note: String,
}

/// The changes of holder that no Event has reported yet.
#[derive(Default)]
pub struct PendingEvents {
    latest: Vec<HolderChange>,
    grants: usize,
    losses: usize,
    overflowed: bool,
    /// The latest revocations that `latest` has no room for. A summary would drop their reasons.
    revocations: Vec<HolderChange>,
}

impl PendingEvents {
    pub fn add(&mut self, note: HolderChange) {
        match &note {
            HolderChange::Granted { .. } => self.grants += 1,
            HolderChange::Ended { cause, .. } => self.losses += usize::from(cause.is_loss()),
        }
        if self.latest.len() == MOST_SEPARATE_EVENTS {
            let oldest = self.latest.remove(0);
            if is_revocation(&oldest) {
                self.revocations.push(oldest);
                self.revocations
                    .drain(..self.revocations.len().saturating_sub(MOST_SEPARATE_EVENTS));
            }
            self.overflowed = true;
        }
        self.latest.push(note);
    }

    pub fn is_empty(&self) -> bool {
        self.latest.is_empty()
    }

    pub fn into_events(self, lock: &LockSpec) -> Vec<Event> {
        let Self { latest, grants, losses, overflowed, revocations } = self;
        let separate = latest.iter().filter(|note| !overflowed || is_revocation(note));
        let mut events: Vec<_> =
            revocations.iter().chain(separate).map(|note| Event::of(note, lock)).collect();
        if overflowed && let Some(last) = latest.last().map(|note| Event::of(note, lock)) {
            let note = format!("{grants} grants and {losses} losses; most recently, {}", last.note);
            events.push(Event { reason: "ChangedHands", is_warning: losses > 0, note, ..last });
        }
        events
    }
}

fn is_revocation(note: &HolderChange) -> bool {
    matches!(note, HolderChange::Ended { reason: Some(_), .. })
}

impl Event {
    fn of(note: &HolderChange, lock: &LockSpec) -> Self {
        let (reason, is_warning, note) = match note {
            HolderChange::Granted { holder, token, .. } => {
                let holder = printable(holder);
                ("Acquired", false, format!("{holder} holds the lock with fencing token {token}"))
            }
            HolderChange::Ended { holder, cause, reason, held, .. } => {
                let (holder, held) = (printable(holder), Duration::from_secs(held.as_secs()));
                let why = cause.explanation();
                let reason =
                    reason.as_deref().filter(|reason| !reason.is_empty() && *reason != why);
                let reason = reason.map(|reason| format!(" ({})", printable(reason)));
                let note = format!(
                    "{holder} held the lock for {held:?}: {why}{}",
                    reason.unwrap_or_default()
                );
                (cause.name(), cause.is_loss(), note)
            }
        };
        Self { reason, is_warning, note, ..Self::lock_warning(lock, reason, "") }
    }

    pub fn lock_warning(lock: &LockSpec, reason: &'static str, note: &str) -> Self {
        let regarding = reference::<DistributedLock>(&lock.namespace, &lock.name, &lock.uid);
        Self { regarding, is_warning: true, reason, note: note.to_owned() }
    }

    pub fn pod_warning(pod: &PodRef, reason: &'static str, note: &str) -> Self {
        let regarding = reference::<Pod>(&pod.namespace, &pod.name, &pod.uid);
        Self { regarding, is_warning: true, reason, note: note.to_owned() }
    }

    pub fn pod_waits(pod: &PodRef, lock: &str, holder: &str) -> Self {
        let note = format!("Waiting for the lock {lock}, which {} holds", printable(holder));
        Self { is_warning: false, ..Self::pod_warning(pod, "WaitingForLock", &note) }
    }

    /// Creates the Event directly. kube's recorder would merge similar Events into a series that
    /// repeats the first note, and so would go on naming the first holder.
    pub async fn send(mut self, client: Client, replica: &str) -> kube::Result<()> {
        const MAX_NOTE_BYTES: usize = 1024;
        self.note.truncate(self.note.floor_char_boundary(MAX_NOTE_BYTES));
        let events =
            Api::namespaced(client, self.regarding.namespace.as_deref().unwrap_or_default());
        let generate_name = self.regarding.name.as_ref().map(|name| format!("{name}-"));
        let event = api::Event {
            metadata: ObjectMeta { generate_name, ..ObjectMeta::default() },
            event_time: Some(MicroTime(jiff::Timestamp::now())),
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.to_owned()),
            action: Some("Reconcile".to_owned()),
            reason: Some(self.reason.to_owned()),
            note: Some(self.note),
            regarding: Some(self.regarding),
            reporting_controller: Some("dlock.dev/operator".to_owned()),
            reporting_instance: Some(replica.chars().take(128).collect()),
            ..api::Event::default()
        };
        events.create(&PostParams::default(), &event).await.map(drop)
    }
}

fn reference<K: Resource<DynamicType = ()>>(
    namespace: &str,
    name: &str,
    uid: &str,
) -> ObjectReference {
    ObjectReference {
        api_version: Some(K::api_version(&()).into()),
        kind: Some(K::kind(&()).into()),
        namespace: Some(namespace.to_owned()),
        name: Some(name.to_owned()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    }
}
