//! Connecting to PostgreSQL.

use std::io;
use std::path::{Path, PathBuf};

use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connection;
use super::fault::fault;
use crate::lock::Result;
use crate::store::sql::relay::{self, Endpoint, Relay};
use crate::store::sql::{Address, Connection, Fault, HostPort, TlsSettings};
use crate::store::{Config, password};

/// The servers that a URL names, and how to log in to each.
pub struct Servers {
    pub hosts: Vec<HostPort>,
    pub external_fencing: Option<bool>,
    options: Vec<PgConnectOptions>,
    password_file: Option<PathBuf>,
    tls: TlsSettings,
    /// The URL's schema. It is set in each transaction, since PgBouncer refuses it at login.
    pub search_path: Option<String>,
}

impl Servers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut address = Address::from_config(config, 5432)?;
        let tls = TlsSettings::take(&mut address, &config.tls, libpq_default)?;
        let search_path = address.take(&["currentschema", "searchpath", "schema"]);
        let application = address.take(&["applicationname"]).or_else(|| Some("dlock".into()));
        let settings = address.take(&["options"]).map(|text| text.replace('+', " "));
        // These parameters only affect how a handshake starts, so they are safe to ignore.
        address.take(&["sslnegotiation", "sslsni", "sslcompression"]);
        let external_fencing = address.take_fencing()?;
        address
            .refuse_unmet_security("sslmode, and PEM files in sslrootcert, sslcert and sslkey")?;
        let options = |host: &HostPort| {
            // The options are built as a URL, because only then does the driver look in ~/.pgpass.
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
            // PgBouncer refuses `extra_float_digits`. Statements are not logged, because they
            // contain claims' ids.
            Ok(options.extra_float_digits(None).disable_statement_logging())
        };
        let options = address.hosts.iter().map(options).collect::<Result<_>>()?;
        let Address { hosts, password_file, .. } = address;
        Ok(Self { hosts, external_fencing, options, password_file, tls, search_path })
    }

    pub async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        let (mut options, host) = (self.options[host].clone(), &self.hosts[host]);
        if let Some(path) = &self.password_file {
            options = options.password(&password::read(path)?);
        }
        let open = async |options| connection::open(&options).await;
        let with_tls = |used| {
            options.clone().ssl_mode(if used { PgSslMode::Prefer } else { PgSslMode::Disable })
        };
        let relayed = async {
            let relay = Relay::bind(&format!(".s.PGSQL.{}", host.port)).await?;
            let options = match relay.endpoint() {
                Endpoint::Directory(directory) => with_tls(false).socket(directory),
                Endpoint::Loopback(at) => {
                    with_tls(false).host(&at.ip().to_string()).port(at.port())
                }
            };
            relay::connect(self.relay_all(&relay, host), open(options)).await
        };
        self.tls.connect(host, |used| open(with_tls(used)), relayed).await
    }

    /// Relays every connection that the driver makes, since it may take several to learn why a
    /// login fails. See `connection::open`.
    async fn relay_all(&self, relay: &Relay, host: &HostPort) -> io::Result<()> {
        const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
        loop {
            let (driver, mut upstream) = relay.accept(host, &self.tls.config).await?;
            upstream.socket.write_all(&TLS_REQUEST).await?;
            match upstream.socket.read_u8().await? {
                b'S' => relay::forward(driver, upstream.start_tls().await?),
                b'N' => return Err(relay::no_tls()),
                _ => return Err(io::Error::other("the server turned the connection away")),
            }
        }
    }
}

/// Where libpq looks for a TLS parameter that the URL leaves out.
fn libpq_default(parameter: &str) -> Option<String> {
    let in_home = || {
        let name = match parameter {
            "sslrootcert" => "root.crt",
            "sslcert" => "postgresql.crt",
            "sslkey" => "postgresql.key",
            _ => return None,
        };
        let file = match cfg!(windows) {
            true => Path::new(&std::env::var_os("APPDATA")?).join("postgresql").join(name),
            false => std::env::home_dir()?.join(".postgresql").join(name),
        };
        file.exists().then(|| file.to_string_lossy().into_owned())
    };
    let variable = std::env::var(format!("PG{}", parameter.to_ascii_uppercase()));
    variable.ok().filter(|value| !value.is_empty()).or_else(in_home)
}
