//! Conditional writes, which the other cases test only when they happen to race.

use super::fixture::*;
use super::raw::{RawKey, value};
use crate::store::{Action, Outcome, Read};

pub async fn each_write_gives_a_new_version_and_a_write_to_an_old_one_misses(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("lock"));
    hold(&backend, &key, &request("holder", LONG)).await;
    let raw = RawKey::open(&fixture, &key);
    let (first, same) = (raw.only_entry().await.id, value(&raw.read().await));
    let write = async |action| match raw.run(action).await {
        Outcome::Written(id, _) => id,
        other => panic!("it was not written: {other:?}"),
    };

    let updated = write(Action::Update(first.clone(), same.clone())).await;
    assert_eq!(updated.position, first.position);
    assert_ne!(updated.version, first.version);
    for late in [
        Action::Update(first.clone(), same.clone()),
        Action::MoveBack(first.clone(), same.clone()),
        Action::Remove(first),
    ] {
        assert_eq!(raw.run(late).await, Outcome::Missed);
    }

    let moved = write(Action::MoveBack(updated.clone(), same.clone())).await;
    assert!(moved.position > updated.position);
    assert_eq!(raw.run(Action::Remove(updated)).await, Outcome::Missed);
    assert_eq!(raw.run(Action::Remove(moved.clone())).await, Outcome::Removed);
    assert_eq!(raw.run(Action::Update(moved, same)).await, Outcome::Missed);
    assert_eq!(raw.run(Action::Read(Read::ALL)).await, Outcome::Read(Vec::new()));
}
