//! A kubeconfig's credential plugin. The whole process shares its credential, and runs it again
//! shortly before that expires.
//!
//! kube runs a plugin for each new client, and blocks its thread meanwhile. A slow one would then
//! hold up renewals.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::process::Stdio;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use http::header::{AUTHORIZATION, HeaderValue};
use jiff::Timestamp;
use kube::Client;
use kube::client::Body;
use kube::config::{ExecConfig, ExecInteractiveMode};
use parking_lot::Mutex;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::json;
use tower::BoxError;

use crate::host::now;
use crate::lock::{Error, Instant, Result, printable};
use crate::store::tls;

/// The plugin runs again this long before its credential expires, or half-way if that is later.
const RUN_AHEAD: Duration = Duration::from_secs(60);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// A plugin that hangs is stopped, so that the next run can begin.
const LONGEST_RUN: Duration = Duration::from_secs(120);
const NEVER: Duration = Duration::from_secs(1 << 32);

static PLUGINS: LazyLock<Mutex<HashMap<String, Arc<Plugin>>>> = LazyLock::new(Mutex::default);

#[derive(Debug)]
pub struct Credential {
    token: Option<HeaderValue>,
    identity: Option<Arc<CertifiedKey>>,
    expires: Instant,
}

#[derive(Debug)]
pub struct Plugin {
    exec: ExecConfig,
    state: Mutex<PluginState>,
}

#[derive(Debug, Default)]
struct PluginState {
    credential: Option<Arc<Credential>>,
    running: Option<Shared<BoxFuture<'static, Result<Arc<Credential>>>>>,
    next_run: Instant,
}

impl Plugin {
    /// None unless the cluster's user has a plugin and no other credential.
    pub fn of(cluster: &kube::Config) -> Option<Arc<Self>> {
        let user = &cluster.auth_info;
        let others = [
            &user.token_file,
            &user.username,
            &user.client_certificate,
            &user.client_certificate_data,
        ];
        let has_other = user.token.is_some()
            || user.auth_provider.is_some()
            || others.iter().any(|it| it.is_some());
        let exec = user.exec.as_ref().filter(|_| !has_other)?;
        // A forked child must not wait for a run that its parent began.
        let name = json!([std::process::id(), cluster.cluster_url.to_string(), exec]).to_string();
        let new = || Arc::new(Self { exec: exec.clone(), state: Mutex::default() });
        Some(PLUGINS.lock().entry(name).or_insert_with(new).clone())
    }

    /// A client that adds the plugin's token to each request of `inner`.
    pub fn authorize(self: Arc<Self>, inner: Client) -> Client {
        let namespace = inner.default_namespace().to_owned();
        let send = move |mut request: http::Request<Body>| {
            let (plugin, inner) = (self.clone(), inner.clone());
            async move {
                let credential = plugin.credential().await?;
                request
                    .headers_mut()
                    .extend(credential.token.clone().map(|token| (AUTHORIZATION, token)));
                let response = inner.send(request).await?;
                if response.status() == http::StatusCode::UNAUTHORIZED {
                    plugin.state.lock().credential.take_if(|used| Arc::ptr_eq(used, &credential));
                }
                Ok::<_, BoxError>(response)
            }
        };
        Client::new(tower::service_fn(send), namespace)
    }

    /// Whether the last credential was a certificate.
    pub fn gives_certificate(&self) -> bool {
        self.resolve(&[], &[]).is_some()
    }

    /// The current credential. This starts the plugin when a run is due, but waits for it only if
    /// no valid credential is left.
    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Credential>> {
        let running = {
            let mut state = self.state.lock();
            let valid = state.credential.clone().filter(|credential| now() < credential.expires);
            if let Some(valid) = valid.clone().filter(|_| now() < state.next_run) {
                return Ok(valid);
            }
            let running = state.running.get_or_insert_with(|| self.clone().start()).clone();
            if let Some(valid) = valid {
                return Ok(valid);
            }
            running
        };
        running.await
    }

