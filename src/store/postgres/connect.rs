//! Connecting to PostgreSQL, and what its errors mean.

use async_trait::async_trait;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection};

use crate::lock::{Error, Result};
use crate::store::Config;
use crate::store::sql::{self, Address, Answer, Connection, Fault, Host, TlsMode, TlsSettings};

/// The servers that a URL names, and how to log in to each.
#[derive(Clone)]
pub struct Servers {
    pub hosts: Vec<Host>,
    pub options: Vec<PgConnectOptions>,
    /// It is set in each transaction, since PgBouncer refuses it at login.
    pub search_path: Option<String>,
}

impl Servers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut address = Address::parse(&config.url, 5432)?;
        let tls = TlsSettings::take(&mut address, &config.tls)?;
        let search_path = address.take(&["currentschema", "searchpath", "schema"]);
        let application = address.take(&["applicationname"]).or_else(|| Some("dlock".into()));
        let settings = address.take(&["options"]).map(|text| text.replace('+', " "));
        // These only say how a handshake starts.
        address.take(&["sslnegotiation", "sslsni", "sslcompression"]);
        address.refuse_unmet_security()?;
        let options = |host: &Host| {
            // Only from a URL does the driver look in ~/.pgpass.
            let mut url = url::Url::parse("postgres://").expect("a valid URL");
            let parameters = [
                ("host", &Some(host.name.clone())),
                ("port", &Some(host.port.to_string())),
                ("user", &address.user),
                ("password", &address.password),
                ("dbname", &address.database),
                ("application_name", &application),
                ("options", &settings),
            ];
            let given = parameters.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
            url.query_pairs_mut().extend_pairs(given);
            let options = PgConnectOptions::from_url(&url).map_err(fault)?;
            // PgBouncer refuses the first, and statements hold claims' ids.
            Ok(secure(options, &tls).extra_float_digits(None).disable_statement_logging())
        };
        let options = address.hosts.iter().map(options).collect::<Result<_>>()?;
        Ok(Self { hosts: address.hosts, options, search_path })
    }

    pub async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        Ok(Box::new(self.options[host].connect().await.map_err(fault)?))
    }
}

fn secure(mut options: PgConnectOptions, tls: &TlsSettings) -> PgConnectOptions {
    if let Some(mode) = tls.mode {
        options = options.ssl_mode(match mode {
            TlsMode::Off => PgSslMode::Disable,
            TlsMode::IfOffered => PgSslMode::Prefer,
            TlsMode::Unverified => PgSslMode::Require,
            TlsMode::VerifyCa => PgSslMode::VerifyCa,
            TlsMode::VerifyFull => PgSslMode::VerifyFull,
        });
    }
    if let Some(ca) = &tls.certificates.ca {
        options = options.ssl_root_cert_from_pem(ca.clone());
    }
    if let Some((certificate, key)) = &tls.certificates.identity {
        options = options.ssl_client_cert_from_pem(certificate).ssl_client_key_from_pem(key);
    }
    options
}

#[async_trait]
impl Connection for PgConnection {
    async fn run(&mut self, script: String) -> Result<Vec<Answer>, Fault> {
        sql::run(self, script, |result| (result.rows_affected(), 0)).await.map_err(fault)
    }

    async fn close(self: Box<Self>) {
        let _ = sqlx::Connection::close(*self).await;
    }
}

fn fault(error: sqlx::Error) -> Fault {
    Fault::new(error, sort)
}

fn sort(error: &dyn DatabaseError, message: String) -> Fault {
    // PgBouncer gives all of its own errors one code.
    const POOLER_REFUSALS: [&str; 6] =
        ["authentication", "no such", "does not exist", "unsupported", "SSL req", "not allowed"];
    let code = error.code().unwrap_or_default();
    match (code.get(..2).unwrap_or_default(), &*code) {
        (_, "42P01" | "42883") => Fault::Missing(message),
        (_, "08P01") if POOLER_REFUSALS.iter().any(|words| message.contains(words)) => {
            Error::Refused(message).into()
        }
        ("40", _) => Fault::Again(message),
        // Lock and statement time-outs, and lack of connections, memory or disk.
        (_, "55P03" | "57014") | ("53" | "58", _) => Error::Unreachable(message).into(),
        ("08" | "25" | "57", _) => Fault::Gone(message),
        _ => Error::Refused(message).into(),
    }
}
