//! TLS, as a URL's parameters and a backend's certificates ask for it together.

use super::address::{Address, invalid};
use crate::lock::{Error, Result, printable};
use crate::store::Tls;

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Off,
    IfOffered,
    Unverified,
    VerifyCa,
    VerifyFull,
}

pub struct TlsSettings {
    /// None leaves it to the driver, which uses TLS if the server offers it.
    pub mode: Option<TlsMode>,
    pub certificates: Tls,
}

impl TlsSettings {
    /// Takes the parameters about TLS out of `address`, and reads the files that they name.
    pub fn take(address: &mut Address, given: &Tls) -> Result<Self> {
        let asked = take_mode(address)?;
        let ca = address.take(&["sslrootcert", "sslca", "serversslcert"]);
        let wants_verifying = ca.is_some() || given.ca.is_some();
        let ca = read(ca.filter(|path| path != "system"))?;
        let identity = match (read(address.take(&["sslcert"]))?, read(address.take(&["sslkey"]))?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(invalid("must have both sslcert and sslkey, or neither")),
        };
        let certificates =
            Tls { ca: given.ca.clone().or(ca), identity: given.identity.clone().or(identity) };
        if certificates.ca.as_deref().is_some_and(|pem| !has_certificate(pem)) {
            return Err(Error::Invalid("the CA file holds no certificate in PEM".into()));
        }
        let mode = match asked {
            Some(TlsMode::Off) if *given == Tls::default() => asked,
            // As in libpq.
            Some(TlsMode::Unverified) if wants_verifying => Some(TlsMode::VerifyCa),
            Some(mode) if mode >= TlsMode::Unverified => asked,
            _ if wants_verifying || certificates.identity.is_some() => Some(TlsMode::VerifyFull),
            _ => asked,
        };
        Ok(Self { mode, certificates })
    }
}

fn take_mode(address: &mut Address) -> Result<Option<TlsMode>> {
    use TlsMode::{IfOffered, Off, Unverified, VerifyCa, VerifyFull};
    let mut take = |name: &str, if_true: TlsMode, if_false: Option<TlsMode>| {
        let Some(value) = address.take(&[name]) else { return Ok(None) };
        Ok(Some(match value.to_ascii_lowercase().replace('_', "-").as_str() {
            "false" | "0" | "no" => return Ok(if_false),
            "true" | "1" | "yes" | "" => if_true,
            "disable" | "disabled" => Off,
            "allow" | "prefer" | "preferred" => IfOffered,
            "require" | "required" | "trust" | "skip-verify" | "no-verify" => Unverified,
            "verify-ca" => VerifyCa,
            "verify-full" | "verify-identity" => VerifyFull,
            _ => {
                let modes = "disable, prefer, require, verify-ca or verify-full";
                return Err(invalid(&format!("has an unknown {name}: use {modes}")));
            }
        }))
    };
    let mode = take("sslmode", VerifyFull, Some(Off))?;
    let switch = take("ssl", VerifyFull, Some(Off))?
        .max(take("tls", VerifyFull, Some(Off))?)
        .max(take("usessl", Unverified, Some(Off))?)
        .max(take("requiressl", Unverified, None)?);
    let verifying = take("verifyservercertificate", VerifyCa, None)?;
    Ok(mode.or(if switch == Some(Off) { switch } else { switch.max(verifying) }))
}

fn read(path: Option<String>) -> Result<Option<Vec<u8>>> {
    let read = |path: String| {
        let unreadable = |error| format!("cannot read {}: {error}", printable(&path));
        std::fs::read(&path).map_err(|error| Error::Invalid(unreadable(error)))
    };
    path.map(read).transpose()
}

fn has_certificate(pem: &[u8]) -> bool {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    CertificateDer::from_pem_slice(pem).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    fn mode(query: &str, given: &Tls) -> Result<Option<TlsMode>> {
        let mut address = Address::parse(&format!("mysql://db/app?{query}").parse()?, 1)?;
        let settings = TlsSettings::take(&mut address, given)?;
        address.refuse_unmet_security().map(|()| settings.mode)
    }

    #[test]
    fn each_drivers_spelling_is_understood() {
        for (query, expected) in [
            ("serverTimezone=UTC", None),
            ("ssl=true", Some(TlsMode::VerifyFull)),
            ("ssl=true&sslmode=require", Some(TlsMode::Unverified)),
            ("useSSL=false&verifyServerCertificate=true", Some(TlsMode::Off)),
            ("useSSL=true&requireSSL=false", Some(TlsMode::Unverified)),
            ("useSSL=true&verifyServerCertificate=true", Some(TlsMode::VerifyCa)),
            ("ssl-mode=VERIFY_IDENTITY", Some(TlsMode::VerifyFull)),
            ("sslrootcert=system", Some(TlsMode::VerifyFull)),
        ] {
            assert_eq!(mode(query, &Tls::default()), Ok(expected), "{query}");
        }
        assert!(mode("sslmode=verify", &Tls::default()).is_err());
    }

    #[test]
    fn a_backends_certificates_turn_tls_on() {
        let given = Tls { ca: None, identity: Some((vec![], vec![])) };
        assert_eq!(mode("sslmode=disable", &given), Ok(Some(TlsMode::VerifyFull)));
    }

    #[test]
    fn fuzzed_modes_are_refused_safely() {
        let samples = [
            "sslmode=verify-full&password=sesame",
            "useSSL=true&requireSSL=1",
            "ssl-mode=REQUIRED",
        ];
        fuzz::texts(&samples, |query| {
            let url = format!("mysql://me:sesame@db/app?{query}").parse().unwrap();
            if let Err(error) =
                Address::parse(&url, 1).and_then(|mut address| take_mode(&mut address))
            {
                fuzz::assert_safe_to_show(error);
            }
        });
    }
}
