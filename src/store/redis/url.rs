//! What a Redis URL says.

use std::path::PathBuf;

use itertools::Itertools;

use crate::lock::Result;
use crate::store::failover::parse_fencing;
pub use crate::store::url::HostPort;
use crate::store::url::{UrlParts, invalid, unescape};
use crate::store::{Config, Credentials};

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// What a URL says.
#[derive(Clone, Default)]
pub struct RedisUrl {
    pub topology: Topology,
    pub hosts: Vec<HostPort>,
    pub database: u32,
    pub login: Login,
    /// A file whose password replaces the one in `login`. It is read at each connect.
    pub password_file: Option<PathBuf>,
    pub sentinel_login: Login,
    pub tls: bool,
    pub ca_file: Option<String>,
    pub cert_file: Option<String>,
    pub key_file: Option<String>,
    /// How many replicas must acknowledge a write, in place of the default.
    pub replicas: Option<u32>,
    pub external_fencing: Option<bool>,
}

/// What kind of servers the URL's hosts are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Topology {
    /// A primary, and perhaps its replicas.
    #[default]
    Standalone,
    /// Sentinels that watch the primary of this name.
    Sentinel(String),
    Cluster,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

impl RedisUrl {
    /// What the URL says, with the credentials that are given beside it.
    pub fn from_config(config: &Config) -> Result<Self> {
        let target = Self::parse(config.url.expose())?;
        let Self { login: Login { user, password }, password_file, .. } = target;
        let Credentials { user, password, password_file } =
            config.credentials.or(Credentials { user, password, password_file });
        Ok(Self { login: Login { user, password }, password_file, ..target })
    }

    pub fn parse(url: &str) -> Result<Self> {
        let parts @ UrlParts { scheme, login, path, .. } = &UrlParts::of(url)?;
        let (transport, topology) = scheme.split_once('+').unwrap_or((scheme, ""));
        // As in redis-cli, a login without a colon is the password and not the user name.
        let (user, password) = login.split_once(':').unwrap_or(("", login));
        let given = |part: &str| (!part.is_empty()).then(|| unescape(part)).transpose();
        let login = Login { user: given(user)?, password: given(password)? };
        let mut path = path.split('/').filter(|part| !part.is_empty());
        let (topology, port) = match topology {
            "sentinel" => {
                let name = path.next().ok_or_else(|| {
                    invalid("must name the primary, as in redis+sentinel://s1,s2,s3/mymaster")
                })?;
                (Topology::Sentinel(unescape(name)?), SENTINEL_PORT)
            }
            "cluster" => (Topology::Cluster, SERVER_PORT),
            _ => (Topology::Standalone, SERVER_PORT),
        };
        let mut target = Self {
            topology,
            hosts: parts.hosts(port)?.into_iter().unique().collect(),
            database: path.next().map_or(Ok(0), |text| number("database", text))?,
            login,
            tls: matches!(transport, "rediss" | "valkeys"),
            ..Self::default()
        };
        if path.next().is_some() {
            return Err(invalid("has more after the database number"));
        }
        for (name, value) in parts.options()? {
            target.set(&name, value)?;
        }
        if target.topology == Topology::Cluster && target.database != 0 {
            return Err(invalid("names a database, and on Cluster dlock uses only database 0"));
        }
        if target.cert_file.is_some() != target.key_file.is_some() {
            return Err(invalid("must have both ssl_certfile and ssl_keyfile, or neither"));
        }
        Ok(target)
    }

