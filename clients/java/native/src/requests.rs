//! Reading the words in which `dev.dlock.LockRequest` describes its locks.

use std::time::Duration;

use dlock::{Client, Lock};

/// Each of `locks` is a lock's name, and then the name and value of each of its settings.
pub fn describe(client: &Client, locks: &[Vec<String>]) -> Lock {
    let locks = locks.iter().map(|words| {
        let (settings, _) = words[1..].as_chunks::<2>();
        settings.iter().fold(client.lock(&words[0]), |lock, [name, value]| set(lock, name, value))
    });
    locks.reduce(Lock::and).expect("Java names a lock")
}

fn set(lock: Lock, name: &str, value: &str) -> Lock {
    let nanos = || Duration::from_nanos(value.parse().expect("Java gives a number"));
    match name {
        "tag" => lock.tag(value),
        "holder" => lock.holder(value),
        "shared" => lock.shared(),
        // The library refuses a negative number as it refuses 0.
        "permits" => lock.permits(value.parse().unwrap_or(0)),
        "priority" => lock.priority(value.parse().expect("Java gives a number")),
        "lease" => lock.lease(nanos()),
        "preemptAfter" => lock.preempt_after(nanos()),
        _ => panic!("Java gave the unknown setting {name}"),
    }
}
