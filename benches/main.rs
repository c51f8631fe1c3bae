//! Runs dlock and its peers side by side on the same servers, and prints a table in Markdown.
//!
//! `bench [SECTION]...` runs the sections whose names contain a `SECTION`, or all of them.

#[path = "../tests/support/mod.rs"]
mod support;

#[path = "../tests/clients/candidate.rs"]
mod candidate;
#[path = "../tests/crowds/site.rs"]
#[expect(dead_code, reason = "the benchmark uses only a part of this module")]
mod site;

mod client_go;
mod cycles;
mod memory;
mod operator;
mod processes;
mod queues;
mod report;
mod status;

use std::time::Instant;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use self::report::Report;
use self::support::Store;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Section = (&'static str, fn(&mut Report) -> LocalBoxFuture<'_, ()>);

const SECTIONS: &[Section] = &[
    ("cycles-redis", |report| cycles::redis(report).boxed_local()),
    ("cycles-postgres", |report| cycles::postgres(report).boxed_local()),
    ("cycles-mysql", |report| cycles::mysql(report).boxed_local()),
    ("cycles-zookeeper", |report| cycles::zookeeper(report).boxed_local()),
    ("cycles-kubernetes", |report| cycles::kubernetes(report).boxed_local()),
    ("cycles-python", |report| cycles::python::run(report).boxed_local()),
    ("cycles-java", |report| cycles::java::run(report).boxed_local()),
    ("queues", |report| queues::run(report).boxed_local()),
    ("compatibility", |report| cycles::compat::run(report).boxed_local()),
    ("processes", |report| processes::run(report).boxed_local()),
    ("go-handover", |report| client_go::graceful_handovers(report).boxed_local()),
    ("claim-api", |report| operator::claim_api::run(report).boxed_local()),
    ("webhook", |report| operator::webhook::run(report).boxed_local()),
    ("failover", |report| operator::failover::run(report).boxed_local()),
    ("idle", |report| operator::idle::run(report).boxed_local()),
    ("shards", |report| operator::shards::run(report).boxed_local()),
    ("tenants", |report| operator::tenants::run(report).boxed_local()),
    ("scale-holders", |report| operator::scale::holders(report).boxed_local()),
    ("scale-elected", |report| operator::scale::elected(report).boxed_local()),
];

fn label(store: Store) -> &'static str {
    match store {
        Store::Kubernetes => "Kubernetes",
        Store::Postgres => "PostgreSQL",
        Store::MySql => "MySQL",
        Store::Redis => "Redis",
        Store::ZooKeeper => "ZooKeeper",
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, recipe, url] = &arguments[..]
        && mode == "worker"
    {
        return cycles::worker::serve(recipe, url).await;
    }
    dlock::store::install_crypto();
    let mut report = Report::default();
    for (name, section) in SECTIONS {
        if arguments.is_empty() || arguments.iter().any(|wanted| name.contains(wanted)) {
            eprintln!("== {name}");
            let started = Instant::now();
            section(&mut report).await;
            eprintln!("== {name} took {:.0?}", started.elapsed());
        }
    }
    print!("{report}");
    if let Some(path) = std::env::var_os("BENCH_PLOT") {
        std::fs::write(path, report.plot()).unwrap();
    }
}
