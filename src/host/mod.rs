//! What the engine and the client need from the machine: clocks, random numbers and tasks.
//!
//! A simulation supplies its own, so that it can skew, freeze and replay them.

mod clock;

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use compact_str::CompactString;
use futures::future::BoxFuture;

use crate::lock::{Instant, WallTime};

/// One machine's clocks, random numbers and task scheduler.
pub trait Host: Send + Sync + 'static {
    /// The monotonic clock.
    fn now(&self) -> Instant;
    /// The wall clock.
    fn wall(&self) -> WallTime;
    /// A random number that others cannot guess.
    fn random(&self) -> u64;
    /// Runs a task in the background.
    fn spawn(&self, task: BoxFuture<'static, ()>);
    /// Sleeps until the monotonic clock reads `time`.
    fn sleep_until(&self, time: Instant) -> tokio::time::Sleep;
}

impl dyn Host {
    /// The real machine and the current Tokio runtime.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn system() -> Arc<Self> {
        Arc::new(System(tokio::runtime::Handle::current()))
    }

    /// Sleeps for `duration`.
    pub fn sleep(&self, duration: Duration) -> tokio::time::Sleep {
        self.sleep_until(self.now() + duration)
    }

    /// The result of `work`, or none if `time` comes first.
    pub async fn before<T>(&self, time: Instant, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.sleep_until(time) => None,
        }
    }

    /// A new claim id: 128 random bits.
    pub fn new_id(&self) -> CompactString {
        let bits = u128::from(self.random()) << 64 | u128::from(self.random());
        let mut id = [0; 22];
        URL_SAFE_NO_PAD.encode_slice(bits.to_le_bytes(), &mut id).expect("22 digits hold 128 bits");
        CompactString::from_utf8(id).expect("base64 is ASCII")
    }
}

/// The real monotonic clock. Unlike the standard library's, it keeps running during suspend.
pub fn now() -> Instant {
    Instant(clock::since_boot())
}

/// The machine's name, which in a pod is the pod's. It is empty if the system gives none.
pub(crate) fn name() -> String {
    hostname::get().unwrap_or_default().to_string_lossy().into_owned()
}

struct System(tokio::runtime::Handle);

impl Host for System {
    fn now(&self) -> Instant {
        now()
    }

    fn wall(&self) -> WallTime {
        jiff::Timestamp::now().into()
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.0.spawn(task);
    }

    fn sleep_until(&self, time: Instant) -> tokio::time::Sleep {
        tokio::time::sleep(time - now())
    }
}
