//! A Python, a Java, a Go and a shell program add to one counter under one lock, while they are
//! killed and frozen. With `DLOCK_DIST`, the clients are installed from the packages there.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rand::seq::SliceRandom;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::driver::{Answer, Driver, Language};
use crate::site::{Access, Lock, PATIENCE, Site};
use crate::support::{Process, env, eventually};

const LEASE: Duration = Duration::from_secs(2);
const LANGUAGES: [Language; 3] = [Language::Python, Language::Java, Language::Go];

#[tokio::test]
async fn four_languages_lose_no_update() {
    let trial = Trial::start(true).await;
    let mut faults = Vec::new();
    for worker in &trial.workers {
        for harm in [Harm::Kill, Harm::Freeze] {
            faults.extend([Moment::AfterRead, Moment::Any].map(|moment| (worker, harm, moment)));
        }
    }
    faults.shuffle(&mut rand::rng());
    trial.suffer(&faults).await;

    let Counter { value, accepted, refused, .. } = *trial.counter.borrow();
    println!("{accepted} updates, and {refused} late writes refused, in {} faults", faults.len());
    assert_eq!(value, accepted, "updates were lost");
    // Tokens alone would keep the count right. Without exclusion, though, most writes would be late.
    assert!((LANGUAGES.len()..=faults.len()).contains(&refused), "{refused} writes were refused");
}

