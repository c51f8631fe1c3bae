use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::Endpoint;
use super::local::{Listener, Stream};

/// Set for the copy of the test that plays the other process.
const ADDRESS: &str = "DLOCK_TEST_RELAY";
const TEST: &str = "the_relay_serves_only_its_own_process";

#[tokio::test]
async fn the_relay_serves_only_its_own_process() {
    if let Ok(address) = std::env::var(ADDRESS) {
        let mut stream = Stream::connect(address.replace('@', "\0")).await.unwrap();
        assert!(stream.read_u8().await.is_err());
        return;
    }
    let listener = Listener::bind("socket").await.unwrap();
    let address = match listener.endpoint() {
        Endpoint::Directory(directory) => directory.join("socket").to_str().unwrap().to_owned(),
        Endpoint::Loopback(address) => address.to_string(),
    };

    let mut other = Command::new(std::env::current_exe().unwrap());
    other
        .arg(TEST)
        .env(ADDRESS, address.replace('\0', "@"))
        .stdin(Stdio::null())
        .kill_on_drop(true);
    tokio::select! {
        _ = listener.accept() => panic!("another process was let in"),
        output = other.output() => {
            let report = String::from_utf8(output.unwrap().stdout).unwrap();
            assert!(report.contains("ok. 1 passed"), "{report}");
        }
    }

    let mut own = Stream::connect(address).await.unwrap();
    listener.accept().await.unwrap().write_u8(7).await.unwrap();
    assert_eq!(own.read_u8().await.unwrap(), 7);
}
