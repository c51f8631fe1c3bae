//! Keeps a lock from repeating a call that is under way, has just been made, or keeps failing.

use std::time::Duration;

use compact_str::CompactString;

use crate::lock::{BackOff, Instant};
use crate::operator::plan::Call;
use crate::operator::status::Failure;

/// How long a successful call is not repeated, so that the record has time to show its effect.
const SETTLING: Duration = Duration::from_millis(500);
const RETRY: BackOff = BackOff::new(Duration::from_millis(25), Duration::from_secs(3));
const LOGGED_FAILURE: u32 = 5;

/// Calls on one subject are made one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallSubject {
    Join(CompactString),
    VerifyGrant(CompactString),
    Release(CompactString),
    Adopt(CompactString),
    Revoke(CompactString),
    Pod(CompactString),
    Status,
}

impl From<&Call> for CallSubject {
    fn from(call: &Call) -> Self {
        match call {
            Call::Join(request) => Self::Join(request.ticket.id.clone()),
            Call::VerifyGrant(request, _) => Self::VerifyGrant(request.ticket.id.clone()),
            Call::Release(ticket) => Self::Release(ticket.id.clone()),
            Call::Adopt(ticket, _) => Self::Adopt(ticket.id.clone()),
            Call::Revoke(holder, _) => Self::Revoke(holder.clone()),
            Call::Mark(pod, _) => Self::Pod(pod.id.uid.clone()),
            Call::Find(pod) => Self::Pod(pod.uid.clone()),
        }
    }
}

#[derive(Default)]
pub struct CallAttempts(Vec<CallAttempt>);

struct CallAttempt {
    subject: CallSubject,
    /// When the call may be made again. `None` while it is under way.
    not_before: Option<Instant>,
    failures: u32,
    failure: Option<Failure>,
}

impl CallAttempts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows(&self, subject: &CallSubject, now: Instant) -> bool {
        !self.0.iter().any(|attempt| match (&attempt.subject, subject) {
            // Do not verify a grant while its join is under way, because the answer to the join may
            // verify it.
            (CallSubject::Join(joining), CallSubject::VerifyGrant(id)) => {
                joining == id && attempt.not_before.is_none()
            }
            (earlier, _) => {
                earlier == subject && attempt.not_before.is_none_or(|until| now < until)
            }
        })
    }

    /// Whether the last call on this subject failed.
    pub fn has_failed(&self, subject: &CallSubject) -> bool {
        self.0.iter().any(|attempt| attempt.subject == *subject && attempt.failures > 0)
    }

    pub fn begin(&mut self, subject: CallSubject) {
        match self.0.iter_mut().find(|attempt| attempt.subject == subject) {
            Some(attempt) => attempt.not_before = None,
            None => {
                self.0.push(CallAttempt { subject, not_before: None, failures: 0, failure: None })
            }
        }
    }

    /// Records the end of a call. Returns its failure only once, when it has been repeated often
    /// enough to be worth logging.
    pub fn end(
        &mut self,
        subject: &CallSubject,
        failure: Option<Failure>,
        now: Instant,
    ) -> Option<&Failure> {
        let attempt = self.0.iter_mut().find(|attempt| attempt.subject == *subject)?;
        let rest = match (&failure, subject) {
            (Some(_), _) => RETRY.delay(attempt.failures),
            // The answers to these calls contain the new state, so there is nothing to wait for.
            (None, CallSubject::Pod(_) | CallSubject::Status) => Duration::ZERO,
            (None, _) => SETTLING,
        };
        attempt.failures = if failure.is_some() { attempt.failures.saturating_add(1) } else { 0 };
        (attempt.not_before, attempt.failure) = (Some(now + rest), failure);
        attempt.failure.as_ref().filter(|_| attempt.failures == LOGGED_FAILURE)
    }

    /// Forgets the attempts that are over and not `wanted` again. Returns when the next delay ends.
    pub fn prune(
        &mut self,
        wanted: impl Fn(&CallSubject) -> bool,
        now: Instant,
    ) -> Option<Instant> {
        self.0.retain(|a| a.not_before.is_none_or(|until| now < until) || wanted(&a.subject));
        self.0.shrink_to_fit();
        self.0.iter().filter_map(|attempt| attempt.not_before).filter(|until| now < *until).min()
    }

    /// The failure of a call that has failed at least twice in a row. Status writes are left out.
    pub fn failure(&self) -> Option<&Failure> {
        let lasting = self.0.iter().filter(|a| a.failures > 1 && a.subject != CallSubject::Status);
        lasting.filter_map(|attempt| attempt.failure.as_ref()).next()
    }
}
