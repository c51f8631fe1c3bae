//! How to reach a backend.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::{Compatibility, Credentials, conninfo};
use crate::lock::{Error, Result};

/// The longest lease on a backend whose administrator has not chosen one.
pub const DEFAULT_MAX_LEASE: Duration = Duration::from_secs(30);

const SQL_SCHEMES: [&str; 4] = ["postgres", "postgresql", "mysql", "mariadb"];

/// Everything needed to use a backend.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the backend is.
    pub url: BackendUrl,
    /// A user and password that outrank those in the URL.
    pub credentials: Credentials,
    /// Certificates, beyond what the URL names.
    pub tls: Tls,
    /// The longest lease, to be kept in the backend for every client. None leaves it as it is.
    pub max_lease: Option<Duration>,
    /// Set by the operator. The engine then notifies other processes of every change of holders and
    /// waiters on untagged keys, sweeps often, and on Kubernetes watches every namespace.
    pub serves_cluster: bool,
    /// Whether storage in an earlier format is upgraded, which shuts earlier releases out of it. A
    /// program that only reads turns this off.
    pub upgrades: bool,
    /// For `init` alone: the administrator confirms that every former primary has stopped.
    pub promoted: bool,
    /// The format of foreign lock that holders also take, to exclude the programs that use it.
    pub compatibility: Option<Compatibility>,
    /// The table of foreign locks, for `LockTable` and `ShedLock`, as `[SCHEMA.]NAME[?zone=ZONE]`.
    pub table: Option<String>,
}

impl Config {
    /// The defaults for this URL.
    pub fn new(url: BackendUrl) -> Self {
        Self {
            url,
            credentials: Credentials::default(),
            tls: Tls::default(),
            max_lease: None,
            serves_cluster: false,
            upgrades: true,
            promoted: false,
            compatibility: None,
            table: None,
        }
    }

    /// Refuses a compatibility or a table that does not fit the backend.
    pub fn check_compatibility(&self) -> Result<()> {
        use Compatibility::{ClientGo, Curator, LockTable, SetNX, ShedLock};
        let (backend, fitting): (_, &[_]) = match self.url.kind() {
            BackendKind::Kubernetes => ("Kubernetes", &[ClientGo]),
            BackendKind::Postgres => ("PostgreSQL", &[LockTable, ShedLock]),
            BackendKind::MySql => ("MySQL", &[LockTable, ShedLock]),
            BackendKind::Redis => ("Redis", &[SetNX]),
            BackendKind::ZooKeeper => ("ZooKeeper", &[Curator]),
        };
        if let Some(kind) = self.compatibility.filter(|kind| !fitting.contains(kind)) {
            let fitting = itertools::join(fitting, " or ");
            return Err(Error::Invalid(format!(
                "the compatibility {kind} does not work on {backend}: only {fitting} does"
            )));
        }
        if self.table.is_some() && !matches!(self.compatibility, Some(LockTable | ShedLock)) {
            return Err(Error::Invalid("a table needs compatibility LockTable or ShedLock".into()));
        }
        Ok(())
    }
}

/// The error for storage in format 1, when [`Config::upgrades`] is off.
pub fn needs_upgrade() -> Error {
    Error::Refused(
        "the locks are stored in format 1, which this command leaves as it is: read them with the \
         earlier dlock, or upgrade every program that uses them"
            .into(),
    )
}

/// Certificates in PEM. Giving any of them turns TLS on.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Tls {
    /// The roots to trust in place of the system's.
    pub ca: Option<Vec<u8>>,
    /// The client's certificate chain, and its private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// The kinds of backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    /// Kubernetes Leases.
    Kubernetes,
    /// PostgreSQL.
    Postgres,
    /// MySQL or MariaDB.
    MySql,
    /// Redis or Valkey: standalone, Sentinel or Cluster.
    Redis,
    /// ZooKeeper.
    ZooKeeper,
}

/// A backend's URL, normalized. `Display` and `Debug` never show its password.
#[derive(Clone, PartialEq, Eq)]
pub struct BackendUrl {
    kind: BackendKind,
    text: String,
}

impl BackendUrl {
    /// Which kind of backend it names.
    pub fn kind(&self) -> BackendKind {
        self.kind
    }

    /// The whole URL, password included, with its scheme in lower case and no `jdbc:`.
    pub fn expose(&self) -> &str {
        &self.text
    }
}

