//! Collecting the calls that come together, so that they share a round trip.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

type Waiting<Call, Answer> = Vec<(Call, oneshot::Sender<Answer>)>;

/// The calls that no batch has taken yet.
pub struct Batcher<Call, Answer>(Arc<Mutex<Waiting<Call, Answer>>>);

/// A batch that goes on collecting calls until it is closed.
pub struct OpenBatch<Call, Answer>(Option<Arc<Mutex<Waiting<Call, Answer>>>>);

impl<Call, Answer> Default for Batcher<Call, Answer> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<Call, Answer> Batcher<Call, Answer> {
    /// Adds a call to the open batch. If there is none, it opens one and passes it to `send`, which
    /// runs in a task of its own so that a caller who gives up fails no other. Returns `None` if
    /// the call's reply is dropped unanswered.
    pub async fn call<F>(
        &self,
        call: Call,
        send: impl FnOnce(OpenBatch<Call, Answer>) -> F,
    ) -> Option<Answer>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let is_first = {
            let mut waiting = self.0.lock();
            waiting.push((call, reply));
            waiting.len() == 1
        };
        if is_first {
            tokio::spawn(send(OpenBatch(Some(self.0.clone()))));
        }
        answer.await.ok()
    }
}

impl<Call, Answer> OpenBatch<Call, Answer> {
    /// The calls whose callers still wait, each with its reply.
    pub fn close(mut self) -> Waiting<Call, Answer> {
        let mut calls = self.take();
        calls.retain(|(_, reply)| !reply.is_closed());
        calls
    }

    fn take(&mut self) -> Waiting<Call, Answer> {
        self.0.take().map(|waiting| std::mem::take(&mut *waiting.lock())).unwrap_or_default()
    }
}

/// A runtime that shuts down drops the task with the batch. Its calls must go too, or later ones
/// would join a batch that nobody sends.
impl<Call, Answer> Drop for OpenBatch<Call, Answer> {
    fn drop(&mut self) {
        self.take();
    }
}
