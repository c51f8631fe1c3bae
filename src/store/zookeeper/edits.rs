//! The writes that change a key's nodes. Each is conditional on what it was decided from.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::try_join_all;
use zookeeper_client::CreateMode;

use super::fault::{Fault, Try};
use super::layout::name;
use super::line::Line;
use super::load::{self, Share};
use super::node::{self, Node, Place, Stamp, is_kept};
use super::session::Session;
use super::slot::Slot;
use super::writer::{MAX_MULTI_BYTES, Op, Write, Written};
use crate::lock::{Claim, Error};

/// Has the tender look again, unless the write that it covers is seen through.
struct Doubt<'a>(Option<&'a Slot>);

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.state.lock().in_doubt = true;
            slot.wake.notify_one();
        }
    }
}

impl Slot {
    /// Makes a node at the back of the line.
    pub async fn append(&self, session: &Session, claim: Claim) -> Try<()> {
        let room = self.room_in_session(session, &claim)?;
        let persistent = room.is_none();
        let mode = match persistent {
            true => CreateMode::PersistentSequential,
            false => CreateMode::EphemeralSequential,
        };
        let data = node::first_data(claim, session.layout.curator.then(|| self.key.clone()));
        let path = self.path(&name::first(session.host.random()));
        let send = |with_parent: bool| {
            let parent = || Op::Create(self.parent.to_string(), Vec::new(), CreateMode::Container);
            let mut ops: Vec<_> = with_parent.then(parent).into_iter().collect();
            ops.push(Op::Create(path.clone(), data.clone(), mode));
            session.write(Write { gives_place: true, _room: room.clone(), ..self.write(ops) })
        };

        let mut doubt = Doubt(Some(self));
        let known = self.state.lock().parent_is_missing();
        let guess = known.unwrap_or_else(|| session.parents_are_missing.load(Ordering::Relaxed));
        let mut written = send(guess).await;
        if matches!(written, Err(Fault::Raced)) {
            if known.is_none() {
                session.parents_are_missing.store(!guess, Ordering::Relaxed);
            }
            written = send(!guess).await;
        }
        if session.layout.curator && matches!(written, Err(Fault::Raced)) {
            let options = CreateMode::Container.with_acls(session.acls);
            session.client.mkdir(&self.parent, &options).await?;
        }
        let written = written?;
        let created = written.created.clone().unwrap_or_default();
        if session.layout.curator && !self.key.is_heartbeat() && name::has_wrapped(&created) {
            self.commit(session, vec![Op::Delete(created, None)]).await?;
            return Err(Fault::Final(Error::Full(format!(
                "the sequence numbers of {} have run out, so Curator cannot order its queue: \
                 delete that node once it is empty",
                self.key
            ))));
        }
        let noted = self.note_created(session, written, &data, persistent).await;
        if let Err(Fault::Final(_)) = noted {
            // No tender can read this key either.
            session.write(self.write(vec![Op::Delete(created, None)])).await?;
        }
        noted.map(|()| doubt.0 = None)
    }

    /// Puts `claim` in its node, with the same place. If the node should end with another
    /// session than it would, this moves it. `then_look` catches up in the same round trip.
    pub async fn rewrite(
        &self,
        session: &Session,
        node: &Node,
        claim: Claim,
        then_look: bool,
    ) -> Try<()> {
        let (kept, owner) = (is_kept(&claim), node.stamp.session);
        let stays = owner == 0 || owner == session.id() && !self.outlives_session(session, &claim);
        if stays && !kept {
            return self.set(session, node, claim, then_look).await;
        }
        let room = self.room_in_session(session, &claim)?;
        let persistent = room.is_none();
        let (name, mode) = match (kept, persistent) {
            (true, _) => (name::kept(&node.name), CreateMode::Persistent),
            (_, true) => (name::moved(&node.name, session.host.random()), CreateMode::Persistent),
            (_, false) => (name::moved(&node.name, session.host.random()), CreateMode::Ephemeral),
        };
        let data = node.data(claim, node.same_place());
        let ops = vec![self.delete(node), Op::Create(self.path(&name), data.clone(), mode)];
        let mut doubt = Doubt(Some(self));
        let written = session.write(Write { _room: room.clone(), ..self.write(ops) }).await?;
        self.note_created(session, written, &data, persistent).await?;
        doubt.0 = None;
        Ok(())
    }

    /// Puts `claim` in its node, and leaves the node with the session that it has.
    pub async fn set(
        &self,
        session: &Session,
        node: &Node,
        claim: Claim,
        then_look: bool,
    ) -> Try<()> {
        let (path, data) = (self.path(&node.name), node.data(claim, node.same_place()));
        let ops = vec![Op::Set(path.clone(), data.clone(), Some(node.stamp.version))];
        let written = session.write(Write { then_list: then_look, ..self.write(ops) }).await?;
        let version = node.stamp.version.wrapping_add(1);
        let stamp = Stamp { zxid: written.zxid, version, ..node.stamp };
        self.refresh(Node::decode(&path, &data, stamp, session.origin, session.host.now())?);
        match written.listing {
            Some(listing) => self.absorb(session, listing, None).await,
            None => Ok(()),
        }
    }