impl FromStr for BackendUrl {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let typed = typed.trim_start_matches('\u{feff}').trim();
        if let Some(url) = conninfo::to_url(typed) {
            return Ok(Self { kind: BackendKind::Postgres, text: url? });
        }
        let (written_scheme, rest) = typed.split_once("://").unwrap_or((typed, ""));
        let scheme = written_scheme.to_ascii_lowercase();
        let scheme = scheme.strip_prefix("jdbc:").unwrap_or(&scheme);
        // SQLAlchemy adds its driver to the scheme, as in `postgresql+asyncpg`.
        let sql = scheme.split_once('+').filter(|(name, _)| SQL_SCHEMES.contains(name));
        let scheme = sql.map_or(scheme, |(name, _driver)| name);
        let kind = match scheme {
            "kubernetes" if rest.is_empty() => {
                return Ok(Self { kind: BackendKind::Kubernetes, text: scheme.to_owned() });
            }
            "postgres" | "postgresql" => BackendKind::Postgres,
            "mysql" | "mysql2" | "mariadb" => BackendKind::MySql,
            "redis" | "rediss" | "valkey" | "valkeys" | "redis+sentinel" | "rediss+sentinel"
            | "redis+cluster" | "rediss+cluster" => BackendKind::Redis,
            "zk" | "zookeeper" | "zks" => BackendKind::ZooKeeper,
            // What was typed is not repeated, because it may hold a password.
            _ => {
                return Err(Error::Invalid(
                    "the backend URL must be \"kubernetes\", or start with postgres://, mysql://, \
                     redis://, rediss://, redis+sentinel://, redis+cluster:// or zk://"
                        .into(),
                ));
            }
        };
        if rest.is_empty() {
            return Err(Error::Invalid(format!("the backend URL has no host after {scheme}://")));
        }
        Ok(Self { kind, text: format!("{scheme}://{rest}") })
    }
}

impl fmt::Display for BackendUrl {
    /// Scheme, hosts and path. Passwords come before an `@` or in the query, so both are left out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((scheme, rest)) = self.text.split_once("://") else {
            return f.write_str(&self.text);
        };
        let query = rest.find(['?', ';']).unwrap_or(rest.len());
        let hosts = rest.rfind('@').map_or(0, |at| at + 1);
        // With an `@` after a `?`, either side could be the password.
        let shown = rest.get(hosts..query).unwrap_or("...");
        write!(f, "{scheme}://{}", crate::lock::printable(shown))
    }
}

impl fmt::Debug for BackendUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn urls_are_read_as_people_have_them() {
        for typed in [
            "postgresql://db/app\r\n",
            " JDBC:PostgreSQL://db/app",
            "postgresql+asyncpg://db/app",
            "\u{feff}postgresql://db/app",
        ] {
            let url: BackendUrl = typed.parse().unwrap();
            assert_eq!((url.kind(), url.expose()), (BackendKind::Postgres, "postgresql://db/app"));
        }
        assert_eq!("Kubernetes\n".parse::<BackendUrl>().unwrap().kind(), BackendKind::Kubernetes);
    }

    #[test]
    fn a_password_is_never_shown() {
        for typed in [
            "mysql://me:sesame@db/app",
            "mysql://me:ses@a/me?x@db/app",
            "mysql://db/app?password=sesame",
            "mysql://db/app?password=a@sesame",
            "me:sesame@db/app",
            "host=db password=sesame",
            "password='ses ame",
            "ftp://me:sesame@db",
        ] {
            let shown = format!("{:?}", typed.parse::<BackendUrl>());
            assert!(!shown.contains("ses"), "{shown}");
        }
    }

    #[test]
    fn a_fuzzed_url_is_refused_or_read_back() {
        let samples =
            ["jdbc:mysql://me:sesame@db/app", "zk://a,b/c?sesame", "kubernetes", "me:sesame@db"];
        fuzz::texts(&samples, |typed| match typed.parse::<BackendUrl>() {
            Ok(url) => assert_eq!(url.expose().parse(), Ok(url)),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }

    #[test]
    fn no_characters_around_a_password_make_it_show() {
        fuzz::values((fuzz::text(), fuzz::text()), |(before, after)| {
            let password = [&before, fuzz::PASSWORD, &after].concat();
            for typed in [
                format!("redis://me:{password}@db/0"),
                format!("mysql://db/app?password={password}"),
            ] {
                fuzz::assert_safe_to_show(typed.parse::<BackendUrl>().unwrap());
            }
        });
    }
}
