//! Surveying each of a URL's hosts, and choosing the primary among them.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::timeout;

use super::survey::ServerFacts;
use super::{Connection, Dialect, Fault, Marker, Survey};
use crate::lock::{Error, Message};
use crate::store::all_hosts::{LONG_OTHER_HOSTS_TIMEOUT, ask_all};
use crate::store::failover::{self, DEPOSED, FencingEvidence, PrimaryCandidate};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A host that has answered.
pub struct ReachedHost {
    pub host: usize,
    pub link: Box<dyn Connection>,
    /// The survey's marker is only a default value unless `has_marker` is set.
    pub survey: Survey,
    pub has_marker: bool,
}

/// Chooses the primary, deposes any other primary that it has replaced, and adds what the other
/// hosts showed to `evidence`. A deposed host can be chosen only if `evidence.confirmed` is set.
pub async fn choose(
    dialect: &dyn Dialect,
    evidence: &mut FencingEvidence,
) -> Result<ReachedHost, Fault> {
    let (hosts, accepts_deposed) = (dialect.hosts(), evidence.confirmed);
    let ask = |host| async move { (host, in_time(reach(dialect, host)).await) };
    let answers = ask_all((0..hosts.len()).map(ask), |(_, tried)| {
        let survey @ Survey { facts, marker, .. } = &tried.as_ref().ok()?.survey;
        let has_restarted = marker.history.boot != facts.boot && !facts.replaces(&marker.server);
        (facts.is_writable && (accepts_deposed || !survey.is_deposed()))
            .then(|| has_restarted || marker.history.lineage.is_unfenced() || accepts_deposed)
    });
    let (mut primaries, mut replicas) = (Vec::new(), Vec::new());
    let (mut faults, mut answered) = (Vec::new(), 0);
    for (host, tried) in answers.await {
        answered += usize::from(tried.is_ok());
        let fault = match tried {
            Ok(ReachedHost { link, survey: Survey { facts, .. }, .. }) if !facts.is_writable => {
                link.close().await;
                replicas.push(facts.node);
                ServerFacts::read_only()
            }
            Ok(ReachedHost { link, survey, .. }) if survey.is_deposed() && !accepts_deposed => {
                link.close().await;
                evidence.stopped.push(survey.facts.server);
                Fault::Gone(DEPOSED.into())
            }
            Ok(reached) => {
                primaries.push(reached);
                continue;
            }
            Err(fault) => fault,
        };
        faults.push((host, fault));
    }
    if primaries.is_empty() {
        return Err(summarize(dialect, faults));
    }
    // Two servers can have the same node name. So a replica with the old primary's name proves
    // nothing while another host is silent: that host may be the real old primary.
    if answered == hosts.len() {
        evidence.stopped.append(&mut replicas);
    }

    let identity = |ReachedHost { survey: Survey { facts, .. }, .. }: &ReachedHost| {
        (facts.server.clone(), facts.boot.clone())
    };
    let mut other_primaries = primaries.into_iter().unique_by(identity).collect();
    let primary = failover::take_successor(&mut other_primaries, |reached| PrimaryCandidate {
        host: hosts[reached.host].to_string(),
        storage_id: reached.survey.marker.storage_id.clone(),
        generation: reached.survey.generation(),
    })?;
    for mut other_primary in
        other_primaries.into_iter().filter(|other_primary| other_primary.has_marker)
    {
        let Survey { facts, marker, .. } = other_primary.survey.clone();
        // A synchronous primary whose replica was promoted confirms no more commits. So it renews
        // nothing and need not be deposed, and the write would only hang.
        if facts.is_synchronous && marker.history.lineage.synchronous {
            continue;
        }
        let was_deposed = other_primary.survey.is_deposed();
        let deposing = depose(dialect, &mut other_primary, primary.survey.generation());
        if let Ok(Ok(true)) = timeout(LONG_OTHER_HOSTS_TIMEOUT, deposing).await {
            let was_in_use = marker.history.boot == facts.boot && !was_deposed;
            let token = was_in_use.then_some(marker.epoch_start);
            evidence.note_deposed(&hosts[other_primary.host], facts.server, token);
        }
    }
    Ok(primary)
}

pub async fn in_time<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let silent = |_| Err(Fault::Gone(format!("no answer in {CONNECT_TIMEOUT:?}").into()));
    timeout(CONNECT_TIMEOUT, work).await.unwrap_or_else(silent)
}

/// Connects to a host and surveys it, without writing anything.
async fn reach(dialect: &dyn Dialect, host: usize) -> Result<ReachedHost, Fault> {
    let mut link = dialect.connect(host).await?;
    match Survey::take(dialect, &mut *link).await {
        Ok(survey) => Ok(ReachedHost { host, link, survey, has_marker: true }),
        Err(Fault::Missing(_) | Fault::Outdated | Fault::Again(_)) => {
            link.run(dialect.roll_back()).await?;
            let facts = ServerFacts::take(dialect, &mut *link).await?;
            let survey = Survey { facts, ..Survey::default() };
            Ok(ReachedHost { host, link, survey, has_marker: false })
        }
        Err(fault) => Err(fault),
    }
}

/// Records in an old primary's marker that it was replaced, and says whether that worked. Every
/// statement checks the marker, so from this write on the server confirms no renewal.
async fn depose(
    dialect: &dyn Dialect,
    old: &mut ReachedHost,
    successor: u32,
) -> Result<bool, Fault> {
    let mut marker = Marker { revision: Marker::new_revision(), ..old.survey.marker.clone() };
    marker.server.clone_from(&old.survey.facts.server);
    marker.history.lineage.deposed_by = Some(successor);
    old.link.run(dialect.replace_marker(&old.survey, &marker, None)).await?;
    Ok(Survey::take(dialect, &mut *old.link).await?.is_deposed())
}

/// Combines the hosts' faults into one. Refusals and corruption take precedence over unreachable
/// hosts, because they tell the user more.
pub fn summarize(dialect: &dyn Dialect, mut faults: Vec<(usize, Fault)>) -> Fault {
    faults.sort_by_key(|(host, _)| *host);
    let is_full = faults.iter().any(|(_, fault)| matches!(fault, Fault::Full(_)));
    let errors = faults.into_iter().map(|(host, fault)| (host, Error::from(fault))).collect_vec();
    let text = errors
        .iter()
        .map(|(host, error)| format!("{}: {error}", dialect.hosts()[*host]))
        .join("; ");
    let errors = errors.into_iter().map(|(_, error)| error);
    match errors.min_by_key(|error| matches!(error, Error::Unreachable(_))) {
        None => Error::unreachable(text).into(),
        Some(Error::Unreachable(first)) if is_full => Fault::Full(first.reworded(text)),
        Some(Error::Unreachable(first)) => Error::Unreachable(first.reworded(text)).into(),
        Some(Error::Corrupt(_)) => Error::Corrupt(text).into(),
        Some(error) => Error::Refused(Message::from(error).reworded(text)).into(),
    }
}
