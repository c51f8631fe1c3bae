//! Connecting to MySQL or MariaDB, and what their errors mean.

use std::path::PathBuf;

use async_trait::async_trait;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlSslMode};
use sqlx::{ConnectOptions, MySqlConnection};

use super::tls::relay_login;
use crate::lock::{Error, Message, Result};
use crate::store::sql::relay::{self, Endpoint, Relay};
use crate::store::sql::{
    self, Address, Connection, Fault, HostPort, StatementResult, TlsMode, TlsSettings,
};
use crate::store::{Config, password};

/// The servers that a URL names, and how to log in to each.
pub struct Servers {
    pub hosts: Vec<HostPort>,
    pub external_fencing: Option<bool>,
    options: Vec<MySqlConnectOptions>,
    password: Option<String>,
    password_file: Option<PathBuf>,
    tls: TlsSettings,
}

impl Servers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut address = Address::from_config(config, 3306)?;
        let tls = TlsSettings::take(&mut address, &config.tls, |_| None)?;
        if let Some(path) = address.take(&["socket", "unixsocket", "localsocket"]) {
            address.hosts = vec![HostPort { name: path, port: 3306 }];
        }
        // These parameters are used to rule out versions older than TLS 1.2. rustls has none of
        // those, so they are safe to ignore.
        address.take(&["enabledtlsprotocols", "tlsversions"]);
        let external_fencing = address.take_fencing()?;
        address.refuse_unmet_security("ssl-mode, and PEM files in ssl-ca, ssl-cert and ssl-key")?;
        let database = address.database.as_deref().ok_or_else(|| {
            Error::Invalid("the backend URL names no database: write mysql://host/database".into())
        })?;
        // The driver's own session settings would cost a round trip.
        let mut options = MySqlConnectOptions::new()
            .database(database)
            .pipes_as_concat(false)
            .no_engine_substitution(false)
            .timezone(None)
            .set_names(false)
            .disable_statement_logging();
        if let Some(user) = &address.user {
            options = options.username(user);
        }
        // PAM and cloud identity logins send the password in clear text, so they are allowed only
        // with a verified server.
        let options = options.enable_cleartext_plugin(tls.mode >= TlsMode::VerifyCa);
        let at = |host: &HostPort| match host.name.starts_with('/') {
            true => options.clone().socket(&host.name),
            false => options.clone().host(&host.name).port(host.port),
        };
        Ok(Self {
            options: address.hosts.iter().map(at).collect(),
            hosts: address.hosts,
            password: address.password,
            tls,
            password_file: address.password_file,
            external_fencing,
        })
    }

    pub async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        let (mut options, host) = (self.options[host].clone(), &self.hosts[host]);
        let password = self.password_file.as_deref().map(password::read).transpose()?;
        let password = password.or_else(|| self.password.clone());
        if let Some(password) = &password {
            options = options.password(password);
        }
        let open = async |options: MySqlConnectOptions| options.connect().await.map_err(fault);
        let with_tls = |used| {
            options.clone().ssl_mode(if used {
                MySqlSslMode::Preferred
            } else {
                MySqlSslMode::Disabled
            })
        };
        let relayed = async {
            const SOCKET: &str = "mysql.sock";
            let relay = Relay::bind(SOCKET).await?;
            let options = match relay.endpoint() {
                Endpoint::Directory(directory) => with_tls(false).socket(directory.join(SOCKET)),
                Endpoint::Loopback(at) => {
                    with_tls(false).host(&at.ip().to_string()).port(at.port())
                }
            };
            let relaying = async {
                let (driver, upstream) = relay.accept(host, &self.tls.config).await?;
                relay_login(driver, upstream, password.as_deref().unwrap_or_default()).await
            };
            relay::connect(relaying, open(options)).await
        };
        Ok(Box::new(self.tls.connect(host, |used| open(with_tls(used)), relayed).await?))
    }
}

#[async_trait]
impl Connection for MySqlConnection {
    async fn run(&mut self, script: String) -> Result<Vec<StatementResult>, Fault> {
        let answers = sql::run(self, script, |done| (done.rows_affected(), done.last_insert_id()));
        answers.await.map_err(fault)
    }

    async fn close(self: Box<Self>) {
        let _ = sqlx::Connection::close(*self).await;
    }
}

fn fault(error: sqlx::Error) -> Fault {
    Fault::new(error, sort)
}

fn sort(error: &dyn DatabaseError, message: Message) -> Fault {
    match error.try_downcast_ref().map_or(0, MySqlDatabaseError::number) {
        1146 => Fault::Missing(message),
        // A write aborts itself by putting a null into a NOT NULL column: `position` if the counter
        // was reset, and another column if the marker has changed.
        1048 if message.contains("position") => Fault::CounterWasReset,
        1048 => Fault::Again(message),
        // A row or table changed under the statement; another process altered the table first;
        // a deadlock; a cluster's certification conflict.
        1020 | 1060 | 1213 | 1412 | 1689 | 3101 => Fault::Again(message),
        // The server, the user or the account has no connection or thread to spare.
        1040 | 1135 | 1203 | 1226 => Fault::Full(message),
        // Lock and statement time-outs, and a lock that NOWAIT did not wait for.
        1205 | 1969 | 3024 | 3572 => Fault::Busy(message),
        // Read-only or offline.
        1036 | 1290 | 1792 | 1836 | 1874 | 3032 => Fault::Gone(message),
        // Not ready, shutting down, or killed.
        1047 | 1053 | 1077..=1080 | 1317 | 1927 | 3168 | 3169 | 4031 => Fault::Gone(message),
        // A broken or slow network, as the server, a router or ProxySQL sees it.
        1042 | 1043 | 1152 | 1154..=1161 | 1184 | 2002 | 2003 | 2006 | 2013 | 9001 | 9002 => {
            Fault::Gone(message)
        }
        // Lack of disk, memory, locks or undo slots.
        3 | 5 | 1021 | 1026 | 1030 | 1037 | 1041 | 1114 | 1206 | 1637 => {
            Error::Unreachable(message).into()
        }
        // A failed commit or rollback, or an error that the server calls unknown or temporary.
        1105 | 1180 | 1181 | 1297 | 1598 | 3100 => Error::Unreachable(message).into(),
        // A syntax error means that the server is too old. Its message is left out, because it
        // quotes the script.
        1064 => Error::Refused("dlock needs MySQL 8.0 or MariaDB 10.5, or later".into()).into(),
        _ => Error::Refused(message).into(),
    }
}
