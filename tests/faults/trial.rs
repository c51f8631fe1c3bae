//! One backend's run: rounds of overlapping faults, after each of which all must get locks again.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use dlock::api::DistributedLock;
use futures::future::join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cues::Cues;
use crate::history::{self, Attempt, Violation};
use crate::holders::{Holder, keep_output};
use crate::journal::{Grant, Journal, Ledger, now};
use crate::judge::judge;
use crate::locks::{CLIENTS, CROWDED, FAR_LIBRARY, LEADER, LEASE, LockUse, MUTEX};
use crate::marks::Witness;
use crate::plan::{Fault, Harm, Plan, Target};
use crate::settings::Settings;
use crate::site::{self, Machines, Users};
use crate::support::Store;
use crate::wishes::{Wish, wishes};
use crate::{harm, health, nightly, tenants};

const POLL: Duration = Duration::from_millis(100);
/// It allows for a busy machine, and for the 30 s pause of a Redis that restarts.
const LONGEST_RECOVERY: Duration = Duration::from_secs(120);
const SIGN_OF_OVERLOAD: Duration = Duration::from_secs(10);
/// For a victim to get its lock, and for another to take it over.
const LONGEST_SET_UP: Duration = Duration::from_secs(6);
const ROUNDS_BETWEEN_VERDICTS: u32 = 10;
/// In so many rounds there is one whose faults strike a crowd.
const ROUNDS_BETWEEN_CROWDS: u32 = 3;

pub const INTERRUPTED: &str = "interrupted";

/// A fault that was done.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub fault: Fault,
    pub start: Duration,
    pub end: Duration,
}

#[derive(Default)]
pub struct Record {
    pub grants: Vec<Grant>,
    pub episodes: Vec<Episode>,
    /// For each round, how long after its faults the last worker got a lock.
    pub recoveries: Vec<Duration>,
    /// Every call of `dlock run --at-least`.
    pub nightly_calls: Vec<Attempt>,
    pub failure: Option<Failure>,
}

impl Record {
    pub fn failed(message: &str) -> Self {
        Self { failure: Some(Failure { message: message.into(), time: now() }), ..Self::default() }
    }
}

#[derive(Clone)]
pub struct Failure {
    pub message: String,
    pub time: Duration,
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        let start = |attempt: &Attempt| attempt.work.map_or(attempt.asked, |w| w.first_write);
        let time = violation.attempts.iter().map(start).max().unwrap_or_else(now);
        Self { message: violation.to_string(), time }
    }
}

pub async fn run(
    store: Store,
    settings: &Settings,
    directory: &Path,
    stop: &CancellationToken,
) -> Record {
    let Some((mut machines, users)) = stop.run_until_cancelled(site::build(store, directory)).await
    else {
        return Record::failed(INTERRUPTED);
    };
    let trial = Trial {
        store,
        directory,
        users: &users,
        cues: Cues::new(directory),
        log: File::create(directory.join("faults.log")).expect("create the log of faults"),
        ledger: Ledger::open(directory).into(),
        record: RefCell::default(),
    };
    trial.cues.set_tag(0);
    let failure = tokio::select! {
        biased;
        () = keep_working(&users, directory) => unreachable!("the workers never stop"),
        () = stop.cancelled() => Some(Failure { message: INTERRUPTED.into(), time: now() }),
        outcome = trial.rounds(&mut machines, settings) => outcome.err(),
    };
    for (index, replica) in machines.operators.replicas.iter().enumerate() {
        keep_output(directory, &format!("operator-{index}"), replica);
    }
    users.holders.iter().for_each(|holder| keep_output(directory, &holder.name, &holder.process()));
    let grants = trial.ledger.borrow_mut().grants_to_judge().to_vec();
    let surprise = users.holders.iter().find_map(|holder| holder.surprise.get().cloned());
    let failure = judge(&grants).err().map(Failure::from).or(surprise).or(failure);
    Record { grants, failure, ..trial.record.take() }
}

