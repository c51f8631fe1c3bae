//! The chart's alerts and dashboard, on a real Prometheus that scrapes the operator.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::release::{Release, http, lock};
use crate::support::env::repository_path;
use crate::support::{Kind, Namespace, Process, Server, eventually, free_port, unique};
use crate::tools::{entries, objects, of_kind, output, render, text};
use crate::{DLOCK, TIMEOUT};

struct Prometheus {
    url: String,
    _process: Process,
    _directory: TempDir,
}

impl Prometheus {
    /// Its alerts fire at once.
    fn start(target_port: u16, mut rules: Value) -> Self {
        for rule in rules["groups"][0]["rules"].as_array_mut().unwrap() {
            rule["for"] = json!("0s");
        }
        let target = json!({"targets": [format!("127.0.0.1:{target_port}")]});
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "dlock", "static_configs": [target]}],
        });
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("rules.yml"), rules.to_string()).unwrap();
        fs::write(directory.path().join("prometheus.yml"), config.to_string()).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = Command::new("prometheus");
        command.arg(format!("--web.listen-address={address}")).current_dir(&directory);
        Self {
            url: format!("http://{address}/api/v1/query"),
            _process: Process::spawn("prometheus", command),
            _directory: directory,
        }
    }

    async fn query(&self, query: &str) -> Result<Vec<Value>, String> {
        let answer =
            async { http().get(&self.url).query(&[("query", query)]).send().await?.json().await };
        let answer: Value = answer.await.map_err(|error| error.to_string())?;
        answer["data"]["result"].as_array().cloned().ok_or_else(|| answer.to_string())
    }

    async fn alerts(&self) -> BTreeSet<String> {
        let series = self.query("ALERTS").await.unwrap_or_default();
        series.iter().map(|series| text(&series["metric"]["alertname"]).to_owned()).collect()
    }

    async fn wait_for_alert(&self, name: &'static str) -> &'static str {
        eventually(name, TIMEOUT, async || self.alerts().await.contains(name)).await;
        name
    }
}

#[tokio::test]
async fn each_alert_fires_on_its_fault_and_each_panel_has_data() {
    let values = json!({"alerts": {"enabled": true}, "dashboard": {"enabled": true}});
    let rendered = objects(&render("helm", "locks", &values).await.unwrap());
    let rules = &of_kind(&rendered, "PrometheusRule")["spec"];
    let dashboard = text(&of_kind(&rendered, "ConfigMap")["data"]["dlock.json"]);

    let mut release = Release::install("helm", json!({})).await;
    let operator = release.start_operator().await;
    let team = release.cluster.namespace("team").await;
    lock(&team, "deploy", json!({"holder": "me", "holdFor": "1h"}), "Acquired").await;
    let prometheus = Prometheus::start(release.metrics_port, rules.clone());
    eventually("a healthy lone replica to raise one alert", TIMEOUT, async || {
        let alerts = prometheus.alerts().await;
        if alerts.iter().eq(["DlockNoStandby"]) { Ok(()) } else { Err(alerts) }
    })
    .await;
    let mut fired = BTreeSet::from(["DlockNoStandby"]);

    let mut redis = Server::start(Kind::Redis, &[]).await;
    let backend = json!({"url": redis.url(), "namespaceSelector": {}});
    release.apply("upgrade", json!({"backends": {"empty": backend}})).await;
    fired.insert(prometheus.wait_for_alert("DlockBackendPaused").await);
    redis.kill();
    lock(&team, "cut-off", json!({"backendRef": {"name": "empty"}}), "Ready=false").await;
    for alert in ["DlockBackendDown", "DlockBackendErrors", "DlockLocksNotReady"] {
        fired.insert(prometheus.wait_for_alert(alert).await);
    }

    let mut revoke = tokio::process::Command::new(DLOCK);
    revoke.args(["revoke", "deploy", "--holder", "me", "--namespace", team.name()]);
    output(revoke.env("KUBECONFIG", release.cluster.kubeconfig())).await.unwrap();
    fired.insert(prometheus.wait_for_alert("DlockLocksLost").await);

    lock(&team, "job", json!({"leaseDuration": "2s"}), "Ready").await;
    fired.insert(tokio::select! {
        alert = prometheus.wait_for_alert("DlockRenewalsLate") => alert,
        () = keep_renewing_late(&release, &team) => unreachable!(),
    });
    for query in queries(dashboard) {
        eventually(&query, TIMEOUT, async || prometheus.query(&query).await.unwrap().pop()).await;
    }
    assert_documented(&release).await;

    release.cluster.api_server().kill();
    fired.insert(prometheus.wait_for_alert("DlockNoReconciler").await);
    operator.kill();
    fired.insert(prometheus.wait_for_alert("DlockDown").await);
    let all = entries(&rules["groups"][0]["rules"]).iter().map(|rule| text(&rule["alert"]));
    assert_eq!(fired, all.collect());
}

async fn keep_renewing_late(release: &Release, team: &Namespace) {
    let ca = reqwest::Certificate::from_pem(release.ca_pem().await.as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([ca]).build().unwrap();
    let token = team.token("default", Some("dlock"), None).await;
    let claims = format!("{}/v1/namespaces/{}/locks/job/claims", release.url, team.name());
    loop {
        let url = format!("{claims}/{}?wait=10s", unique("late"));
        let send = |request: reqwest::RequestBuilder| request.bearer_auth(&token).send();
        send(client.put(&url).json(&json!({}))).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1550)).await;
        send(client.put(&url).json(&json!({}))).await.unwrap();
        send(client.delete(&url)).await.unwrap();
    }
}

fn queries(dashboard: &str) -> Vec<String> {
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let targets = entries(&dashboard["panels"]).iter().flat_map(|panel| entries(&panel["targets"]));
    let queries: Vec<_> =
        targets.map(|target| text(&target["expr"]).replace("$__rate_interval", "5m")).collect();
    assert!(queries.len() > 10);
    queries
}

async fn assert_documented(release: &Release) {
    let page = fs::read_to_string(repository_path("docs/monitoring.md")).unwrap();
    let url = format!("http://127.0.0.1:{}/metrics", release.metrics_port);
    let metrics = http().get(url).send().await.unwrap().text().await.unwrap();
    for (name, _) in
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '))
    {
        assert!(page.contains(&format!("`{name}`")), "docs/monitoring.md lacks {name}");
    }
}
