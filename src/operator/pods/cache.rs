//! Every pod, indexed by namespace, label and mark.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use itertools::Itertools;

use super::{Pod, PodRef, Selector};
use crate::lock::Instant;
use crate::operator::topics::{Topic, TopicIndex};

/// How long the last known state of a deleted pod is kept.
const REMEMBERED: Duration = Duration::from_secs(30);

/// `<namespace>/<name>`.
type Path = Arc<str>;

#[derive(Default)]
pub struct Pods {
    present: HashMap<Path, CachedPod>,
    index: TopicIndex<Path>,
    departed: HashMap<CompactString, (Option<Arc<Pod>>, Instant)>,
    listing: u32,
    /// When the first listing ended. Nothing is known of pods that were deleted before that.
    pub watched_since: Option<Instant>,
}

struct CachedPod {
    pod: Arc<Pod>,
    /// The number of the latest listing during or after which the watch reported this pod.
    listing: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum PodPresence<'a> {
    Here(&'a Arc<Pod>),
    /// Deleted, with its last status if that was seen.
    Gone(Option<&'a Arc<Pod>>),
    /// Either long gone, or so new that the watch has yet to report it.
    Unknown,
}

impl<'a> PodPresence<'a> {
    pub fn last_seen(self) -> Option<&'a Arc<Pod>> {
        match self {
            Self::Here(pod) => Some(pod),
            Self::Gone(pod) => pod,
            Self::Unknown => None,
        }
    }
}

/// The pod with one name, before and after a change. The two may have different UIDs.
#[derive(Default)]
pub struct PodChange {
    pub old: Option<Arc<Pod>>,
    pub new: Option<Arc<Pod>>,
}

impl Pods {
    pub fn find(&self, id: &PodRef) -> PodPresence<'_> {
        match (self.present.get(&*path(id)), self.departed.get(&id.uid)) {
            (Some(cached), _) if cached.pod.id.uid == id.uid => PodPresence::Here(&cached.pod),
            (_, Some((last, _))) => PodPresence::Gone(last.as_ref()),
            _ => PodPresence::Unknown,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.present.values().map(|cached| &cached.pod)
    }

    /// The pods that are or were marked for the lock of this name.
    pub fn touched_by(&self, namespace: &str, lock: &str) -> impl Iterator<Item = &Arc<Pod>> {
        let pods = self.about(Topic::lock(namespace, lock));
        pods.filter(move |pod| pod.id.namespace == namespace && pod.mark(lock).is_some())
    }

    /// The pods with a mark for this lock that were deleted after `since`, as they were last seen.
    pub fn departed_from(&self, namespace: &str, lock: &str, since: Instant) -> Vec<&Arc<Pod>> {
        let recent = self.departed.values().filter(|(_, at)| since < *at);
        let pods = recent.filter_map(|(pod, _)| pod.as_ref());
        let touched = pods.filter(|pod| pod.id.namespace == namespace && pod.mark(lock).is_some());
        touched.sorted_by_key(|pod| &pod.id.uid).collect()
    }

    /// The pods that could be elected, the best first.
    pub fn candidates<'a>(
        &'a self,
        namespace: &str,
        selector: &Selector,
    ) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.about(self.topic_of(namespace, selector))
            .filter(|pod| pod.id.namespace == namespace && pod.can_be_elected())
            .sorted_unstable_by(|a, b| a.rank().cmp(&b.rank()))
            // Match after sorting, because matching costs the most and a caller may need only the
            // first few pods.
            .filter(|pod| selector.matches(pod))
    }

    pub fn topic_of(&self, namespace: &str, selector: &Selector) -> Topic {
        selector.topic(namespace, |topic| self.index.count(topic))
    }

    fn about(&self, topic: Topic) -> impl Iterator<Item = &Arc<Pod>> {
        self.index.get(topic).map(|path| &self.present[path].pod)
    }

    /// Stores a pod from the watch, unless the answer to a write has already shown a later version.
    pub fn apply(&mut self, pod: Pod, now: Instant) -> PodChange {
        if let Some(cached) = self.present.get_mut(&*path(&pod.id)) {
            // Versions go back when etcd is restored from a backup. Only a new listing can show
            // that, so an older version is accepted only then.
            let relisted = std::mem::replace(&mut cached.listing, self.listing) != self.listing;
            if pod.version == cached.pod.version || pod.version < cached.pod.version && !relisted {
                return PodChange::default();
            }
        }
        self.replace(pod, now)
    }

    /// Updates a pod from the answer to a read or write. The pod may have been deleted since that
    /// answer, so this never adds one to the cache.
    pub fn refresh(&mut self, pod: &Pod, now: Instant) -> PodChange {
        match self.find(&pod.id) {
            PodPresence::Here(known) if known.version < pod.version => {
                self.replace(pod.clone(), now)
            }
            _ => PodChange::default(),
        }
    }

    /// Notes that a pod is gone.
    pub fn remove(&mut self, id: &PodRef, last: Option<Pod>, now: Instant) -> PodChange {
        let old = matches!(self.find(id), PodPresence::Here(_)).then(|| self.take(id)).flatten();
        let departed = self.departed.entry(id.uid.clone()).or_insert((None, now));
        departed.0 = last.map(Arc::new).or(old.clone()).or(departed.0.take());
        PodChange { old: departed.0.clone(), new: None }
    }

    /// A listing updates the cache in place, page by page, so that it needs no second copy.
    pub fn begin_listing(&mut self) {
        self.listing += 1;
    }

    pub fn end_listing(&mut self, now: Instant) -> Vec<PodChange> {
        self.watched_since.get_or_insert(now);
        let missing = self.present.values().filter(|cached| cached.listing != self.listing);
        let missing: Vec<_> = missing.map(|cached| cached.pod.id.clone()).collect();
        missing.iter().map(|id| self.remove(id, None, now)).collect()
    }

    pub fn forget_departed(&mut self, now: Instant) {
        self.departed.retain(|_, (_, at)| now < *at + REMEMBERED);
    }

    fn replace(&mut self, mut pod: Pod, now: Instant) -> PodChange {
        let path = Path::from(path(&pod.id));
        let listing = self.present.get(&path).map_or(self.listing, |cached| cached.listing);
        let old = self.take(&pod.id);
        match &old {
            Some(old) if old.id.uid != pod.id.uid => {
                self.departed.insert(old.id.uid.clone(), (Some(old.clone()), now));
            }
            Some(old) => {
                pod.grace_end = pod.grace_end.map(|end| end.min(old.grace_end.unwrap_or(end)));
                pod.application_down_since =
                    pod.application_down_since.map(|now| old.application_down_since.unwrap_or(now));
                if old.containers != pod.containers {
                    pod.unready_since = None;
                } else if !old.ready {
                    pod.unready_since = pod.unready_since.and(old.unready_since);
                }
                if old.marks == pod.marks {
                    pod.marks_seen = old.marks_seen;
                }
            }
            None => {}
        }
        let pod = Arc::new(pod);
        self.index.insert(pod.topics(), &path);
        self.present.insert(path, CachedPod { pod: pod.clone(), listing });
        PodChange { old, new: Some(pod) }
    }

    fn take(&mut self, id: &PodRef) -> Option<Arc<Pod>> {
        let (path, cached) = self.present.remove_entry(&*path(id))?;
        self.index.remove(cached.pod.topics(), &path);
        Some(cached.pod)
    }
}

fn path(id: &PodRef) -> String {
    [&id.namespace, "/", &id.name].concat()
}