async fn keep_working(users: &Users, directory: &Path) {
    let namespace = users.operator.namespace();
    let [pods, objects] = [(); 2].map(|()| Witness::new(Journal::open(directory)));
    let pipeline = |name| tenants::pipeline(name, users, &objects);
    let holders = users.holders.iter().map(|holder| holder.keep_running(users.bell.listen()));
    tokio::select! {
        _ = join_all(holders) => {}
        _ = join_all(tenants::PIPELINES.map(pipeline)) => {}
        _ = tenants::kubelets(users, &pods) => {}
        _ = pods.follow(namespace.api::<Pod>()) => {}
        _ = objects.follow(namespace.api::<DistributedLock>()) => {}
    }
}

struct Trial<'a> {
    store: Store,
    directory: &'a Path,
    users: &'a Users,
    cues: Cues,
    log: File,
    ledger: RefCell<Ledger>,
    record: RefCell<Record>,
}

impl Trial<'_> {
    async fn rounds(&self, machines: &mut Machines, settings: &Settings) -> Result<(), Failure> {
        let mut plan = Plan::new(
            self.store,
            settings.seed,
            settings.is_thorough(),
            machines.impossible_faults(),
        );
        self.recovery().await?;
        self.crowd().await?;
        let fault_count = || self.record.borrow().episodes.len();
        for round in 1.. {
            let faults = plan.round();
            self.hurry_if_below(settings.grants_due(fault_count() + faults.len()));
            self.cues.set_crowd(round % ROUNDS_BETWEEN_CROWDS == 2);
            self.ledger.borrow_mut().health.begin_faults(self.touched_by(&faults));
            let struck = async {
                for episode in self.round(machines, round, &faults).await {
                    self.note(format_args!("{episode:.3?}"));
                    plan.note_done(&episode.fault);
                    self.record.borrow_mut().episodes.push(episode);
                }
                self.cues.set_crowd(false);
                let recovery = self.recovery().await;
                self.ledger.borrow_mut().health.end_faults();
                recovery
            };
            let calling = nightly::call_together(&self.users.holders, round, self.directory);
            let (recovery, calls) = tokio::join!(struck, calling);
            self.record.borrow_mut().recoveries.push(recovery?);
            self.judge_nightly(round, calls, &faults).await?;
            for replica in &machines.operators.replicas {
                replica.wait_ready().await;
            }
            let due = settings.grants_due(fault_count());
            self.hurry_if_below(due);
            if !self.within(LONGEST_RECOVERY, |grants| grants.len() >= due).await {
                return Err(Failure { message: "grants came too slowly".into(), time: now() });
            }
            if fault_count() >= settings.faults && !plan.owes_faults() {
                return Ok(());
            }
            if round % ROUNDS_BETWEEN_VERDICTS == 0 {
                sleep(health::AFTERMATH).await;
                self.crowd().await?;
                let mut ledger = self.ledger.borrow_mut();
                judge(ledger.grants_to_judge())?;
                println!(
                    "{:?}: {} faults, {} grants",
                    self.store,
                    fault_count(),
                    ledger.grants().len()
                );
            }
            if round as usize > settings.faults + 20 {
                break;
            }
        }
        Err(Failure { message: "some faults never found a victim".into(), time: now() })
    }

    /// With no fault, the far library waits for its turn in a crowd, and holds while the crowd waits.
    async fn crowd(&self) -> Result<(), Violation> {
        let asked = now();
        self.cues.set_hurry(false);
        self.cues.set_crowd(true);
        let was_served = |grants: &[Grant]| {
            // Its first claim may have come before the crowd. The second has waited behind it.
            let turns = recent(grants, asked).filter(|grant| grant.claim.lock == CROWDED);
            turns.filter(|grant| grant.claim.worker == FAR_LIBRARY).count() >= 2
        };
        let served = self.within(LONGEST_RECOVERY, was_served).await;
        self.cues.set_crowd(false);
        self.note(format_args!("a crowd took {:.1?}", now() - asked));
        let (key, worker) = (CROWDED.into(), FAR_LIBRARY.into());
        let turn = Attempt { key, worker, asked, must_succeed: !served, ..Attempt::default() };
        history::check(&[turn], Duration::MAX)
    }

    /// Ends the round's window with a healthy caller, after which it must have one success.
    async fn judge_nightly(
        &self,
        round: u32,
        mut calls: Vec<Attempt>,
        faults: &[Fault],
    ) -> Result<(), Violation> {
        if faults.iter().any(|fault| fault.loses_writes_of(self.store)) {
            nightly::forget_successes(&mut calls);
        }
        calls.push(nightly::call_late(&self.users.holders, round, self.directory).await);
        self.record.borrow_mut().nightly_calls.extend(calls.clone());
        history::check(&calls, Duration::MAX)
    }

    /// The libraries that these faults touch.
    fn touched_by(&self, faults: &[Fault]) -> Vec<String> {
        let strikes = |target| faults.iter().find(|fault| fault.target == target);
        let api_server = strikes(Target::ApiServer).filter(|_| self.store == Store::Kubernetes);
        let victim = strikes(Target::Library).and_then(|fault| self.victim(fault));
        match strikes(Target::Backend).or(api_server) {
            Some(_) => self.users.holders.iter().map(|holder| holder.name.clone()).collect(),
            None => victim.iter().map(|victim| victim.name.clone()).collect(),
        }
    }

    /// A fault whose victim does not get its lock in time is left out.
    async fn round(&self, machines: &mut Machines, round: u32, faults: &[Fault]) -> Vec<Episode> {
        let Machines { operators, cluster, backend } = machines;
        let of = |target| faults.iter().find(|fault| fault.target == target);
        if of(Target::Backend)
            .is_some_and(|fault| matches!(fault.harm, Harm::FailOver | Harm::Return))
        {
            backend.servers.lag().await;
        }
        self.cues.set_tag(round);
        let victims = faults.iter().filter_map(|fault| Some((fault, self.victim(fault)?)));
        let victims = victims.collect_vec();
        victims.iter().for_each(|(_, victim)| self.cues.start_long_job(&victim.name));
        self.users.bell.ring();
        let held = join_all(victims.iter().map(|(_, victim)| self.await_long_job(victim))).await;

        self.note(format_args!(
            "round {round}: {} of {} victims hold",
            held.iter().flatten().count(),
            held.len()
        ));
        let on_holders = victims.iter().zip(held).map(async |(&(fault, victim), held)| {
            let mut was_done = false;
            let episode = timed(held.as_ref().map(|_| fault), async |fault| {
                let end = self.outlast(fault, held.as_ref().unwrap());
                was_done = harm::holder(victim, fault, end).await;
            });
            let episode = episode.await.filter(|_| was_done);
            if fault.target == Target::Run && matches!(fault.harm, Harm::Kill | Harm::KillWatchdog)
            {
                // A command that had survived would still be writing when its successor starts.
                sleep(LEASE * 3 / 2).await;
            }
            self.cues.end_long_job(&victim.name);
            episode
        });
        let is_client = |holder: &&Holder| holder.is_direct && self.store != Store::Kubernetes;
        let clients = self.users.holders.iter().filter(is_client).collect_vec();
        let (on_holders, on_backend, on_operator, on_api_server) = tokio::join!(
            join_all(on_holders),
            timed(of(Target::Backend), async |fault| harm::backend(backend, fault, &clients).await),
            timed(of(Target::Operator), async |fault| {
                harm::operator(operators, fault, self.store, self.directory).await;
            }),
            timed(of(Target::ApiServer), async |fault| harm::api_server(cluster, fault).await),
        );
        on_holders.into_iter().chain([on_backend, on_operator, on_api_server]).flatten().collect()
    }

    fn victim(&self, fault: &Fault) -> Option<&Holder> {
        let ways: &[LockUse] = match fault.target {
            Target::Library => &[LockUse::Library, LockUse::ClaimApi],
            Target::Client => &[LockUse::Python, LockUse::Java, LockUse::Go],
            Target::Run => &[LockUse::RunOnBackend, LockUse::RunThroughOperator],
            Target::Sidecar => &[LockUse::Sidecar],
            _ => return None,
        };
        let fit = self.users.holders.iter().filter(|h| ways.contains(&h.way)).collect_vec();
        Some(fit[(fault.dice >> 8) as usize % fit.len()])
    }

    /// Gives the grant that it works under.
    async fn await_long_job(&self, victim: &Holder) -> Option<Grant> {
        let (lock, tag) = match victim.way {
            LockUse::Library | LockUse::ClaimApi => (MUTEX, Some(self.cues.tag())),
            LockUse::Sidecar => (LEADER, None),
            LockUse::Python | LockUse::Java | LockUse::Go => (CLIENTS, None),
            _ => (MUTEX, None),
        };
        let (cued, mut held) = (now(), None);
        let is_it = |Grant { claim, work, .. }: &&Grant| {
            work.last_write > cued + POLL
                && (&*claim.worker, &*claim.lock, claim.tag) == (&victim.name, lock, tag)
        };
        self.within(LONGEST_SET_UP, |grants| {
            held = recent(grants, cued - LONGEST_RECOVERY).find(is_it).cloned();
            held.is_some()
        })
        .await;
        held
    }

    /// Some faults end about when the lease does. The others last until a successor works.
    async fn outlast(&self, fault: &Fault, held: &Grant) {
        sleep(fault.length).await;
        let is_frozen_run = (fault.target, fault.harm) == (Target::Run, Harm::Freeze);
        if fault.coin(2) || is_frozen_run {
            let key = held.claim.key();
            let has_successor = |grants: &[Grant]| {
                let mut later = recent(grants, held.work.first_write);
                later.any(|g| {
                    g.work.token > held.work.token && !g.is_advice() && g.claim.key() == key
                })
            };
            // Only a successor can show that a frozen `dlock` left its command running.
            let patience = if is_frozen_run { LONGEST_SET_UP * 3 } else { LONGEST_SET_UP };
            self.within(patience, has_successor).await;
            sleep(POLL).await;
        }
    }

    async fn recovery(&self) -> Result<Duration, Violation> {
        let (healed, mut wanting) = (now(), wishes(&self.users.holders));
        let mut last = None;
        self.users.bell.ring();
        self.within(LONGEST_RECOVERY, |grants| {
            if now() > healed + SIGN_OF_OVERLOAD {
                self.cues.set_hurry(false);
            }
            last = wanting.first().cloned().or(last.take());
            for grant in recent(grants, healed) {
                wanting.retain(|wish| !wish.is_met_by(&grant.claim));
            }
            wanting.is_empty()
        })
        .await;
        self.note(format_args!("waited {:.1?}, last for {last:?}", now() - healed));
        history::check(&wanting.iter().map(Wish::unmet).collect_vec(), Duration::MAX)?;
        Ok(now() - healed)
    }

    fn hurry_if_below(&self, grants: usize) {
        self.cues.set_hurry(self.ledger.borrow_mut().grants().len() < grants);
    }

    fn note(&self, text: std::fmt::Arguments) {
        writeln!(&self.log, "{:.3?} {text}", now()).expect("write the log of faults");
    }

    async fn within(&self, limit: Duration, mut check: impl FnMut(&[Grant]) -> bool) -> bool {
        let end = now() + limit;
        while !check(self.ledger.borrow_mut().grants()) {
            if now() >= end {
                return false;
            }
            sleep(POLL).await;
        }
        true
    }
}

/// The grants whose work began after `time`, latest first.
fn recent(grants: &[Grant], time: Duration) -> impl Iterator<Item = &Grant> {
    // A holder that was frozen may write its first line late.
    let near = grants.iter().rev().take_while(move |g| g.work.first_write + LEASE * 10 > time);
    near.filter(move |grant| grant.work.first_write > time)
}

async fn timed(fault: Option<&Fault>, harm: impl AsyncFnOnce(&Fault)) -> Option<Episode> {
    let fault = *fault?;
    sleep(fault.delay).await;
    let start = now();
    harm(&fault).await;
    Some(Episode { fault, start, end: now() })
}