    fn set(&mut self, option: &str, value: String) -> Result<()> {
        match option {
            "db" => self.database = number("database", &value)?,
            "replicas" => self.replicas = Some(number("count of replicas", &value)?),
            "fencing" => self.external_fencing = Some(parse_fencing(&value)?),
            "username" => self.login.user = Some(value),
            "password" => self.login.password = Some(value),
            "password_file" => self.password_file = Some(value.into()),
            "sentinel_username" => self.sentinel_login.user = Some(value),
            "sentinel_password" => self.sentinel_login.password = Some(value),
            "ssl_ca_certs" => self.ca_file = Some(value),
            "ssl_certfile" => self.cert_file = Some(value),
            "ssl_keyfile" => self.key_file = Some(value),
            _ => {
                return Err(invalid(
                    "has an unknown option; the options are db, replicas, fencing, username, \
                     password, password_file, sentinel_username, sentinel_password, ssl_ca_certs, \
                     ssl_certfile and ssl_keyfile",
                ));
            }
        }
        Ok(())
    }
}

fn number(what: &str, text: &str) -> Result<u32> {
    text.parse().map_err(|_| invalid(&format!("has a {what} that is not a whole number")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn hosts_get_their_default_port() {
        let hosts = |url| RedisUrl::parse(url).unwrap().hosts.iter().join(" ");
        assert_eq!(hosts("redis://A, b:1,[::1],[::1]:2,a/"), "a:6379 b:1 [::1]:6379 [::1]:2");
        assert_eq!(hosts("redis+sentinel://s1,s2:1/main"), "s1:26379 s2:1");
    }

    #[test]
    fn a_sentinel_url_names_the_primary_and_the_database() {
        let target =
            RedisUrl::parse("rediss+sentinel://u:p@s/main/3?sentinel_password=a@b").unwrap();
        assert_eq!(target.topology, Topology::Sentinel("main".into()));
        assert_eq!((target.database, target.tls), (3, true));
        assert_eq!(target.login.user.as_deref(), Some("u"));
        assert_eq!(target.sentinel_login.password.as_deref(), Some("a@b"));
    }

    #[test]
    fn passwords_are_read_escaped_or_not() {
        for url in ["redis://:a%40%2F%3F%23+@h", "redis://a@/?#+@h/0", "redis://h?password=a@/?#+"]
        {
            let Login { user, password } = RedisUrl::parse(url).unwrap().login;
            assert_eq!((user, password.as_deref()), (None, Some("a@/?#+")), "{url}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_and_not_repeated() {
        for (url, fault) in [
            ("redis://me:sesame", "port"),
            ("redis://:sesame@", "host"),
            ("redis://h/sesame", "database"),
            ("redis://h?sesame", "unknown option"),
            ("redis://h:6380,password=sesame,ssl=True", "no ?"),
            ("redis+sentinel://h/main&password=sesame", "no ?"),
            ("redis+sentinel://:sesame@h", "name the primary"),
            ("redis+cluster://h/1", "database 0"),
            ("rediss://h?ssl_certfile=sesame", "ssl_keyfile"),
        ] {
            let message = RedisUrl::parse(url).err().unwrap().to_string();
            assert!(message.contains(fault) && !message.contains("sesame"), "{message}");
        }
    }

    #[test]
    fn a_fuzzed_url_is_refused_safely_or_has_hosts() {
        let samples = [
            "rediss://me:sesame@a,b:1,[::1]/3?replicas=1",
            "redis+sentinel://s1,s2/main/0?sentinel_password=sesame&db=2",
            "redis+cluster://sesame@a?ssl_certfile=a&ssl_keyfile=b",
        ];
        fuzz::texts(&samples, |typed| match RedisUrl::parse(typed) {
            Ok(target) => assert!(target.hosts.iter().all(|at| !at.name.is_empty() && at.port > 0)),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }

    #[test]
    fn any_escaped_password_is_read_back() {
        fuzz::values(fuzz::text(), |text| {
            let password = format!("p{text}");
            let escaped = fuzz::escaped(&password);
            for url in
                [format!("redis://me:{escaped}@db"), format!("redis://db?password={escaped}")]
            {
                assert_eq!(RedisUrl::parse(&url).unwrap().login.password.as_ref(), Some(&password));
            }
        });
    }
}
