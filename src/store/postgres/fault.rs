//! What PostgreSQL's errors mean.

use sqlx::error::DatabaseError;

use crate::lock::{Error, Message};
use crate::store::sql::Fault;

pub fn fault(error: sqlx::Error) -> Fault {
    Fault::new(error, sort)
}

fn sort(error: &dyn DatabaseError, message: Message) -> Fault {
    // PgBouncer uses one code for all of its own errors, so only the message tells them apart.
    const POOLER_REFUSALS: [&str; 6] =
        ["authentication", "no such", "does not exist", "unsupported", "SSL req", "not allowed"];
    let code = error.code().unwrap_or_default();
    match (code.get(..2).unwrap_or_default(), &*code) {
        (_, "42P01" | "42883") => Fault::Missing(message),
        (_, "08P01") if POOLER_REFUSALS.iter().any(|words| message.contains(words)) => {
            Error::Refused(message).into()
        }
        (_, "08P01") if message.contains("no more connections") => Fault::Full(message),
        (_, "53300") => Fault::Full(message),
        (_, "DL001") => Fault::CounterWasReset,
        // A deadlock or a changed marker; another process altered the table first.
        ("40", _) | (_, "42701") => Fault::Again(message),
        // Lock and statement time-outs.
        (_, "55P03" | "57014") => Fault::Busy(message),
        // Lack of memory, disk or transaction ids; a database that accepts no connections for now,
        // or is in use; an I/O error; a snapshot that is too old; a race in the catalogs.
        ("53" | "55" | "58" | "72", _) | (_, "54000" | "XX000") => {
            Error::Unreachable(message).into()
        }
        // A broken connection; a read-only server; one that is starting or stopping.
        ("08" | "25" | "57", _) => Fault::Gone(message),
        _ => Error::Refused(message).into(),
    }
}
