//! What differs between the servers, for another program's table.

use std::time::Duration;

use itertools::Itertools;

use super::setting::Zone;
use crate::store::sql::hex;

/// The furthest ahead that an expiry is set, because MySQL's `TIMESTAMP` ends in 2038.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 60 * 60);

#[allow(dead_code, reason = "a build may have only one of the servers")]
pub enum Flavor {
    /// Holds the statement that selects the URL's schema.
    Postgres(String),
    MySql,
}

impl Flavor {
    /// Wraps the statements in a script. Its last result is always that of a `COMMIT`.
    pub fn script(&self, statements: &str) -> String {
        match self {
            Self::Postgres(enter_schema) => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; \
                 SET LOCAL lock_timeout = '2s'; SET LOCAL timezone = 'UTC'; \
                 {enter_schema}{statements}COMMIT;"
            ),
            // With the server's default zone, a TIMESTAMP column reads as it does in the other
            // program's sessions.
            Self::MySql => format!("SET time_zone = @@global.time_zone;{statements}COMMIT;"),
        }
    }

    pub fn text(&self, text: &str) -> String {
        match self {
            // A function that decodes the text would be called again for every row. An escape
            // string is a constant, and means the same under every setting.
            Self::Postgres(_) => {
                let escaped = text.chars().format_with("", |character, write| match character {
                    '0'..='9' | 'A'..='Z' | 'a'..='z' | '-' | '/' | '\u{80}'.. => write(&character),
                    _ => write(&format_args!("\\U{:08x}", u32::from(character))),
                });
                format!("E'{escaped}'::text")
            }
            // A literal takes the column's collation, as the other program's does.
            Self::MySql => format!("_utf8mb4 x'{}'", hex(text)),
        }
    }

    pub fn identifier(&self, name: &str) -> String {
        match self {
            Self::Postgres(_) => format!("\"{}\"", name.replace('"', "\"\"")),
            Self::MySql => format!("`{}`", name.replace('`', "``")),
        }
    }

    pub fn path(&self, path: &[String]) -> String {
        path.iter().map(|part| self.identifier(part)).join(".")
    }

    /// An expression for the server's time plus `after`. It is the local time in `zone` if one is
    /// given, and otherwise an instant.
    pub fn time(&self, zone: Option<&Zone>, after: Duration) -> String {
        let later = self.interval(after);
        match (self, zone) {
            (Self::Postgres(_), None) => format!("(clock_timestamp() + {later})"),
            // The offset must be an INTERVAL. PostgreSQL reads one in plain text as west of
            // Greenwich.
            (Self::Postgres(_), Some(Zone::Offset(offset))) => {
                format!("((clock_timestamp() + {later}) AT TIME ZONE INTERVAL '{offset}')")
            }
            (Self::Postgres(_), Some(Zone::Named(name))) => {
                format!("((clock_timestamp() + {later}) AT TIME ZONE '{name}')")
            }
            (Self::MySql, Some(Zone::Offset(zone) | Zone::Named(zone))) => {
                format!("CONVERT_TZ(UTC_TIMESTAMP(6) + {later}, '+00:00', '{zone}')")
            }
            (Self::MySql, None) => format!("(NOW(6) + {later})"),
        }
    }

    pub fn interval(&self, length: Duration) -> String {
        let micros = length.min(LONGEST).as_micros();
        match self {
            Self::Postgres(_) => format!("INTERVAL '{} milliseconds'", micros.div_ceil(1000)),
            Self::MySql => format!("INTERVAL {micros} MICROSECOND"),
        }
    }

    pub fn milliseconds_between(&self, from: &str, to: &str) -> String {
        match self {
            Self::Postgres(_) => format!("(extract(epoch FROM {to} - {from}) * 1000)::bigint"),
            Self::MySql => format!("TIMESTAMPDIFF(MICROSECOND, {from}, {to}) DIV 1000"),
        }
    }

    pub fn to_the_second(&self, time: &str) -> String {
        match self {
            Self::Postgres(_) => format!("to_char({time}, 'YYYY-MM-DD HH24:MI:SS')"),
            Self::MySql => format!("DATE_FORMAT({time}, '%Y-%m-%d %H:%i:%s')"),
        }
    }

    /// The clause that makes an insert do nothing if the row exists, without hiding any other
    /// error.
    pub fn unless_present(&self, column: &str) -> String {
        match self {
            Self::Postgres(_) => "ON CONFLICT DO NOTHING".to_owned(),
            Self::MySql => format!("ON DUPLICATE KEY UPDATE {column} = {column}"),
        }
    }

    /// Selects a row if the server knows the zone.
    pub fn select_zone(&self, zone: &Zone) -> String {
        match (self, zone) {
            (Self::Postgres(_), Zone::Named(name)) => {
                format!("SELECT 1 FROM pg_timezone_names WHERE lower(name) = lower('{name}');")
            }
            _ => format!(
                "SELECT 1 FROM (SELECT 1) AS one WHERE {} IS NOT NULL;",
                self.time(Some(zone), Duration::ZERO)
            ),
        }
    }
}
