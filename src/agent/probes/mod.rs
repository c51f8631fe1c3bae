//! A container's probes under `dlock run`. They pass while the claim waits in the queue, and their
//! timing starts at the grant.
//!
//! The kubelet probes `dlock run`, over HTTP or through `dlock probe`, and `dlock run` then runs
//! the container's original probe.

mod attempt;
mod grpc;
pub mod http;
mod rules;
pub mod socket;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

pub use self::attempt::{ProbeResult, tcp};
use self::rules::{Schedule, ThresholdCounter};
use super::say;
use crate::client::Progress;

/// Until a probe first passes, it is tried more often than its period, because a failover is not
/// complete until it does. The time between tries grows from this value.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_EAGER_PAUSE: Duration = Duration::from_secs(1);
/// How long after start-up a readiness probe may wait for the claim to join the queue. The kubelet
/// probes as soon as the container starts, and a failure then would cost a whole period.
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(2);
/// How late the kubelet's readiness probe may be before `dlock run` runs the probe on its own.
const KUBELET_SLACK: Duration = Duration::from_secs(1);

/// The container's original probes, with named ports resolved.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probes {
    startup: Option<Probe>,
    readiness: Option<Probe>,
    liveness: Option<Probe>,
}

/// The probes that the kubelet still runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProbeKind {
    Liveness,
    Readiness,
}

/// Runs one container's probes.
#[derive(Clone)]
pub struct Prober(Arc<ProberState>);

struct ProberState {
    probes: Probes,
    /// The host of a probe that names none.
    pod_ip: String,
    /// Whether the claim has ever been in the queue, or else why not.
    queued: watch::Sender<ProbeResult>,
    granted: OnceLock<Instant>,
    started: OnceLock<()>,
    readiness: Mutex<ThresholdCounter>,
    readiness_probed: Notify,
    /// Until this time, a readiness probe waits for the claim to join the queue instead of failing.
    first_answer_by: Instant,
    /// For each kind of probe that is failing, the cause that was last logged.
    logged: Mutex<[Option<String>; 2]>,
}

impl Prober {
    pub fn new(probes: Probes, pod_ip: String) -> Self {
        Self(Arc::new(ProberState {
            probes,
            pod_ip,
            queued: watch::Sender::new(Err("the lock has not been reached yet".into())),
            granted: OnceLock::new(),
            started: OnceLock::new(),
            readiness: Mutex::default(),
            readiness_probed: Notify::new(),
            first_answer_by: Instant::now() + FIRST_ANSWER_TIME,
            logged: Mutex::default(),
        }))
    }

    /// Whether the application may be unready after its grant.
    pub(super) fn decides_readiness(&self) -> bool {
        self.0.probes.startup.is_some() || self.0.probes.readiness.is_some()
    }

    /// Records whether the claim has reached the queue. Until it has, the pod is not ready, or a
    /// rollout could replace working pods with ones that cannot reach the lock. Afterwards an
    /// outage does not make the pod unready.
    pub(super) fn note(&self, progress: Progress) {
        self.0.queued.send_modify(|queued| match progress {
            Progress::Retrying(error) if queued.is_err() => {
                *queued = Err(format!("the lock cannot be reached: {error}"))
            }
            Progress::Retrying(_) => {}
            Progress::Waiting(_) | Progress::Extended(..) => *queued = Ok(()),
        });
    }

    /// Records that the claim was granted, which it may be without ever waiting.
    pub(super) fn note_grant(&self) {
        self.0.queued.send_modify(|queued| *queued = Ok(()));
    }

    fn original(&self, kind: ProbeKind) -> Option<&Probe> {
        match kind {
            ProbeKind::Liveness => self.0.probes.liveness.as_ref(),
            ProbeKind::Readiness => self.0.probes.readiness.as_ref(),
        }
    }

