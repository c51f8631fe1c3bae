//! Running the statements of a survey.

use super::product;
use super::survey::{AURORA, Marker, NO_TABLE, ServerFacts, Survey};
use super::{Connection, Dialect, Fault};
use crate::lock::Result;

impl ServerFacts {
    pub(super) async fn take(
        dialect: &dyn Dialect,
        link: &mut dyn Connection,
    ) -> Result<Self, Fault> {
        match link.run(dialect.select_facts()).await {
            Ok(answers) => Self::read(answers.last()),
            Err(fault) => Err(explain(dialect, link, fault).await),
        }
    }
}

impl Survey {
    pub async fn take(dialect: &dyn Dialect, link: &mut dyn Connection) -> Result<Self, Fault> {
        let survey = Self::take_once(dialect, link).await?;
        // The table was created between the survey's two statements. Its missing id would later
        // look like a restored dump, so survey again.
        if survey.facts.table == NO_TABLE {
            return Self::take_once(dialect, link).await;
        }
        Ok(survey)
    }

    async fn take_once(dialect: &dyn Dialect, link: &mut dyn Connection) -> Result<Self, Fault> {
        let mut answers = match link.run(dialect.select_facts() + Marker::SELECT).await {
            // A missing table needs no explaining here. It is normal at first use, and the caller
            // then calls `ServerFacts::take`, which checks the product.
            Err(fault @ Fault::Other(_)) => Err(explain(dialect, link, fault).await),
            answers => answers,
        }?;
        let row = answers.pop().and_then(|mut answer| answer.rows.pop());
        let mut facts = ServerFacts::read(answers.last())?;
        // The server may not report its replicas: MySQL shows them only to privileged users, and
        // Aurora's share storage instead of replicating.
        facts.has_replicas |= dialect.hosts().len() > 1 || facts.server.contains(AURORA);
        let row = row.ok_or_else(|| Fault::Missing("the table dlock_state is empty".into()))?;
        Ok(Self { facts, marker: Marker::read(&row)?, has_records: row.flag(9)? })
    }
}

/// Replaces `fault` with a clear refusal if the server is an unsupported product. Such a server
/// usually fails the survey, with an error that does not name the product.
async fn explain(dialect: &dyn Dialect, link: &mut dyn Connection, fault: Fault) -> Fault {
    if !matches!(fault, Fault::Other(_) | Fault::Missing(_)) {
        return fault;
    }
    let answers = link.run(dialect.select_version().into()).await.unwrap_or_default();
    let version = answers.last().and_then(|answer| answer.rows.first()?.text(0).ok());
    product::check(version.unwrap_or_default()).err().map_or(fault, Fault::Other)
}
