use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use itertools::Itertools;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SigningKey,
};
use tempfile::TempDir;

use super::unique;

/// reqwest is built without a provider of its own, and uses the default one.
pub fn install_crypto_provider() {
    // This fails only if one is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

/// A certificate authority whose PEM files last until it is dropped.
pub struct TestCa {
    pub ca_file: PathBuf,
    /// Valid for 127.0.0.1 and localhost.
    pub server: Identity,
    /// Its common name is `dlock`, the SQL servers' user.
    pub client: Identity,
    directory: TempDir,
}

pub struct Identity {
    pub cert_file: PathBuf,
    /// PKCS #8.
    pub key_file: PathBuf,
}

impl TestCa {
    pub fn generate() -> Self {
        let authority = new_authority();
        Self::write(authority.pem(), |name, key| {
            leaf_params(name).signed_by(key, &authority).unwrap().pem()
        })
    }

    /// Its certificates have no extensions, as `openssl x509 -req` long made them.
    pub fn version_1() -> Self {
        let authority = new_authority();
        Self::write(authority.pem(), |name, key| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, name);
            let signed = params.signed_by(key, &authority).unwrap();
            let (_, parsed) = x509_parser::parse_x509_certificate(signed.der()).unwrap();
            // What follows the sequence's header and the version's five bytes.
            let tbs = parsed.tbs_certificate.as_ref();
            let tbs = der(0x30, &tbs[2 + usize::from(tbs[1] & 0x7f) + 5..]);
            let algorithm = der(0x30, &der(0x06, parsed.signature_algorithm.algorithm.as_bytes()));
            let signature = der(0x03, &[vec![0], authority.key().sign(&tbs).unwrap()].concat());
            let text = STANDARD.encode(der(0x30, &[tbs, algorithm, signature].concat()));
            let lines = text.as_bytes().chunks(64).map(String::from_utf8_lossy).join("\n");
            format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n")
        })
    }

    /// Each certificate is its own CA, as `openssl req -x509` makes them. The file has both.
    pub fn self_signed() -> Self {
        let ca = Self::write(String::new(), |name, key| {
            let mut params = leaf_params(name);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.self_signed(key).unwrap().pem()
        });
        let both = [&ca.server, &ca.client].map(|own| fs::read(&own.cert_file).unwrap());
        fs::write(&ca.ca_file, both.concat()).unwrap();
        ca
    }

    fn write(ca_pem: String, certify: impl Fn(&str, &KeyPair) -> String) -> Self {
        let directory = TempDir::with_prefix("dlock-ca-").expect("create the CA's directory");
        let write = |name: &str, pem: String| {
            let path = directory.path().join(name);
            // PostgreSQL refuses a key that others can read.
            let mut options = fs::OpenOptions::new();
            let file = options.write(true).create_new(true).mode(0o600).open(&path);
            file.and_then(|mut file| file.write_all(pem.as_bytes())).expect("write a PEM file");
            path
        };
        let issue = |role: &str, common_name: &str| {
            let key = new_key();
            Identity {
                cert_file: write(&format!("{role}.crt"), certify(common_name, &key)),
                key_file: write(&format!("{role}.key"), key.serialize_pem()),
            }
        };
        Self {
            ca_file: write("ca.crt", ca_pem),
            server: issue("server", "localhost"),
            client: issue("client", "dlock"),
            directory,
        }
    }
}

fn new_authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    let name = unique("dlock-test-ca");
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    CertifiedIssuer::self_signed(params, new_key()).expect("sign the CA's certificate")
}

fn leaf_params(common_name: &str) -> CertificateParams {
    let hosts = ["127.0.0.1", "localhost"].map(String::from);
    let mut params = CertificateParams::new(hosts).expect("valid host names");
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.use_authority_key_identifier_extension = true;
    // A replica shows its server certificate as a client.
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params
}

fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}

fn der(tag: u8, body: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(body.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, body].concat()
}
