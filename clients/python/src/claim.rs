//! One claim, from its wait to its release. One task on the library's thread carries it through,
//! and Python threads and event loops watch its stage.

use std::sync::Arc;
use std::time::Duration;

use dlock::{Error, Guard, Slot, Token};
use futures::FutureExt;
use parking_lot::{Condvar, Mutex};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use tokio::sync::Notify;

use crate::blocking::wait_for;
use crate::connection::Connection;
use crate::errors::{Failure, duration, number, time_limit};
use crate::mailbox::Mailbox;
use crate::process::{ProcessLocal, catch_panic};
use crate::request::Request;
use crate::shards::{NextShard, Shards};

/// Where a claim gets its guard.
pub enum Source {
    Locks(Request),
    Shard(NextShard),
}

impl Source {
    /// Also gives the index in `Guard::tokens` of each lock that was named.
    async fn acquire(self, connection: &Connection) -> Result<(Guard, Vec<usize>), Failure> {
        Ok(match self {
            Self::Locks(request) => (request.acquire(connection).await?, request.token_indices()),
            Self::Shard(next) => (next.acquire().await?, vec![0]),
        })
    }
}

/// How far a claim has come. It may skip stages, so a wait for one also ends at a later one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Waiting,
    Granted,
    Lost,
    Finished,
}

impl Stage {
    fn named(name: &str) -> Result<Self, Failure> {
        match name {
            "granted" => Ok(Self::Granted),
            "lost" => Ok(Self::Lost),
            "finished" => Ok(Self::Finished),
            _ => Err(Failure::invalid(format!("a claim has no stage {name:?}"))),
        }
    }
}

/// In a child of the process that made it, a claim is not held, and releasing it does nothing.
#[pyclass(frozen, module = "dlock._native")]
pub struct Claim(ProcessLocal<Arc<Shared>>);

#[pymethods]
impl Claim {
    /// Starts the wait for the lock. With `block`, it returns when that wait is over.
    fn acquire(&self, py: Python<'_>, block: bool) -> PyResult<()> {
        self.act(py, Shared::start, block.then_some(Stage::Granted), None)
    }

    /// One claim in place of this one and `others`, none of which has been started.
    fn together(&self, others: Vec<Bound<'_, Self>>, timeout: Option<f64>) -> PyResult<Self> {
        let (connection, mut all) = self.take_request()?;
        let mut has_timeout = all.timeout.is_some();
        for other in others {
            let (its_connection, request) = other.get().take_request()?;
            if !Arc::ptr_eq(&connection, &its_connection) {
                return Err(
                    Failure::invalid("locks taken together must come from one client").into()
                );
            }
            has_timeout |= request.timeout.is_some();
            all.locks.extend(request.locks);
        }
        if has_timeout {
            return Err(Failure::invalid(
                "give the timeout to lock_all, and not to one of its locks",
            )
            .into());
        }
        all.timeout = time_limit(timeout)?;
        Ok(Self::new(connection, Source::Locks(all)))
    }

    /// Joins the group that splits this claim's lock into shards, in place of starting the claim.
    fn shards(&self, count: i64) -> PyResult<Shards> {
        let (connection, request) = self.take_request()?;
        Ok(Shards::join(connection, request, number("count", count)?))
    }

    /// The tokens, key, slot and shard of a claim that holds its lock. It raises why any other
    /// does not.
    fn grant(&self) -> PyResult<(Vec<Token>, String, Slot, Option<u32>)> {
        let mut state = self.shared()?.state.lock();
        let indices = state.token_indices.clone();
        let guard = state.held_guard()?;
        let tokens: Vec<_> = guard.tokens().map(|(_, token)| token).collect();
        let tokens = indices.into_iter().map(|index| tokens[index]).collect();
        Ok((tokens, guard.key().to_string(), guard.slot(), guard.shard()))
    }

