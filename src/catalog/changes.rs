//! Telling subscribers which locks have changed.

use std::collections::{HashSet, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use futures::Stream;
use parking_lot::Mutex;

use super::LockName;

/// A stream of the names of locks that have changed, oldest first. It never ends and never misses a
/// lock. A lock that changes again before its name is read appears only once.
pub struct Changes(Arc<Mutex<Unread>>);

#[derive(Default)]
struct Unread {
    order: VecDeque<LockName>,
    names: HashSet<LockName>,
    reader: Option<Waker>,
}

impl Unread {
    fn extend<'a>(&mut self, names: impl IntoIterator<Item = &'a LockName>) {
        for name in names {
            if self.names.insert(name.clone()) {
                self.order.push_back(name.clone());
            }
        }
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

impl Stream for Changes {
    type Item = LockName;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<LockName>> {
        let mut unread = self.0.lock();
        let Some(name) = unread.order.pop_front() else {
            // Starting afresh frees the room that the first list of all locks took.
            *unread = Unread { reader: Some(context.waker().clone()), ..Unread::default() };
            return Poll::Pending;
        };
        unread.names.remove(&name);
        Poll::Ready(Some(name))
    }
}

#[derive(Default)]
pub(super) struct Subscribers(Mutex<Vec<Weak<Mutex<Unread>>>>);

impl Subscribers {
    pub fn add<'a>(&self, existing: impl IntoIterator<Item = &'a LockName>) -> Changes {
        let unread = Arc::<Mutex<Unread>>::default();
        unread.lock().extend(existing);
        self.0.lock().push(Arc::downgrade(&unread));
        Changes(unread)
    }

    pub fn notify(&self, names: &[LockName]) {
        self.0.lock().retain(|unread| unread.upgrade().map(|u| u.lock().extend(names)).is_some());
    }
}
