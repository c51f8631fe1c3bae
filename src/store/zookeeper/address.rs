//! What a `zk://` URL says: servers, root, credentials and certificates.

use std::sync::Arc;

use base64::Engine;
use itertools::Itertools;
use tokio_rustls::TlsConnector;
use zookeeper_client as zk;

use crate::lock::{Error, Result};
use crate::store::tls::CertificateCheck;
use crate::store::url::{UrlParts, invalid, read_file, unescape};
use crate::store::{Config, Credentials, Tls, install_crypto};

/// The ensemble's servers, and the credentials for them.
pub struct Address {
    /// `host:port` pairs with commas between them.
    pub hosts: String,
    /// The URL's path, with no slash at its end. `None` if the URL has no path.
    pub root: Option<String>,
    /// Whether only their creator's identity may use new nodes.
    pub private_nodes: bool,
    /// The TLS settings in two forms: for the client library's sessions, and for `srvr` probes.
    pub tls: Option<(zk::TlsOptions, TlsConnector)>,
    login: Option<(String, String)>,
    sasl: bool,
}

impl Address {
    pub fn parse(config: &Config) -> Result<Self> {
        const DEFAULT_PORT: u16 = 2181;
        let parts @ UrlParts { scheme, login, path, .. } = &UrlParts::of(config.url.expose())?;
        let login = read_login(login, &config.credentials)?;
        // `a/root,b/root` is a likely mistake for `a,b/root`. Taking `root,b/root` as the root
        // would silently give a separate set of locks.
        if path.contains(',') {
            return Err(invalid("has a comma after its root begins: write zk://a,b/root"));
        }
        let hosts = parts.hosts(DEFAULT_PORT)?.iter().join(",");
        let root = (!path.is_empty()).then(|| unescape(&format!("/{path}"))).transpose()?;

        let (mut sasl, mut private_nodes) = (false, login.is_some());
        let (mut tls, mut cert, mut key) = (config.tls.clone(), None, None);
        for (name, value) in parts.options()? {
            match (&*name, &*value.to_ascii_lowercase()) {
                ("auth", method @ ("digest" | "sasl")) => sasl = method == "sasl",
                ("acl", acl @ ("creator" | "open")) => private_nodes = acl == "creator",
                ("ca", _) => tls.ca = tls.ca.or(Some(read_file(&value)?)),
                ("cert", _) => cert = Some(read_file(&value)?),
                ("key", _) => key = Some(read_file(&value)?),
                _ => {
                    return Err(invalid(
                        "has an unknown option: the options are auth=digest|sasl, \
                         acl=creator|open, ca=FILE, cert=FILE and key=FILE",
                    ));
                }
            }
        }
        if cert.is_some() != key.is_some() {
            return Err(invalid("needs both cert and key, or neither"));
        }
        if sasl && login.is_none() {
            return Err(invalid("needs user:password@ for auth=sasl"));
        }
        tls.identity = tls.identity.or(cert.zip(key));
        let secure = *scheme == "zks" || tls != Tls::default();
        let tls = secure.then(|| tls_clients(&tls)).transpose()?;
        Ok(Self { hosts, root, private_nodes, tls, login, sasl })
    }

    /// A connector with the credentials.
    pub fn connector(&self) -> zk::Connector {
        let connector = zk::Client::connector();
        match self.login.clone() {
            Some((user, password)) if self.sasl => {
                connector.with_sasl(zk::SaslOptions::digest_md5(user, password))
            }
            Some((user, password)) => {
                connector.with_auth("digest", format!("{user}:{password}").as_bytes())
            }
            None => connector,
        }
    }
}

/// The user and password, from those that are `given` or else from the part of the URL before `@`.
fn read_login(written: &str, given: &Credentials) -> Result<Option<(String, String)>> {
    let (user, password) = written.split_once(':').unzip();
    let user = user.or(Some(written).filter(|user| !user.is_empty()));
    let in_url = Credentials {
        user: user.map(unescape).transpose()?,
        password: password.map(unescape).transpose()?,
        password_file: None,
    };
    match given.or(in_url) {
        Credentials { password_file: Some(_), .. } => {
            Err(Error::Invalid("ZooKeeper takes a password, and not a password file".into()))
        }
        Credentials { user: Some(_), password: None, .. } => {
            Err(invalid("has a user but no password"))
        }
        Credentials { user: None, password: Some(_), .. } => {
            Err(invalid("has no user to go with the password"))
        }
        Credentials { user, password, .. } => Ok(user.zip(password)),
    }
}

fn tls_clients(tls: &Tls) -> Result<(zk::TlsOptions, TlsConnector)> {
    let connector = Arc::new(tls.client_config(CertificateCheck::Name)?).into();
    // The client library builds its own TLS settings, which need a default crypto provider.
    install_crypto();
    // The client library takes roots only as PEM.
    let mut roots = String::new();
    for root in tls.roots()?.certificates().iter() {
        roots.push_str("-----BEGIN CERTIFICATE-----\n");
        base64::engine::general_purpose::STANDARD.encode_string(root, &mut roots);
        roots.push_str("\n-----END CERTIFICATE-----\n");
    }
    let unusable = |error| Error::Invalid(format!("the certificates are unusable: {error}"));
    let mut options = zk::TlsOptions::new().with_pem_ca(&roots).map_err(unusable)?;
    if let Some((cert, key)) = &tls.identity {
        let (cert, key) = (String::from_utf8_lossy(cert), String::from_utf8_lossy(key));
        options = options.with_pem_identity(&cert, &key).map_err(unusable)?;
    }
    Ok((options, connector))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    fn parse(url: &str) -> Result<Address> {
        Address::parse(&Config::new(url.parse()?))
    }

    #[test]
    fn a_url_gives_servers_root_and_login() {
        let address = parse("ZK://me:p%40ss@a, b:2182,[::1]:3/apps/locks/?Auth=SASL\n").unwrap();
        assert_eq!(address.hosts, "a:2181,b:2182,[::1]:3");
        assert_eq!(address.root.as_deref(), Some("/apps/locks"));
        assert_eq!(address.login, Some(("me".into(), "p@ss".into())));
        assert!(address.sasl && address.private_nodes);
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in [
            "zk://me:sesame",
            "zk://a,,b",
            "zk://a/root,b/root",
            "zk://a?sesame",
            "zk://sesame@a",
            "zk://a,password=sesame",
        ] {
            let Err(Error::Invalid(message)) = parse(url) else { panic!("{url} was accepted") };
            assert!(!message.contains("ses"), "{message}");
        }
    }

    #[test]
    fn a_fuzzed_url_is_refused_safely_or_has_hosts() {
        let samples =
            ["zk://me:sesame@a,b:2182,[::1]:3/apps/locks?auth=sasl&acl=open", "zk://me:sesame@a"];
        fuzz::texts(&samples, |typed| match parse(typed) {
            Ok(address) => assert!(address.hosts.split(',').all(|host| host.contains(':'))),
            Err(error) => fuzz::assert_safe_to_show(error),
        });
    }

    #[test]
    fn any_escaped_password_is_read_back() {
        fuzz::values(fuzz::text(), |password| {
            let address = parse(&format!("zk://me:{}@a", fuzz::escaped(&password))).unwrap();
            assert_eq!(address.login, Some(("me".into(), password)));
        });
    }
}
