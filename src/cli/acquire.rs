//! `dlock acquire`.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Notify;

use super::named::{NamedArgs, NamedHolder, holds};
use super::output::print;
use super::runtime::{block_on, in_time};
use crate::api::duration;
use crate::client::{DEFAULT_LEASE, Lock, Progress};
use crate::lock::{ClaimMode, ClaimStatus, Error, MIN_LEASE, Request, Result, Token};
use crate::progress::ProgressReporter;
use crate::store::Wait;

const AFTER_HELP: &str = "\
It prints the fencing token. Repeating it under the same name prints the same token, and starts the \
duration again.

Exit status: 0 held; 75 not acquired in time; 76 revoked; 69 backend unusable; 2 bad usage.

Example: dlock acquire --backend postgres://db/app deploy --holder \"$CI_PIPELINE_ID\" --for 30m";

const LONGEST_HOLD: Duration = Duration::from_secs(366 * 86_400);
/// How long leaving the queue may delay an exit.
const LEAVING_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    named: NamedArgs,
    /// How long the lock stays held unless it is released, from 1s to 366d
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_hold)]
    hold_for: Duration,
    /// Fail rather than wait
    #[arg(short, long)]
    nonblock: bool,
    /// Fail after waiting this long [default: wait without limit]
    #[arg(short, long, value_name = "DURATION", value_parser = duration::parse)]
    wait: Option<Duration>,
    /// Hold beside other shared holders
    #[arg(short, long)]
    shared: bool,
    /// How many may hold at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    permits: u32,
    /// Go ahead of waiters with a lower priority
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Print only errors and the token
    #[arg(short, long)]
    quiet: bool,
}

fn parse_hold(text: &str) -> Result<Duration, String> {
    let duration = duration::parse(text)?;
    let is_allowed = (MIN_LEASE..=LONGEST_HOLD).contains(&duration);
    is_allowed.then_some(duration).ok_or_else(|| "it must be from 1s to 366d".into())
}

/// The hold that a call asks for.
#[derive(Clone, Copy)]
struct Terms {
    hold_for: Duration,
    mode: ClaimMode,
    permits: u32,
}

impl Terms {
    /// Refuses to pass an earlier grant off as one that keeps more others out than it does.
    fn check_met_by(self, earlier: &Request) -> Result<()> {
        let flag = if (earlier.mode, self.mode) == (ClaimMode::Shared, ClaimMode::Exclusive) {
            "--shared".to_owned()
        } else if earlier.permits > self.permits {
            format!("--permits {}", earlier.permits)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!(
            "this name already holds the lock with {flag}: give that again, or release it first"
        )))
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self { named, hold_for, nonblock, wait, shared, permits, priority, quiet } = self;
        let wait = if nonblock { Some(Duration::ZERO) } else { wait };
        let mode = if shared { ClaimMode::Shared } else { ClaimMode::Exclusive };
        let terms = Terms { hold_for, mode, permits };
        let token = block_on(async {
            let named = named.connect().await?;
            let lock = named.lock().hold_for(hold_for).permits(permits).priority(priority);
            let lock = if shared { lock.shared() } else { lock };
            let interrupted = super::interruption::listen()?;
            let result = tokio::select! {
                result = hold(&named, lock, terms, wait, quiet) => result,
                () = interrupted => Err(anyhow::anyhow!("interrupted")),
            };
            let _ = tokio::time::timeout(LEAVING_TIME, named.client.flush()).await;
            result.with_context(|| named.key.to_string())
        })?;
        print(&format!("{token}\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Waits until the name holds the lock, through a new claim or an earlier call's.
async fn hold(
    named: &NamedHolder,
    lock: Lock,
    terms: Terms,
    wait: Option<Duration>,
    quiet: bool,
) -> anyhow::Result<Token> {
    // A read comes first, because a second claim would be granted beside the first on a lock that is
    // shared or has several permits.
    let reporter = ProgressReporter::new(&named.key, quiet);
    let began = tokio::time::Instant::now();
    if let Some(token) = extend_through_outage(named, terms, wait, &reporter).await? {
        return Ok(token);
    }
    let is_behind_own_name = Arc::new(Notify::new());
    let lock = lock.on_progress({
        let (reporter, name, notify) =
            (reporter.clone(), named.holder.clone(), is_behind_own_name.clone());
        move |progress| {
            if let Progress::Waiting(queue) = progress
                && queue.holders.iter().any(|holder| holder.name == name)
            {
                notify.notify_one();
            }
            reporter.report(progress);
        }
    });
    let acquiring = async {
        match wait {
            Some(limit) => lock.acquire_within(limit.saturating_sub(began.elapsed())).await,
            None => lock.acquire().await,
        }
    };
    // A call that began earlier under the same name may be granted while this one waits.
    let granted_earlier = async {
        loop {
            is_behind_own_name.notified().await;
            if let Ok(Some(token)) = in_time(extend(named, terms)).await {
                return token;
            }
        }
    };
    let guard = tokio::select! {
        guard = acquiring => guard?,
        token = granted_earlier => return Ok(token),
    };
    // A grant needs no write, but only a written one outlasts this process.
    let token = extend_through_outage(named, terms, Some(DEFAULT_LEASE), &reporter).await?;
    let token = token.ok_or_else(|| Error::Lost("its claim expired as it was granted".into()))?;
    if token == guard.token() {
        guard.detach();
    }
    reporter.acquired(token);
    Ok(token)
}

/// Repeats [`extend`] while the backend is unreachable, for at most `limit`.
async fn extend_through_outage(
    named: &NamedHolder,
    terms: Terms,
    limit: Option<Duration>,
    reporter: &ProgressReporter,
) -> Result<Option<Token>> {
    let reporter = reporter.clone();
    let lock = named.lock().on_progress(move |progress| reporter.report(progress));
    lock.through_outage(limit, || extend(named, terms)).await
}

/// If the name holds the lock, makes its grant last for at least the time asked for, and returns
/// its token.
async fn extend(named: &NamedHolder, terms: Terms) -> Result<Option<Token>> {
    let claims = named.claims().await?;
    let held = claims.iter().find(|claim| holds(claim));
    let Some((claim, token)) = held.and_then(|claim| Some((claim, claim.token()?))) else {
        return Ok(None);
    };
    terms.check_met_by(&claim.request)?;
    let hold_for = terms.hold_for;
    let NamedHolder { backend, key, .. } = named;
    let extending = async {
        backend.renew(key, &claim.request.ticket, token, true).await?;
        if claim.request.hold_for >= Some(hold_for) {
            return Ok(true);
        }
        let longer =
            Arc::new(Request { hold_for: Some(hold_for), ..Request::clone(&claim.request) });
        let status = backend.claim(key, &longer, Wait::ThenGiveUp(Duration::ZERO)).await?;
        Ok(matches!(status, ClaimStatus::Held(grant) if grant.token == token))
    };
    match extending.await {
        Ok(is_held) => Ok(is_held.then_some(token)),
        Err(Error::Lost(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
