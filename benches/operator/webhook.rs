//! How long the injection webhook takes to answer.

use serde_json::{Value, json};

use super::access::Access;
use crate::report::{Better, Report, Row, Samples};

const VARIABLES: usize = 30;

pub async fn run(report: &mut Report) {
    let flags = ["--inject-image=dlock", "--inject-server-url=https://dlock.test"];
    let access = Access::start(&flags).await;
    let ca = reqwest::Certificate::from_pem_bundle(&access.ca()).unwrap();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only(ca).build().unwrap();
    let url = format!("{}/inject", access.replica.url());
    for containers in [2, 20, 200] {
        let review = review(containers);
        let ask = async || {
            let response = http.post(&url).json(&review).send().await.unwrap();
            let answer: Value = response.json().await.unwrap();
            assert_eq!(answer["response"]["patchType"], "JSONPatch", "{answer}");
        };
        let pod = format!("{containers} containers of {VARIABLES} variables");
        let samples = Samples::millis_of(50, ask).await;
        report.add(Row::new("The webhook's answer for a pod, in ms", &pod, Better::Lower, samples));
    }
}

fn review(containers: usize) -> Value {
    let container = |index: usize| {
        let variable = |index| json!({"name": format!("SETTING_{index}"), "value": "x".repeat(40)});
        json!({
            "name": format!("c{index}"), "image": "app", "command": ["serve"],
            "env": (0..VARIABLES).map(variable).collect::<Value>(),
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
        })
    };
    json!({
        "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
        "request": {
            "uid": "1", "name": "web", "operation": "CREATE", "userInfo": {},
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "object": {
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {
                    "labels": {"dlock.dev/inject": "run"},
                    "annotations": {"dlock.dev/lock": "web", "dlock.dev/container": "c0"},
                },
                "spec": {"containers": (0..containers).map(container).collect::<Value>()},
            },
        },
    })
}
