//! Which replica to ask, over which connections, and with which token.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use url::Url;

use super::config::RemoteConfig;
use crate::host;
use crate::lock::{Error, Instant, Result};
use crate::store::Tls;
use crate::store::tls::CertificateCheck;

/// How often the token and CA files are read again while requests succeed.
const REREAD_AFTER: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// One replica, a pool of connections to it, and the files as they were last read.
#[derive(Clone)]
pub struct Route {
    /// A URL with no slash at its end.
    pub server: Arc<str>,
    pub http: reqwest::Client,
    pub authorization: HeaderValue,
    ca: Option<Vec<u8>>,
    /// How many times the route has changed after a failure. It selects the replica.
    turn: usize,
}

pub struct Routes {
    config: RemoteConfig,
    servers: Vec<Arc<str>>,
    current: Mutex<CurrentRoute>,
}

struct CurrentRoute {
    route: Arc<Route>,
    read_at: Instant,
}

/// A request that is in flight. If this is dropped before `answered` is called, later requests use
/// fresh connections to the next replica. That covers a hung request, which its caller gives up on
/// by dropping it.
pub struct InFlightRequest<'a> {
    pub route: Arc<Route>,
    routes: Option<&'a Routes>,
}

impl InFlightRequest<'_> {
    pub fn answered(mut self) {
        self.routes = None;
    }
}

impl Drop for InFlightRequest<'_> {
    fn drop(&mut self) {
        if let Some(routes) = self.routes {
            routes.leave(&self.route);
        }
    }
}

impl Routes {
    pub fn new(config: RemoteConfig) -> Result<Self> {
        let servers = parse_servers(&config.server)?;
        let ca = config.ca_file.as_deref().map(|file| read("CA", file)).transpose()?;
        let route = Arc::new(Route {
            server: servers[0].clone(),
            authorization: read_authorization(&config.token_file)?,
            http: new_pool(ca.as_deref())?,
            ca,
            turn: 0,
        });
        Ok(Self {
            config,
            servers,
            current: Mutex::new(CurrentRoute { route, read_at: host::now() }),
        })
    }

    pub fn server_count(&self) -> usize {
        self.servers.len()
    }

    pub fn current(&self) -> Arc<Route> {
        let mut current = self.current.lock();
        if host::now() - current.read_at >= REREAD_AFTER {
            self.reread(&mut current);
        }
        current.route.clone()
    }

    pub fn attempt(&self) -> InFlightRequest<'_> {
        InFlightRequest { route: self.current(), routes: Some(self) }
    }

    pub fn has_newer_files_than(&self, used: &Route) -> bool {
        let mut current = self.current.lock();
        self.reread(&mut current);
        current.route.authorization != used.authorization || current.route.ca != used.ca
    }

    /// Reads the token and CA files again. A file that cannot be used is probably being rewritten,
    /// so its previous content stays in use.
    fn reread(&self, current: &mut CurrentRoute) {
        current.read_at = host::now();
        let route = Arc::make_mut(&mut current.route);
        if let Ok(authorization) = read_authorization(&self.config.token_file) {
            route.authorization = authorization;
        }
        if let Some(Ok(ca)) = self.config.ca_file.as_deref().map(|file| read("CA", file))
            && route.ca.as_ref() != Some(&ca)
            && let Ok(http) = new_pool(Some(&ca))
        {
            (route.http, route.ca) = (http, Some(ca));
        }
    }

    /// Moves on to fresh connections and the next replica.
    pub fn leave(&self, failed: &Route) {
        let mut current = self.current.lock();
        // If several requests fail on the same route, only the first one changes it.
        if current.route.turn != failed.turn {
            return;
        }
        let route = Arc::make_mut(&mut current.route);
        route.turn += 1;
        route.server = self.servers[route.turn % self.servers.len()].clone();
        if let Ok(http) = new_pool(route.ca.as_deref()) {
            route.http = http;
        }
    }
}

fn new_pool(ca: Option<&[u8]>) -> Result<reqwest::Client> {
    // A proxy that a pod has configured for the internet cannot reach the operator's Service.
    let builder = reqwest::Client::builder()
        .user_agent(crate::api::wire::USER_AGENT)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT);
    let tls =
        Tls { ca: ca.map(Into::into), identity: None }.client_config(CertificateCheck::Name)?;
    builder.tls_backend_preconfigured(tls).build().map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Error::Invalid(format!("cannot load the certificates to trust: {cause}"))
    })
}

fn read(what: &str, file: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(file).map_err(|error| {
        Error::Invalid(format!("cannot read the {what} file {}: {error}", file.display()))
    })?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())
}

fn read_authorization(file: &Path) -> Result<HeaderValue> {
    let token = read("token", file)?;
    match HeaderValue::from_bytes(&[b"Bearer ", &token[..]].concat()) {
        Ok(mut header) if !token.is_empty() => {
            header.set_sensitive(true);
            Ok(header)
        }
        _ => Err(Error::Invalid(format!("the token file {} must hold one token", file.display()))),
    }
}

fn parse_servers(list: &str) -> Result<Vec<Arc<str>>> {
    let typed = list.split(',').map(str::trim).filter(|typed| !typed.is_empty());
    let servers = typed.map(parse_server).collect::<Result<Vec<_>>>()?;
    if servers.is_empty() {
        return Err(Error::Invalid("the operator's URL is empty".into()));
    }
    Ok(servers)
}

fn parse_server(typed: &str) -> Result<Arc<str>> {
    let scheme = if typed.contains("://") { "" } else { "https://" };
    // What was typed is not repeated, because it may hold a password.
    let invalid = |fault: &str| Error::Invalid(format!("the operator's URL {fault}"));
    let url = Url::parse(&[scheme, typed].concat())
        .map_err(|error| invalid(&format!("is not valid: {error}")))?;
    if url.scheme() != "https" {
        return Err(invalid("must start with https://"));
    }
    if !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some() {
        return Err(invalid("must have no user, password, query or fragment"));
    }
    Ok(url.as_str().trim_end_matches('/').into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn servers_are_read_as_people_type_them() {
        let servers = parse_servers(" HTTPS://a:8443/ , b.svc,\r\n").unwrap();
        assert_eq!(servers, ["https://a:8443", "https://b.svc"].map(Arc::<str>::from));
    }

    #[test]
    fn the_token_is_never_sent_in_clear_and_a_password_never_shown() {
        for typed in ["http://a", "", "https://me:sesame@a", "https://a?x=sesame", "https://"] {
            let error = parse_servers(typed).unwrap_err().to_string();
            assert!(error.contains("URL") && !error.contains("sesame"), "{error}");
        }
    }

    #[test]
    fn fuzzed_servers_are_refused_safely_or_use_tls() {
        fuzz::texts(&["https://a:8443/, b.svc", "https://me:sesame@[::1]", "a?sesame"], |typed| {
            match parse_servers(typed) {
                Ok(servers) => assert!(servers.iter().all(|url| url.starts_with("https://"))),
                Err(error) => fuzz::assert_safe_to_show(error),
            }
        });
    }
}
