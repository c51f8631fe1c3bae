//! Programs in different languages that take the same locks together, in opposite orders.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::driver::{Answer, Language};
use crate::site::{Lock, PATIENCE, Site};
use crate::support::unique;
use crate::user::{TRY, User};

const ROUNDS: usize = 20;

/// A lock and the options that pick its tag.
type Account<'a> = (&'a Lock, &'a [&'a str]);

#[tokio::test]
async fn every_language_takes_locks_in_one_order() {
    let site = Site::through_operator().await;
    let mut users = Vec::new();
    for (name, language) in
        [("ann", Language::Go), ("bob", Language::Python), ("cy", Language::Java)]
    {
        users.push(User::start(name, language, &site).await);
    }
    let mut blocker = User::start("blocker", Language::Go, &site).await;
    let mut prober = User::start("prober", Language::Go, &site).await;
    // The names sort against the keys, so a client that went by names would be found out.
    let lock = async |name, key| site.apply_lock(unique(name), json!({"key": key})).await;
    let (low, high, alias) = (lock("z", "1").await, lock("a", "2").await, lock("m", "1").await);
    let ordered_pairs: [[Account; 2]; 3] = [
        [(&low, &["tag=b"]), (&high, &["tag=a"])],
        [(&low, &["tag=10"]), (&alias, &["tag=9"])],
        [(&low, &[]), (&low, &["tag=a"])],
    ];
    for user in &mut users {
        for [first, last] in ordered_pairs {
            blocker.acquire(last.0, last.1).await.token();
            user.begin_to_acquire_all(&[last, first]).await;
            wait_until_taken(first, &mut prober).await;
            blocker.release().await;
            user.answer().await.token();
            user.release().await;
        }
        let message = user.acquire_all(&[(&low, &[]), (&alias, &[])]).await.expect_error("invalid");
        assert!(message.contains("the same lock"), "{message}");
    }
    transfers_neither_deadlock_nor_overlap([(&low, &[]), (&high, &[])], &mut users).await;
    let tags: [Account; 2] = [(&low, &["tag=10"]), (&low, &["tag=9"])];
    transfers_neither_deadlock_nor_overlap(tags, &mut users).await;
}

async fn wait_until_taken((lock, options): Account<'_>, prober: &mut User) {
    let began = Instant::now();
    loop {
        match prober.acquire(lock, &[options, &[TRY]].concat()).await {
            Answer::Held(_) => prober.release().await,
            answer => return drop(answer.expect_error("not-acquired")),
        }
        assert!(began.elapsed() < PATIENCE, "{} {options:?} was not taken first", lock.name);
        sleep(Duration::from_millis(20)).await;
    }
}

/// Each user reverses its order in every round. A deadlock shows as a driver that does not answer.
async fn transfers_neither_deadlock_nor_overlap(accounts: [Account<'_>; 2], users: &mut [User]) {
    let last_tokens = &RefCell::new([0; 2]);
    let transfer = async |(index, user): (usize, &mut User)| {
        for round in index..index + ROUNDS {
            let (from, to) = (round % 2, 1 - round % 2);
            user.acquire_all(&[accounts[from], accounts[to]]).await.token();
            let named = user.numbers("tokens").await;
            let tokens = [named[from], named[to]];
            let before = last_tokens.replace(tokens);
            assert!(before[0] < tokens[0] && before[1] < tokens[1], "{before:?}, then {tokens:?}");
            sleep(Duration::from_millis(5)).await;
            assert_eq!(*last_tokens.borrow(), tokens, "another transfer ran meanwhile");
            user.release().await;
        }
    };
    join_all(users.iter_mut().enumerate().map(transfer)).await;
}
