//! Locks one order through the operator, and skips it if another worker has it.
//!
//! It needs `DLOCK_SERVER`, `DLOCK_TOKEN_FILE`, `DLOCK_CA_FILE` and a `DistributedLock` named `orders`.

use std::env;

use dlock::client::RemoteConfig;
use dlock::{Client, Error};

#[tokio::main]
pub async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::remote(RemoteConfig {
        server: env::var("DLOCK_SERVER")?,
        token_file: env::var("DLOCK_TOKEN_FILE")?.into(),
        ca_file: Some(env::var("DLOCK_CA_FILE")?.into()),
    })?;
    match client.lock("orders").tag("order-42").try_acquire().await {
        Ok(guard) => {
            println!("shipping order 42 with token {}", guard.token());
            guard.release().await?;
        }
        Err(Error::NotAcquired(queue)) => println!("skipping order 42: {queue}"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
