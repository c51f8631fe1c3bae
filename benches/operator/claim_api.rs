//! Cycles through the claim API, beside the same cycles straight to the backend.

use super::access::Access;
use crate::cycles::contender::{Contender, race};
use crate::cycles::{ONE_KEY, SEPARATE_KEYS, UNCONTENDED};
use crate::report::{Better, Report, Row, Target};
use crate::support::Store;

pub async fn run(report: &mut Report) {
    let access = Access::start(&[]).await;
    let prefix = access.operator.namespace().name();
    for store in Store::ALL {
        let mut api = Contender::rust("claim API", "dlock-api", &access.lock(store, "15s").await);
        api.variables = access.variables();
        let mut contenders = [api, Contender::rust("the library", "dlock", &store.url())];
        for (load, shape, target) in [
            (SEPARATE_KEYS, "64 clients on separate keys", store == Store::Redis),
            (UNCONTENDED, "one client", false),
            (ONE_KEY, "16 clients in 4 processes on one key", false),
        ] {
            let results = race(&mut contenders, load, prefix).await;
            let measure = format!("Cycles a second through the claim API: {shape}");
            let row = Row::new(&measure, crate::label(store), Better::Higher, results[0].rate());
            // Three times the 6% of the library that dlock 0.1 made.
            let target = if target { Target::TimesPeer(0.18) } else { Target::None };
            report.add(row.against("the library", results[1].rate()).aiming_at(target));
        }
    }
}
