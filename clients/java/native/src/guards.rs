//! The open guards. Each has the number of the call that acquired it.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::{Error, Guard};
use futures::FutureExt;
use parking_lot::Mutex;

use crate::calls;
use crate::failure::Failure;

const CLOSED: Failure = Failure::Closed("guard");

static GUARDS: Mutex<BTreeMap<i64, Guard>> = Mutex::new(BTreeMap::new());

/// Returns the guard's token.
pub fn keep(number: i64, guard: Guard) -> i64 {
    let token = guard.token().cast_signed();
    GUARDS.lock().insert(number, guard);
    token
}

/// The guard's slot, its shard or else -1, and then its tokens.
pub fn grant(number: i64) -> Vec<i64> {
    let guards = GUARDS.lock();
    let guard = guards.get(&number).expect("Java asks before it can close the guard");
    let tokens = guard.tokens().map(|(_, token)| token.cast_signed());
    [guard.slot().into(), guard.shard().map_or(-1, i64::from)].into_iter().chain(tokens).collect()
}

/// Fails with the cause unless it is safe to work at this instant.
pub fn check(number: i64) -> Result<(), Failure> {
    let guards = GUARDS.lock();
    let guard = guards.get(&number).ok_or(CLOSED)?;
    if guard.is_held() {
        return Ok(());
    }
    // Just after the process thaws, the clock shows the loss before the renewal task reports it.
    let late = || Error::Lost("it was not renewed in time".into());
    Err(guard.lost().now_or_never().unwrap_or_else(late).into())
}

/// Fails `call` with the cause once the lock is lost or released.
pub fn await_loss(call: i64, number: i64) {
    let lost = GUARDS.lock().get(&number).map(Guard::lost);
    calls::start(call, async { Err(lost.ok_or(CLOSED)?.await.into()) });
}

pub fn release(call: i64, number: i64, keep_for: Option<Duration>) {
    let guard = GUARDS.lock().remove(&number);
    calls::start(call, async move {
        let guard = guard.ok_or(CLOSED)?;
        match keep_for {
            Some(duration) => guard.release_after(duration).await?,
            None => guard.release().await?,
        }
        Ok(0)
    });
}

/// Releases in the background.
pub fn discard(number: i64) {
    let guard = GUARDS.lock().remove(&number);
    drop(guard);
}
