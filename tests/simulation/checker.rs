//! The checker must be able to fail.

use std::time::Duration;

use crate::history::{Attempt, Once, Outcome, Promise, Work, check};

fn attempt(asked: u64, token: u64, first_write: u64, last_write: u64) -> Attempt {
    let [asked, first_write, last_write] =
        [asked, first_write, last_write].map(Duration::from_secs);
    let work = Some(Work { token, first_write, last_write });
    Attempt { permits: 1, asked, queued: Some(asked), calm: true, work, ..Attempt::default() }
}

#[test]
fn each_broken_promise_is_named() {
    let first = attempt(1, 5, 2, 4);
    for (second, broken) in [
        (attempt(3, 6, 5, 6), None),
        (attempt(2, 6, 3, 6), Some(Promise::Exclusion)),
        (Attempt { shared: true, ..attempt(2, 6, 3, 6) }, Some(Promise::Exclusion)),
        (attempt(3, 5, 5, 6), Some(Promise::Fencing)),
        (attempt(0, 6, 5, 6), Some(Promise::Fairness)),
        (Attempt { lost: true, ..attempt(3, 6, 5, 6) }, Some(Promise::Stability)),
        (Attempt { lost: true, calm: false, ..attempt(3, 6, 5, 6) }, None),
        (Attempt { came_back: true, ..attempt(3, 6, 5, 6) }, Some(Promise::Ownership)),
        (Attempt { foreign: true, ..attempt(3, 0, 5, 6) }, None),
        (Attempt { foreign: true, ..attempt(2, 0, 3, 6) }, Some(Promise::Exclusion)),
        (Attempt { behind_faults: true, ..attempt(3, 6, 9, 10) }, None),
        (attempt(3, 6, 9, 10), Some(Promise::Progress)),
        (Attempt { must_succeed: true, ..Attempt::default() }, Some(Promise::Progress)),
    ] {
        let verdict = check(&[first.clone(), second], Duration::from_secs(3));
        assert_eq!(verdict.err().map(|violation| violation.promise), broken);
    }
}

#[test]
fn a_slot_with_two_holders_or_a_falling_token_is_noticed() {
    let in_slot = |slot, attempt| Attempt { permits: 3, slot: Some(slot), calm: false, ..attempt };
    for (second, broken) in [
        (in_slot(1, attempt(1, 4, 3, 6)), None),
        (in_slot(0, attempt(1, 6, 5, 6)), None),
        (in_slot(0, attempt(1, 6, 3, 6)), Some(Promise::Exclusion)),
        (in_slot(3, attempt(1, 6, 5, 6)), Some(Promise::Exclusion)),
        (in_slot(0, attempt(1, 4, 5, 6)), Some(Promise::Fencing)),
    ] {
        let verdict = check(&[in_slot(0, attempt(1, 5, 2, 4)), second], Duration::MAX);
        assert_eq!(verdict.err().map(|violation| violation.promise), broken);
    }
}

#[test]
fn a_waiter_that_is_passed_over_is_noticed() {
    let at = |seconds| Some(Duration::from_secs(seconds));
    // The second asks while the first holds. A fault is no excuse for what it does to others.
    let holders = [attempt(0, 5, 1, 6), Attempt { calm: false, ..attempt(3, 6, 7, 8) }];
    let gives_up = |time| Attempt { gave_up: at(time), work: None, ..attempt(2, 0, 0, 0) };
    let urgent = |time| Attempt { priority: 1, must_lead_by: at(time), ..attempt(4, 7, 9, 10) };
    let joins = |queued| Attempt { queued, must_join_by: at(5), ..attempt(4, 7, 9, 10) };
    for (waiter, is_passed_over) in [
        (attempt(4, 7, 9, 10), false),
        (attempt(2, 7, 9, 10), true),
        (Attempt { calm: false, ..attempt(2, 7, 9, 10) }, false),
        (Attempt { priority: -1, ..attempt(2, 7, 9, 10) }, false),
        (gives_up(6), false),
        (gives_up(9), true),
        (urgent(5), true),
        (urgent(6), false),
        (joins(at(5)), false),
        (joins(at(6)), true),
        (joins(None), true),
    ] {
        let verdict = check(&[&holders[..], std::slice::from_ref(&waiter)].concat(), Duration::MAX);
        let broken = verdict.err().map(|violation| violation.promise);
        assert_eq!(broken, is_passed_over.then_some(Promise::Fairness), "{waiter:?}");
    }
}

#[test]
fn a_semaphores_later_waiter_has_a_lower_token_only_if_a_priority_made_it_wait_its_turn() {
    for (token, start, priority, is_passed_over) in
        [(7, 3, 0, false), (5, 3, 1, true), (5, 5, 0, true), (5, 5, 1, false)]
    {
        let other = Attempt { priority, ..attempt(1, 4, 2, 3) };
        let history = [attempt(1, 6, 4, 6), attempt(2, token, start, 6), other];
        let history = history.map(|attempt| Attempt { permits: 3, ..attempt });
        let broken = check(&history, Duration::MAX).err().map(|violation| violation.promise);
        assert_eq!(broken, is_passed_over.then_some(Promise::Fairness), "{history:?}");
    }
}

#[test]
fn a_job_that_is_repeated_or_skipped_without_a_success_is_noticed() {
    use Outcome::*;
    let call = |outcome, attempt| {
        let (window, tolerance) = (Duration::from_secs(10), Duration::ZERO);
        Attempt { once: Some(Once { window, tolerance, outcome }), ..attempt }
    };
    let short = |outcome| call(outcome, attempt(1, 5, 2, 4));
    let long = |outcome| call(outcome, attempt(1, 5, 2, 20));
    let skips = |asked, at| {
        let idle = Attempt { work: None, must_succeed: true, ..attempt(asked, 0, 0, 0) };
        call(Skipped(Duration::from_secs(at)), idle)
    };
    let runs = |asked, at| call(Recorded, attempt(asked, 6, at, at + 1));
    for (first, second, is_wrong) in [
        (short(Recorded), skips(3, 5), false),
        (short(Succeeded), skips(11, 11), false),
        (long(Recorded), skips(15, 21), false),
        (short(Recorded), skips(3, 3), true),
        (short(Recorded), skips(13, 13), true),
        (short(NoSuccess), skips(3, 5), true),
        (short(NoSuccess), runs(3, 5), false),
        (short(Succeeded), runs(3, 5), false),
        (short(Recorded), runs(12, 12), false),
        (short(Recorded), runs(8, 8), true),
        (long(Recorded), runs(15, 25), true),
        (long(Recorded), Attempt { calm: false, ..runs(15, 25) }, false),
    ] {
        let history = [first, second];
        let broken = check(&history, Duration::MAX).err().map(|violation| violation.promise);
        assert_eq!(broken, is_wrong.then_some(Promise::RunOnce), "{history:#?}");
    }
}
