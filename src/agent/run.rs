//! `dlock run`: waits for the lock, runs the command while the lock is held, and releases it once
//! the command and all its descendants are dead.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use itertools::{Itertools, izip};
use nix::sys::signal::{SigSet, Signal, raise};

use super::once::{self, RunDecision};
use super::probes::Prober;
use super::reentry::{self, HeldLock};
use super::say;
use super::signals::{ReceivedSignal, Signals};
use super::target::{LockTarget, NamedLock};
use super::tree::{Ended, Tree, end_container};
use crate::client::{Guard, Lock, Progress};
use crate::host::{self, Host};
use crate::lock::{ClaimMode, Error, Instant};
use crate::progress::ProgressReporter;

/// How long releasing the lock may delay an exit. If the release does not finish, the claim expires
/// anyway.
pub(super) const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// Replaces [`RELEASE_TIMEOUT`] when the backend has just failed to answer.
const RELEASE_TIMEOUT_IN_OUTAGE: Duration = Duration::from_millis(300);
const INTERRUPTED: u8 = 128 + Signal::SIGINT as u8;

/// What `dlock run` does besides holding the lock.
pub struct RunOptions {
    /// How long to wait for the lock. `None` waits without limit, and zero tries once.
    pub wait: Option<Duration>,
    pub at_least: Option<Duration>,
    pub quiet: bool,
    /// The status to exit with when the lock is lost.
    pub lost_status: u8,
    pub prober: Option<Prober>,
}

/// Runs the command under the lock, and returns the status to exit with.
pub async fn run(tree: Tree, target: LockTarget, options: RunOptions) -> anyhow::Result<u8> {
    let identity = |lock: &NamedLock| reentry::identity(&target.place, lock.key.as_stored());
    let identities: Vec<_> = target.locks.iter().map(identity).collect();
    if let Some(outer) = held_by_outer_runs(&target, &identities)? {
        return Ok(tree.reenter(&outer));
    }
    tree.check_stoppable()?;
    let signals = tree.signals()?;
    let mut session = Supervisor { tree, signals, target, options, interrupted: false };
    let result = session.run(identities).await;
    let error = result.as_ref().err().and_then(anyhow::Error::downcast_ref);
    let is_outage = matches!(error, Some(Error::Unreachable(_)));
    let release_timeout = if is_outage { RELEASE_TIMEOUT_IN_OUTAGE } else { RELEASE_TIMEOUT };
    let _ = tokio::time::timeout(release_timeout, session.target.client.flush()).await;
    session.tree.stop_watchdog();
    if session.interrupted && matches!(result, Ok(INTERRUPTED)) {
        // A shell abandons its script or loop only if the program died of SIGINT, and not if it
        // exited with 130. So `dlock` raises the signal on itself. `$?` is 130 either way.
        let _ = raise(Signal::SIGINT).and_then(|()| SigSet::from(Signal::SIGINT).thread_unblock());
    }
    result
}

/// The grants that this process already runs under, if it runs under all of the target's locks.
fn held_by_outer_runs(
    target: &LockTarget,
    identities: &[String],
) -> Result<Option<Vec<HeldLock>>, Error> {
    let outer: Vec<_> = identities.iter().map(|identity| HeldLock::find(identity)).collect();
    let is_whole = outer.iter().all(Option::is_some);
    for (NamedLock { key, .. }, held) in target.locks.iter().zip(&outer) {
        let fault = match held.as_ref().map(|held| (held.mode, target.mode)) {
            Some((ClaimMode::Shared, ClaimMode::Exclusive)) => {
                format!("an outer dlock run holds {key} shared, so it cannot be had exclusively")
            }
            // Taking the rest now would break the order that prevents deadlocks.
            Some(_) if !is_whole => {
                format!("an outer dlock run holds {key} but not the others: name them all there")
            }
            _ => continue,
        };
        return Err(Error::Invalid(fault));
    }
    Ok(outer.into_iter().collect())
}

struct Supervisor {
    tree: Tree,
    signals: Signals,
    target: LockTarget,
    options: RunOptions,
    /// Ctrl-C was typed.
    interrupted: bool,
}

impl Supervisor {
    async fn run(&mut self, identities: Vec<String>) -> anyhow::Result<u8> {
        let key = self.target.locks.iter().map(|lock| &lock.key).join(" and ");
        let acquired = tokio::select! {
            biased;
            signal = self.fatal_signal() => Err(signal),
            _ = self.tree.ended() => anyhow::bail!("the watchdog died while waiting for {key}"),
            result = self.acquire() => Ok(result),
        };
        let guard = match acquired {
            Err(signal) => {
                self.interrupted = signal.is_ctrl_c();
                return Ok(128 + signal.number as u8);
            }
            Ok(result) => match result.with_context(|| key.clone())? {
                RunDecision::Run(guard) => guard,
                RunDecision::Skip(other) => {
                    if !self.options.quiet {
                        say(format_args!("skipping {key}: it was run by {other}"));
                    }
                    return Ok(0);
                }
            },
        };
        let granted = host::now();
        let grants = guard.tokens().zip(guard.slots());
        let held = izip!(identities, &self.target.locks, grants).map(
            |(identity, lock, ((_, token), slot))| HeldLock {
                identity,
                mode: self.target.mode,
                token,
                slot: slot.unwrap_or(0),
                name: lock.name.clone(),
                tag: lock.key.tag().map(str::to_owned),
                holder: guard.holder().to_owned(),
            },
        );
        self.tree.start(held.collect(), &guard.lease_state().borrow());
        let status = self.supervise(&guard).await.with_context(|| key.clone())?;
        self.release(guard, granted, status).await;
        Ok(status)
    }