    /// Raises unless the claim holds its lock.
    fn check(&self) -> PyResult<()> {
        Ok(self.shared()?.state.lock().held_guard().map(drop)?)
    }

    fn is_held(&self) -> bool {
        self.shared().is_ok_and(|shared| shared.state.lock().held_guard().is_ok())
    }

    /// Why the lock was lost before its release, if it was.
    fn loss(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let loss = self.shared().map_or_else(Some, |shared| shared.state.lock().loss());
        loss.map(|loss| PyErr::from(loss).into_value(py))
    }

    fn wait_lost(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.act(py, |_| (), Some(Stage::Lost), time_limit(timeout)?)
    }

    /// Starts to release the lock, or to leave its queue. With `block`, it waits for the end.
    fn release(&self, py: Python<'_>, keep_for: Option<f64>, block: bool) -> PyResult<()> {
        let keep_for = duration("keep_for", keep_for)?;
        self.act(py, |shared| shared.leave(keep_for), block.then_some(Stage::Finished), None)
    }

    /// Raises if the lock was lost before its release, or if the release failed.
    fn check_release(&self) -> PyResult<()> {
        let Some(shared) = self.0.get() else { return Ok(()) };
        let mut state = shared.state.lock();
        state.loss().or(state.failure.clone()).map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// A new mailbox, of the class that `subscribe` takes.
    #[staticmethod]
    fn mailbox() -> std::io::Result<Mailbox> {
        Mailbox::new()
    }

    /// Posts `id` to `mailbox` at `stage`. It returns false instead if the claim is there already.
    fn subscribe(&self, stage: &str, mailbox: &Mailbox, id: u64) -> PyResult<bool> {
        let stage = Stage::named(stage)?;
        let Some(shared) = self.0.get() else { return Ok(false) };
        let mut state = shared.state.lock();
        let is_pending = state.stage < stage;
        if is_pending {
            state.subscribers.push(Subscriber { stage, mailbox: mailbox.clone(), id });
        }
        Ok(is_pending)
    }

    fn unsubscribe(&self, id: u64) {
        if let Some(shared) = self.0.get() {
            shared.state.lock().subscribers.retain(|subscriber| subscriber.id != id);
        }
    }
}

impl Claim {
    pub fn new(connection: Arc<Connection>, source: Source) -> Self {
        let process = connection.process;
        let state = State { unstarted: Some((connection, source)), ..State::default() };
        let shared = Shared { state: Mutex::new(state), ..Shared::default() };
        Self(ProcessLocal::new(process, Arc::new(shared)))
    }

    fn take_request(&self) -> Result<(Arc<Connection>, Request), Failure> {
        match self.shared()?.state.lock().unstarted.take() {
            Some((connection, Source::Locks(request))) => Ok((connection, request)),
            _ => Err(Failure::invalid("the claim has been started, or is for a shard")),
        }
    }

    fn shared(&self) -> Result<&Arc<Shared>, Failure> {
        self.0.get().ok_or_else(|| Failure::lost("it belongs to the parent process"))
    }

    /// Does `action`, and then waits for the stage `until`, if one is given. A thread that waits
    /// does the action without the interpreter's lock too, since it makes a system call.
    fn act(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&Arc<Shared>) + Send,
        until: Option<Stage>,
        limit: Option<Duration>,
    ) -> PyResult<()> {
        let Some(shared) = self.0.get() else { return Ok(()) };
        let Some(stage) = until else {
            action(shared);
            return Ok(());
        };
        let mut action = Some(action);
        let wait = |time| {
            // A signal handler may have forked since the last call.
            let Some(shared) = self.0.get() else { return Some(()) };
            if let Some(action) = action.take() {
                action(shared);
            }
            let mut state = shared.state.lock();
            shared.advanced.wait_while_for(&mut state, |state| state.stage < stage, time);
            (state.stage >= stage).then_some(())
        };
        wait_for(py, limit, wait).map(drop)
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    advanced: Condvar,
    leave: Notify,
}

impl Shared {
    fn start(self: &Arc<Self>) {
        let Some((connection, source)) = self.state.lock().unstarted.take() else { return };
        let (shared, tracked) = (self.clone(), connection.claims.token());
        connection.process.runtime.spawn(async move {
            let result = catch_panic(shared.run(&connection, source)).await;
            shared.advance(Stage::Finished, |state| {
                (state.guard, state.failure) = (None, result.err());
            });
            drop(tracked);
        });
    }

