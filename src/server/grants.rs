//! Reporting the claim API's grants, and how each ends, to the log and to the histories.
//!
//! A claim's requests may go to any replica, and a holder that dies sends none. So the replica that
//! last answered a holder remembers its grant. If no request comes for most of a lease, the replica
//! reads the key, to learn whether the holder has turned to another replica or has stopped renewing.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::locks::RequestTarget;
use super::quota::{CallKind, Quotas};
use crate::api::problem::{Problem, ProblemType};
use crate::catalog::{Catalog, LockName};
use crate::history::{End, GrantEvent, HistoryId, Moment, Row, cause};
use crate::host;
use crate::lock::{Claim, Ending, Instant, Record, Result, Ticket, Token, WallTime};

const SWEEP_EVERY: Duration = Duration::from_millis(100);
const READ_AGAIN: Duration = Duration::from_secs(5);
/// How long past its lease a grant is remembered while its backend cannot be read.
const LONGEST_OUTAGE: Duration = Duration::from_secs(300);
const NEVER: Instant = Instant(Duration::MAX);

/// The grants that this replica has answered.
pub struct AnsweredGrants {
    catalog: Arc<Catalog>,
    most_per_namespace: usize,
    hasher: RandomState,
    namespaces: Mutex<HashMap<CompactString, HashMap<u64, Box<AnsweredGrant>>>>,
}

/// Names a claim by what its requests say, so that it is found even after its lock is deleted.
#[derive(Clone)]
pub struct ClaimName {
    namespace: CompactString,
    hash: u64,
}

struct AnsweredGrant {
    target: RequestTarget,
    row: Row,
    lease: Duration,
    /// When this replica last answered the holder.
    answered: (Instant, WallTime),
    /// When to read the key, or to forget a grant that has ended.
    due: Instant,
    last_read: LastRead,
}

/// What this replica has found in the backend since it last answered the holder.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastRead {
    None,
    NotRenewed,
    Failed,
}

impl AnsweredGrants {
    pub fn start(
        catalog: Arc<Catalog>,
        quotas: Arc<Quotas>,
        most_per_namespace: usize,
        upkeep: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let (hasher, namespaces) = Default::default();
        let grants = Arc::new(Self { catalog, most_per_namespace, hasher, namespaces });
        upkeep.spawn(grants.clone().read_silent(quotas));
        grants
    }

    pub fn name(&self, lock: &LockName, tag: Option<&str>, ticket: &Ticket) -> ClaimName {
        let hash = self.hasher.hash_one((&lock.name, tag, &ticket.id, &ticket.owner));
        ClaimName { namespace: lock.namespace.clone(), hash }
    }

    /// Reports the grant in the answer to a join. A repeated join is not reported again.
    pub fn granted(&self, name: &ClaimName, target: &RequestTarget, row: Row, lease: Duration) {
        let earlier = self.take(name);
        let is_repeat = earlier.as_ref().is_some_and(|earlier| earlier.row.token == row.token);
        let row = match earlier {
            Some(earlier) if is_repeat => earlier.row,
            earlier => {
                if let Some(mut earlier) = earlier {
                    self.end(&mut earlier, GrantEvent::Lost, self.end_now(cause::LOST, None));
                }
                self.report(GrantEvent::Granted, target, &row);
                row
            }
        };
        self.remember(name, self.answered(target, row, lease));
    }

    /// Remembers a grant that its holder has asked to renew.
    pub fn renewed(&self, name: &ClaimName, target: &RequestTarget, token: Token, lease: Duration) {
        let unseen = || Row::new(token, "", Moment::About(self.catalog.host().wall()));
        let earlier = self.take(name).map(|earlier| earlier.row).filter(|row| row.token == token);
        self.remember(name, self.answered(target, earlier.unwrap_or_else(unseen), lease));
    }