    /// Deletes a node at its owner's wish, whatever its version.
    pub async fn remove(&self, session: &Session, node: &Node) -> Try<()> {
        let (mut ops, alone) = {
            let mut state = self.state.lock();
            state.leaving = Some(node.name.clone());
            (self.delete_copies(&state.line, node), state.line.nodes().len() == 1)
        };
        let mut doubt = Doubt(Some(self));
        ops.push(Op::Delete(self.path(&node.name), None));
        let written = session.write(Write { then_list: !alone, ..self.write(ops) }).await?;
        // The release is done, whatever else the key holds.
        let caught_up = match written.listing {
            Some(listing) => self.absorb(session, listing, None).await.is_ok(),
            None => self.forget_last(node) || self.look(session).await.is_ok(),
        };
        doubt.0.take_if(|_| caught_up);
        Ok(())
    }

    /// Deletes a node unless it has changed.
    pub fn delete(&self, node: &Node) -> Op {
        Op::Delete(self.path(&node.name), Some(node.stamp.version))
    }

    /// Deletes what repeated joins made, while the `original` stands: a copy may succeed it.
    pub fn delete_copies(&self, line: &Line, original: &Node) -> Vec<Op> {
        let mut ops: Vec<_> = line.copies(original).map(|copy| self.delete(copy)).collect();
        if !ops.is_empty() {
            ops.push(Op::Check(self.path(&original.name), None));
        }
        ops
    }

    /// Checks that fail once `waiter` holds, and so before anybody behind it does.
    pub fn still_waiting(&self, line: &Line, waiter: &Node) -> Vec<Op> {
        // A holder keeps its place, but a waiter's new version may have another.
        let version = |node: &Node| (!node.holds()).then_some(node.stamp.version);
        let nodes = line.in_the_way(waiter).iter().chain([waiter]);
        nodes.map(|node| Op::Check(self.path(&node.name), version(node))).collect()
    }

    /// Sends waiters that are ahead of their turn to the back, which gives them higher tokens.
    ///
    /// Each needs a transaction of its own for that. They first step aside together, so that
    /// none is granted because the one before it has gone.
    pub async fn restore_order(&self, session: &Session) -> Try<()> {
        loop {
            let writes = self.next_reordering(&self.state.lock().line);
            if writes.is_empty() {
                return Ok(());
            }
            let sent: Vec<_> = writes.into_iter().map(|write| session.write(write)).collect();
            try_join_all(sent).await?;
            self.look(session).await?;
        }
    }

    fn next_reordering(&self, line: &Line) -> Vec<Write> {
        let put = |node: &Node, place| {
            let data = node.data(node.claim.clone(), place);
            Op::Set(self.path(&node.name), data, Some(node.stamp.version))
        };
        let announced = |mut ops: Vec<Op>| {
            ops.push(Op::Set(self.parent.to_string(), Vec::new(), None));
            Write { gives_place: true, then_list: false, ..self.write(ops) }
        };
        let late = line.out_of_turn();
        let mut in_line: Vec<_> = late.iter().filter(|node| node.place.is_some()).collect();
        if in_line.is_empty() {
            return late.iter().map(|node| announced(vec![put(node, Place::Last)])).collect();
        }
        in_line.sort_by_key(|node| node.place);
        let (mut ops, mut bytes) = (self.still_waiting(line, in_line[0]), 0);
        ops.extend(in_line.iter().rev().map(|node| put(node, Place::Aside)).take_while(|op| {
            let had_room = bytes < MAX_MULTI_BYTES;
            bytes += op.bytes();
            had_room
        }));
        vec![announced(ops)]
    }

    /// None if the claim's node is to be persistent. Its lease ends it all the same.
    fn room_in_session(&self, session: &Session, claim: &Claim) -> Try<Option<Arc<Share>>> {
        if self.outlives_session(session, claim) {
            return Ok(None);
        }
        let room = session.load.reserve(load::weight(&self.parent, name::LONGEST));
        if room.is_none() && session.layout.curator {
            return Err(Fault::Final(Error::Full(format!(
                "this process has too many claims in ZooKeeper: with Curator compatibility, the \
                 limit is {} KiB of paths",
                load::MAX_BYTES / 1024
            ))));
        }
        Ok(room)
    }

    /// Curator would wait for good behind a persistent node that no dlock is left to remove.
    fn outlives_session(&self, session: &Session, claim: &Claim) -> bool {
        self.key.is_heartbeat()
            || is_kept(claim)
            || claim.request.heartbeat.is_some() && !session.layout.curator
    }

    async fn note_created(
        &self,
        session: &Session,
        written: Written,
        data: &[u8],
        persistent: bool,
    ) -> Try<()> {
        let owner = if persistent { 0 } else { session.id() };
        let stamp = Stamp { zxid: written.zxid, version: 0, session: owner };
        let path = written.created.unwrap_or_default();
        let node = Node::decode(&path, data, stamp, session.origin, session.host.now())?;
        self.absorb(session, written.listing.unwrap_or_default(), Some(node)).await
    }
}
