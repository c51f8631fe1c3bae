//! A database's URL, in the forms that libpq, JDBC and other drivers take.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::lock::{Result, printable};
use crate::store::failover::parse_fencing;
use crate::store::url::{HostPort, UrlParts, invalid, parse_port, unescape};
use crate::store::{BackendUrl, Config, Credentials};

/// The parts of a URL, unescaped. No error repeats any of them that could be a password.
pub struct Address {
    pub hosts: Vec<HostPort>,
    pub user: Option<String>,
    pub password: Option<String>,
    /// A file whose contents are used instead of `password`. It is read again at each login.
    pub password_file: Option<PathBuf>,
    pub database: Option<String>,
    /// The remaining parameters. Names are in lower case and without `-` or `_`, so that different
    /// drivers' spellings of one parameter match.
    parameters: BTreeMap<String, String>,
}

impl Address {
    /// The parts of the URL, with the credentials that are given beside it.
    pub fn from_config(config: &Config, default_port: u16) -> Result<Self> {
        let address = Self::parse(&config.url, default_port)?;
        let Self { user, password, password_file, .. } = address;
        let Credentials { user, password, password_file } =
            config.credentials.or(Credentials { user, password, password_file });
        Ok(Self { user, password, password_file, ..address })
    }

    pub fn parse(url: &BackendUrl, default_port: u16) -> Result<Self> {
        let parts @ UrlParts { login, hosts, path: database, .. } = &UrlParts::of(url.expose())?;
        // In the protocols of both PostgreSQL and MySQL, a NUL would cut a string short.
        if url.expose().contains("%00") || url.expose().contains('\0') {
            return Err(invalid("has an escape that is not text: write % as %25"));
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let mut parameters = BTreeMap::<String, String>::new();
        for (name, value) in parts.options()? {
            let name = name.replace(['-', '_'], "");
            // SQLAlchemy repeats these two for each server.
            match parameters.get_mut(&name).filter(|_| name == "host" || name == "port") {
                Some(list) => *list += &format!(",{value}"),
                None => drop(parameters.insert(name, value)),
            }
        }
        let mut part = |name: &str, written: &str| -> Result<Option<String>> {
            let text = parameters.remove(name).map_or_else(|| unescape(written), Ok)?;
            Ok(Some(text).filter(|text| !text.is_empty()))
        };
        let (user, password) = (part("user", user)?, part("password", password)?);
        let database = part("dbname", database)?;
        let password_file = part("passwordfile", "")?.map(PathBuf::from);
        let ports = part("port", "")?.unwrap_or_default();
        let port = |text: &str| if text.is_empty() { Ok(default_port) } else { parse_port(text) };
        let ports: Vec<_> = ports.split(',').map(port).collect::<Result<_>>()?;
        let hosts = part("host", hosts)?.ok_or_else(|| invalid("has no host"))?;
        if ports.len() > 1 && ports.len() != hosts.split(',').count() {
            return Err(invalid("must have one port, or one for each host"));
        }
        let hosts = hosts.split(',').zip(ports.into_iter().cycle());
        let hosts = hosts.map(|(host, port)| HostPort::parse(host, port)).collect::<Result<_>>()?;
        Ok(Self { hosts, user, password, password_file, database, parameters })
    }

    /// Removes a parameter that has any of these names, and gives its value.
    pub fn take(&mut self, names: &[&str]) -> Option<String> {
        names.iter().filter_map(|name| self.parameters.remove(*name)).reduce(|first, _| first)
    }

    pub fn has(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.parameters.contains_key(*name))
    }

    pub fn take_fencing(&mut self) -> Result<Option<bool>> {
        self.take(&["fencing"]).as_deref().map(parse_fencing).transpose()
    }

