//! Running a batch of steps, usually in one round trip and one commit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::connection::unexpected;
use super::dialect::SCRIPT_BYTES;
use super::epoch::EpochHint;
use super::primary::{Session, TRIES};
use super::{Effect, Fault, Pool, PositionRange, Primary, Row, Write};
use crate::host::now;
use crate::lock::{Error, Result, Token};
use crate::store::{
    Action, Change, Content, Entry, EntryId, Epoch, ExchangeResult, Notify, Outcome, Read, Step,
};

/// The width of the `lock_key` column.
const MAX_KEY_BYTES: usize = 1024;

pub async fn exchange(pool: &Arc<Pool>, steps: &[Step]) -> Result<ExchangeResult> {
    let mut batch = SqlBatch::new(&pool.primary, steps);
    let mut reconnected = false;
    loop {
        let mut loan = pool.lend().await?;
        match batch.finish(loan.session()).await {
            Ok(epoch) => {
                let marker = &loan.session().survey.marker;
                match pool.primary.dialect.announce(marker, &batch.changes) {
                    Some(script) => loan.give_back_after(script),
                    None => loan.give_back(),
                }
                return Ok(ExchangeResult { epoch, outcomes: batch.outcomes() });
            }
            // The connection still works, so it is kept: a full server might refuse a new one.
            Err(Fault::Busy(why)) => {
                loan.session().link.run(pool.primary.dialect.roll_back()).await?;
                loan.give_back();
                return Err(Error::Unreachable(why));
            }
            // Servers close idle connections, so reconnect once. If a write was made after all, its
            // second try misses or appends a duplicate, just as a retry by the engine would.
            Err(Fault::Gone(_) | Fault::Missing(_)) if !reconnected => reconnected = true,
            Err(fault) => return Err(fault.into()),
        }
    }
}

enum StepProgress<'a> {
    ToWrite,
    /// See [`Effect::NotMade`].
    NotMade,
    /// A read, or an append that has been made and asked for the entries ahead of it.
    ToRead(PositionRange<'a>, Option<EntryId>),
    Done(Result<Outcome>),
}

struct SqlBatch<'a> {
    primary: &'a Primary,
    steps: &'a [Step],
    progress: Vec<StepProgress<'a>>,
    /// The start of the epoch in which the writes so far were tried.
    epoch_start: Option<Token>,
    /// Whether appends assume that their key is free. The entries ahead of an append are then read
    /// only if the write reports that there are some.
    expects_free_keys: bool,
    /// The changes to notify other processes of.
    changes: Vec<Change>,
}

