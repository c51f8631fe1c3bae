//! A replica of the operator, of either release.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Namespace, Process, eventually, free_port, install_crypto_provider};
use crate::{PATIENCE, Version};

pub struct Replica {
    pub process: Process,
    /// Where it serves the claim API.
    pub address: SocketAddr,
}

impl Replica {
    /// Starts it as the chart's ServiceAccount, on ports of its own, and waits until it is ready.
    pub async fn start(
        version: Version,
        namespace: &Namespace,
        configure: impl FnOnce(&mut Command),
    ) -> Self {
        let [address, metrics] =
            [(); 2].map(|()| SocketAddr::from((Ipv4Addr::LOCALHOST, free_port())));
        let mut command = Command::new(version.binary());
        configure(&mut command);
        command.args([format!("--listen={address}"), format!("--metrics-listen={metrics}")]);
        command.env("KUBECONFIG", namespace.kubeconfig_for("dlock", None).await);
        let process = Process::spawn(&format!("{version:?} operator"), command);
        install_crypto_provider();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        eventually("the operator to be ready", PATIENCE, async || {
            assert_eq!(process.exit_status(), None, "the operator ended");
            http.get(format!("http://{metrics}/readyz")).send().await?.error_for_status()
        })
        .await;
        Self { process, address }
    }

    pub fn terminate(&self) {
        self.process.signal(Signal::SIGTERM);
    }

    pub async fn ended(&self) {
        assert!(self.process.wait(PATIENCE).await.success(), "the operator failed while stopping");
    }
}
