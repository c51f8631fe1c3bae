//! The TLS client, from the URL's files and the configured certificates.

use std::path::Path;

use tokio_rustls::TlsConnector;

use super::url::Target;
use crate::lock::{Error, Result, printable};
use crate::store::Tls;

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
    Tls { ca, identity }.connector().map(Some)
}

fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).map_err(|error| {
        Error::Invalid(format!("cannot read {}: {error}", printable(&file.to_string_lossy())))
    })
}