    /// Reports the end of the grant, if `problem` tells its holder of one. `token` is the one in
    /// the request.
    pub fn refused(&self, name: &ClaimName, token: Option<Token>, problem: &Problem) {
        let (event, end) = match problem.kind {
            ProblemType::Lost => (GrantEvent::Lost, self.end_now(cause::LOST, None)),
            ProblemType::Revoked => {
                (GrantEvent::Revoked, self.end_now(cause::REVOKED, Some(&problem.detail)))
            }
            _ => return,
        };
        let Some(mut grant) = self.take(name) else { return };
        if token.is_none_or(|token| token == grant.row.token) {
            self.end(&mut grant, event, end);
        }
        self.remember(name, grant);
    }

    /// Reports a release that was asked for at `time`. Returns false if this replica knows of no
    /// grant for the claim.
    pub fn released(&self, name: &ClaimName, time: WallTime) -> bool {
        let Some(mut grant) = self.take(name) else { return false };
        // A revoked holder has the lock until it releases, so that is when its grant ends.
        if let Some(end) = grant.row.end.as_mut().filter(|end| end.cause == cause::REVOKED) {
            end.time = Moment::At(time);
            self.add_to_history(&grant.target, &grant.row);
        }
        let lease_ends = grant.answered.1 + grant.lease;
        let (event, end) = match grant.last_read == LastRead::NotRenewed && lease_ends < time {
            true => (GrantEvent::Lost, End::new(Moment::At(lease_ends), cause::NOT_RENEWED, None)),
            false => (GrantEvent::Released, End::new(Moment::At(time), cause::RELEASED, None)),
        };
        self.end(&mut grant, event, end);
        true
    }

    /// Logs the release of a claim that this replica has not seen. `pod` is the caller's.
    pub fn left(&self, target: &RequestTarget, pod: Option<&str>) {
        let row = Row::new(0, "", Moment::About(self.catalog.host().wall())).in_pod(pod);
        self.log(GrantEvent::Left, target, &row);
    }

    fn answered(&self, target: &RequestTarget, row: Row, lease: Duration) -> Box<AnsweredGrant> {
        let now = host::now();
        Box::new(AnsweredGrant {
            target: target.clone(),
            row,
            lease,
            answered: (now, self.catalog.host().wall()),
            // The first read must come before others can expire the claim. A claim that is gone by
            // then was released through another replica.
            due: now + lease * 3 / 4,
            last_read: LastRead::None,
        })
    }

    fn take(&self, name: &ClaimName) -> Option<Box<AnsweredGrant>> {
        self.namespaces.lock().get_mut(&name.namespace)?.remove(&name.hash)
    }

    fn remember(&self, name: &ClaimName, grant: Box<AnsweredGrant>) {
        let mut namespaces = self.namespaces.lock();
        let grants = namespaces.entry(name.namespace.clone()).or_default();
        if grants.len() < self.most_per_namespace {
            grants.insert(name.hash, grant);
        }
    }

    fn end_now(&self, cause: &str, reason: Option<&str>) -> End {
        End::new(Moment::About(self.catalog.host().wall()), cause, reason)
    }

    /// Reports the end of a grant, unless one was reported already. The grant is remembered for
    /// another lease, so that the holder's last requests report nothing more.
    fn end(&self, grant: &mut AnsweredGrant, event: GrantEvent, end: End) {
        if grant.row.end.is_none() {
            (grant.row.end, grant.due) = (Some(end), host::now() + grant.lease);
            self.report(event, &grant.target, &grant.row);
        }
    }

    fn report(&self, event: GrantEvent, target: &RequestTarget, row: &Row) {
        self.log(event, target, row);
        self.add_to_history(target, row);
    }

    fn log(&self, event: GrantEvent, target: &RequestTarget, row: &Row) {
        let lock = (target.lock.name.name.as_str(), &history_id(target));
        self.catalog.grant_log.write(event, lock, row, host::now());
    }

    fn add_to_history(&self, target: &RequestTarget, row: &Row) {
        self.catalog.history_backlog.add_answered(&history_id(target), row.clone());
    }

