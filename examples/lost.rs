//! Leads for as long as it holds a lock, and campaigns again when it loses it.
//!
//! `DLOCK_BACKEND=postgres://db/app cargo run --example lost`

use std::time::Duration;

#[tokio::main]
pub async fn main() -> dlock::Result<()> {
    let client = dlock::Client::from_env().await?;
    loop {
        let guard = client.lock("leader").acquire().await?;
        println!("leading with token {}", guard.token());
        // When `lost` fires, `lead` is dropped. Tasks that it spawned would go on.
        tokio::select! {
            () = lead() => return guard.release().await,
            cause = guard.lost() => println!("stepped down: {cause}"),
        }
    }
}

async fn lead() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
