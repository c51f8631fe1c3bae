//! A TLS client for stores that make their own connections.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::{Tls, install_crypto};
use crate::lock::{Error, Result};

impl Tls {
    /// The roots to trust: those given, or else the system's.
    pub(super) fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        match &self.ca {
            Some(pem) => certificates("CA certificate", pem),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }

    pub(super) fn connector(&self) -> Result<TlsConnector> {
        install_crypto();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.roots()?);
        let provider = CryptoProvider::get_default().expect("a provider was just installed");
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Invalid(format!("TLS cannot be set up: {error}")))?
            .with_root_certificates(roots);
        let Some((chain, key)) = &self.identity else {
            return Ok(Arc::new(builder.with_no_client_auth()).into());
        };
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| not_pem("client key"))?;
        let config = builder
            .with_client_auth_cert(certificates("client certificate", chain)?, key)
            .map_err(|error| {
                Error::Invalid(format!("the client certificate is unusable: {error}"))
            })?;
        Ok(Arc::new(config).into())
    }
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| not_pem(what))
}

fn not_pem(what: &str) -> Error {
    Error::Invalid(format!("the {what} is not valid PEM"))
}