    /// Reads the keys of the holders that have gone silent. It never returns.
    async fn read_silent(self: Arc<Self>, quotas: Arc<Quotas>) {
        let mut reads = JoinSet::new();
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            while reads.try_join_next().is_some() {}
            for (name, target) in self.take_due(host::now()) {
                let (grants, quotas) = (self.clone(), quotas.clone());
                reads.spawn(async move {
                    let _turn = quotas.turn(&target.lock, CallKind::JoinOrRead).await;
                    grants.note_read(&name, target.backend.inspect(&target.key).await);
                });
            }
        }
    }

    /// Returns the grants whose keys are to be read, and forgets those that ended a lease ago.
    fn take_due(&self, now: Instant) -> Vec<(ClaimName, RequestTarget)> {
        let mut due = Vec::new();
        self.namespaces.lock().retain(|namespace, grants| {
            grants.retain(|_, grant| grant.row.end.is_none() || now < grant.due);
            grants.shrink_to(grants.len() * 4);
            for (&hash, grant) in grants.iter_mut().filter(|(_, grant)| grant.due <= now) {
                grant.due = NEVER;
                due.push((ClaimName { namespace: namespace.clone(), hash }, grant.target.clone()));
            }
            !grants.is_empty()
        });
        due
    }

    fn note_read(&self, name: &ClaimName, record: Result<Arc<Record>>) {
        // If a request came during the read, it has set a new time, and the read is out of date.
        let mut namespaces = self.namespaces.lock();
        let Some(grants) = namespaces.get_mut(&name.namespace) else { return };
        let Some(grant) = grants.get_mut(&name.hash).filter(|grant| grant.due == NEVER) else {
            return;
        };
        if !self.follow_up(grant, record.ok().as_deref()) {
            grants.remove(&name.hash);
        }
    }

    /// Acts on what a read found of a silent holder. Returns false if the grant can be forgotten.
    fn follow_up(&self, grant: &mut AnsweredGrant, record: Option<&Record>) -> bool {
        let (now, (answered, answered_at)) = (host::now(), grant.answered);
        let lease_ends = answered + grant.lease;
        let Some(record) = record else {
            if grant.last_read == LastRead::None {
                grant.last_read = LastRead::Failed;
            }
            grant.due = now + READ_AGAIN;
            return now < lease_ends + LONGEST_OUTAGE;
        };
        let token = Some(grant.row.token);
        let claim = record.holders().iter().find(|claim| claim.token() == token);
        if let Some(claim) = claim.filter(|_| grant.row.holder.is_empty()) {
            grant.row = Row::of(claim, &self.catalog.cluster().name, grant.row.since);
        }
        let lapse = |cause| End::new(Moment::About(answered_at + grant.lease), cause, None);
        let lapse = match (claim, claim.and_then(Claim::ending), grant.last_read) {
            (_, Some(Ending::Revoked(reason)), _) => {
                self.end(grant, GrantEvent::Revoked, self.end_now(cause::REVOKED, Some(reason)));
                return true;
            }
            // Another replica has renewed or released the claim, and reports on it from here on.
            (Some(claim), _, _) if claim.renewed_at > answered_at => return false,
            (Some(_), _, _) if now < lease_ends => {
                grant.last_read = LastRead::NotRenewed;
                grant.due = lease_ends + grant.lease / 10;
                return true;
            }
            (Some(_), _, _) | (None, _, LastRead::NotRenewed) => lapse(cause::NOT_RENEWED),
            (None, _, LastRead::Failed) => lapse(cause::UNKNOWN),
            (None, _, LastRead::None) => {
                // The replica that took the release has logged it, but did not know the token.
                grant.row.end = Some(self.end_now(cause::RELEASED, None));
                self.add_to_history(&grant.target, &grant.row);
                return false;
            }
        };
        self.end(grant, GrantEvent::Lost, lapse);
        true
    }
}

fn history_id(RequestTarget { lock, key, .. }: &RequestTarget) -> HistoryId {
    let (namespace, backend) = (lock.name.namespace.clone(), lock.backend_name().into());
    HistoryId { namespace, backend, key: key.clone() }
}