    /// Runs the plugin in its own task, so that the run goes on if the request that needed it is
    /// cancelled.
    fn start(self: Arc<Self>) -> Shared<BoxFuture<'static, Result<Arc<Credential>>>> {
        let task = tokio::spawn(async move {
            let outcome = self.run().await.map(Arc::new);
            let (mut state, now) = (self.state.lock(), now());
            let left = outcome.as_ref().map_or(Duration::ZERO, |new| new.expires - now);
            state.next_run = now + (left - RUN_AHEAD.min(left / 2)).max(SHORTEST_INTERVAL);
            state.credential = outcome.clone().ok().or(state.credential.take());
            state.running = None;
            outcome
        });
        let ended = |_| Err(Error::Unreachable("the credential plugin was stopped".into()));
        task.map(move |outcome| outcome.unwrap_or_else(ended)).boxed().shared()
    }

    async fn run(&self) -> Result<Credential> {
        let ExecConfig { api_version, args, env, drop_env, .. } = &self.exec;
        let program = self.exec.command.as_deref().unwrap_or_default();
        let failed = |why: &str| {
            Error::refused(
                printable(&format!("the kubeconfig's credential plugin {program} {why}"))
                    .into_owned(),
            )
        };
        let interactive = self.exec.interactive_mode != Some(ExecInteractiveMode::Never)
            && std::io::stdin().is_terminal();
        let mut info = json!({"apiVersion": api_version, "kind": "ExecCredential", "spec": {"interactive": interactive}});
        if self.exec.provide_cluster_info {
            info["spec"]["cluster"] = json!(self.exec.cluster);
        }
        // kubectl also finds `.cmd` and `.bat` files by their bare name, and `Command` does not.
        #[cfg(windows)]
        let program = which::which(program).unwrap_or_else(|_| program.into());
        let mut command = tokio::process::Command::new(program);
        command.args(args.iter().flatten()).env("KUBERNETES_EXEC_INFO", info.to_string());
        command
            .envs(env.iter().flatten().filter_map(|pair| pair.get("name").zip(pair.get("value"))));
        drop_env.iter().flatten().fold(&mut command, |command, name| command.env_remove(name));
        command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() });
        let hint = self.exec.install_hint.as_deref().unwrap_or_default();
        let child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child =
            child.map_err(|error| failed(format!("cannot be run: {error}. {hint}").trim()))?;
        // Only the output counts, and not the exit status. If this process reaps orphans, the
        // reaper may take the status first.
        let mut answer = Vec::new();
        let running = async {
            if let Some(mut output) = child.stdout.take() {
                let _ = tokio::io::copy(&mut output, &mut answer).await;
            }
            let _ = child.wait().await;
        };
        let _ = tokio::time::timeout(if interactive { NEVER } else { LONGEST_RUN }, running).await;
        parse(&answer).ok_or_else(|| failed("gave no token and no certificate"))
    }
}

fn parse(answer: &[u8]) -> Option<Credential> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: ExecCredentialStatus,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ExecCredentialStatus {
        token: Option<String>,
        client_certificate_data: Option<String>,
        client_key_data: Option<String>,
        expiration_timestamp: Option<Timestamp>,
    }
    let ExecCredential { status } = serde_saphyr::from_slice(answer).ok()?;
    let token = status.token.filter(|token| !token.is_empty()).and_then(|token| {
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok()?;
        header.set_sensitive(true);
        Some(header)
    });
    let pair = status.client_certificate_data.zip(status.client_key_data);
    let identity =
        pair.and_then(|(chain, key)| tls::identity(chain.as_bytes(), key.as_bytes()).ok());
    let left = status.expiration_timestamp.map(|at| at.duration_since(Timestamp::now()).try_into());
    let expires = now() + left.map_or(NEVER, Result::unwrap_or_default).min(NEVER);
    (token.is_some() || identity.is_some()).then(|| Credential {
        token,
        identity: identity.map(Arc::new),
        expires,
    })
}

impl ResolvesClientCert for Plugin {
    fn resolve(
        &self,
        _issuers: &[&[u8]],
        _schemes: &[SignatureScheme],
    ) -> Option<Arc<CertifiedKey>> {
        self.state.lock().credential.as_ref()?.identity.clone()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
