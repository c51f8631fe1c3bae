//! Renewing a guard's grant. A lock that is released at once never pays for a task to do it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Shared;
use super::guard::Subject;
use crate::engine::renewal;
use crate::lock::{Deadline, Error, Grant, Instant, Token};

/// How long a grant may be without its task. The shortest that is accepted has many times this left.
const START_DELAY: Duration = Duration::from_millis(10);

/// How long a guard's lock is safe.
#[derive(Clone, Debug)]
pub struct Tenure {
    /// The times that follow from the last renewal, by [`crate::host::now`].
    pub deadline: Deadline,
    /// Set once the lock cannot be kept. The work must then stop by the deadline.
    pub lost: Option<Error>,
}

pub struct Keeper {
    subject: Subject,
    sent: Instant,
    grant: Grant,
    ready: AtomicBool,
    nudge: Notify,
    stop: Notify,
    /// What the task reports, once it has started. None if it never must.
    tenure: OnceLock<Option<watch::Receiver<Tenure>>>,
}

impl Keeper {
    /// Keeps `grant`, whose request was sent at `sent`, until it is told to stop.
    pub(super) fn new(subject: Subject, sent: Instant, grant: Grant) -> Arc<Self> {
        let (ready, (nudge, stop, tenure)) = (subject.request.ready.into(), Default::default());
        let keeper = Arc::new(Self { subject, sent, grant, ready, nudge, stop, tenure });
        Newcomers::add(&keeper);
        keeper
    }

    pub fn token(&self) -> Token {
        self.grant.token
    }

    pub fn is_held(self: &Arc<Self>) -> bool {
        let tenure = self.start().expect("a guard stops its keeper last").borrow();
        tenure.lost.is_none() && self.subject.shared.host.now() < tenure.deadline.warn_at
    }

    pub fn tenure(self: &Arc<Self>) -> watch::Receiver<Tenure> {
        self.start().expect("a guard stops its keeper last").clone()
    }

    pub fn set_ready(&self, ready: bool) {
        if self.ready.swap(ready, Ordering::Relaxed) != ready {
            self.nudge.notify_one();
        }
    }

    pub fn stop(&self) {
        if self.tenure.get_or_init(|| None).is_some() {
            self.stop.notify_one();
        }
    }

    fn start(self: &Arc<Self>) -> Option<&watch::Receiver<Tenure>> {
        let start = || {
            let deadline = Deadline::new(self.sent, &self.grant);
            let (publish, tenure) = watch::channel(Tenure { deadline, lost: None });
            self.subject.shared.host.spawn(Box::pin(self.clone().keep(publish)));
            Some(tenure)
        };
        self.tenure.get_or_init(start).as_ref()
    }

    async fn keep(self: Arc<Self>, publish: watch::Sender<Tenure>) {
        let Subject { shared, key, request } = &self.subject;
        let ready = || self.ready.load(Ordering::Relaxed);
        let renew = || shared.claims.renew(key, &request.ticket, self.grant.token, ready());
        let renewed = |deadline| publish.send_modify(|tenure| tenure.deadline = deadline);
        let grant = (self.sent, self.grant);
        let loss = tokio::select! {
            biased;
            () = self.stop.notified() => return,
            loss = renewal::keep(&*shared.host, grant, &self.nudge, renew, renewed) => loss,
        };
        publish.send_replace(Tenure { deadline: loss.deadline, lost: Some(loss.error) });
    }
}

/// A client's latest keepers. While there are any, a task waits to start them.
#[derive(Default)]
pub struct Newcomers(Mutex<Vec<Weak<Keeper>>>);

impl Newcomers {
    fn add(keeper: &Arc<Keeper>) {
        let shared = &keeper.subject.shared;
        let mut waiting = shared.newcomers.0.lock();
        if waiting.is_empty() {
            shared.host.spawn(Box::pin(Self::start_soon(shared.clone())));
        } else if waiting.len() == waiting.capacity() {
            // A weak reference keeps the memory of a keeper that is gone.
            waiting.retain(|keeper| keeper.strong_count() > 0);
            let live = waiting.len();
            waiting.reserve(live);
        }
        waiting.push(Arc::downgrade(keeper));
    }

    async fn start_soon(shared: Arc<Shared>) {
        shared.host.sleep(START_DELAY).await;
        let waiting = std::mem::take(&mut *shared.newcomers.0.lock());
        for keeper in waiting.iter().filter_map(Weak::upgrade) {
            keeper.start();
        }
    }
}
