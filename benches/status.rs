//! How long `dlock status` takes.

use std::ffi::OsStr;

use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::env;

/// `what` says which locks `flags` show.
pub async fn time(report: &mut Report, what: &str, flags: &[&dyn AsRef<OsStr>]) {
    let status = async || {
        let mut command = tokio::process::Command::new(env::dlock_binary());
        let output = command.arg("status").args(flags).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let samples = Samples::millis_of(3, status).await;
    report.add(
        Row::new("`dlock status`, in ms", what, Better::Lower, samples)
            .aiming_at(Target::Figure(1000.0)),
    );
}