    /// Whether the probe passes. The kubelet shows only the status of an HTTP probe that failed,
    /// so each new cause goes to the container's log.
    async fn answer_and_log(&self, kind: ProbeKind) -> bool {
        let failure = self.answer(kind).await.err();
        let before = std::mem::replace(&mut self.0.logged.lock()[kind as usize], failure.clone());
        if let Some(cause) = failure.as_ref().filter(|_| failure != before) {
            let name = if kind == ProbeKind::Liveness { "liveness" } else { "readiness" };
            say(format_args!("the {name} probe failed: {cause}"));
        }
        failure.is_none()
    }

    /// The result to give the kubelet for one probe.
    async fn answer(&self, kind: ProbeKind) -> ProbeResult {
        if kind == ProbeKind::Readiness {
            let mut queued = self.0.queued.subscribe();
            let _ = timeout_at(self.0.first_answer_by, queued.wait_for(Result::is_ok)).await;
            queued.borrow().clone()?;
        }
        let Some(granted) = self.0.granted.get() else { return Ok(()) };
        let probe = self.original(kind);
        let is_early = self.0.started.get().is_none()
            || probe.is_some_and(|probe| granted.elapsed() < Schedule::of(probe).delay);
        match (kind, probe) {
            (ProbeKind::Liveness, _) if is_early => Ok(()),
            (ProbeKind::Readiness, _) if is_early => Err("the application is starting".into()),
            (_, None) => Ok(()),
            (ProbeKind::Liveness, Some(probe)) => attempt::run(probe, &self.0.pod_ip).await,
            (ProbeKind::Readiness, Some(probe)) => self.probe_readiness(probe).await,
        }
    }

    async fn probe_readiness(&self, probe: &Probe) -> ProbeResult {
        let result = attempt::run(probe, &self.0.pod_ip).await;
        self.0.readiness.lock().count(result.is_ok(), &Schedule::of(probe));
        self.0.readiness_probed.notify_one();
        result
    }

    /// From the grant on, tells `set_ready` whether the application is ready. Returns only if the
    /// startup probe has failed for too long, and gives the time that the application has to stop.
    pub(super) async fn follow(&self, set_ready: impl Fn(bool)) -> Duration {
        let granted = *self.0.granted.get_or_init(Instant::now);
        self.note_grant();
        if let Some(probe) = &self.0.probes.startup
            && let Err(cause) = self.await_startup(probe, granted).await
        {
            say(format_args!("stopping the command, since its startup probe failed: {cause}"));
            return Schedule::of(probe).grace;
        }
        let _ = self.0.started.set(());
        let Some(probe) = &self.0.probes.readiness else {
            set_ready(true);
            return std::future::pending().await;
        };
        let schedule = Schedule::of(probe);
        sleep_until(granted + schedule.delay).await;
        let mut pauses = eager_pauses();
        // A success threshold above 1 is meant to span several periods, so such a probe is not sped
        // up.
        let mut is_eager = schedule.successes == 1;
        let mut pause = Duration::ZERO;
        loop {
            if timeout(pause, self.0.readiness_probed.notified()).await.is_err() {
                let _ = self.probe_readiness(probe).await;
            }
            let ready = self.0.readiness.lock().passing;
            set_ready(ready);
            is_eager &= !ready;
            pause = if is_eager { pauses() } else { schedule.period + KUBELET_SLACK };
        }
    }

    async fn await_startup(&self, probe: &Probe, granted: Instant) -> ProbeResult {
        let schedule = Schedule::of(probe);
        sleep_until(granted + schedule.delay).await;
        let (mut pauses, mut failures) = (eager_pauses(), 0);
        while let Err(cause) = attempt::run(probe, &self.0.pod_ip).await {
            failures += 1;
            if failures >= schedule.failures && granted.elapsed() >= schedule.budget() {
                return Err(cause);
            }
            sleep(pauses()).await;
        }
        Ok(())
    }
}

fn eager_pauses() -> impl FnMut() -> Duration {
    let mut pause = FIRST_PAUSE;
    move || {
        pause = (pause * 5 / 4).min(LONGEST_EAGER_PAUSE);
        pause
    }
}
