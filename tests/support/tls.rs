use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tempfile::TempDir;

use super::unique;

/// Two providers are compiled in, so rustls cannot choose by itself.
#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub fn install_crypto_provider() {
    // This fails only if one is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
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
        let directory = TempDir::with_prefix("dlock-ca-").expect("create the CA's directory");
        let write = |name: &str, pem: String| {
            let path = directory.path().join(name);
            // PostgreSQL refuses a key that others can read.
            let mut options = fs::OpenOptions::new();
            let file = options.write(true).create_new(true).mode(0o600).open(&path);
            file.and_then(|mut file| file.write_all(pem.as_bytes())).expect("write a PEM file");
            path
        };
        let authority = new_authority();
        let issue = |role: &str, common_name: &str| {
            let key = new_key();
            let certificate =
                leaf_params(common_name).signed_by(&key, &authority).expect("sign a certificate");
            Identity {
                cert_file: write(&format!("{role}.crt"), certificate.pem()),
                key_file: write(&format!("{role}.key"), key.serialize_pem()),
            }
        };
        Self {
            ca_file: write("ca.crt", authority.pem()),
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
