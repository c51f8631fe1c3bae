//! The flags of the operator's HTTPS listener.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::Duration;

use crate::api::duration;

/// How the claim API is served.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "server")]
#[command(next_help_heading = "Claim API")]
pub struct ServerOptions {
    /// Where to serve the claim API and the webhook, over HTTPS
    #[arg(long, env = "DLOCK_LISTEN", value_name = "ADDRESS", default_value = "0.0.0.0:8443")]
    #[arg(value_parser = parse_address)]
    pub listen: SocketAddr,

    /// The operator's Service, whose names the certificate covers
    #[arg(long, env = "DLOCK_SERVICE", value_name = "NAME", default_value = "dlock")]
    pub service: String,

    /// More host names or addresses for the certificate
    #[arg(long, env = "DLOCK_TLS_HOSTS", value_name = "HOSTS", value_delimiter = ',')]
    pub tls_hosts: Vec<String>,

    /// The Secret in which the operator keeps its certificate authority
    #[arg(long, env = "DLOCK_TLS_SECRET", value_name = "NAME", default_value = "dlock-tls")]
    pub tls_secret: String,

    /// How long each of the operator's certificate authorities lasts
    #[arg(long, env = "DLOCK_TLS_LIFETIME", value_name = "DURATION", default_value = "3650d")]
    #[arg(value_parser = parse_lifetime)]
    pub tls_lifetime: Duration,

    /// Serve tls.crt and tls.key from this Secret, and publish its ca.crt, in place of the
    /// operator's own authority
    #[arg(long, env = "DLOCK_TLS_FROM_SECRET", value_name = "NAME")]
    pub tls_from_secret: Option<String>,

    /// The MutatingWebhookConfiguration whose caBundle to keep current
    #[arg(long, env = "DLOCK_WEBHOOK_CONFIGURATION", value_name = "NAME")]
    pub webhook_configuration: Option<String>,

    /// The most claims that one namespace may have through this replica
    #[arg(long, env = "DLOCK_MAX_CLAIMS_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value = "20000")]
    pub max_claims_per_namespace: NonZeroUsize,

    /// The most requests that one namespace may have waiting on this replica
    #[arg(long, env = "DLOCK_MAX_WAITS_PER_NAMESPACE", value_name = "N", default_value = "4500")]
    pub max_waits_per_namespace: NonZeroUsize,

    /// The most tokens of one namespace that this replica checks with the API server in a minute
    #[arg(long, env = "DLOCK_MAX_TOKEN_REVIEWS_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value = "6000")]
    pub max_token_reviews_per_namespace: NonZeroUsize,

    /// The most connections that one namespace may have to this replica
    #[arg(long, env = "DLOCK_MAX_CONNECTIONS_PER_NAMESPACE", value_name = "N")]
    #[arg(default_value = "5000")]
    pub max_connections_per_namespace: NonZeroUsize,

    /// The most connections that all namespaces together may have to this replica
    #[arg(long, env = "DLOCK_MAX_CONNECTIONS", value_name = "N", default_value = "10000")]
    pub max_connections: NonZeroUsize,

    /// The most connections, besides those, that have shown no valid token
    #[arg(long, env = "DLOCK_MAX_ANONYMOUS_CONNECTIONS", value_name = "N", default_value = "1000")]
    pub max_anonymous_connections: NonZeroUsize,

    /// How long a new connection has for its handshake and the headers of its first request
    #[arg(long, env = "DLOCK_FIRST_REQUEST_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "10s", value_parser = parse_timeout)]
    pub first_request_timeout: Duration,

    /// How long a connection has, after an answer, for the headers of its next request
    // Longer than the 90 s after which Go's and Rust's clients close a connection themselves.
    #[arg(long, env = "DLOCK_IDLE_TIMEOUT", value_name = "DURATION", default_value = "2m")]
    #[arg(value_parser = parse_timeout)]
    pub idle_timeout: Duration,
}

impl ServerOptions {
    /// The host names and addresses that the certificate covers, for an operator in `namespace`.
    pub(super) fn hosts(&self, namespace: &str) -> Vec<String> {
        let service = self.service.trim();
        let qualified =
            ["", ".svc", ".svc.cluster.local"].map(|end| format!("{service}.{namespace}{end}"));
        // The loopback names are for `kubectl port-forward`.
        let fixed = [service, "localhost", "127.0.0.1", "::1"];
        let extra = self.tls_hosts.iter().map(|host| host.trim()).filter(|host| !host.is_empty());
        qualified.into_iter().chain(fixed.into_iter().chain(extra).map(String::from)).collect()
    }
}

fn parse_address(typed: &str) -> Result<SocketAddr, &'static str> {
    let typed = typed.trim();
    let address = match typed.strip_prefix(':') {
        Some(port) => port.parse().ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
        None => typed.parse().ok(),
    };
    address.ok_or("expected an address and port, such as 0.0.0.0:8443 or [::]:8443")
}

fn parse_lifetime(typed: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(20)..=Duration::from_secs(36_500 * 86_400);
    let lifetime = duration::parse(typed)?;
    allowed.contains(&lifetime).then_some(lifetime).ok_or_else(|| "expected 20s to 36500d".into())
}

fn parse_timeout(typed: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(86_400);
    let timeout = duration::parse(typed)?;
    allowed.contains(&timeout).then_some(timeout).ok_or_else(|| "expected 1s to 24h".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn fuzzed_addresses_are_refused_or_read_back() {
        fuzz::texts(&[":8443", "0.0.0.0:8443", "[::]:8443"], |typed| {
            if let Ok(address) = parse_address(typed) {
                assert_eq!(parse_address(&address.to_string()), Ok(address));
            }
        });
    }
}