#[tokio::test]
async fn a_counter_that_ignores_tokens_loses_updates() {
    let trial = Trial::start(false).await;
    trial.suffer(&[(&trial.workers[0], Harm::Freeze, Moment::AfterRead)]).await;
    let Counter { value, accepted, .. } = *trial.counter.borrow();
    assert!(value < accepted, "the counter is at {value} after {accepted} updates");
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Harm {
    Kill,
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Moment {
    /// The victim holds the lock, and has read the counter.
    AfterRead,
    Any,
}

#[derive(Clone, Copy, Default)]
struct Counter {
    checks_tokens: bool,
    value: u64,
    highest_token: u64,
    accepted: u64,
    refused: usize,
}

impl Counter {
    /// A read raises the fence too. Otherwise a late write could land between a successor's read
    /// and its write.
    fn read(&mut self, token: u64) -> u64 {
        self.highest_token = self.highest_token.max(token);
        self.value
    }

    fn write(&mut self, token: u64, value: u64) -> bool {
        if self.checks_tokens && token < self.highest_token {
            self.refused += 1;
            return false;
        }
        (self.value, self.accepted) = (value, self.accepted + 1);
        true
    }
}

struct Worker {
    name: String,
    /// The driver, or `None` for the shell program.
    program: Option<PathBuf>,
    goes_through_operator: bool,
    /// Each worker has its own port, by which the counter knows who calls.
    listener: TcpListener,
    process: RefCell<Option<Rc<Process>>>,
    driver: RefCell<Option<Driver>>,
    /// Asks the counter to freeze this worker at its next read.
    freeze_at_read: Cell<bool>,
    updates: Cell<u64>,
}

impl Worker {
    fn process(&self) -> Rc<Process> {
        self.process.borrow().clone().expect("it has been started")
    }
}

struct Trial {
    workers: Vec<Worker>,
    counter: RefCell<Counter>,
    lock: Lock,
    access: Access,
    site: Site,
    _installed: TempDir,
}

impl Trial {
    async fn start(checks_tokens: bool) -> Self {
        let installed = TempDir::new().unwrap();
        let dist = std::env::var_os("DLOCK_DIST").map(env::repository_path);
        let mut workers = Vec::new();
        for language in LANGUAGES.map(Some).into_iter().chain([None]) {
            workers.push(Worker {
                name: language.map_or("shell".into(), Language::name),
                program: language.map(|language| match &dist {
                    Some(dist) => language.prepare(installed.path(), Some(dist)),
                    None => language.driver(),
                }),
                goes_through_operator: language == Some(Language::Go),
                listener: TcpListener::bind("127.0.0.1:0").await.unwrap(),
                process: RefCell::default(),
                driver: RefCell::default(),
                freeze_at_read: Cell::default(),
                updates: Cell::default(),
            });
        }
        let site = Site::through_operator().await;
        let (lock, access) = (site.lock(LEASE, 1).await, site.access().await);
        let counter = Counter { checks_tokens, ..Counter::default() }.into();
        Self { workers, counter, lock, access, site, _installed: installed }
    }

    /// Does the faults in turn. Before and after each, every program must add to the counter.
    async fn suffer(&self, faults: &[(&Worker, Harm, Moment)]) {
        let faults = async {
            join_all(self.workers.iter().map(|worker| self.launch(worker))).await;
            self.all_make_progress().await;
            for &(victim, harm, moment) in faults {
                println!("{}: {harm:?}, {moment:?}", victim.name);
                self.strike(victim, harm, moment).await;
                self.all_make_progress().await;
            }
        };
        tokio::select! {
            () = faults => {}
            _ = join_all(self.workers.iter().map(|worker| self.serve(worker))) => unreachable!(),
        }
    }

    async fn launch(&self, worker: &Worker) {
        let (port, lock) =
            (worker.listener.local_addr().unwrap().port().to_string(), &self.lock.name);
        let Some(program) = &worker.program else {
            let mut command = Command::new(env::repository_path("tests/clients/count.sh"));
            command.arg(env::dlock_binary()).args([&port, lock, &format!("{}s", LEASE.as_secs())]);
            command.envs(self.site.backend_variables());
            worker.process.replace(Some(Rc::new(Process::spawn(&worker.name, command))));
            return;
        };
        let (holder, lease) =
            (format!("holder={}", worker.name), format!("lease={}", LEASE.as_millis()));
        let (mut command, mut count) =
            (self.access.command(program), vec!["count", &port, lock, &holder]);
        if !worker.goes_through_operator {
            command.env_clear().envs(self.site.backend_variables());
            count.push(&lease);
        }
        let mut driver = Driver::spawn(&worker.name, command);
        worker.process.replace(Some(driver.process.clone()));
        driver.send(&["connect"]).await;
        assert_eq!(driver.next_answer().await, Some(Answer::Ok));
        driver.send(&count).await;
        worker.driver.replace(Some(driver));
    }

    async fn strike(&self, victim: &Worker, harm: Harm, moment: Moment) {
        match moment {
            Moment::AfterRead => {
                victim.freeze_at_read.set(true);
                eventually("the victim to read", PATIENCE, async || !victim.freeze_at_read.get())
                    .await;
            }
            Moment::Any => {
                sleep(Duration::from_millis(rand::random_range(0..200))).await;
                victim.process().freeze_tree();
            }
        }
        if harm == Harm::Kill {
            victim.process().kill_tree();
            return self.launch(victim).await;
        }
        if moment == Moment::AfterRead {
            let before = self.counter.borrow().accepted;
            let has_moved_on = async || self.counter.borrow().accepted > before;
            eventually("a successor to write", PATIENCE, has_moved_on).await;
        } else {
            sleep(LEASE.mul_f64(rand::random_range(0.1..1.2))).await;
        }
        victim.process().thaw_tree();
    }

    /// Each must make two updates, since a thawed program's first may be its late write.
    async fn all_make_progress(&self) {
        let before: Vec<_> = self.workers.iter().map(|worker| worker.updates.get()).collect();
        for (worker, before) in self.workers.iter().zip(before) {
            let what = format!("{} to add to the counter", worker.name);
            eventually(&what, PATIENCE, async || worker.updates.get() >= before + 2).await;
        }
    }

    async fn serve(&self, worker: &Worker) {
        let mut calls = FuturesUnordered::new();
        loop {
            tokio::select! {
                call = worker.listener.accept() => calls.push(self.answer(worker, call.unwrap().0)),
                Some(()) = calls.next() => {}
            }
        }
    }

    async fn answer(&self, worker: &Worker, mut stream: TcpStream) {
        let (requests, mut answers) = stream.split();
        let mut requests = BufReader::new(requests).lines();
        while let Ok(Some(request)) = requests.next_line().await {
            let number = |text: &str| text.parse().expect("a number");
            let answer = match request.split(' ').collect::<Vec<_>>()[..] {
                ["read", token] => {
                    if worker.freeze_at_read.take() {
                        worker.process().freeze_tree();
                    }
                    self.counter.borrow_mut().read(number(token))
                }
                ["write", token, value] => {
                    let accepted =
                        self.counter.borrow_mut().write(number(token), number(value)).into();
                    worker.updates.set(worker.updates.get() + accepted);
                    accepted
                }
                _ => panic!("{} sent {request:?}", worker.name),
            };
            // The worker may have been killed.
            let _ = answers.write_all(format!("{answer}\n").as_bytes()).await;
        }
    }
}
