//! What the PostgreSQL and MySQL stores share: everything but the text of their statements.
//!
//! One row, the marker, says which epoch the storage is in. Each new connection takes a survey: it
//! reads the marker together with facts about the server, such as its identity and boot time. If
//! the two disagree, it updates the marker. Every later statement checks that neither has changed
//! since the survey, and does nothing if one has.

mod address;
mod connection;
mod connector;
mod dialect;
mod epoch;
mod exchange;
mod foreign;
mod hosts;
mod pool;
mod primary;
mod product;
pub mod relay;
mod schema;
mod store;
mod survey;
mod take_survey;
mod tls;

pub use super::url::HostPort;
pub use address::Address;
pub use connection::{Connection, Fault, Row, StatementResult, hex, run};
pub use dialect::{COLUMNS, Dialect, Effect, PositionRange, Write, describe};
#[cfg(feature = "postgres")]
pub use exchange::exchange;
pub use foreign::{Flavor, Table};
pub use pool::Pool;
pub use primary::Primary;
pub use store::SqlStore;
pub use survey::{Marker, Survey};
#[cfg(feature = "mysql")]
pub use tls::TlsMode;
pub use tls::TlsSettings;
