//! The keys that this process is using, and how a step on one is tried.

use std::collections::HashMap;
use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::fault::{Fault, Try};
use super::session::{Link, PATIENCE, Session};
use super::slot::Slot;
use super::tender;
use crate::host::Host;
use crate::lock::{Beat, Key, Result};
use crate::store::{Following, Listener};

pub struct Keys {
    pub link: Arc<Link>,
    pub host: Arc<dyn Host>,
    stop: CancellationToken,
    slots: Mutex<HashMap<Key, Arc<Slot>>>,
    writer: u64,
    counter: AtomicU64,
}

impl Keys {
    pub fn new(link: Arc<Link>, host: Arc<dyn Host>, stop: CancellationToken) -> Arc<Self> {
        let (writer, (slots, counter)) = (host.random(), Default::default());
        Arc::new(Self { link, host, stop, slots, writer, counter })
    }

    /// Runs a task until the backend is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.host.spawn(Box::pin(async move {
            stop.run_until_cancelled(task).await;
        }));
    }

    pub fn new_beat(&self) -> Beat {
        Beat { writer: self.writer, count: self.counter.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn made(&self, beat: Beat) -> bool {
        beat.writer == self.writer
    }

    /// The key's slot. It is tended for as long as anybody has it, and a while longer.
    pub fn slot(self: &Arc<Self>, key: &Key) -> Result<Arc<Slot>> {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(key) {
            return Ok(slot.clone());
        }
        let slot = Arc::new(Slot::new(key.clone(), &self.link.layout.parent(key)?));
        slots.insert(key.clone(), slot.clone());
        drop(slots);
        self.spawn(tender::run(self.clone(), slot.clone()));
        Ok(slot)
    }

    /// Forgets a slot, if only its tender has it.
    pub fn retire(&self, slot: &Arc<Slot>) -> bool {
        const TENDER_AND_MAP: usize = 2;
        let mut slots = self.slots.lock();
        let unused = Arc::strong_count(slot) == TENDER_AND_MAP && !slot.state.lock().in_doubt;
        unused && slots.remove(&slot.key).is_some()
    }

    pub fn follow(self: &Arc<Self>, key: &Key, listener: Listener) -> Following {
        let slot = match self.slot(key) {
            Ok(slot) => slot,
            Err(error) => {
                let key = key.clone();
                self.spawn(async move { listener(&key, Err(error)) });
                return Following::new(|| {});
            }
        };
        let id = self.counter.fetch_add(1, Ordering::Relaxed);
        {
            let mut state = slot.state.lock();
            state.followers.insert(id, listener);
            state.newcomers.push(id);
        }
        slot.wake.notify_one();
        Following::new(move || {
            let listener = slot.state.lock().followers.remove(&id);
            drop(listener);
            slot.wake.notify_one();
        })
    }

    /// Repeats `step` through races and reconnections, looking afresh before each new try.
    pub async fn persist<T, Step: Future<Output = Try<T>>>(
        &self,
        slot: Option<&Slot>,
        step: impl Fn(Arc<Session>) -> Step,
    ) -> Result<T> {
        const PAUSE: Duration = Duration::from_millis(20);
        let limit = self.host.now() + PATIENCE;
        let mut last = None;
        while self.host.now() < limit {
            let stale = slot.filter(|_| last.is_some());
            let attempt = async {
                let session = self.link.session().await?;
                let work = async {
                    if let Some(slot) = stale {
                        slot.look_afresh(&session).await?;
                    }
                    step(session.clone()).await
                };
                session.during(work).await
            };
            match self.host.before(limit, attempt).await {
                Some(Ok(done)) => return Ok(done),
                Some(Err(Fault::Final(error))) => return Err(error),
                Some(Err(Fault::Raced)) => last = Some(Fault::Raced),
                Some(Err(fault)) => {
                    last = Some(fault);
                    self.host.sleep(PAUSE).await;
                }
                None => break,
            }
        }
        Err(last.unwrap_or_else(|| Fault::Interrupted("timed out".into())).into())
    }
}
