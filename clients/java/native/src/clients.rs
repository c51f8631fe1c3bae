//! The open clients, and their waits for locks. Each has the number of the call that began it.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::{Client, ClientBuilder, Lock};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::failure::Failure;
use crate::{calls, guards};

/// How long an interrupt or a `close` waits for abandoned claims to leave their queues. If the
/// backend is slower than this, their release goes on in the background.
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

struct OpenClient {
    client: Client,
    /// Each of the client's waits has a receiver, and ends when something is sent.
    closing: watch::Sender<()>,
}

static CLIENTS: Mutex<BTreeMap<i64, OpenClient>> = Mutex::new(BTreeMap::new());
/// A wait is interrupted by dropping its sender.
static WAITS: Mutex<BTreeMap<i64, oneshot::Sender<()>>> = Mutex::new(BTreeMap::new());

/// In `settings`, each name is followed by its values.
pub fn builder(url: &str, settings: &[String]) -> dlock::Result<ClientBuilder> {
    let mut builder = Client::builder(url);
    let mut words = settings.iter().map(String::as_str);
    while let Some(name) = words.next() {
        let mut value = || words.next().expect("Java gives each setting its values");
        builder = match name {
            "namespace" => builder.namespace(value()),
            "holder" => builder.holder(value()),
            "user" => builder.user(value()),
            "password" => builder.password(value()),
            "passwordFile" => builder.password_file(value()),
            "caCertificate" => builder.ca_certificate(value()),
            "clientCertificate" => builder.client_certificate(value(), value()),
            "compatibility" => builder.compatibility(value().parse()?),
            "table" => builder.table(value()),
            "maxLease" => {
                let nanos = value().parse().expect("Java gives a number");
                builder.max_lease(Duration::from_nanos(nanos))
            }
            "kubeconfig" => builder.kubeconfig(value()),
            "context" => builder.context(value()),
            _ => panic!("Java gave the unknown setting {name}"),
        };
    }
    Ok(builder)
}

pub fn open(call: i64, connecting: impl Future<Output = dlock::Result<Client>> + Send + 'static) {
    calls::start(call, async move {
        let open = OpenClient { client: connecting.await?, closing: watch::Sender::new(()) };
        CLIENTS.lock().insert(call, open);
        Ok(0)
    });
}

/// Ends the client's waits. Its guards keep their locks, since their work may still be running.
pub fn close(call: i64, client: i64) {
    let open = CLIENTS.lock().remove(&client);
    calls::start(call, async move {
        if let Some(OpenClient { client, closing }) = open {
            closing.send_replace(());
            closing.closed().await;
            flush(&client).await;
        }
        Ok(0)
    });
}

pub fn acquire(
    call: i64,
    client: i64,
    describe: impl FnOnce(&Client) -> Lock,
    timeout: Option<Duration>,
) {
    let waiting = wait(call, client, |client| {
        let lock = describe(client);
        async move {
            match timeout {
                Some(timeout) => lock.acquire_within(timeout).await,
                None => lock.acquire().await,
            }
        }
    });
    calls::start(call, async move { Ok(guards::keep(call, waiting.await?)) });
}

/// Runs the future that `start` makes, until `call` is interrupted or the client is closed.
pub fn wait<T: Send + 'static, Work: Future<Output = dlock::Result<T>> + Send + 'static>(
    call: i64,
    client: i64,
    start: impl FnOnce(&Client) -> Work,
) -> BoxFuture<'static, Result<T, Failure>> {
    let open = CLIENTS.lock().get(&client).map(|c| (c.client.clone(), c.closing.subscribe()));
    let Some((client, mut closing)) = open else {
        return Box::pin(async { Err(Failure::Closed("client")) });
    };
    let work = start(&client);
    let (interrupter, interrupted) = oneshot::channel();
    WAITS.lock().insert(call, interrupter);
    Box::pin(async move {
        let outcome = tokio::select! {
            biased;
            _ = interrupted => Err(Failure::Interrupted),
            _ = closing.changed() => Err(Failure::Closed("client")),
            result = work => result.map_err(Failure::from),
        };
        drop(closing);
        WAITS.lock().remove(&call);
        if let Err(Failure::Interrupted | Failure::Closed(_)) = outcome {
            flush(&client).await;
        }
        outcome
    })
}

pub fn interrupt(call: i64) {
    WAITS.lock().remove(&call);
}

async fn flush(client: &Client) {
    tokio::time::timeout(LONGEST_FLUSH, client.flush()).await.ok();
}
