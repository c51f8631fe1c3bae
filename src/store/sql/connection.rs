//! Running statements as text, several to a round trip.
//!
//! Nothing is prepared, so a pooler may pass each script to a different server process, and a new
//! connection is ready at once. Users' text enters a script only through [`hex`].

use std::fmt::Display;
use std::io::ErrorKind;
use std::str::FromStr;
#[cfg(feature = "postgres")]
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlx::error::DatabaseError;
use sqlx::{AssertSqlSafe, ColumnIndex, Database, Decode, Either, Executor, Row as _};

use crate::lock::{Error, Message, Result, printable};

/// A connection to one server. It must not be used again after a call was cancelled. After a
/// statement has failed, it must be rolled back first.
#[async_trait]
pub trait Connection: Send {
    /// Runs the statements in one round trip, and returns a result for each.
    async fn run(&mut self, script: String) -> Result<Vec<StatementResult>, Fault>;

    /// The payload of the next notification. No script may be running.
    #[cfg(feature = "postgres")]
    fn poll_notice(&mut self, _context: &mut Context<'_>) -> Poll<Result<String, Fault>> {
        Poll::Pending
    }

    /// Closes the connection cleanly, so that the server does not log an aborted one.
    async fn close(self: Box<Self>);
}

/// What came of one statement.
#[derive(Debug, Default)]
pub struct StatementResult {
    pub rows: Vec<Row>,
    pub rows_affected: u64,
    /// The `AUTO_INCREMENT` value that the statement generated, or 0.
    #[cfg_attr(not(feature = "mysql"), expect(dead_code, reason = "only MySQL has such ids"))]
    pub insert_id: u64,
}

/// A row's columns, as text.
#[derive(Debug)]
pub struct Row(Vec<Option<String>>);

impl Row {
    pub fn is_null(&self, column: usize) -> bool {
        self.0.get(column).is_none_or(Option::is_none)
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        self.0.get(column).and_then(Option::as_deref).ok_or_else(unexpected)
    }

    pub fn last_text(&self) -> Result<&str> {
        self.text(self.0.len().saturating_sub(1))
    }

    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        self.text(column)?.parse().map_err(|_| unexpected())
    }

    pub fn flag(&self, column: usize) -> Result<bool> {
        Ok(matches!(self.text(column)?, "t" | "1"))
    }

    /// A column that was selected in hexadecimal.
    pub fn bytes(&self, column: usize) -> Result<Vec<u8>> {
        let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
        let (pairs, _) = self.text(column)?.as_bytes().as_chunks();
        let bytes = pairs.iter().map(|&[high, low]| Some(digit(high)? << 4 | digit(low)?));
        bytes.collect::<Option<_>>().ok_or_else(unexpected)
    }
}

pub(super) fn unexpected() -> Error {
    Error::Corrupt("dlock's tables hold something that it did not write".into())
}

/// Bytes in hexadecimal, which is safe between quotes whatever the server's settings.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let mut text = String::with_capacity(bytes.as_ref().len() * 2);
    for byte in bytes.as_ref() {
        text.push(DIGITS[usize::from(byte >> 4)].into());
        text.push(DIGITS[usize::from(byte & 15)].into());
    }
    text
}

/// Why a script failed.
#[derive(Debug)]
pub enum Fault {
    /// A table or function is not there.
    Missing(Message),
    /// The tables have schema version 1, or their upgrade is not finished.
    Outdated,
    /// Nothing was written, because the counter of positions gave one from before the epoch began.
    CounterWasReset,
    /// Nothing was written, because a lock or a statement took too long.
    Busy(Message),
    /// The server has no connection to spare.
    Full(Message),
    /// Nothing was written, and another try may work: a deadlock, or a marker that changed.
    Again(Message),
    /// The connection broke, or its server is no longer the primary. Another may work.
    Gone(Message),
    /// Anything else.
    Other(Error),
}

impl Fault {
    /// Classifies an error of the driver. Errors that the server reported are classified by `sort`.
    pub fn new(error: sqlx::Error, sort: fn(&dyn DatabaseError, Message) -> Self) -> Self {
        let shown = |error: &dyn Display| printable(&error.to_string()).into_owned();
        let tls_failed =
            |error: &dyn Display| Error::refused(format!("TLS failed: {}", shown(error)));
        let fault = match &error {
            sqlx::Error::Database(error) => sort(error.as_ref(), shown(&error.message()).into()),
            // This is how rustls reports a certificate that either side rejects.
            sqlx::Error::Io(error) if error.kind() == ErrorKind::InvalidData => {
                tls_failed(error).into()
            }
            sqlx::Error::Io(error) => Self::Gone(shown(error).into()),
            sqlx::Error::Tls(error) => tls_failed(error).into(),
            sqlx::Error::Configuration(error) => Error::refused(shown(error)).into(),
            error => Self::Gone(shown(error).into()),
        };
        match fault {
            Self::Missing(message) => Self::Missing(message.with_source(error)),
            Self::Busy(message) => Self::Busy(message.with_source(error)),
            Self::Full(message) => Self::Full(message.with_source(error)),
            Self::Again(message) => Self::Again(message.with_source(error)),
            Self::Gone(message) => Self::Gone(message.with_source(error)),
            Self::Other(other) => Self::Other(other.with_source(error)),
            Self::Outdated | Self::CounterWasReset => fault,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Missing(message) => Self::Refused(message),
            Fault::Outdated => Self::Unreachable("dlock's tables are being upgraded".into()),
            Fault::CounterWasReset => Self::Unreachable("dlock_versions has been reset".into()),
            Fault::Busy(message)
            | Fault::Full(message)
            | Fault::Again(message)
            | Fault::Gone(message) => Self::Unreachable(message),
            Fault::Other(error) => error,
        }
    }
}

/// Implements [`Connection::run`] for any driver. `counts` extracts a statement's number of
/// affected rows and its generated id.
pub async fn run<'c, DB>(
    connection: impl Executor<'c, Database = DB>,
    script: String,
    counts: fn(&DB::QueryResult) -> (u64, u64),
) -> sqlx::Result<Vec<StatementResult>>
where
    DB: Database,
    usize: ColumnIndex<DB::Row>,
    for<'r> String: Decode<'r, DB>,
{
    let (mut answers, mut rows) = (Vec::new(), Vec::new());
    // The stream ends only when the server is ready for the next script, so any commit is done by
    // then.
    let mut stream = connection.fetch_many(sqlx::raw_sql(AssertSqlSafe(script)));
    while let Some(item) = stream.try_next().await? {
        match item {
            Either::Left(result) => {
                let (rows_affected, insert_id) = counts(&result);
                answers.push(StatementResult {
                    rows: std::mem::take(&mut rows),
                    rows_affected,
                    insert_id,
                });
            }
            Either::Right(row) => {
                let columns = (0..row.len()).map(|column| row.try_get_unchecked(column));
                rows.push(Row(columns.collect::<sqlx::Result<_>>()?));
            }
        }
    }
    Ok(answers)
}
