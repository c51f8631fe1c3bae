//! The TLS client, from the URL's files and the configured certificates.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::url::Target;
use crate::lock::{Error, Result, printable};
use crate::store::{Tls, install_crypto};

/// None for plain TCP. Files are read each time, so that a renewed certificate takes effect.
pub fn connector(target: &Target, given: &Tls) -> Result<Option<TlsConnector>> {
    let ca = match (&given.ca, &target.ca_file) {
        (None, Some(file)) => Some(read(file)?),
        (ca, _) => ca.clone(),
    };
    let identity = match (&given.identity, &target.cert_file, &target.key_file) {
        (None, Some(chain), Some(key)) => Some((read(chain)?, read(key)?)),
        (identity, ..) => identity.clone(),
    };
    if !target.tls && ca.is_none() && identity.is_none() {
        return Ok(None);
    }
    install_crypto();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(pem) => certificates("CA certificate", &pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let provider = CryptoProvider::get_default().expect("a provider was just installed");
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Invalid(format!("TLS cannot be set up: {error}")))?
        .with_root_certificates(roots);
    let config = match identity {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => {
            let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| not_pem("client key"))?;
            builder
                .with_client_auth_cert(certificates("client certificate", &chain)?, key)
                .map_err(|error| {
                    Error::Invalid(format!("the client certificate is unusable: {error}"))
                })?
        }
    };
    Ok(Some(Arc::new(config).into()))
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| not_pem(what))
}

fn not_pem(what: &str) -> Error {
    Error::Invalid(format!("the {what} is not valid PEM"))
}

fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).map_err(|error| {
        Error::Invalid(format!("cannot read {}: {error}", printable(&file.to_string_lossy())))
    })
}
