//! Building the clients' drivers, and talking to them. README.md has the protocol.
#![allow(dead_code, reason = "the fault run uses only a part of this module")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::OnceLock;
use std::{fs, io};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::pipe;

use crate::support::{Process, env};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Python,
    Java,
    Go,
}

impl Language {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The driver on this checkout's client. It is built once for each run of a test binary.
    pub fn driver(self) -> PathBuf {
        static BUILT: [OnceLock<PathBuf>; 3] = [const { OnceLock::new() }; 3];
        let build = || {
            let drivers = Path::new(env!("CARGO_TARGET_TMPDIR")).join("drivers");
            self.prepare(&drivers.join(env!("CARGO_CRATE_NAME")), None)
        };
        BUILT[self as usize].get_or_init(build).clone()
    }

    /// Builds the driver below `parent`, from the packages in `dist` or else from the checkout.
    pub fn prepare(self, parent: &Path, dist: Option<&Path>) -> PathBuf {
        let directory = parent.join(self.name());
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).expect("create the driver's directory");
        let script = env::repository_path(format!("tests/clients/drivers/{}/prepare", self.name()));
        let output = Command::new(script).arg(&directory).args(dist).output().expect("run prepare");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        directory.join("driver")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Ok,
    Yes,
    No,
    Held(u64),
    Numbers(Vec<u64>),
    Error { kind: String, message: String },
}

impl Answer {
    fn parse(line: &str) -> Option<Self> {
        Some(match line.splitn(3, '\t').collect::<Vec<_>>()[..] {
            ["ok"] => Self::Ok,
            ["yes"] => Self::Yes,
            ["no"] => Self::No,
            ["held", token] => Self::Held(token.parse().ok()?),
            ["numbers", list] => {
                Self::Numbers(list.split(' ').map(|text| text.parse().ok()).collect::<Option<_>>()?)
            }
            ["error", kind, message] => Self::Error { kind: kind.into(), message: message.into() },
            _ => return None,
        })
    }

    pub fn error_kind(&self) -> Option<&str> {
        match self {
            Self::Error { kind, .. } => Some(kind),
            _ => None,
        }
    }

    #[track_caller]
    pub fn token(self) -> u64 {
        match self {
            Self::Held(token) => token,
            other => panic!("expected a grant, and got {other:?}"),
        }
    }

    /// Checks that this is an error of the kind, and gives its message.
    #[track_caller]
    pub fn expect_error(self, expected: &str) -> String {
        match self {
            Self::Error { kind, message } if kind == expected => message,
            other => panic!("expected the error {expected}, and got {other:?}"),
        }
    }
}

pub struct Driver {
    pub process: Rc<Process>,
    commands: pipe::Sender,
    answers: Lines<BufReader<pipe::Receiver>>,
}

impl Driver {
    pub fn spawn(name: &str, command: Command) -> Self {
        let [(input, commands), (answers, output)] = [(); 2].map(|()| io::pipe().expect("a pipe"));
        let answers = pipe::Receiver::from_owned_fd(answers.into()).expect("a pipe");
        Self {
            process: Rc::new(Process::spawn_with(name, command, input.into(), Some(output.into()))),
            commands: pipe::Sender::from_owned_fd(commands.into()).expect("a pipe"),
            answers: BufReader::new(answers).lines(),
        }
    }

    /// If the driver has ended, that shows in the answer.
    pub async fn send(&mut self, fields: &[&str]) {
        let _ = self.commands.write_all(format!("{}\n", fields.join("\t")).as_bytes()).await;
    }

    /// `None` once the driver has ended. It is safe to cancel.
    pub async fn next_answer(&mut self) -> Option<Answer> {
        let line = self.answers.next_line().await.expect("read the driver's answer")?;
        Some(Answer::parse(&line).unwrap_or_else(|| panic!("the driver answered {line:?}")))
    }
}
