//! Cycles through the Python client, beside redis-py's lock on the same Redis.

use super::contender::{Contender, Load, race};
use crate::report::{Better, Report, Row, Target};
use crate::support::{env, unique};

const CALLERS: Load = Load { processes: 1, clients: 16, one_key: false };
const STYLES: [&str; 2] = ["threads", "asyncio"];

pub async fn run(report: &mut Report) {
    let url = env::redis_url();
    let mut contenders = vec![Contender::python("redis-py", "redis_py.py", &[&url])];
    for style in STYLES {
        let mut contender = Contender::python(style, "dlock_py.py", &[&url, style]);
        // `make bench` installs the wheel there.
        let package = env::repository_path("target/peers/python");
        contender.variables.push(("PYTHONPATH".into(), package.into()));
        contenders.push(contender);
    }
    let results = race(&mut contenders, CALLERS, &unique("bench")).await;
    for (style, rounds) in STYLES.iter().zip(&results[1..]) {
        let measure = "Cycles a second from Python: 16 callers on separate keys";
        let row = Row::new(measure, &format!("Redis, {style}"), Better::Higher, rounds.rate());
        report.add(row.against("redis-py", results[0].rate()).aiming_at(Target::TimesPeer(2.0)));
    }
}
