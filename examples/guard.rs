//! Takes a lock, works, and releases it.
//!
//! `DLOCK_BACKEND=postgres://db/app cargo run --example guard`

use std::time::Duration;

#[tokio::main]
pub async fn main() -> dlock::Result<()> {
    let client = dlock::Client::from_env().await?;
    let guard = client.lock("nightly").acquire_within(Duration::from_secs(60)).await?;
    tokio::select! {
        () = report(guard.token()) => guard.release().await,
        cause = guard.lost() => Err(cause),
    }
}

async fn report(token: dlock::Token) {
    println!("working with token {token}");
}
