//! Messages that are delayed, lost, repeated and reordered.

use std::sync::Arc;
use std::time::Duration;

use dlock::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::machine::Machine;

/// Carries one message to or from `machine`, and says whether it arrived.
pub async fn carry(machine: &Machine, outbound: bool) -> bool {
    let world = &machine.world;
    let stormy = *world.stormy.lock();
    let delay = match world.pick(0..100) {
        0 if stormy => return false,
        1 if stormy => world.pick(0..3000),
        2..6 if stormy => world.pick(0..400),
        _ => world.pick(1..8),
    };
    sleep(Duration::from_millis(delay)).await;
    let state = machine.state.lock();
    world.now() >= if outbound { state.cannot_send_until } else { state.cannot_hear_until }
}

/// Asks a server. The request may take effect late or twice, also after the caller gave up.
pub async fn call<T, Answer>(
    caller: &Arc<Machine>,
    serve: impl Fn() -> Answer + Send + Sync + 'static,
) -> Result<T>
where
    T: Send + 'static,
    Answer: Future<Output = Result<T>> + Send,
{
    let (reply, mut answers) = mpsc::unbounded_channel();
    let (world, serve) = (&caller.world, Arc::new(serve));
    let repeated = *world.stormy.lock() && world.percent(3);
    for copy in 0..1 + u64::from(repeated) {
        let (caller, serve, reply) = (caller.clone(), serve.clone(), reply.clone());
        tokio::spawn(async move {
            if copy > 0 {
                sleep(Duration::from_millis(caller.world.pick(0..2500))).await;
            }
            if !carry(&caller, true).await {
                return;
            }
            let answer = serve().await;
            // Nobody reads the answer to a repeat, as on a connection that was given up.
            if copy == 0 && carry(&caller, false).await {
                let _ = reply.send(answer);
            }
        });
    }
    drop(reply);
    match answers.recv().await {
        Some(answer) => answer,
        None if world.percent(50) => Err(Error::Unreachable("the connection was reset".into())),
        None => std::future::pending().await,
    }
}
