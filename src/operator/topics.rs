//! An index that finds objects by topic, such as a label in a namespace or a lock's key.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter;

/// A topic is stored as a hash, to keep the index small. A collision only returns an extra object,
/// which the caller filters out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Topic(u64);

impl Topic {
    pub fn namespace(namespace: &str) -> Self {
        Self::of(&[namespace])
    }

    pub fn label(namespace: &str, name: &str, value: &str) -> Self {
        Self::of(&[namespace, "label", name, value])
    }

    pub fn pod(namespace: &str, name: &str) -> Self {
        Self::of(&[namespace, "pod", name])
    }

    /// A lock's name, which its marks carry.
    pub fn lock(namespace: &str, name: &str) -> Self {
        Self::of(&[namespace, "lock", name])
    }

    /// The heartbeats of a namespace.
    pub fn heartbeats(namespace: &str) -> Self {
        Self::of(&[namespace, "heartbeats"])
    }

    pub fn node(name: &str) -> Self {
        Self::of(&["", "node", name])
    }

    pub fn key(key: &crate::lock::Key) -> Self {
        Self::of(&["", "key", key.as_stored()])
    }

    fn of(parts: &[&str]) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        Self(hasher.finish())
    }
}

pub struct TopicIndex<T>(HashMap<Topic, Items<T>>);

/// A topic's items, in order. Most topics have one, for which a tree would take ten times the
/// memory.
struct Items<T> {
    first: T,
    rest: BTreeSet<T>,
}

impl<T> Default for TopicIndex<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Ord + Clone> TopicIndex<T> {
    pub fn insert(&mut self, topics: impl IntoIterator<Item = Topic>, item: &T) {
        for topic in topics {
            let only = || Items { first: item.clone(), rest: BTreeSet::new() };
            let Items { first, rest } = self.0.entry(topic).or_insert_with(only);
            match item.cmp(first) {
                Ordering::Less => rest.insert(std::mem::replace(first, item.clone())),
                Ordering::Equal => continue,
                Ordering::Greater => rest.insert(item.clone()),
            };
        }
    }

    pub fn remove(&mut self, topics: impl IntoIterator<Item = Topic>, item: &T) {
        for topic in topics {
            let Some(Items { first, rest }) = self.0.get_mut(&topic) else { continue };
            if first != item {
                rest.remove(item);
            } else if let Some(next) = rest.pop_first() {
                *first = next;
            } else {
                self.0.remove(&topic);
            }
        }
    }

    pub fn get(&self, topic: Topic) -> impl Iterator<Item = &T> + use<'_, T> {
        self.0.get(&topic).into_iter().flat_map(|items| iter::once(&items.first).chain(&items.rest))
    }

    pub fn count(&self, topic: Topic) -> usize {
        self.0.get(&topic).map_or(0, |items| 1 + items.rest.len())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_topic_has_each_item_once_and_in_order() {
        let topic = Topic::node("a");
        for order in [1, 2, 3, 1, 2, 3].into_iter().permutations(6) {
            let (mut index, mut expected) = (TopicIndex::default(), BTreeSet::new());
            for item in order {
                if expected.insert(item) {
                    index.insert([topic, topic], &item);
                } else {
                    expected.remove(&item);
                    index.remove([topic, topic], &item);
                }
                itertools::assert_equal(index.get(topic), &expected);
                assert_eq!(index.count(topic), expected.len());
            }
            assert!(index.0.is_empty());
        }
    }
}
