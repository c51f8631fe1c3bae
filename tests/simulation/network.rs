//! Messages that are delayed, lost, repeated and reordered.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dlock::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::machine::Machine;

/// A machine's way to one server can fail while its way to the other works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Database,
    ApiServer,
}

pub const PATHS: &[Path] = &[Path::Database, Path::ApiServer];

const USUAL_DELAY_MS: Range<u64> = 1..8;

/// What is wrong with one path of one machine.
#[derive(Clone, Copy, Default)]
pub struct Outage {
    mute_until: Duration,
    deaf_until: Duration,
    /// What is sent before this time arrives after it, as when TCP outlasts a partition.
    held_until: Duration,
}

/// Cuts these paths in some way for `span`, and says how.
pub fn cut_off(machine: &Machine, paths: &[Path], span: Duration) -> String {
    let end = machine.world.now() + span;
    let none = Outage::default();
    let (how, outage) = *machine.world.one_of(&[
        ("cut off from", Outage { mute_until: end, deaf_until: end, ..none }),
        ("mute to", Outage { mute_until: end, ..none }),
        ("deaf to", Outage { deaf_until: end, ..none }),
        ("heard late by", Outage { held_until: end, ..none }),
    ]);
    paths.iter().for_each(|path| machine.state.lock().outages[*path as usize] = outage);
    format!("is {how} {paths:?} for {span:?}")
}

/// The longest round trip of `machine` when nothing is wrong.
pub fn round_trip(machine: &Machine) -> Duration {
    machine.place.distance.unwrap_or(Duration::from_millis(USUAL_DELAY_MS.end * 2))
}

fn is_lossy(machine: &Machine, path: Path) -> bool {
    machine.world.is_lossy(path) && !machine.place.spared
}

/// Carries one message to or from `machine`, and says whether it arrived.
pub async fn carry(machine: &Machine, path: Path, outbound: bool) -> bool {
    let world = &machine.world;
    let lossy = is_lossy(machine, path);
    let delay = match world.pick(0..100) {
        0 if lossy => return false,
        1 if lossy => world.pick(0..3000),
        2..6 if lossy => world.pick(0..400),
        _ => match machine.place.distance {
            // Timers count whole milliseconds, so the odd one is spent on the way out.
            Some(round_trip) => (round_trip.as_millis() as u64 + u64::from(outbound)) / 2,
            None => world.pick(USUAL_DELAY_MS),
        },
    };
    let outage = || machine.state.lock().outages[path as usize];
    let held = outage().held_until.saturating_sub(world.now()) * u32::from(outbound);
    sleep(held + Duration::from_millis(delay)).await;
    world.now() >= if outbound { outage().mute_until } else { outage().deaf_until }
}

/// Asks a server. The request may take effect late or twice, also after the caller gave up.
pub async fn call<T, Answer>(
    caller: &Arc<Machine>,
    path: Path,
    serve: impl Fn() -> Answer + Send + Sync + 'static,
) -> Result<T>
where
    T: Send + 'static,
    Answer: Future<Output = Result<T>> + Send,
{
    if caller.is_dead() {
        return std::future::pending().await;
    }
    let (reply, mut answers) = mpsc::unbounded_channel();
    let (world, serve) = (&caller.world, Arc::new(serve));
    let repeated = is_lossy(caller, path) && world.percent(3);
    for copy in 0..1 + u64::from(repeated) {
        let (caller, serve, reply) = (caller.clone(), serve.clone(), reply.clone());
        tokio::spawn(async move {
            if copy > 0 {
                sleep(Duration::from_millis(caller.world.pick(0..2500))).await;
            }
            if !carry(&caller, path, true).await {
                return;
            }
            let answer = serve().await;
            // Nobody reads the answer to a repeat, as on a connection that was given up.
            if copy == 0 && carry(&caller, path, false).await {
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
