//! Running Java's calls in the background, and queueing their answers.

use std::collections::VecDeque;
use std::sync::LazyLock;

use parking_lot::{Condvar, Mutex};
use tokio::runtime::{Builder, Runtime};

use crate::failure::Failure;

/// How a call ended. The number is a grant's token, and 0 for other calls.
pub type Outcome = Result<i64, Failure>;

/// One thread serves every client: it only waits for sockets, and sends the requests of many Java
/// threads together.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("dlock").enable_all();
    builder.build().expect("cannot start dlock's thread")
});

static ANSWERS: Mutex<VecDeque<(i64, Outcome)>> = Mutex::new(VecDeque::new());
static ANSWERED: Condvar = Condvar::new();

/// Sends its outcome when it is dropped, so that a call is answered even if its task panics.
struct Answer {
    call: i64,
    outcome: Option<Outcome>,
}

impl Answer {
    fn send(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let outcome = self.outcome.take().unwrap_or(Err(Failure::Panicked));
        ANSWERS.lock().push_back((self.call, outcome));
        ANSWERED.notify_one();
    }
}

/// Runs `work` in the background, and answers `call` with its outcome.
pub fn start(call: i64, work: impl Future<Output = Outcome> + Send + 'static) {
    let answer = Answer { call, outcome: None };
    let work = Box::pin(work);
    RUNTIME.spawn(async move { answer.send(work.await) });
}

/// Blocks until a call has ended.
pub fn first_answer() -> (i64, Outcome) {
    let mut answers = ANSWERS.lock();
    loop {
        match answers.front() {
            Some(answer) => return answer.clone(),
            None => ANSWERED.wait(&mut answers),
        }
    }
}

pub fn remove_first_answer() {
    ANSWERS.lock().pop_front();
}
