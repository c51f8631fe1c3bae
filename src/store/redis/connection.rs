//! One connection to one server, driven by its caller's task.
//!
//! The redis crate's own connections are not used. They pass each request to a background task, and
//! its Sentinel and Cluster clients reconnect silently. dlock must know of every reconnection,
//! because a check of the epoch is valid only for the connection that made it.

use std::collections::VecDeque;
use std::error::Error as _;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use futures::{SinkExt, StreamExt};
use redis::{Cmd, FromRedisValue, PushKind, RedisError, ServerError, Value, ValueCodec, cmd};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::codec::Framed;

use super::url::{HostPort, Login};
use crate::lock::{Error, Result, printable};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(2500);
const ACKNOWLEDGE_TIMEOUT_MS: u64 = 1000;

/// A callback that receives the messages of a connection's subscriptions.
pub type Subscriber = Box<dyn Fn(&PushKind, &[Value]) + Send>;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// How to open connections.
#[derive(Clone)]
pub struct Dialer {
    pub tls: Option<TlsConnector>,
    pub login: Login,
    pub database: u32,
}

/// A connection to one server. Drop it after an error or a cancelled call, because later answers
/// may then be matched to the wrong commands.
pub struct Connection {
    pub address: HostPort,
    /// The server is importing the hash's Cluster slot, so each command on the hash must follow an
    /// ASKING.
    pub asking: bool,
    /// The server speaks RESP3, in which a connection with subscriptions can still run commands.
    pub can_subscribe: bool,
    /// The server answers INFO only outside scripts.
    pub keeps_info_from_scripts: bool,
    subscriber: Option<Subscriber>,
    frames: Framed<Box<dyn Socket>, ValueCodec>,
    /// Commands that were sent ahead of the caller's, and whose answers only need checking.
    preamble: VecDeque<&'static str>,
    /// The connection is plain TCP and has had no answer yet, so a failure may mean that the server
    /// expects TLS.
    may_need_tls: bool,
}

impl Dialer {
    /// Connects to `address`. AUTH and SELECT are only queued, and go out with the first command to
    /// save a round trip.
    pub async fn dial(&self, address: &HostPort) -> Result<Connection> {
        let socket =
            self.open(address).await.map_err(|error| broken(address, &error).with_source(error))?;
        let mut connection = Connection {
            address: address.clone(),
            asking: false,
            frames: Framed::new(socket, ValueCodec::default()),
            can_subscribe: false,
            keeps_info_from_scripts: false,
            subscriber: None,
            preamble: VecDeque::new(),
            may_need_tls: self.tls.is_none(),
        };
        let Login { user, password } = &self.login;
        if user.is_some() || password.is_some() {
            connection.queue(cmd("AUTH").arg(user).arg(password.as_deref().unwrap_or("")));
            connection.preamble.push_back("AUTH");
        }
        if self.database != 0 {
            connection.queue(cmd("SELECT").arg(self.database));
            connection.preamble.push_back("SELECT");
        }
        Ok(connection)
    }

    async fn open(&self, address: &HostPort) -> io::Result<Box<dyn Socket>> {
        let tcp = TcpStream::connect((address.name.as_str(), address.port)).await?;
        tcp.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(tcp)) };
        let name = ServerName::try_from(address.name.clone()).map_err(io::Error::other)?;
        // A server without TLS takes the ClientHello for the start of a command and waits for the
        // rest, so the handshake needs a timeout.
        let silent = |_| io::Error::other("it does not answer the TLS handshake");
        Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, tls.connect(name, tcp)).await.map_err(silent)??))
    }
}

impl Connection {
    /// Adds a command to those that the next [`Self::receive`] sends.
    pub fn queue(&mut self, command: &Cmd) {
        self.frames.write_buffer_mut().extend_from_slice(&command.get_packed_command());
    }