    async fn acquire(&self) -> anyhow::Result<RunDecision> {
        let RunOptions { wait, at_least, quiet, ref prober, .. } = self.options;
        let LockTarget { locks, claim, .. } = &self.target;
        let reporters: Vec<_> =
            locks.iter().map(|lock| ProgressReporter::new(&lock.key, quiet)).collect();
        let mut claims = locks.iter().zip(&reporters).map(|(lock, reporter)| {
            let is_ready = !prober.as_ref().is_some_and(Prober::decides_readiness);
            let (prober, reporter) = (prober.clone(), reporter.clone());
            let report = move |progress: Progress| {
                prober.iter().for_each(|prober| prober.note(progress));
                reporter.report(progress);
            };
            (if is_ready { claim(lock) } else { claim(lock).not_ready() }, report)
        });
        let (lock, report) = claims.next().expect("a target has a lock");
        let turn = match at_least {
            Some(window) => {
                once::await_decision(&<dyn Host>::system(), lock, wait, window, report).await?
            }
            None => {
                let others = claims.map(|(lock, report)| lock.on_progress(report));
                RunDecision::Run(
                    once::acquire(others.fold(lock.on_progress(report), Lock::and), wait).await?,
                )
            }
        };
        if let RunDecision::Run(guard) = &turn {
            reporters.iter().zip(guard.tokens()).for_each(|(to, (_, token))| to.acquired(token));
        }
        Ok(turn)
    }

    /// Passes deadlines and signals to the watchdog while the command runs. Returns only when the
    /// whole tree is dead.
    async fn supervise(&mut self, guard: &Guard) -> Result<u8, Error> {
        let Self { tree, signals, target, options, interrupted } = self;
        let host = <dyn Host>::system();
        let mut lease_state = guard.lease_state();
        let mut ended = pin!(tree.ended());
        let failed_to_start = Cell::new(false);
        let mut probing = pin!(async {
            if let Some(prober) = &options.prober {
                let grace = prober.follow(|ready| guard.set_ready(ready)).await;
                failed_to_start.set(true);
                tree.signal(Signal::SIGTERM.into());
                tokio::time::sleep(grace).await;
                tree.signal(Signal::SIGKILL.into());
            }
            std::future::pending::<()>().await;
        });
        let report = loop {
            let deadline = lease_state.borrow().deadline;
            tokio::select! {
                biased;
                report = &mut ended => break report,
                Ok(()) = lease_state.changed() => tree.extend(&lease_state.borrow()),
                // The watchdog should have reported by now.
                () = host.sleep_until(tree.report_due(deadline)) => break None,
                signal = signals.next() => match signal.number {
                    libc::SIGCHLD => tree.reap(),
                    _ => {
                        *interrupted |= signal.is_ctrl_c();
                        tree.signal(signal);
                    }
                },
                () = &mut probing => {}
            }
        };
        let limit = tree.report_due(lease_state.borrow().deadline);
        let is_dead = matches!(report, Some((_, false))) || tree.kill(limit).await;
        let outcome = match report {
            Some((Ended::Exited(status), _)) => {
                // Ctrl-C reaches the command too, and the command's exit may be reported before
                // `dlock` has read its own SIGINT.
                *interrupted |=
                    status == INTERRUPTED && signals.pending().any(ReceivedSignal::is_ctrl_c);
                Ok(status.max(failed_to_start.get().into()))
            }
            None if guard.is_held() => {
                say("the watchdog died, so the command was killed");
                Ok(128 + Signal::SIGKILL as u8)
            }
            Some((Ended::Stopped, _)) | None => {
                let cause = lease_state.borrow().lost.clone();
                Err(cause.unwrap_or_else(|| Error::Lost("it was not renewed in time".into())))
            }
        };
        if !is_dead {
            let (status, cause) = match outcome {
                Ok(status) => (status, "the lock is left to expire".to_owned()),
                Err(error) => (options.lost_status, error.to_string()),
            };
            let action = "ending the container, since a process in it could not be killed";
            end_container(status, format_args!("{}: {cause}; {action}", target.key()));
        }
        outcome
    }

    async fn release(&self, guard: Guard, granted: Instant, status: u8) {
        let window = self.options.at_least.filter(|_| status == 0);
        let releasing = async {
            match window {
                Some(window) => {
                    let (host, route) = (<dyn Host>::system(), &self.target.route);
                    once::record_success(&*host, route, guard, window, granted).await
                }
                None => guard.release().await,
            }
        };
        let told_to_go = async {
            self.fatal_signal().await;
            tokio::time::sleep(RELEASE_TIMEOUT).await;
        };
        let error = tokio::select! {
            result = releasing => result.err(),
            () = told_to_go => Some(Error::Unreachable("no answer came".into())),
        };
        let key = self.target.key();
        match (error, window) {
            (None, _) => {}
            (Some(error), None) => say(format_args!("{key} is left to expire: {error}")),
            (Some(error), Some(_)) => {
                say(format_args!(
                    "{key} could not be kept taken, so the job may run again: {error}"
                ));
            }
        }
    }

    async fn fatal_signal(&self) -> ReceivedSignal {
        loop {
            let signal = self.signals.next().await;
            if signal.is_fatal() {
                return signal;
            }
            self.tree.reap();
        }
    }
}
