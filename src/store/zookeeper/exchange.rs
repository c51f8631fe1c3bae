//! Running one exchange. Its writes and the first requests of its reads share a round trip.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::future::{OptionFuture, join_all, join3};

use super::layout::name;
use super::load;
use super::node::Handle;
use super::queue::NodeQueue;
use super::session::Session;
use super::writer::NodeWrite;
use crate::lock::{Error, Result, Token};
use crate::store::{Action, Entry, Outcome, Read, Step};

impl Session {
    pub async fn exchange(&self, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        let queues: Vec<Result<Arc<NodeQueue>>> =
            steps.iter().map(|s| self.queue(&s.key)).collect();
        let valid: Vec<(&NodeQueue, &Action)> = (queues.iter().zip(steps))
            .filter_map(|(queue, step)| Some((&**queue.as_ref().ok()?, &step.action)))
            .collect();
        let mut outcomes = self.take_steps(&valid).await?.into_iter();
        let mut next = || outcomes.next().expect("each step has an outcome");
        Ok(queues.iter().map(|queue| queue.clone().and_then(|_| next())).collect())
    }

    async fn take_steps(&self, steps: &[(&NodeQueue, &Action)]) -> Result<Vec<Result<Outcome>>> {
        let may_create = |action: &Action| !matches!(action, Action::Read(_) | Action::Remove(_));
        let needed = steps.iter().filter(|s| may_create(s.1)).map(|s| load::weight(&s.0.parent));
        self.recount_if_full(needed.sum()).await?;
        let mut writes: Vec<_> =
            steps.iter().map(|(queue, action)| NodeWrite::new(self, queue, action)).collect();
        let (reads, read_of_step) = reads_of(steps);

        let mut begun: Vec<_> = reads.iter().map(|_| None).collect();
        for round in 0.. {
            let pending = writes.iter().filter(|write| write.is_pending());
            let written: HashSet<&str> = pending.map(|write| &*write.queue.parent).collect();
            if round > 0 && written.is_empty() {
                break;
            }
            let writing = self.send(&writes, round);
            // A fresh read needs the server to catch up with the leader. A write does that too, so
            // `sync` is sent only when there is none.
            let must_sync = written.is_empty() && reads.iter().any(|(_, read)| read.fresh);
            let sync = OptionFuture::from(must_sync.then(|| self.client.sync("/")));
            let due: Vec<_> = (0..reads.len())
                .filter(|&index| round == 0 || written.contains(&*reads[index].0.parent))
                .collect();
            let reading: Vec<_> =
                due.iter().map(|&index| self.begin_read(reads[index].0, &reads[index].1)).collect();
            let (committed, sync, fetched) = join3(writing, sync, join_all(reading)).await;
            self.settle(&mut writes, committed, round)?;
            sync.transpose()?;
            for (index, fetched) in due.into_iter().zip(fetched) {
                begun[index] = Some(fetched);
            }
        }

        // An append reads the whole key, unless its node is the only one.
        let (mut alone, mut reads) = (vec![false; reads.len()], reads);
        for (write, read) in writes.iter().zip(&read_of_step) {
            if let (Some(Ok(Outcome::Written(id, _))), Some(read)) = (&write.outcome, read) {
                // If the listing shows that the new node has been the only child since it was
                // created, the node need not be read back.
                let is_alone =
                    matches!(&begun[*read], Some(Ok(seen)) if seen.lists_only(id.position));
                reads[*read].1.up_to = if is_alone { id.position - 1 } else { Read::END };
                alone[*read] = is_alone;
            }
        }
        let finishing: Vec<_> = (reads.into_iter().zip(begun.into_iter().flatten()))
            .map(|((queue, read), fetched)| fetched.map(|f| self.finish_read(queue, read, f)))
            .map(|finishing| async { finishing?.await })
            .collect();
        let found = join_all(finishing).await;

        let mut outcomes = Vec::with_capacity(steps.len());
        for ((write, read), (queue, action)) in writes.into_iter().zip(read_of_step).zip(steps) {
            let entries = |after: Token| -> Result<Option<Vec<Entry>>> {
                let Some(read) = read else { return Ok(Some(Vec::new())) };
                let Some(nodes) = found[read].as_ref().map_err(Error::clone)? else {
                    return Ok(None);
                };
                let entries = nodes.iter().map(|node| &node.entry);
                Ok(Some(entries.filter(|entry| entry.id.position > after).cloned().collect()))
            };
            outcomes.push(match (write.outcome, action) {
                (Some(Ok(Outcome::Written(id, _))), Action::Append { ahead_after, .. }) => {
                    let name = Handle::of(&id).map_or("", |handle| handle.name);
                    let ahead = (self.check_sequence(queue, name))
                        .and_then(|()| entries(ahead_after.unwrap_or(0)));
                    // If the append is refused, the engine never learns of its node, so the node is
                    // deleted here.
                    if ahead.as_ref().is_err_and(|error| !matches!(error, Error::Unreachable(_))) {
                        let _ = self.client.delete(&queue.path(name), None).await;
                    }
                    ahead.map(|ahead| match ahead {
                        Some(ahead) if !read.is_some_and(|read| alone[read]) => {
                            Outcome::appended(id, ahead)
                        }
                        ahead => Outcome::Written(id, ahead),
                    })
                }
                (Some(outcome), _) => outcome,
                (None, _) => entries(0).map(|read| read.map_or(Outcome::Missed, Outcome::Read)),
            });
        }
        Ok(outcomes)
    }

    fn check_sequence(&self, queue: &NodeQueue, name: &str) -> Result<()> {
        if self.layout.curator && !queue.key.is_heartbeat() && name::has_wrapped(name) {
            return Err(Error::Full(format!(
                "the sequence numbers of {} have run out, so Curator cannot order its queue: \
                 delete that node once it is empty",
                queue.key
            )));
        }
        Ok(())
    }
}

/// The reads that the steps need, and which one each step uses. A key's appends share one.
fn reads_of<'a>(
    steps: &[(&'a NodeQueue, &Action)],
) -> (Vec<(&'a NodeQueue, Read)>, Vec<Option<usize>>) {
    let (mut reads, mut of_appends) = (Vec::new(), HashMap::new());
    let mut read_of_step = Vec::with_capacity(steps.len());
    for &(queue, action) in steps {
        read_of_step.push(match action {
            Action::Read(read) => {
                reads.push((queue, read.clone()));
                Some(reads.len() - 1)
            }
            &Action::Append { ahead_after: Some(after), .. } => {
                let index = *of_appends.entry(&queue.key).or_insert(reads.len());
                if index == reads.len() {
                    reads.push((queue, Read { after, ..Read::ALL }));
                }
                reads[index].1.after = reads[index].1.after.min(after);
                Some(index)
            }
            _ => None,
        });
    }
    (reads, read_of_step)
}
