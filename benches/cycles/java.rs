//! Cycles through the Java client, beside Curator's mutex on the same ZooKeeper.

use super::contender::{Contender, Load, race};
use crate::report::{Better, Report, Row, Target};
use crate::support::{env, unique};

const CALLERS: Load = Load { processes: 1, clients: 16, one_key: false };

pub async fn run(report: &mut Report) {
    let url = env::zookeeper_url();
    let mut contenders =
        [Contender::java("dlock", "dlock", &url), Contender::java("Curator", "curator", &url)];
    let results = race(&mut contenders, CALLERS, &unique("bench")).await;
    let measure = "Cycles a second from Java: 16 callers on separate keys";
    let row = Row::new(measure, "ZooKeeper", Better::Higher, results[0].rate());
    report.add(row.against("Curator", results[1].rate()).aiming_at(Target::TimesPeer(2.0)));
}
