//! What idle elected locks cost the API server.

use std::time::Duration;

use super::audit::Audited;
use super::locks;
use crate::client_go;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::status;
use crate::support::Operator;

pub async fn run(report: &mut Report) {
    let audited = Audited::start().await;
    let _peers = [(); 3].map(|()| client_go::candidate(&audited.cluster, "default", "peer"));
    let mut sites = Vec::new();
    for (count, candidates) in [(1, 3), (100, 3), (1000, 1)] {
        let operator = Operator::install(&audited.cluster).await;
        let replicas = [operator.start().await, operator.start().await];
        locks::create_elected(operator.namespace(), count, candidates).await;
        locks::all_acquired(operator.namespace(), count).await;
        sites.push((operator, replicas, count));
    }
    // The last Events trail the status that they tell of.
    tokio::time::sleep(Duration::from_secs(20)).await;
    let requests = audited.requests(Duration::from_secs(30)).await;
    let client_go = requests.a_minute_with("/leader-election");
    for (operator, _, count) in &sites {
        let locks = format!("{count} lock{}", if *count == 1 { "" } else { "s" });
        let own = Samples(vec![requests.a_minute_by(operator)]);
        let row = Row::new(
            "API requests a minute for idle elected locks, with two replicas",
            &locks,
            Better::Lower,
            own,
        );
        let row = row.against(
            &format!("client-go, {count} × one lock"),
            Samples(vec![client_go * *count as f64]),
        );
        report.add(row.aiming_at(match count {
            1 => Target::None,
            100 => Target::TimesPeer(50.0),
            _ => Target::Figure(100.0),
        }));

        let (namespace, kubeconfig) = (operator.namespace().name(), audited.cluster.kubeconfig());
        status::time(report, &locks, &[&"-N", &namespace, &"--kubeconfig", &kubeconfig]).await;
    }
}
