//! The checker must be able to fail.

use std::time::Duration;

use crate::history::{Attempt, Promise, Work, check};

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
        (Attempt { lost: true, ..attempt(3, 6, 5, 6) }, Some(Promise::Ownership)),
        (attempt(3, 6, 9, 10), Some(Promise::Progress)),
        (Attempt { must_succeed: true, ..Attempt::default() }, Some(Promise::Progress)),
    ] {
        let verdict = check(&[first.clone(), second], Duration::from_secs(3));
        assert_eq!(verdict.err().map(|violation| violation.promise), broken);
    }
}