impl<'a> SqlBatch<'a> {
    fn new(primary: &'a Primary, steps: &'a [Step]) -> Self {
        let start = |Step { key, action, .. }: &'a Step| match *action {
            _ if key.as_stored().len() > MAX_KEY_BYTES => StepProgress::Done(Err(Error::Invalid(
                format!("the key has more than {MAX_KEY_BYTES} bytes"),
            ))),
            Action::Read(Read { after, up_to, limit, .. }) => StepProgress::ToRead(
                PositionRange { key, after, up_to: up_to.min(Read::END), limit },
                None,
            ),
            _ => StepProgress::ToWrite,
        };
        let progress = steps.iter().map(start).collect();
        let expects_free_keys = primary.dialect.tells_if_queued()
            && !primary.met_queue.load(Relaxed)
            && steps.iter().all(|step| !matches!(step.action, Action::Read(_)));
        Self { primary, steps, progress, epoch_start: None, expects_free_keys, changes: Vec::new() }
    }

    fn outcomes(self) -> Vec<Result<Outcome>> {
        let outcome = |step| match step {
            StepProgress::Done(outcome) => outcome,
            _ => unreachable!("a finished batch has done every step"),
        };
        self.progress.into_iter().map(outcome).collect()
    }

    async fn finish(&mut self, session: &mut Session) -> Result<Epoch, Fault> {
        let Primary { epochs, dialect, .. } = self.primary;
        let pause = epochs.pause_left(&session.survey.marker, now());
        let mut reason_to_survey = pause.filter(|left| left.is_zero()).map(|_| EpochHint::Nothing);
        let mut surveys = 0;
        while self.progress.iter().any(|step| !matches!(step, StepProgress::Done(_))) {
            if let Some(hint) = reason_to_survey {
                surveys += 1;
                if surveys > TRIES {
                    return Err(Fault::Gone("the server keeps changing".into()));
                }
                self.primary.settle(session, hint).await?;
            }
            if self.epoch_start.is_some_and(|start| start != session.survey.marker.epoch_start) {
                return Err(Error::Unreachable("the server failed over meanwhile".into()).into());
            }
            reason_to_survey = match self.round_trip(session).await {
                Ok(marker_holds) => (!marker_holds).then_some(EpochHint::Nothing),
                Err(fault) => {
                    let hint = match fault {
                        Fault::Again(why) => {
                            tracing::debug!(%why, "trying a transaction again");
                            EpochHint::Nothing
                        }
                        Fault::CounterWasReset => EpochHint::TokensMayRepeat,
                        fault => return Err(fault),
                    };
                    session.link.run(dialect.roll_back()).await?;
                    Some(hint)
                }
            };
        }
        let marker = &session.survey.marker;
        let paused_for = epochs.pause_left(marker, now()).filter(|left| !left.is_zero());
        Ok(Epoch {
            start: marker.epoch_start,
            paused_for,
            max_lease: marker.max_lease,
            has_moved: marker.history.lineage.has_moved,
        })
    }

    /// Runs as many steps as fit in one script. Returns false if the marker has changed.
    async fn round_trip(&mut self, session: &mut Session) -> Result<bool, Fault> {
        let (dialect, survey) = (&self.primary.dialect, &session.survey);
        let (places, writes, are_last) = self.next_writes();
        let ranges = if are_last { self.ranges() } else { Vec::new() };
        let reads = !ranges.is_empty() || writes.is_empty();
        let mut script = String::new();
        if !writes.is_empty() {
            script = dialect.write(survey, &writes, reads);
        }
        // The reads come after the commit, so that a client that stalls while it receives rows
        // holds no database locks.
        if reads {
            script += &dialect.read(survey, &ranges);
        }
        let answers = session.link.run(script).await?;

        if !writes.is_empty() {
            let effects = dialect.effects(survey, &writes, &answers)?;
            for (place, effect) in places.into_iter().zip(effects) {
                if !matches!(effect, Effect::NotMade) {
                    self.epoch_start = Some(survey.marker.epoch_start);
                }
                self.progress[place] = self.take_effect(&self.steps[place], effect);
            }
        }
        Ok(!reads || self.take_rows(&answers.last().ok_or_else(unexpected)?.rows)?)
    }

    /// The next writes that fit in one script. Returns their steps' indexes, the writes, and
    /// whether they are the last. They are sorted so that every process locks rows in the same
    /// order, which avoids deadlocks.
    fn next_writes(&self) -> (Vec<usize>, Vec<Write<'a>>, bool) {
        let (mut writes, mut bytes, mut draws) = (Vec::new(), 0, 0);
        let mut steps = self.steps.iter().enumerate();
        let mut next = || steps.find(|(at, _)| matches!(self.progress[*at], StepProgress::ToWrite));
        while bytes < SCRIPT_BYTES
            && let Some((place, step @ Step { key, action, notify })) = next()
        {
            let (old, value, goes_to_back) = match action {
                Action::Append { value, .. } => (None, Some(value), true),
                Action::Update(id, value) => (Some(id), Some(value), false),
                Action::MoveBack(id, value) => (Some(id), Some(value), true),
                Action::Remove(id) => (Some(id), None, false),
                Action::Read(_) => unreachable!("a read has nothing to write"),
            };
            bytes += value.map_or(0, |value| value.bytes.len());
            draws += usize::from(goes_to_back);
            let draw = goes_to_back.then_some(draws);
            let asks_if_queued =
                *notify == Notify::IfQueued || self.expects_free_keys && ahead_of(step).is_some();
            writes.push((place, Write { key, old, value, draw, asks_if_queued }));
        }
        let are_last = next().is_none();
        writes.sort_by_key(|(_, write)| (write.key, write.old.map(|old| old.position)));
        let (places, writes) = writes.into_iter().unzip();
        (places, writes, are_last)
    }

    fn ranges(&self) -> Vec<PositionRange<'a>> {
        let range = |(step, progress): (&'a Step, &StepProgress<'a>)| match progress {
            StepProgress::ToWrite if !self.expects_free_keys => ahead_of(step),
            StepProgress::ToRead(range, _) => Some(*range),
            _ => None,
        };
        self.steps.iter().zip(&self.progress).filter_map(range).collect()
    }

    fn take_effect(&mut self, step: &'a Step, effect: Effect) -> StepProgress<'a> {
        let (position, version, queued) = match effect {
            Effect::Made { position, version, queued } => (position, version, queued),
            Effect::Missed => return StepProgress::Done(Ok(Outcome::Missed)),
            Effect::NotMade => return StepProgress::NotMade,
        };
        self.primary.wrote(version);
        let removes = matches!(step.action, Action::Remove(_));
        if step.notify == Notify::Always || (step.notify == Notify::IfQueued && queued) {
            if let Action::Remove(old) | Action::MoveBack(old, _) = &step.action {
                self.changes.push(Change::Removed(step.key.clone(), old.position));
            }
            if !removes {
                self.changes.push(Change::Written(step.key.clone(), position, Some(version)));
            }
        }
        let id = EntryId { position, version, ..EntryId::default() };
        match ahead_of(step) {
            Some(_) if self.expects_free_keys && !queued => {
                StepProgress::Done(Ok(Outcome::Written(id, Some(Vec::new()))))
            }
            Some(range) => StepProgress::ToRead(range, Some(id)),
            None if removes => StepProgress::Done(Ok(Outcome::Removed)),
            None => StepProgress::Done(Ok(Outcome::Written(id, None))),
        }
    }

    /// Answers the reads from `rows`. If the marker has changed, it answers none and returns false.
    fn take_rows(&mut self, rows: &[Row]) -> Result<bool> {
        let marker_holds = rows.iter().any(|row| row.is_null(0));
        let mut keys: HashMap<Vec<u8>, BTreeMap<Token, Entry>> = HashMap::new();
        for row in rows.iter().filter(|row| !row.is_null(0)) {
            let entry = entry(row)?;
            keys.entry(row.bytes(0)?).or_default().insert(entry.id.position, entry);
        }
        for step in &mut self.progress {
            *step = match step {
                StepProgress::NotMade if marker_holds => StepProgress::Done(Ok(Outcome::Missed)),
                StepProgress::NotMade => StepProgress::ToWrite,
                StepProgress::ToRead(range, appended) if marker_holds => {
                    let of_key = keys.get(range.key.as_stored().as_bytes()).into_iter();
                    let found: Vec<_> = of_key
                        .flat_map(|entries| entries.range(range.after.saturating_add(1)..))
                        .take_while(|(position, _)| **position <= range.up_to)
                        .take(range.limit.unwrap_or(usize::MAX))
                        .map(|(_, entry)| entry.clone())
                        .collect();
                    StepProgress::Done(Ok(match appended.take() {
                        Some(id) => {
                            let met_queue = range.after > 0 || found.len() > 1;
                            self.primary.met_queue.store(met_queue, Relaxed);
                            Outcome::appended(id, found)
                        }
                        None => Outcome::Read(found),
                    }))
                }
                _ => continue,
            };
        }
        Ok(marker_holds)
    }
}

/// The range that an append asks to have read, if any. The new entry's position is not known yet,
/// so the range runs to the back of the queue.
fn ahead_of(step: &Step) -> Option<PositionRange<'_>> {
    let Action::Append { ahead_after: Some(after), .. } = step.action else { return None };
    Some(PositionRange { key: &step.key, after, up_to: Read::END, limit: None })
}

/// The entry in a row of key, position, version and record.
pub(super) fn entry(row: &Row) -> Result<Entry> {
    let id = EntryId { position: row.parse(1)?, version: row.parse(2)?, ..EntryId::default() };
    Ok(Entry { id, content: Ok(Content::Claim(row.bytes(3)?.into())) })
}
