//! Cycles through the claim API, beside the same cycles straight to the backend.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::cycles::contender::{Contender, race};
use crate::cycles::{SEPARATE_KEYS, UNCONTENDED};
use crate::report::{Better, Report, Row, Target};
use crate::support::{Cluster, Operator, Store};

pub async fn run(report: &mut Report) {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (namespace, replica) = (operator.namespace(), operator.start().await);
    let files = tempfile::TempDir::new().unwrap();
    let (token, ca) = (files.path().join("token"), files.path().join("ca.crt"));
    let secret = namespace.api::<Secret>().get("dlock-tls").await.unwrap();
    std::fs::write(&ca, &secret.data.unwrap()["ca.crt"].0).unwrap();
    std::fs::write(&token, namespace.token("default", Some("dlock"), None).await).unwrap();

    for store in [Store::Redis, Store::Postgres, Store::MySql, Store::ZooKeeper] {
        let lock = format!("{store:?}").to_lowercase();
        operator
            .apply_lock(&lock, json!({"backendRef": {"name": operator.backend(store).await}}))
            .await;
        namespace
            .kubectl(&["wait", "--for=condition=Ready", &format!("dlock/{lock}")], "")
            .await
            .unwrap();
        let mut api = Contender::rust("claim API", "dlock-api", &lock);
        api.variables = vec![
            ("DLOCK_SERVER".into(), replica.url().into()),
            ("DLOCK_TOKEN_FILE".into(), token.clone().into()),
            ("DLOCK_CA_FILE".into(), ca.clone().into()),
        ];
        let mut contenders = [api, Contender::rust("the library", "dlock", &store.url())];
        let results = race(&mut contenders, SEPARATE_KEYS, namespace.name()).await;
        let row = Row::new(
            "Cycles a second through the claim API: 64 clients",
            crate::label(store),
            Better::Higher,
            results[0].rate(),
        );
        let target = if store == Store::Redis { Target::Figure(5000.0) } else { Target::None };
        report.add(row.against("the library", results[1].rate()).aiming_at(target));
        let results = race(&mut contenders[..1], UNCONTENDED, namespace.name()).await;
        let measure = "One uncontended cycle through the claim API, in µs";
        report.add(Row::new(
            measure,
            crate::label(store),
            Better::Lower,
            results[0].cycle_micros(),
        ));
    }
}
