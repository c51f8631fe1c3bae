//! The commands that the scenarios give to a driver.

use std::time::Duration;

use tokio::time::timeout;

use crate::driver::{Answer, Driver, Language};
use crate::site::{Access, Lock, PATIENCE, Site};

pub const TRY: &str = "timeout=0";

/// A driver that is connected, with a holder's name and paths of its own.
pub struct User {
    name: &'static str,
    pub driver: Driver,
    pub access: Access,
}

impl User {
    pub async fn start(name: &'static str, language: Language, site: &Site) -> Self {
        let access = site.access().await;
        let (driver, url) =
            (Driver::spawn(name, access.command(&language.driver())), access.url.clone());
        let mut user = Self { name, driver, access };
        let connect: Vec<_> = ["connect"].into_iter().chain(url.as_deref()).collect();
        assert_eq!(user.ask(&connect).await, Answer::Ok);
        user
    }

    pub async fn answer(&mut self) -> Answer {
        let answer = timeout(PATIENCE, self.driver.next_answer()).await;
        answer.expect("the driver did not answer").expect("the driver ended")
    }

    pub async fn ask(&mut self, fields: &[&str]) -> Answer {
        self.driver.send(fields).await;
        self.answer().await
    }

    pub async fn stays_silent_for(&mut self, duration: Duration) {
        let answer = timeout(duration, self.driver.next_answer()).await;
        assert!(answer.is_err(), "{} should still wait, but answered {answer:?}", self.name);
    }

    /// Names each lock with its options, in this order.
    pub async fn begin_to_acquire_all(&mut self, locks: &[(&Lock, &[&str])]) {
        let mut fields = vec!["acquire".to_owned()];
        for (index, (lock, options)) in locks.iter().enumerate() {
            let prefix = if index == 0 { "" } else { "and=" };
            fields.extend([format!("{prefix}{}", lock.name), format!("holder={}", self.name)]);
            fields.extend(options.iter().map(|option| (*option).to_owned()));
            fields.extend(lock.options.iter().cloned());
        }
        self.driver.send(&fields.iter().map(String::as_str).collect::<Vec<_>>()).await;
    }

    pub async fn acquire_all(&mut self, locks: &[(&Lock, &[&str])]) -> Answer {
        self.begin_to_acquire_all(locks).await;
        self.answer().await
    }

    pub async fn begin_to_acquire(&mut self, lock: &Lock, options: &[&str]) {
        self.begin_to_acquire_all(&[(lock, options)]).await;
    }

    /// The answer to `slot`, `tokens` or `next-shard`.
    pub async fn numbers(&mut self, command: &str) -> Vec<u64> {
        match self.ask(&[command]).await {
            Answer::Numbers(numbers) => numbers,
            other => panic!("expected numbers, and got {other:?}"),
        }
    }

    pub async fn acquire(&mut self, lock: &Lock, options: &[&str]) -> Answer {
        self.begin_to_acquire(lock, options).await;
        self.answer().await
    }

    pub async fn holds(&mut self) -> bool {
        let answer = self.ask(&["check"]).await;
        assert!(matches!(answer, Answer::Yes | Answer::No), "{answer:?}");
        answer == Answer::Yes
    }

    pub async fn release(&mut self) {
        assert_eq!(self.ask(&["release"]).await, Answer::Ok);
    }

    pub async fn release_lost(&mut self) {
        let answer = self.ask(&["release"]).await;
        assert!(matches!(answer.error_kind(), None | Some("lost" | "revoked")), "{answer:?}");
    }
}
