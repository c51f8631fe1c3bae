//! Getting a certificate from a Secret: the operator's own, or the user's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::authority::Authorities;
use crate::server::ServerOptions;
use crate::server::clock::wall_clock;

/// The bundle's key, in Secrets and ConfigMaps.
pub(super) const CA_KEY: &str = "ca.crt";
pub(super) const RETRY_AFTER: Duration = Duration::from_secs(2);
/// The longest time between two checks, in case the wall clock jumps or a copy of the bundle is
/// deleted.
pub(super) const RECHECK_EVERY: Duration = Duration::from_secs(3600);

const AUTHORITIES_KEY: &str = "authorities.json";
const TIMEOUT: Duration = Duration::from_secs(10);

/// What to serve, and what clients must trust.
pub struct Identity {
    pub config: Arc<ServerConfig>,
    pub bundle: Arc<str>,
}

pub struct CertificateSource {
    pub secrets: Api<Secret>,
    pub name: String,
    /// None when the Secret is the user's.
    own: Option<OwnAuthorities>,
}

struct OwnAuthorities {
    hosts: Vec<String>,
    lifetime: Duration,
    /// The CAs that the Secret held when it was last read or written.
    authorities: Authorities,
}

impl CertificateSource {
    pub fn new(options: &ServerOptions, client: kube::Client, namespace: &str) -> Self {
        let users = super::named(options.tls_from_secret.as_deref());
        let own = users.is_none().then(|| OwnAuthorities {
            hosts: options.hosts(namespace),
            lifetime: options.tls_lifetime,
            authorities: Authorities::default(),
        });
        let name = users.unwrap_or(options.tls_secret.trim()).to_owned();
        Self { secrets: Api::namespaced(client, namespace), name, own }
    }

    /// Reads the Secret, having first brought it up to date if it is the operator's own.
    pub async fn load(&mut self) -> anyhow::Result<Identity> {
        let loaded = tokio::time::timeout(TIMEOUT, self.try_load()).await;
        let loaded = loaded.context("the API server does not answer").flatten();
        loaded.with_context(|| format!("cannot get a certificate from Secret {}", self.name))
    }

    async fn try_load(&mut self) -> anyhow::Result<Identity> {
        let Some(own) = &mut self.own else {
            let secret = self.secrets.get_opt(&self.name).await?.context("it does not exist")?;
            return users_identity(&secret);
        };
        // Each write is conditional, so replicas that race all end up with the winner's CAs.
        loop {
            match own.store(&self.secrets, &self.name).await {
                Err(error) if is_lost_race(&error) => {}
                result => break result?,
            }
        }
        let authority = own.authorities.serving(wall_clock()).context("it has no authority")?;
        let (certificate, key) = authority.issue(&own.hosts)?;
        let config = server_config(certificate.as_bytes(), key.as_bytes())?;
        Ok(Identity { config, bundle: own.authorities.bundle().into() })
    }

    /// How long until rotation next has something to do.
    pub fn until_due(&self) -> Option<Duration> {
        let now = wall_clock();
        Some(Duration::from_secs(self.own.as_ref()?.authorities.next_change(now)? - now))
    }
}

impl OwnAuthorities {
    async fn store(&mut self, secrets: &Api<Secret>, name: &str) -> anyhow::Result<()> {
        let mut secret = secrets.get_opt(name).await?.unwrap_or_default();
        let known = match entry(&secret, AUTHORITIES_KEY) {
            Some(json) => Authorities::decode(json).context(AUTHORITIES_KEY)?,
            None if entry(&secret, "tls.crt").is_some() => {
                bail!("the operator did not make it; name it with --tls-from-secret")
            }
            // A deleted Secret is put back as it was, since running pods trust those authorities.
            None => self.authorities.clone(),
        };
        let authorities = known.rotated(wall_clock(), self.lifetime)?;
        let data = Some(BTreeMap::from([
            (AUTHORITIES_KEY.to_owned(), ByteString(authorities.encode())),
            (CA_KEY.to_owned(), ByteString(authorities.bundle().into())),
        ]));
        if secret.data != data {
            (secret.data, secret.metadata.name) = (data, Some(name.to_owned()));
            match secret.metadata.resource_version {
                Some(_) => secrets.replace(name, &PostParams::default(), &secret).await?,
                None => secrets.create(&PostParams::default(), &secret).await?,
            };
        }
        self.authorities = authorities;
        Ok(())
    }
}

fn is_lost_race(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409)
}

fn entry<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    let bytes = &secret.data.as_ref()?.get(key)?.0;
    Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .filter(|bytes| !bytes.is_empty())
}

fn users_identity(secret: &Secret) -> anyhow::Result<Identity> {
    let chain = entry(secret, "tls.crt").context("it has no tls.crt")?;
    let key = entry(secret, "tls.key").context("it has no tls.key")?;
    // Keep only the certificates. The bundle is published, and some tools put the private key in
    // the same file.
    let bundle =
        only_certificates(&String::from_utf8_lossy(entry(secret, CA_KEY).unwrap_or(chain)));
    if bundle.is_empty() {
        bail!("its ca.crt, or without that its tls.crt, holds no PEM certificate");
    }
    Ok(Identity { config: server_config(chain, key)?, bundle: bundle.into() })
}

fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let bodies = pem.split(BEGIN).skip(1).filter_map(|rest| rest.split_once(END));
    bodies.flat_map(|(body, _)| [BEGIN, body, END, "\n"]).collect()
}

fn server_config(chain: &[u8], key: &[u8]) -> anyhow::Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>();
    let chain = chain.ok().context("tls.crt is not PEM")?;
    let key =
        PrivateKeyDer::from_pem_slice(key).ok().context("tls.key holds no PEM private key")?;
    let provider = CryptoProvider::get_default().context("no cryptography is installed")?;
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let config = builder.with_no_client_auth().with_single_cert(chain, key);
    let mut config = config.context("tls.crt and tls.key do not make a pair")?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// Treats an empty flag as unset, since a template may leave it empty.
pub(super) fn named(flag: Option<&str>) -> Option<&str> {
    flag.map(str::trim).filter(|name| !name.is_empty())
}
