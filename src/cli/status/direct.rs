//! Builds a report by reading a backend directly.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::report::{self, StatusReport};
use crate::api::overview::{Reader, RecordDetails};
use crate::cli::backend::DirectBackend;
use crate::cli::cluster::object_name;
use crate::lock::{Error, Key, Result, WallTime};

pub async fn gather(
    direct: &DirectBackend,
    namespace: Option<&str>,
    typed: Option<&str>,
) -> anyhow::Result<StatusReport> {
    let name = direct.config.url.to_string();
    let key = typed.map(|typed| Key::new(namespace, typed, None)).transpose()?;
    let health = direct.backend.health().await?;
    let mut report = StatusReport::default();
    let mut reader = Reader::new(&*direct.backend, []);
    let keys = match key.zip(typed) {
        Some((key, typed)) => find(direct, &mut reader, &key, typed, &mut report.notes).await?,
        None => {
            let prefix = namespace.map(|namespace| format!("{namespace}/")).unwrap_or_default();
            report.notes.extend(direct.config.compatibility.map(|kind| {
                format!("a lock that only a {kind} program holds is not listed: ask for it by name")
            }));
            reader.keys(&prefix, |_| true).await?
        }
    };
    // During a pause the backend may have forgotten a holder that is still working, so no lock can
    // be reported as free.
    let is_complete = health.paused_for.is_none();
    for (key, records) in keys {
        let has_only_tags = records.iter().all(|record| record.tag.is_some());
        let lock = report::LockReport {
            name: key.clone(),
            key: Some(key),
            backend: name.clone(),
            ..report::LockReport::default()
        };
        let locks = lock.with_records(records, is_complete, &mut report.problems);
        report.locks.extend(locks.into_iter().skip(usize::from(has_only_tags && typed.is_none())));
    }
    report.backends.push(report::BackendReport {
        name,
        not_ready: health.has_moved.then(|| crate::store::moved_away().to_string()),
        server_version: Some(health.server_version),
        paused_until: health
            .paused_for
            .map(|left| (WallTime::from(Timestamp::now()) + left).timestamp()),
        warnings: health.warnings,
    });
    Ok(report)
}

/// Returns the records of `key`. If nobody claims it, the user may mean the same name with another
/// prefix, since the operator puts a namespace in front of names. Any such keys that are in use are
/// returned instead.
async fn find(
    direct: &DirectBackend,
    reader: &mut Reader<'_>,
    key: &Key,
    typed: &str,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<String, Vec<RecordDetails>>> {
    let records = reader.key(key, usize::MAX).await?;
    if records.iter().all(is_over) {
        let names = [Some(typed), object_name(typed)];
        let is_name = |text: &str| names.contains(&Some(text));
        let prefix = key.name().strip_suffix(typed).unwrap_or_default();
        let mut others = BTreeMap::new();
        if prefix.is_empty() {
            let in_any_namespace =
                |key: &str| key.split_once('/').is_some_and(|key| is_name(key.1));
            others = reader.keys("", |key| is_name(key) || in_any_namespace(key)).await?;
        } else if let Some(name) = object_name(typed) {
            let meant = format!("{prefix}{name}");
            others = reader.keys(&meant, |key| key == meant).await?;
        }
        // The user may also have typed the whole key. On Leases, such a key must include a
        // namespace. On other backends it need not, because of `keyScope: Shared`.
        let may_be_whole_key =
            direct.cluster.is_none() || typed.contains('/') && names[1].is_none();
        if others.is_empty() && !prefix.is_empty() && may_be_whole_key {
            others = reader.keys(names[1].unwrap_or(typed), is_name).await?;
        }
        others.remove(key.name());
        if others.is_empty() && records.is_empty() && names[1].is_some() {
            return Err(Error::Invalid(format!(
                "\"{typed}\" names a DistributedLock, whose key may differ: give the key, or leave \
                 out --backend"
            )));
        }
        if !others.is_empty() {
            notes
                .push(format!("nobody claims the key {key} itself; these keys have the same name"));
            return Ok(others);
        }
    }
    Ok([(key.name().to_owned(), records)].into())
}

/// Whether the record has nothing but finished runs that have stopped keeping the lock taken.
fn is_over(record: &RecordDetails) -> bool {
    let has_ended = |until| until <= Timestamp::now();
    record.error.is_none()
        && record.waiters.is_empty()
        && record
            .holders
            .iter()
            .all(|holder| holder.kept_until.or(holder.held_until).is_some_and(has_ended))
}
