//! TLS clients that accept the same certificates as psql, mysql, redis-cli and kubectl do.
#![allow(dead_code, reason = "each feature uses a part")]

mod pem;
mod verifier;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys};

use self::pem::{certificates, not_pem};
use self::verifier::Verifier;
pub use self::verifier::{CertificateCheck, Roots};
use super::Tls;
use crate::lock::{Error, Result};

impl Tls {
    /// The roots to trust: those given, or else the system's.
    pub(crate) fn roots(&self) -> Result<Roots> {
        let given = self.ca.as_ref().map(|pem| certificates("CA certificate", pem));
        Ok(given.transpose()?.map_or(Roots::System, Roots::Given))
    }

    pub(crate) fn client_config(&self, check: CertificateCheck) -> Result<ClientConfig> {
        let identity = self.identity.as_ref().map(|(chain, key)| identity(chain, key));
        client_config(self.roots()?, check, identity.transpose()?)
    }
}

pub fn client_config(
    roots: Roots,
    check: CertificateCheck,
    identity: Option<CertifiedKey>,
) -> Result<ClientConfig> {
    let provider = provider();
    let verifier =
        Verifier { roots, check, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Invalid(format!("TLS cannot be set up: {error}")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    })
}

/// A client's certificate chain and key, from PEM.
pub fn identity(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let unusable = |error| Error::Invalid(format!("the client certificate is unusable: {error}"));
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| not_pem("client key"))?;
    let key = provider().key_provider.load_private_key(key).map_err(unusable)?;
    let identity = CertifiedKey::new(certificates("client certificate", chain)?, key);
    match identity.keys_match() {
        Err(error @ rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err(unusable(error))
        }
        // rustls cannot parse an X.509 version 1 certificate, but only the server needs to parse
        // it.
        _ => Ok(identity),
    }
}

/// Makes dlock's cryptography the default of rustls, unless the program has chosen its own.
/// Libraries that build their own TLS settings need that.
pub fn install_crypto() {
    let _ = default_provider().install_default();
}

fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(default_provider()))
}
