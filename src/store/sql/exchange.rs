//! Taking a batch of steps: usually in one round trip and one commit.

use std::collections::HashMap;
use std::sync::Arc;

use super::connection::unexpected;
use super::epoch::Knowledge;
use super::primary::{Session, TRIES};
use super::{Fault, Pool, Primary, Row, Swap};
use crate::host::now;
use crate::lock::{Error, Key, Result};
use crate::store::{Outcome, Step, Stored, Write, Written};

/// What the key column holds.
const MAX_KEY_BYTES: usize = 1024;
/// Doubled by hexadecimal, and with one more record, it stays below a 4 MiB `max_allowed_packet`.
const SCRIPT_BYTES: usize = 512 * 1024;

pub async fn exchange(pool: &Arc<Pool>, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
    let mut batch = Batch::new(&pool.primary, steps);
    let (mut tries, mut reconnected) = (0, false);
    loop {
        let mut loan = pool.lend().await?;
        tries += 1;
        match batch.finish(loan.session()).await {
            Ok(()) => {
                loan.give_back();
                return Ok(batch.outcomes());
            }
            Err(Fault::Again(_)) if tries < TRIES => {}
            // Servers close idle connections. A swap is safe to repeat: if it was made, the second
            // try finds its record, as the caller's own second try would.
            Err(Fault::Gone(_) | Fault::Missing(_)) if !reconnected => reconnected = true,
            Err(fault) => return Err(fault.into()),
        }
    }
}

enum Progress<'a> {
    ToWrite(&'a Write),
    ToRead(&'a Key),
    Done(Result<Outcome>),
}

struct Batch<'a> {
    primary: &'a Primary,
    steps: Vec<Progress<'a>>,
}

impl<'a> Batch<'a> {
    fn new(primary: &'a Primary, steps: &'a [Step]) -> Self {
        let start = |step: &'a Step| match step {
            _ if step.key().as_stored().len() > MAX_KEY_BYTES => Progress::Done(Err(
                Error::Invalid(format!("the key has more than {MAX_KEY_BYTES} bytes")),
            )),
            Step::Write(write) => Progress::ToWrite(write),
            Step::Read(key) | Step::Peek(key) => Progress::ToRead(key),
        };
        Self { primary, steps: steps.iter().map(start).collect() }
    }

    fn outcomes(self) -> Vec<Result<Outcome>> {
        let outcome = |step| match step {
            Progress::Done(outcome) => outcome,
            _ => unreachable!("a finished batch has done every step"),
        };
        self.steps.into_iter().map(outcome).collect()
    }

    async fn finish(&mut self, session: &mut Session) -> Result<(), Fault> {
        let mut surveys = 0;
        let mut doubt = None;
        while self.steps.iter().any(|step| !matches!(step, Progress::Done(_))) {
            let grants = |step: &Progress| matches!(step, Progress::ToWrite(write) if write.grants);
            let may_be_paused = session.survey.marker.paused && self.steps.iter().any(grants);
            if doubt.is_some() || may_be_paused {
                surveys += 1;
                if surveys > TRIES {
                    return Err(Fault::Gone("the server keeps changing".into()));
                }
                self.primary.settle(session, doubt.unwrap_or(Knowledge::Nothing)).await?;
                if let Some(left) = self.primary.epochs.pause_left(&session.survey.marker, now()) {
                    let paused = self.steps.iter_mut().filter(|step| grants(step));
                    paused.for_each(|step| *step = Progress::Done(Ok(Outcome::Paused(left))));
                }
            }
            doubt = self.round_trip(session).await?;
        }
        Ok(())
    }

    /// Takes as many steps as fit in a script, and says whether the marker needs settling.
    async fn round_trip(&mut self, session: &mut Session) -> Result<Option<Knowledge>, Fault> {
        let (dialect, survey) = (&self.primary.dialect, &session.survey);
        let (places, writes) = self.next_writes();
        let reads: Vec<&Key> = self.steps.iter().filter_map(Progress::key_to_read).collect();
        let mut script = String::new();
        if !writes.is_empty() {
            script = dialect.write(survey, &writes);
        }
        // After the commit, so that a client which stops reading holds no row locks.
        if !reads.is_empty() {
            script += &dialect.read(survey, &reads);
        }
        if script.is_empty() {
            return Ok(None);
        }
        let answers = session.link.run(script).await?;

        let mut doubt = None;
        if !reads.is_empty() {
            match answers.last().ok_or_else(unexpected)?.rows.as_slice() {
                [] => doubt = Some(Knowledge::Nothing),
                rows => self.take_reads(rows)?,
            }
        }
        let swaps =
            if writes.is_empty() { Vec::new() } else { dialect.swaps(&writes, &answers)? };
        let (epoch_start, max_lease) = (survey.marker.epoch_start, survey.marker.max_lease);
        for ((place, write), swap) in places.into_iter().zip(writes).zip(swaps) {
            self.steps[place] = match swap {
                Swap::Made(version) if version < epoch_start && write.value.is_some() => {
                    doubt = Some(Knowledge::CounterWasReset);
                    Progress::ToRead(&write.key)
                }
                Swap::Made(version) => {
                    self.primary.wrote(version);
                    Progress::Done(Ok(Outcome::Written(Written {
                        version,
                        epoch_start,
                        max_lease,
                    })))
                }
                Swap::Found(stored) => Progress::Done(Ok(Outcome::Current(stored))),
                Swap::Missed => Progress::ToRead(&write.key),
            };
        }
        Ok(doubt)
    }

    /// Writes and their places, in the one order in which every process locks keys.
    fn next_writes(&self) -> (Vec<usize>, Vec<&'a Write>) {
        let (mut writes, mut bytes) = (Vec::new(), 0);
        for (place, step) in self.steps.iter().enumerate() {
            if let Progress::ToWrite(write) = step
                && bytes < SCRIPT_BYTES
            {
                bytes += write.value.as_ref().map_or(0, |value| value.len());
                writes.push((place, *write));
            }
        }
        writes.sort_unstable_by_key(|(_, write)| &write.key);
        writes.into_iter().unzip()
    }

    fn take_reads(&mut self, rows: &[Row]) -> Result<()> {
        let found = rows.iter().filter(|row| !row.is_null(0)).map(|row| Ok((row.bytes(0)?, row)));
        let found: HashMap<_, _> = found.collect::<Result<_>>()?;
        for step in &mut self.steps {
            if let Some(key) = step.key_to_read() {
                let stored = found.get(key.as_stored().as_bytes()).map(|row| stored(row));
                *step = Progress::Done(stored.transpose().map(Outcome::Current));
            }
        }
        Ok(())
    }
}

impl<'a> Progress<'a> {
    fn key_to_read(&self) -> Option<&'a Key> {
        match self {
            Self::ToRead(key) => Some(key),
            _ => None,
        }
    }
}

/// The record in a row of key, version and record.
pub(super) fn stored(row: &Row) -> Result<Stored> {
    Ok(Stored { version: row.parse(1)?, value: row.bytes(2)?.into() })
}
