//! A private API server that logs who makes each request.

use std::time::Duration;

use tempfile::TempDir;

use crate::support::{Cluster, Operator};

const POLICY: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata}]";

pub struct Audited {
    pub cluster: Cluster,
    files: TempDir,
}

impl Audited {
    pub async fn start() -> Self {
        let files = TempDir::new().unwrap();
        std::fs::write(files.path().join("policy"), POLICY).unwrap();
        let directory = files.path().display();
        let flags = [
            format!("--audit-policy-file={directory}/policy"),
            format!("--audit-log-path={directory}/log"),
        ];
        Self {
            cluster: Cluster::private(&[&flags[0], &flags[1], "--audit-log-maxsize=10000"]).await,
            files,
        }
    }

    /// The requests of the coming `window`.
    pub async fn requests(&self, window: Duration) -> Requests {
        let log = self.files.path().join("log");
        let earlier = std::fs::metadata(&log).unwrap().len() as usize;
        tokio::time::sleep(window).await;
        Requests {
            lines: String::from_utf8_lossy(&std::fs::read(log).unwrap()[earlier..]).into(),
            window,
        }
    }
}

pub struct Requests {
    lines: String,
    window: Duration,
}

impl Requests {
    pub fn a_minute_with(&self, text: &str) -> f64 {
        self.lines.lines().filter(|line| line.contains(text)).count() as f64 * 60.0
            / self.window.as_secs_f64()
    }

    pub fn a_minute_by(&self, operator: &Operator) -> f64 {
        self.a_minute_with(&format!("system:serviceaccount:{}:dlock", operator.namespace().name()))
    }
}
