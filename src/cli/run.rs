//! `dlock run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::claim::ClaimArgs;
use super::exit;
use super::runtime::block_on;
use crate::agent::probes::{self, Prober, Probes};
use crate::agent::run::{RunOptions, run};
use crate::agent::tree::Tree;
use crate::api::duration;
use crate::client::variable;
use crate::lock::{ClaimMode, Error};

const AFTER_HELP: &str = "\
The command gets DLOCK_FENCING_TOKEN, DLOCK_FENCING_TOKENS, DLOCK_SLOT, DLOCK_LOCK and \
DLOCK_HOLDER. All that it starts is dead before the lock moves on.

Exit status: the command's; 75 not acquired in time; 76 lock lost; 69 backend or operator unusable; \
2 bad usage.

Example: dlock run --backend postgres://db/app nightly -- ./report.sh";

/// Programs that take another program as their first argument.
const INTERPRETERS: &[&str] = &[
    "sh", "ash", "bash", "dash", "ksh", "zsh", "env", "sudo", "python", "python3", "perl", "node",
];

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, args_override_self = true)]
pub struct Args {
    /// Fail rather than wait
    #[arg(short, long, visible_alias = "nb", alias = "nonblocking")]
    nonblock: bool,
    /// Fail after waiting this long [default: wait without limit]
    #[arg(short, long, alias = "timeout", value_name = "DURATION", value_parser = duration::parse)]
    wait: Option<Duration>,
    /// Also take this lock; the command runs with all of the locks or with none
    #[arg(long, value_name = "LOCK")]
    and: Vec<String>,
    /// Hold beside other shared holders
    #[arg(short, long)]
    shared: bool,
    /// Hold alone, which is the default
    #[arg(short = 'x', long, overrides_with = "shared")]
    exclusive: bool,
    /// The exit status when the lock is not acquired in time
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = exit::NOT_ACQUIRED)]
    conflict_exit_code: u8,
    /// Run once: skip if another run succeeds meanwhile, or did so with a grant less than this long ago
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, conflicts_with = "shared")]
    at_least: Option<Duration>,
    /// How long what the command leaves running gets to finish before SIGTERM, and again before SIGKILL
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, default_value = "10s")]
    linger: Duration,
    /// Run the command in its own PID namespace, where the kernel kills it with the watchdog
    #[arg(long)]
    pid_namespace: bool,
    /// Print only errors
    #[arg(short, long)]
    quiet: bool,
    /// The container's original probes, from the webhook
    #[arg(long, hide = true, value_name = "JSON", value_parser = parse_probes, requires = "probe_socket")]
    probes: Option<Box<Probes>>,
    /// Where `dlock probe` asks for their results
    #[arg(long, hide = true, value_name = "FILE", requires = "probes")]
    probe_socket: Option<PathBuf>,
    /// Where the kubelet asks for them over HTTP
    #[arg(long, hide = true, value_name = "PORT", requires = "probes")]
    probe_port: Option<u16>,
    #[command(flatten)]
    claim: ClaimArgs,
    /// Run this text with $SHELL -c, in place of a program and its arguments
    #[arg(short = 'c', long = "command", value_name = "TEXT", conflicts_with = "command", help_heading = None)]
    script: Option<OsString>,
    /// The program and its arguments
    #[arg(required_unless_present = "script", trailing_var_arg = true, help_heading = None, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn parse_probes(json: &str) -> serde_json::Result<Box<Probes>> {
    serde_json::from_str(json)
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.check_lock_is_named()?;
        self.check_not_kubectl_style()?;
        self.check_flags()?;
        let wait = self.wait();
        let words = self.script.map_or(self.command, |script| {
            vec![variable("SHELL").unwrap_or_else(|| "/bin/sh".into()).into(), "-c".into(), script]
        });
        // SAFETY: no thread has been started.
        let tree = unsafe { Tree::prepare(words, self.pid_namespace, self.linger) }?;
        let result = block_on(async {
            let pod_ip = variable("DLOCK_POD_IP").unwrap_or_else(|| "127.0.0.1".into());
            let prober = self.probes.map(|probes| Prober::new(*probes, pod_ip));
            if let Some((prober, socket)) = prober.clone().zip(self.probe_socket) {
                probes::socket::serve(prober, &socket)?;
            }
            if let Some((prober, port)) = prober.clone().zip(self.probe_port) {
                probes::http::serve(prober, port).await?;
            }
            let mode = if self.shared { ClaimMode::Shared } else { ClaimMode::Exclusive };
            let target = self.claim.target(mode, &self.and).await?;
            run(
                tree,
                target,
                RunOptions {
                    wait,
                    at_least: self.at_least,
                    quiet: self.quiet,
                    lost_status: exit::LOST,
                    prober,
                },
            )
            .await
        });
        match result {
            Err(error) if matches!(error.downcast_ref(), Some(Error::NotAcquired(_))) => {
                // With `-E 0` the caller has said that a busy lock is no failure.
                if !self.quiet || self.conflict_exit_code != 0 {
                    exit::report(&error);
                }
                Ok(self.conflict_exit_code.into())
            }
            result => result.map(ExitCode::from),
        }
    }

    fn wait(&self) -> Option<Duration> {
        if self.nonblock { Some(Duration::ZERO) } else { self.wait }
    }

    /// Refuses flags that cannot go together. The webhook calls this too.
    pub fn check_flags(&self) -> Result<(), Error> {
        let locks = self.claim.names(&self.and)?.len();
        let fault = match self.at_least {
            Some(_) if self.claim.permits.is_some_and(|permits| permits > 1) => {
                "--at-least runs the job once, so it cannot go with --permits above 1"
            }
            Some(_) if locks > 1 => {
                "--at-least records a success on one lock, so it cannot go with --and or a second --tag"
            }
            _ if self.wait().is_some_and(|wait| self.claim.gives_up_while_preempting(wait)) => {
                "--preempt-after cannot go with -n, and needs a --wait that is a lease longer, \
                 so that the holder has time to stop"
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(fault.into()))
    }

    /// Catches a forgotten lock name: `-- bash job.sh` and `bash job.sh` would take the lock
    /// `bash`, and run the program `job.sh`.
    fn check_lock_is_named(&self) -> Result<(), Error> {
        let mut before_command = std::env::args_os().rev().skip(self.command.len());
        let (last, earlier) = (before_command.next().unwrap_or_default(), before_command.next());
        // A name that starts with a hyphen has to follow the separator.
        let follows_separator =
            earlier.is_some_and(|word| word == "--") && !last.as_encoded_bytes().starts_with(b"-");
        let program = self.claim.lock.rsplit('/').next().unwrap_or_default();
        if follows_separator || last != "--" && INTERPRETERS.contains(&program) {
            let fault = "the lock's name must come before --, as in: dlock run LOCK -- COMMAND";
            return Err(Error::Invalid(fault.into()));
        }
        Ok(())
    }

    /// Catches `-n` used as in kubectl. Here it means `--nonblock`, so
    /// `-n NAMESPACE LOCK -- COMMAND` would take the lock NAMESPACE, and run the program LOCK.
    fn check_not_kubectl_style(&self) -> Result<(), Error> {
        let is_separator = |word: &OsString| word == "--";
        let before_command = std::env::args_os().rev().nth(self.command.len());
        let is_separated = before_command.as_ref().is_some_and(is_separator);
        if self.nonblock && !is_separated && self.command.get(1).is_some_and(is_separator) {
            let fault = "two names come before --: the namespace is -N, and -n is --nonblock";
            return Err(Error::Invalid(fault.into()));
        }
        Ok(())
    }
}
