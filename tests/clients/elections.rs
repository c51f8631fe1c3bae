//! Go programs that lead by `Elect`, or by the real client-go with dlock's `resourcelock.Interface`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use itertools::Itertools;
use nix::sys::signal::Signal;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::candidate;
use crate::site::{Access, Lock, PATIENCE, Site};
use crate::support::{Process, Proxy, eventually};

const LEASE: Duration = Duration::from_secs(3);
const LONG_LEASE: Duration = Duration::from_secs(30);
/// A long lease does not expire this soon after a renewal is due, so only a release moves the lock.
const TIME_TO_LEAD: Duration = Duration::from_secs(19);
/// An elector with these timings leads on for 50 s after its last renewal.
const SLOW_ELECTOR: &str = "-way client-go -lease 60s -renew-deadline 50s -retry 2s";
/// On a Lease, an elector with these timings would depose any leader at once.
const HASTY_ELECTOR: &str = "-way client-go -lease 30ms -renew-deadline 20ms -retry 10ms";

static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| candidate::build(Path::new(env!("CARGO_TARGET_TMPDIR"))));

#[tokio::test]
async fn a_leader_that_stops_hands_over_once_its_work_has_ended() {
    let election = Election::new(LONG_LEASE).await;
    let mut leader = election.lead("-way elect -wind-down 500ms").await;
    for flags in ["-way client-go -release", "-way elect"] {
        // A candidate that gave up would be next if it had stayed in the queue.
        election.stand(flags).await.stop().await;
        let standby = election.stand(flags).await;
        leader.stop().await;
        standby.leads().await;
        leader = standby;
    }
    election.has_terms(3).await;
}

#[tokio::test]
async fn elect_stops_a_leader_that_is_cut_off_and_stands_again() {
    let election = Election::new(LEASE).await;
    let (leader, standby) = (election.lead("-way elect").await, election.stand("-way elect").await);
    leader.access.paths.iter().for_each(Proxy::black_hole);
    election.has_terms(2).await;
    leader.access.paths.iter().for_each(Proxy::heal);
    standby.stop().await;
    election.has_terms(3).await;
    assert_eq!(leader.process.stdout().matches("leads").count(), 2);
}

#[tokio::test]
async fn client_go_has_one_leader_whatever_its_timings() {
    let election = Election::new(LEASE).await;
    let (slow, hasty) = (election.lead(SLOW_ELECTOR).await, election.stand(HASTY_ELECTOR).await);
    sleep(LEASE * 4 / 3).await;
    election.has_terms(1).await;

    slow.access.paths.iter().for_each(Proxy::black_hole);
    hasty.leads().await;
    assert_eq!(slow.process.wait(PATIENCE).await.code(), Some(1));
    assert!(slow.process.stderr().contains("no longer the leader"));

    // The hasty elector renews hundreds of times, and survives a stall beyond its own deadline.
    hasty.process.freeze();
    sleep(Duration::from_millis(100)).await;
    hasty.process.thaw();
    sleep(LEASE).await;
    election.has_terms(2).await;
    assert_eq!(hasty.process.exit_status(), None);
}

/// This is why `OnLost` must stop the work, and shows that the journal can reveal two leaders.
#[tokio::test]
async fn an_elector_that_ignores_the_loss_overlaps_but_never_takes_the_lock_back() {
    let election = Election::new(LEASE).await;
    let flags = "-way client-go -lease 12s -renew-deadline 8s -retry 200ms -ignore-loss";
    let (careless, standby) = (election.lead(flags).await, election.stand("-way elect").await);
    careless.access.paths.iter().for_each(Proxy::black_hole);
    eventually("two leaders", PATIENCE, async || !election.terms().is_sorted()).await;
    careless.access.paths.iter().for_each(Proxy::heal);
    standby.stop().await;
    careless.process.wait_for_output("stopped", PATIENCE).await;
    assert_eq!(election.terms().iter().unique().count(), 2);
}

#[tokio::test]
async fn an_elector_that_stops_without_releasing_frees_the_lock_later() {
    let election = Election::new(LONG_LEASE).await;
    let flags = "-way client-go -lease 2s -renew-deadline 1s -retry 200ms -wind-down 1s -stay";
    let (leader, standby) = (election.lead(flags).await, election.stand("-way elect").await);
    leader.process.signal(Signal::SIGTERM);
    standby.leads().await;
    election.has_terms(2).await;
    assert_eq!(leader.process.exit_status(), None);
}

struct Election {
    site: Site,
    lock: Lock,
    /// Each leader adds a line with its token here, over and over.
    journal: NamedTempFile,
}

struct Candidate {
    process: Process,
    access: Access,
}

impl Election {
    async fn new(lease: Duration) -> Self {
        LazyLock::force(&PROGRAM);
        let site = Site::through_operator().await;
        Self { lock: site.lock(lease, 1).await, site, journal: NamedTempFile::new().unwrap() }
    }

    /// Every candidate has the host's name as its identity, which on a Lease would make all lead.
    async fn stand(&self, flags: &str) -> Candidate {
        let access = self.site.access().await;
        let mut command = access.command(&PROGRAM);
        command.args(flags.split(' ')).args(["-lock", &self.lock.name, "-journal"]);
        command.arg(self.journal.path());
        let process = Process::spawn(flags, command);
        let has_joined = async || access.paths.iter().any(|path| path.round_trips() > 2);
        eventually("the candidate to ask for the lock", PATIENCE, has_joined).await;
        assert!(process.stdout().contains(candidate::STANDS));
        Candidate { process, access }
    }

    async fn lead(&self, flags: &str) -> Candidate {
        let candidate = self.stand(flags).await;
        candidate.leads().await;
        candidate
    }

    /// The tokens in the order in which they were written, without repeats.
    fn terms(&self) -> Vec<u64> {
        let journal = fs::read_to_string(self.journal.path()).unwrap();
        journal.lines().map(|line| line.parse().unwrap()).dedup().collect()
    }

    async fn has_terms(&self, count: usize) {
        eventually("the leader to work", PATIENCE, async || self.terms().len() >= count).await;
        // A former leader that was still at work would write in this time.
        sleep(Duration::from_millis(200)).await;
        let terms = self.terms();
        assert!(terms.is_sorted() && terms.len() == count, "{terms:?}");
    }
}

impl Candidate {
    async fn leads(&self) {
        candidate::began_to_lead(&self.process, TIME_TO_LEAD).await;
    }

    async fn stop(&self) {
        self.process.signal(Signal::SIGTERM);
        assert!(self.process.wait(PATIENCE).await.success());
    }
}