    /// Passes pushed messages to `subscriber`, and asks for RESP3 along with the next command. If
    /// the server refuses, the connection still works, without subscriptions.
    pub fn receive_messages(&mut self, subscriber: Subscriber) {
        self.subscriber = Some(subscriber);
        self.queue(cmd("HELLO").arg(3));
        self.preamble.push_back("HELLO");
    }

    /// Queues SUBSCRIBE or UNSUBSCRIBE. Each command names one channel, so that it has exactly one
    /// answer.
    pub fn queue_subscription(&mut self, verb: &str, channel: &str) {
        self.queue(cmd(verb).arg(channel));
        self.preamble.push_back("SUBSCRIBE");
    }

    /// Sends the queued commands and returns the next answer. An error reply from the server is
    /// returned as `Ok(Value::ServerError)`.
    pub async fn receive(&mut self) -> Result<Value> {
        let answer = poll_fn(|cx| self.poll_answer(cx)).await;
        match (answer, std::mem::take(&mut self.may_need_tls)) {
            (Err(Error::Unreachable(why)), true) => Err(Error::Unreachable(
                why.reworded(format!("{why}; if it uses TLS, the URL needs rediss")),
            )),
            (answer, _) => answer,
        }
    }

    /// Checks, without waiting, whether the connection was closed. Call it only when no answer is
    /// outstanding, because any answer counts as a close.
    pub fn was_closed(&mut self) -> bool {
        self.poll_received(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    /// Sends the queued commands and delivers pushed messages, until the connection closes. Call it
    /// only when no answer is outstanding.
    pub fn poll_closed(&mut self, cx: &mut Context) -> Poll<()> {
        self.poll_answer(cx).map(drop)
    }

    fn poll_answer(&mut self, cx: &mut Context) -> Poll<Result<Value>> {
        if let Poll::Ready(Err(error)) = self.frames.poll_flush_unpin(cx) {
            return Poll::Ready(Err(self.failed(error)));
        }
        self.poll_received(cx)
    }

    fn poll_received(&mut self, cx: &mut Context) -> Poll<Result<Value>> {
        loop {
            let value = match ready!(self.frames.poll_next_unpin(cx)) {
                Some(value) => value.map_err(|error| self.failed(error))?,
                None => Err(unreachable(&self.address, "closed the connection"))?,
            };
            if let Value::Push { kind, data } = &value {
                self.subscriber.iter().for_each(|subscriber| subscriber(kind, data));
                if !matches!(kind, PushKind::Subscribe | PushKind::Unsubscribe) {
                    continue;
                }
            }
            match (self.preamble.pop_front(), value) {
                (None, value) => return Poll::Ready(Ok(value)),
                // The server's message is not shown, because it may contain the password.
                (Some("AUTH"), Value::ServerError(error)) if !is_temporary(&error) => {
                    Err(refused(&self.address, "refused the user name or password"))?;
                }
                (Some("HELLO" | "SUBSCRIBE"), Value::ServerError(error)) => {
                    let error = self.explain(&error);
                    tracing::debug!(%error, "not hearing of changes; waiters poll instead");
                }
                (Some("HELLO"), _) => self.can_subscribe = true,
                (_, value) => self.parse::<()>(value)?,
            }
        }
    }

    /// Sends a command that names a key, followed by `then`, and returns the first's answer.
    pub async fn call_on_key(&mut self, command: &Cmd, then: Option<&Cmd>) -> Result<Value> {
        self.queue_on_key(command);
        then.into_iter().for_each(|command| self.queue(command));
        self.receive().await
    }

    /// Like [`Self::queue`], for a command that names a key.
    pub fn queue_on_key(&mut self, command: &Cmd) {
        if self.asking {
            self.queue(&cmd("ASKING"));
            self.preamble.push_back("ASKING");
        }
        self.queue(command);
    }

    /// Sends a command and WAIT in one round trip. Returns the command's answer, and how many
    /// replicas have its writes. With `replicas` at 0, WAIT is left out.
    pub async fn call_and_wait(&mut self, command: &Cmd, replicas: u32) -> Result<(Value, u32)> {
        self.queue_with_wait(command, replicas);
        self.receive_with_acks(replicas).await
    }

    /// The first half of [`Self::call_and_wait`].
    pub fn queue_with_wait(&mut self, command: &Cmd, replicas: u32) {
        self.queue_on_key(command);
        if replicas > 0 {
            self.queue(cmd("WAIT").arg(replicas).arg(ACKNOWLEDGE_TIMEOUT_MS));
        }
    }

    /// The second half of [`Self::call_and_wait`].
    pub async fn receive_with_acks(&mut self, replicas: u32) -> Result<(Value, u32)> {
        let answer = self.receive().await?;
        Ok((answer, if replicas > 0 { self.receive_as().await? } else { 0 }))
    }

    pub async fn call(&mut self, command: &Cmd) -> Result<Value> {
        self.queue(command);
        self.receive().await
    }

    pub async fn receive_as<T: FromRedisValue>(&mut self) -> Result<T> {
        let value = self.receive().await?;
        self.parse(value)
    }

    /// Converts an answer to `T`, or an error reply to an [`Error`].
    pub fn parse<T: FromRedisValue>(&self, value: Value) -> Result<T> {
        match value {
            Value::ServerError(error) => Err(self.explain(&error)),
            value => T::from_redis_value(value).map_err(|_| self.unexpected()),
        }
    }

    pub fn unexpected(&self) -> Error {
        refused(&self.address, "gave an answer that dlock does not understand")
    }

    fn explain(&self, error: &ServerError) -> Error {
        let details = printable(error.details().unwrap_or_default());
        // Redis repeats the command's arguments after these words, so the message is cut there.
        let details = details.split(", with args").next().unwrap_or_default();
        let said = format!("said: {} {details}", printable(error.code()));
        match error.code() {
            "NOAUTH" => refused(&self.address, "needs a password"),
            "WRONGTYPE" => Error::Corrupt(format!(
                "the Redis key {} is not a hash: another program uses it",
                super::layout::HASH
            )),
            _ if is_temporary(error) => unreachable(&self.address, said),
            _ => refused(&self.address, said),
        }
    }

    fn failed(&self, error: RedisError) -> Error {
        let failure = match io_cause(&error) {
            Some(cause) => broken(&self.address, cause),
            None if error.is_io_error() => {
                unreachable(&self.address, format!("is unreachable: {error}"))
            }
            // The parser's error is no source, because it quotes what the server sent.
            None => {
                return unreachable(
                    &self.address,
                    "broke off, or does not speak the Redis protocol",
                );
            }
        };
        failure.with_source(error)
    }
}

fn io_cause(error: &RedisError) -> Option<&io::Error> {
    let source = error.source()?;
    let shared = || source.downcast_ref::<std::sync::Arc<dyn std::error::Error + Send + Sync>>();
    source.downcast_ref().or_else(|| shared()?.downcast_ref())
}

fn is_temporary(error: &ServerError) -> bool {
    const CODES: [&str; 9] = [
        "ASK",
        "BUSY",
        "CLUSTERDOWN",
        "LOADING",
        "MASTERDOWN",
        "MOVED",
        "NOREPLICAS",
        "READONLY",
        "TRYAGAIN",
    ];
    // UNBLOCKED ends a WAIT on a primary that has just become a replica.
    CODES.contains(&error.code())
        || error.code() == "UNBLOCKED"
        || error.details().is_some_and(|details| {
            details.starts_with("max number of clients") || details.starts_with("WAIT cannot")
        })
}

fn broken(address: &HostPort, error: &io::Error) -> Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(cause) => refused(address, format!("failed the TLS handshake: {cause}")),
        None => unreachable(address, format!("is unreachable: {error}")),
    }
}

pub fn unreachable(address: &HostPort, what: impl fmt::Display) -> Error {
    Error::unreachable(format!("Redis at {address} {what}"))
}

pub fn refused(address: &HostPort, what: impl fmt::Display) -> Error {
    Error::refused(format!("Redis at {address} {what}"))
}
