//! The work of the Python, Java and Go clients, whose drivers take locks as the run tells them to.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use crate::cues::Cues;
use crate::driver::{Answer, Driver};
use crate::holders::Holder;
use crate::journal::{Journal, now};
use crate::locks::{CLIENTS, Claim, LEASE, MUTEX, ROTA, permits};
use crate::programs::some_ms;

const BETWEEN_WRITES: Duration = Duration::from_millis(40);

pub enum Stop {
    /// The driver's process has ended.
    Ended,
    /// No fault explains this answer.
    Unexpected(Answer),
}

/// Takes the clients' own lock, and in between the locks that everybody takes.
pub async fn work(holder: &Holder, driver: &mut Driver) -> Result<Infallible, Stop> {
    let (journal, cues) = (Journal::open(&holder.directory), Cues::new(&holder.directory));
    let mut worker = Worker { holder, driver, journal, cues };
    while worker.ask(&["connect"]).await? != Answer::Ok {
        sleep(some_ms(100..500)).await;
    }
    loop {
        worker.take(Claim::new(&holder.name, holder.way, CLIENTS)).await?;
        if !worker.cues.has_long_job(&holder.name) {
            let lock = ROTA[rand::random_range(..ROTA.len())];
            let tag =
                rand::random_bool(0.5).then(|| if lock == MUTEX { worker.cues.tag() } else { 0 });
            worker.take(Claim { tag, ..Claim::new(&holder.name, holder.way, lock) }).await?;
        }
        sleep(some_ms(0..1500)).await;
    }
}

struct Worker<'a> {
    holder: &'a Holder,
    driver: &'a mut Driver,
    journal: Journal,
    cues: Cues,
}

impl Worker<'_> {
    async fn take(&mut self, claim: Claim) -> Result<(), Stop> {
        let Answer::Held(token) = self.acquire(&claim).await? else { return Ok(()) };
        let end = now() + some_ms(20..150);
        loop {
            // Read before the check, which then shows that the lock was held at this time.
            let time = now();
            if self.ask(&["check"]).await? != Answer::Yes {
                self.journal.note_loss(&claim, token, now());
                break;
            }
            self.journal.write(&claim, token, time);
            if time >= end && !(claim.lock == CLIENTS && self.cues.has_long_job(&claim.worker)) {
                break;
            }
            sleep(BETWEEN_WRITES).await;
        }
        self.ask(&["release"]).await.map(drop)
    }

    async fn acquire(&mut self, claim: &Claim) -> Result<Answer, Stop> {
        let mut fields =
            vec!["acquire".into(), claim.lock.clone(), format!("holder={}", claim.worker)];
        fields.extend(claim.tag.map(|tag| format!("tag={tag}")));
        fields.extend(claim.shared.then(|| "shared".into()));
        // Another fault's victim may hold such a lock for long, and a driver waits for one at a time.
        fields.extend(
            (claim.lock != CLIENTS).then(|| format!("timeout={}", some_ms(0..1000).as_millis())),
        );
        if self.holder.is_direct {
            fields.push(format!("lease={}", LEASE.as_millis()));
            fields.push(format!("permits={}", permits(&claim.lock)));
        }
        self.ask(&fields.iter().map(String::as_str).collect::<Vec<_>>()).await
    }

    async fn ask(&mut self, fields: &[&str]) -> Result<Answer, Stop> {
        self.driver.send(fields).await;
        let answer = self.driver.next_answer().await.ok_or(Stop::Ended)?;
        match answer.error_kind() {
            None | Some("not-acquired" | "unreachable" | "lost") => Ok(answer),
            Some(_) => Err(Stop::Unexpected(answer)),
        }
    }
}
