//! The bounds of histories and of the log, at sizes and times that real replicas would be slow to
//! reach.

use std::time::Duration;

use dlock::history::{
    Backlog, End, GapCause, GrantEvent, GrantLog, History, HistoryId, LeftOut, MOST_BYTES,
    MOST_ROWS, Moment, Row, Unwritten, cause,
};
use dlock::lock::{Instant, Key, WallTime};

fn id(namespace: &str, key: &str) -> HistoryId {
    let key = Key::new(Some(namespace), key, None).unwrap();
    HistoryId { namespace: namespace.into(), backend: "db".into(), key }
}

fn open(token: u64) -> Row {
    Row::new(token, "holder", Moment::At(WallTime(token)))
}

fn ended(token: u64) -> Row {
    Row { end: Some(End::new(Moment::At(WallTime(token)), cause::RELEASED, None)), ..open(token) }
}

fn second(seconds: u64) -> Instant {
    Instant(Duration::from_secs(seconds))
}

fn apply(unwritten: &Unwritten, history: &mut History) {
    unwritten.apply((history, None), ("replica", false), WallTime::default());
}

fn is_listed_or_dropped(history: &History, token: u64) -> bool {
    let mut dropped = history.gaps.iter().filter(|gap| gap.cause == GapCause::Dropped);
    history.rows.iter().any(|row| row.token == token)
        || dropped.any(|gap| gap.since <= WallTime(token) && gap.reaches(WallTime(token)))
}

#[test]
fn a_noisy_namespace_hides_neither_the_lines_of_another_nor_its_own_losses() {
    let log = GrantLog::default();
    log.set_limit(2);
    let write =
        |event, namespace| log.write(event, ("job", &id(namespace, "job")), &open(1), second(0));
    let written = [(); 5].map(|()| write(GrantEvent::Granted, "noisy"));
    assert_eq!(written, [true, true, false, false, false]);
    assert!(write(GrantEvent::Granted, "quiet") && write(GrantEvent::Lost, "noisy"));
    assert!(log.end_windows(second(9)).is_empty());
    let left_out = LeftOut { granted: 3, ..LeftOut::default() };
    assert_eq!(log.end_windows(second(10)), [("noisy".into(), left_out)]);
    assert!(write(GrantEvent::Granted, "noisy"));
}

#[test]
fn a_full_backlog_leaves_gaps_and_delays_no_other_namespace() {
    const KEYS: usize = 1000;
    const GRANTS: u64 = 30;
    let backlog = Backlog::default();
    for key in 0..KEYS {
        let id = id("busy", &key.to_string());
        (1..=GRANTS).for_each(|token| backlog.add_answered(&id, ended(token)));
    }
    assert!(backlog.rows() <= 10_000 + 2 * KEYS, "{}", backlog.rows());
    (1..=GRANTS).for_each(|token| backlog.add_answered(&id("quiet", "job"), ended(token)));

    let taken: Vec<_> = std::iter::from_fn(|| backlog.take(second(0))).collect();
    assert_eq!((taken.len(), taken[1].0.namespace.as_str()), (KEYS + 1, "quiet"));
    for (id, unwritten) in taken {
        let mut history = History::default();
        apply(&unwritten, &mut history);
        assert!((1..=GRANTS).all(|token| is_listed_or_dropped(&history, token)), "{history:?}");
        assert!(id.namespace == "busy" || history.rows.len() as u64 == GRANTS);
    }
}

#[test]
fn a_failed_write_is_made_again_and_then_the_backlog_is_idle() {
    let (backlog, id, mut history) = (Backlog::default(), id("a", "job"), History::default());
    backlog.add_answered(&id, open(1));
    let (_, unwritten) = backlog.take(second(0)).unwrap();
    backlog.add_answered(&id, ended(2));
    backlog.failed(id.clone(), unwritten, second(0));
    assert!(backlog.take(second(4)).is_none());
    for (time, gaps) in [(5, 1), (7, 0)] {
        apply(&backlog.take(second(time)).unwrap().1, &mut history);
        backlog.written(id.clone(), second(time));
        assert_eq!((&history.rows[..], history.gaps.len()), (&[open(1), ended(2)][..], gaps));
    }
    assert!(backlog.take(second(3600)).is_none());
}

#[test]
fn a_grant_whose_end_was_dropped_does_not_seem_to_last() {
    let (backlog, last) = (Backlog::default(), MOST_ROWS as u64 + 5);
    let mut history = History { rows: vec![open(1)], gaps: Vec::new() };
    (1..=last).for_each(|token| backlog.add_answered(&id("a", "job"), ended(token)));
    apply(&backlog.take(second(0)).unwrap().1, &mut history);
    assert!(history.rows.iter().all(|row| row.end.is_some()));
    assert!((1..=last).all(|token| is_listed_or_dropped(&history, token)));
}

#[test]
fn long_names_and_reasons_fit_and_the_holder_is_dropped_last() {
    let (text, mut history) = ("\x01".repeat(253), History::default());
    history.add(open(1));
    for token in 2..100 {
        let end = End::new(Moment::At(WallTime(token)), cause::REVOKED, Some(&"é".repeat(9999)));
        history.add(Row { holder: text.as_str().into(), end: Some(end), ..open(token) });
    }
    history.fit();
    assert!(serde_json::to_vec(&history.rows).unwrap().len() <= MOST_BYTES + 1);
    assert_eq!((&history.rows[0], history.rows.last().unwrap().token), (&open(1), 99));
    assert!((1..100).all(|token| is_listed_or_dropped(&history, token)));
}
