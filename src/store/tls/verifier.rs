//! Checking a server's certificate.
//!
//! webpki does the checking, except for three kinds of certificate that it refuses and OpenSSL
//! accepts: one that is given as its own CA, one of X.509 version 1, and one that names its host
//! only in its common name.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::LazyLock;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{ASN1Time, FromDer, ParsedExtension, X509Certificate, X509Version};
use x509_parser::x509::SubjectPublicKeyInfo;

use super::pem::certificates;

static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
static SYSTEM_STORE: LazyLock<RootCertStore> = LazyLock::new(|| root_store(&SYSTEM_ROOTS));

/// The certificates to trust.
#[derive(Debug)]
pub enum Roots {
    System,
    Given(Vec<CertificateDer<'static>>),
    /// The file is read at each handshake, so that a renewed CA takes effect.
    File(PathBuf),
}

impl Roots {
    pub fn certificates(&self) -> Cow<'_, [CertificateDer<'static>]> {
        match self {
            Self::System => Cow::Borrowed(&SYSTEM_ROOTS),
            Self::Given(given) => Cow::Borrowed(given),
            Self::File(path) => {
                let pem = std::fs::read(path).unwrap_or_default();
                certificates("CA certificate", &pem).unwrap_or_default().into()
            }
        }
    }
}

/// How much of a server's certificate is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateCheck {
    Nothing,
    Issuer,
    /// Checks the issuer, and that the host is among the certificate's alternative names.
    Name,
    /// Like `Name`. But if the certificate has no alternative names and the roots are not the
    /// system's, the host may match its common name instead.
    NameOrCommonName,
}

#[derive(Debug)]
pub struct Verifier {
    pub roots: Roots,
    pub check: CertificateCheck,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn check_issuer(
        &self,
        (der, leaf): (&CertificateDer, &X509Certificate),
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let roots = self.roots.certificates();
        let is_given = !matches!(self.roots, Roots::System);
        if is_given && roots.contains(der) {
            return check_dates(leaf, now);
        }
        if is_given && leaf.version() == X509Version::V1 {
            return self.check_chain_by_hand(leaf, intermediates, &roots, now);
        }
        // webpki would report a malformed certificate here, when all that is missing is the right
        // CA.
        if leaf.version() == X509Version::V1 || leaf.is_ca() {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let store = if is_given { &root_store(&roots) } else { &*SYSTEM_STORE };
        let parsed = ParsedCertificate::try_from(der)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            store,
            intermediates,
            now,
            self.algorithms.all,
        )
    }

    /// Follows the intermediates in the order in which the server sent them, up to a root.
    fn check_chain_by_hand(
        &self,
        leaf: &X509Certificate,
        intermediates: &[CertificateDer],
        roots: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut subject = leaf.clone();
        for depth in 0..=intermediates.len() {
            check_dates(&subject, now)?;
            let has_issued = |issuer: &X509Certificate| {
                may_issue(issuer, depth) && self.has_signed(issuer, &subject)
            };
            if roots.iter().filter_map(|root| parse(root).ok()).any(|root| has_issued(&root)) {
                return Ok(());
            }
            let next = intermediates.get(depth).map(parse).transpose()?;
            let Some(issuer) = next.filter(|next| next.is_ca() && has_issued(next)) else { break };
            subject = issuer;
        }
        Err(CertificateError::UnknownIssuer.into())
    }

    fn has_signed(&self, issuer: &X509Certificate, subject: &X509Certificate) -> bool {
        // An algorithm's identifier begins with its OID, after one byte each of tag and length.
        let oid = subject.signature_algorithm.algorithm.as_bytes();
        let is_named = |algorithm: &&dyn SignatureVerificationAlgorithm| {
            let id = algorithm.signature_alg_id();
            id.get(1) == u8::try_from(oid.len()).ok().as_ref() && id[2..].starts_with(oid)
        };
        let named = self.algorithms.all.iter().copied().filter(is_named);
        let (message, signature) =
            (subject.tbs_certificate.as_ref(), &subject.signature_value.data);
        issuer.subject() == subject.issuer()
            && verifies(named, issuer.public_key(), message, signature)
    }

    fn check_name(
        &self,
        (der, leaf): (&CertificateDer, &X509Certificate),
        intermediates: &[CertificateDer],
        host: &ServerName,
    ) -> Result<(), Error> {
        let has_only_common_name = matches!(leaf.subject_alternative_name(), Ok(None));
        if !has_only_common_name
            || self.check == CertificateCheck::Name
            || matches!(self.roots, Roots::System)
        {
            return verify_server_name(&ParsedCertificate::try_from(der)?, host);
        }
        // A CA's name constraints are checked only against alternative names, so accepting a common
        // name would bypass them.
        if self.roots.certificates().iter().any(limits_names)
            || intermediates.iter().any(limits_names)
        {
            return Err(CertificateError::NotValidForName.into());
        }
        let host = host.to_str();
        let is_host = |name: &str| match (name.strip_prefix("*."), host.split_once('.')) {
            (Some(domain), Some((_, hosts_domain))) => domain.eq_ignore_ascii_case(hosts_domain),
            _ => name.eq_ignore_ascii_case(&host),
        };
        let name = leaf.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        name.is_some_and(is_host).then_some(()).ok_or(CertificateError::NotValidForName.into())
    }

    /// Verifies a handshake signature for a version 1 certificate. Returns `None` for any other
    /// certificate, which is left to webpki.
    fn check_handshake_by_hand(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Option<Result<HandshakeSignatureValid, Error>> {
        let leaf = parse(der).ok().filter(|leaf| leaf.version() == X509Version::V1)?;
        let named = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let named = named.flat_map(|(_, algorithms)| algorithms.iter().copied());
        Some(match verifies(named, leaf.public_key(), message, signed.signature()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        host: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.check != CertificateCheck::Nothing {
            let leaf = parse(der)?;
            self.check_issuer((der, &leaf), intermediates, now)?;
            if self.check != CertificateCheck::Issuer {
                self.check_name((der, &leaf), intermediates, host)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_handshake_by_hand(message, der, signed).unwrap_or_else(|| {
            crypto::verify_tls12_signature(message, der, signed, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_handshake_by_hand(message, der, signed).unwrap_or_else(|| {
            crypto::verify_tls13_signature(message, der, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn root_store(roots: &[CertificateDer<'static>]) -> RootCertStore {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    store
}

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, Error> {
    let parsed = X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.1)
}

fn limits_names(ca: &CertificateDer) -> bool {
    parse(ca).is_ok_and(|ca| !matches!(ca.name_constraints(), Ok(None)))
}

fn check_dates(certificate: &X509Certificate, now: UnixTime) -> Result<(), Error> {
    let now = ASN1Time::from_timestamp(now.as_secs().cast_signed());
    let is_valid = now.is_ok_and(|now| certificate.validity().is_valid_at(now));
    is_valid.then_some(()).ok_or(CertificateError::Expired.into())
}

/// Whether `issuer` may sign a certificate with `depth` intermediates below it. An issuer with a
/// constraint that is not checked here, such as one on names, is refused.
fn may_issue(issuer: &X509Certificate, depth: usize) -> bool {
    issuer.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(limits) => {
            limits.ca && limits.path_len_constraint.is_none_or(|most| depth <= most as usize)
        }
        ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::NameConstraints(_) => false,
        _ => !extension.critical,
    })
}

fn verifies(
    mut algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
    key: &SubjectPublicKeyInfo,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &key.subject_public_key.data;
    algorithms.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}