    fn leave(&self, keep_for: Option<Duration>) {
        let mut state = self.state.lock();
        if !state.is_leaving {
            // The work is over, so only a loss up to this instant matters to it.
            state.loss();
            (state.is_leaving, state.keep_for) = (true, keep_for);
            drop(state);
            self.leave.notify_one();
        }
    }

    async fn run(&self, connection: &Connection, source: Source) -> Result<(), Failure> {
        let (guard, indices) = tokio::select! {
            biased;
            () = self.leave.notified() => return Ok(()),
            () = connection.closing.cancelled() => return Err(Failure::closed()),
            granted = source.acquire(connection) => granted?,
        };
        let lost = guard.lost();
        self.advance(Stage::Granted, |state| {
            (state.guard, state.token_indices) = (Some(guard), indices);
        });
        let report_loss = async {
            self.lose(lost.await.into());
            // A revoked lock must not move on before the work has stopped, so the guard stays.
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            () = self.leave.notified() => {}
            () = connection.closing.cancelled() => self.lose(Failure::lost("its client was closed")),
            () = report_loss => {}
        }
        let (guard, keep_for, is_lost) = {
            let mut state = self.state.lock();
            (state.guard.take(), state.keep_for, state.loss.is_some())
        };
        // The backend of a lost lock is often unreachable, so nobody waits for that release.
        // Dropping the guard releases it in the background.
        match (guard.filter(|_| !is_lost), keep_for) {
            (Some(guard), Some(duration)) => Ok(guard.release_after(duration).await?),
            (Some(guard), None) => Ok(guard.release().await?),
            (None, _) => Ok(()),
        }
    }

    fn lose(&self, cause: Failure) {
        self.advance(Stage::Lost, |state| {
            if !state.is_leaving {
                state.loss.get_or_insert(cause);
            }
        });
    }

    fn advance(&self, stage: Stage, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.stage = stage;
        for subscriber in state.subscribers.extract_if(.., |subscriber| subscriber.stage <= stage) {
            subscriber.mailbox.post(subscriber.id);
        }
        drop(state);
        self.advanced.notify_all();
    }
}

struct Subscriber {
    stage: Stage,
    mailbox: Mailbox,
    id: u64,
}

#[derive(Default)]
struct State {
    stage: Stage,
    unstarted: Option<(Arc<Connection>, Source)>,
    guard: Option<Guard>,
    token_indices: Vec<usize>,
    is_leaving: bool,
    keep_for: Option<Duration>,
    loss: Option<Failure>,
    /// Why the wait or the release failed.
    failure: Option<Failure>,
    subscribers: Vec<Subscriber>,
}

impl State {
    /// This asks the guard, because after a freeze Python may run before the claim's task does.
    fn loss(&mut self) -> Option<Failure> {
        if let Some(guard) = &self.guard
            && self.loss.is_none()
            && !self.is_leaving
            && !guard.is_held()
        {
            let late = || Error::Lost("no renewal was confirmed in time".into());
            self.loss = Some(guard.lost().now_or_never().unwrap_or_else(late).into());
        }
        self.loss.clone()
    }

    fn held_guard(&mut self) -> Result<&Guard, Failure> {
        if let Some(loss) = self.loss() {
            return Err(loss);
        }
        if self.is_leaving {
            return Err(Failure::lost("it was released"));
        }
        let not_granted = || self.failure.clone().unwrap_or_else(Failure::closed);
        self.guard.as_ref().ok_or_else(not_granted)
    }
}
