//! Finding the cluster as kubectl does.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig, KubeconfigError};
use rustls::ClientConfig;
use secrecy::ExposeSecret;

use super::plugin::Plugin;
use crate::lock::{Error, Result};
use crate::store::tls::{self, CertificateCheck, Roots};
use crate::store::url::read_file;

/// The cluster that the kubeconfig, or else the pod, names.
pub async fn infer_cluster() -> Result<kube::Config> {
    load_cluster(None, None).await
}

/// Like [`infer_cluster`], with kubectl's `--kubeconfig` and `--context`.
///
/// Any credential plugin is run here, so that its first run does not use up part of a lease.
pub async fn load_cluster(file: Option<&Path>, context: Option<&str>) -> Result<kube::Config> {
    let no_cluster = |why: String| Error::refused(format!("no cluster to use: {why}"));
    let cluster = match from_files(file, context).await {
        Err(error) if file.is_none() && context.is_none() => {
            kube::Config::incluster().map_err(|_| {
                no_cluster(format!("this is no pod, and the kubeconfig gives none: {error}"))
            })
        }
        found => found.map_err(|error| no_cluster(error.to_string())),
    }?;
    if let Some(plugin) = Plugin::of(&cluster) {
        plugin.credential().await?;
    }
    Ok(cluster)
}

async fn from_files(
    file: Option<&Path>,
    context: Option<&str>,
) -> Result<kube::Config, KubeconfigError> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let mut merged = match (file, listed) {
        (Some(file), _) => Kubeconfig::read_from(file)?,
        (None, Some(list)) => {
            let files: Vec<PathBuf> = std::env::split_paths(&list).collect();
            // Missing files are skipped. If all are missing, the first is read anyway, so that its
            // error is reported.
            let has_any = files.iter().any(|file| file.exists());
            let mut present = files.iter().filter(|file| file.exists() || !has_any);
            present.try_fold(Kubeconfig::default(), |all, file| {
                all.merge(Kubeconfig::read_from(file)?)
            })?
        }
        (None, None) => Kubeconfig::read()?,
    };
    let mut guessed = Vec::new();
    for cluster in merged.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        let has_tls = cluster.certificate_authority.is_some()
            || cluster.certificate_authority_data.is_some()
            || cluster.insecure_skip_tls_verify == Some(true);
        if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
            server.insert_str(0, if has_tls { "https://" } else { "http://" });
            guessed.extend(server.parse::<http::Uri>().ok().filter(|_| !has_tls));
        }
    }
    let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
    let mut cluster = kube::Config::from_custom_kubeconfig(merged, &options).await?;
    // The scheme `http` was only a guess, so credentials must not be sent over it in the clear.
    if guessed.contains(&cluster.cluster_url) {
        cluster.auth_info = AuthInfo::default();
    }
    Ok(cluster)
}

/// The cluster's TLS settings. kube's own refuse certificates that kubectl accepts.
pub fn tls_config(cluster: &kube::Config) -> Result<ClientConfig> {
    let roots = match (&cluster.root_cert_file, &cluster.root_cert) {
        (Some(file), _) => Roots::File(file.clone()),
        (None, Some(given)) => Roots::Given(given.iter().cloned().map(Into::into).collect()),
        (None, None) => Roots::System,
    };
    // The cluster's CA signs users' certificates with any common name, so a common name must never
    // be accepted as the server's host name.
    let check = if cluster.accept_invalid_certs {
        CertificateCheck::Nothing
    } else {
        CertificateCheck::Name
    };
    let AuthInfo {
        client_certificate, client_certificate_data, client_key, client_key_data, ..
    } = &cluster.auth_info;
    let chain = pem(client_certificate_data.as_deref(), client_certificate)?;
    let key = pem(client_key_data.as_ref().map(ExposeSecret::expose_secret), client_key)?;
    if chain.is_some() != key.is_some() {
        return Err(Error::Invalid(
            "the kubeconfig needs both a client certificate and its key, or neither".into(),
        ));
    }
    let identity = chain.zip(key).map(|(chain, key)| tls::identity(&chain, &key));
    tls::client_config(roots, check, identity.transpose()?)
}

fn pem(inline: Option<&str>, file: &Option<String>) -> Result<Option<Vec<u8>>> {
    let decode = |text: &str| {
        let text: String = text.split_whitespace().collect();
        BASE64
            .decode(text)
            .map_err(|_| Error::Invalid("the kubeconfig has data that is not base64".into()))
    };
    inline.map(decode).or_else(|| file.as_deref().map(read_file)).transpose()
}