    /// Fails if a parameter that nothing has taken asks for security. Other drivers' tuning
    /// parameters can be ignored, but these cannot. The error recommends `tls_options`, which are
    /// spelled as in the server's own client.
    pub fn refuse_unmet_security(&self, tls_options: &str) -> Result<()> {
        const SIGNS: [&str; 6] = ["ssl", "tls", "cert", "keystore", "truststore", "requireauth"];
        let demands = |(name, value): &(&String, &String)| {
            SIGNS.iter().any(|sign| name.contains(sign))
                || (["channelbinding", "gssencmode"].contains(&name.as_str())
                    && *value == "require")
        };
        self.parameters.iter().find(demands).map_or(Ok(()), |(name, _)| {
            Err(invalid(&format!(
                "has the parameter {}, which dlock cannot honour: for TLS use {tls_options}",
                printable(name)
            )))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    fn parse(url: &str) -> Result<Address> {
        Address::parse(&url.parse()?, 5432)
    }

    #[test]
    fn hosts_have_their_own_ports() {
        let address = parse("postgres://a,b:6432,[::1],[::2]:7,%2Frun%2Fpg/app").unwrap();
        let hosts: Vec<_> = address.hosts.iter().map(HostPort::to_string).collect();
        assert_eq!(hosts, ["a:5432", "b:6432", "[::1]:5432", "[::2]:7", "/run/pg:5432"]);
        assert_eq!(address.database.as_deref(), Some("app"));
    }

    #[test]
    fn no_host_is_dropped_however_they_are_listed() {
        for url in [
            "postgresql+asyncpg:///app?host=a:1&host=b:2",
            "postgres:///app?host=a&port=1&host=b&port=2",
            "host=a,b port=1,2 dbname=app",
        ] {
            let address = parse(url).unwrap();
            assert_eq!(itertools::join(&address.hosts, " "), "a:1 b:2", "{url}");
            assert_eq!(address.database.as_deref(), Some("app"));
        }
        assert!(parse("host=a,b,c port=1,2").is_err());
    }

    #[test]
    fn passwords_are_read_escaped_or_not() {
        for (url, password) in [
            ("postgres://me:p%40ss%2F@db/app", "p@ss/"),
            ("postgres://me:p@s/s?#:@db/app\r\n", "p@s/s?#:"),
            ("jdbc:postgresql://db/app?user=me&password=a@b+c", "a@b+c"),
            ("postgres://me:x@db/app?application_name=a@b", "x"),
            ("postgres:///app?host=db&user=me&password=100%", "100%"),
        ] {
            let address = parse(url).unwrap();
            assert_eq!(address.password.as_deref(), Some(password));
            assert_eq!((address.user.as_deref(), &*address.hosts[0].name), (Some("me"), "db"));
        }
    }

    #[test]
    fn a_bad_url_names_its_fault_and_not_its_password() {
        for (url, fault) in [
            ("postgres://me:sesame/app", "port"),
            ("postgres://me:sesame@db:99999/app", "port"),
            ("postgres://me:sesame@/app", "no host"),
            ("jdbc:mysql://db/app;user=me;password=sesame", "no ?"),
            ("postgres://db/app&password=sesame", "no ?"),
            ("postgres://me:sesame@a,,b/app", "empty"),
            ("postgres://me:sesame%ff@db/app", "escape"),
            ("mysql://db/app?trustCertificateKeyStorePassword=sesame", "cannot honour"),
        ] {
            let error = parse(url).and_then(|url| url.refuse_unmet_security("")).unwrap_err();
            let message = error.to_string();
            assert!(message.contains(fault) && !message.contains("sesame"), "{message}");
        }
    }

    #[test]
    fn a_fuzzed_url_is_refused_safely_or_has_hosts() {
        let samples = [
            "postgres://me:sesame@a,b:6432,[::1]/app?application_name=a@b",
            "jdbc:mysql://db:3306/app?user=me&password=sesame",
            "postgres:///app?host=%2Frun&port=5&password=sesame&channel_binding=require",
        ];
        fuzz::texts(&samples, |typed| {
            match parse(typed).and_then(|url| url.refuse_unmet_security("").map(|()| url)) {
                Ok(url) => {
                    assert!(url.hosts.iter().all(|host| !host.name.is_empty() && host.port > 0))
                }
                Err(error) => fuzz::assert_safe_to_show(error),
            }
        });
    }

    #[test]
    fn any_escaped_password_is_read_back() {
        fuzz::values(fuzz::text(), |text| {
            let password = format!("p{}", text.replace('\0', ""));
            let escaped = fuzz::escaped(&password);
            for url in [
                format!("mysql://me:{escaped}@db/app"),
                format!("mysql://db/app?password={escaped}"),
            ] {
                assert_eq!(parse(&url).unwrap().password.as_ref(), Some(&password));
            }
        });
    }
}
