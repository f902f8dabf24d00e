//! Transfers as tasks of the runtime's own, which the histories order as they do any reader or writer.
//!
//! A small transfer is one task at each end, which copies into the stream or out of it. A large one is two: the first
//! starts it, and the second is held until it is over. Poison travels in place of a datum that a failure has spoilt.

use std::mem;

use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::{
    buffer::{OpenDatum, TransferDatum, launch_transfer},
    distribution::{Distribution, mix},
    link::{
        channel::ExpectedReceive,
        entry::{TransferId, kind},
    },
    plan::Planner,
    remote_error::{RemoteError, diverged},
};
use crate::{
    base::{Error, ErrorKind, Label, contain},
    data::NodeId,
    flow::TaskId,
    graph::{Chore, Graph, TracedMessage},
    schedule::{TaskGroup, URGENT},
    task::Ticket,
};

/// Plain data of more bytes than this are worth a message of their own, and no copy.
const SMALL: usize = 8 << 10;

/// What goes of a datum. When it changes hands the two go apart, since it must survive a failure, and part of it may be
/// sound.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    /// Its bytes, or else any poison that overlaps it.
    Value,
    Bytes,
    /// Only that of this very node.
    Poison,
}

impl Planner<'_> {
    /// This rank's side of moving a value of the node. `here` is where that lies, or will lie, on this rank.
    pub(super) fn transfer(&mut self, node: NodeId, (from, to): (Rank, Rank), here: NodeId) -> Result<(), Error> {
        self.transfer_contents(node, (from, to), here, Contents::Value)
    }

    /// [`transfer`](Self::transfer), with a choice of what is sent.
    pub(super) fn transfer_contents(
        &mut self,
        node: NodeId,
        (from, to): (Rank, Rank),
        here: NodeId,
        contents: Contents,
    ) -> Result<(), Error> {
        let Some(peer) = self.other(from, to) else { return Ok(()) };
        let (place_id, family, is_sender) =
            (self.distribution.place(node).id, self.distribution.family(node), peer == to);
        let (datum, origin) = (family.number as u32, Some(family.location));
        let id = self.next_transfer_id(peer, is_sender, place_id, datum);
        let bytes = if contents == Contents::Poison { 0 } else { self.graph.data().record(here).bytes() };
        let Distribution { codecs, peers, has_events, .. } = &*self.distribution;
        let is_large = bytes > SMALL && !codecs.is_packed(self.graph, here);
        let hold = if is_sender {
            let (chore, sending) = (self.chore(id.number >= peers[peer.0].granted), Sending { to, id });
            let body = move |group: &TaskGroup, datum: TransferDatum<'_>| sending.datum(group, datum, contents);
            launch_transfer(self.graph, codecs, chore, (here, AccessMode::Read), is_large, |_| (), body)?
        } else {
            // A receive waits for the room that an eviction frees. It must not if there are events: the evicted copy's
            // readers may be waiting for one, which may be waiting for this receive.
            let eviction = if *has_events { Ticket::NONE } else { peers[peer.0].eviction };
            let (chore, number) = (self.chore(true), id.number);
            let follow = |graph: &mut Graph| graph.tasks_mut().follow(eviction);
            let body = move |group: &TaskGroup, datum: TransferDatum<'_>| receive(group, from, number, Some(datum));
            launch_transfer(self.graph, codecs, chore, (here, AccessMode::Write), is_large, follow, body)?
        };
        self.log(TracedMessage { peer, is_sent: is_sender, number: id.number, bytes: bytes as u64, is_large });
        let Some(hold) = hold else { return Ok(()) };
        if is_sender {
            self.distribution.peers[peer.0].granted = self.link.release_when_granted(to, id.number, hold);
        } else {
            self.link.release_on_arrival(
                self.group,
                from,
                ExpectedReceive { id, label: self.label.clone(), origin, hold },
            );
        }
        Ok(())
    }

    /// This rank's side of telling `to` that a task has ended. On that rank it returns a task that ends likewise.
    pub(super) fn signal(&mut self, task: TaskId, (from, to): (Rank, Rank)) -> Result<Option<TaskId>, Error> {
        let Some(peer) = self.other(from, to) else { return Ok(None) };
        let (id, chore) = (self.next_transfer_id(peer, peer == to, 0, u32::MAX), self.chore(true));
        let (launched, hold) = if peer == to {
            self.graph.launch_chore(
                chore,
                [],
                |graph| _ = task.precede_next(graph),
                move |group, []| {
                    Sending { to, id }.end_of(group, task.sequence());
                    Ok(())
                },
            )?
        } else {
            self.graph.launch_chore(chore, [], |_| (), move |group, []| receive(group, from, id.number, None))?
        };
        self.log(TracedMessage { peer, is_sent: peer == to, number: id.number, bytes: 0, is_large: false });
        let hold = hold.expect("the chore is held");
        if peer == to {
            self.link.release_when_granted(to, id.number, hold);
            return Ok(None);
        }
        self.link.release_on_arrival(
            self.group,
            from,
            ExpectedReceive { id, label: self.label.clone(), origin: None, hold },
        );
        Ok(Some(TaskId::new(self.group, launched)))
    }

    /// Comes after the launch of the message's tasks.
    fn log(&mut self, message: TracedMessage) {
        if let Some(journal) = self.graph.journal() {
            journal.message(message);
        }
    }

    fn next_transfer_id(&mut self, peer: Rank, is_sender: bool, place_id: u64, datum: u32) -> TransferId {
        let (peer, location) = (&mut self.distribution.peers[peer.0], self.label.location);
        peer.note(mix(self.digest, place_id), location);
        let next = &mut peer.numbers[usize::from(!is_sender)];
        TransferId { number: mem::replace(next, *next + 1), digest: peer.digest, datum, line: location.line() }
    }

    /// Transfers go before tasks, since another rank may be idle for want of one.
    pub(super) fn chore(&self, is_held: bool) -> Chore {
        let priority = URGENT + (URGENT / 2 + self.priority.clamp(-URGENT / 2, URGENT / 2 - 1));
        Chore { priority, is_held, ..Chore::new(Label::named("transfer", self.label.location)) }
    }
}

#[derive(Clone, Copy)]
struct Sending {
    to: Rank,
    id: TransferId,
}

impl Sending {
    /// Sends the news that a task has finished.
    fn end_of(self, group: &TaskGroup, task: u64) {
        let is_lost = group.has_lost(task) || group.is_cancelled();
        if !group.link().is_aborted() {
            self.status(group, is_lost.then(|| Error::new(ErrorKind::Skipped, "a task failed")).as_ref());
        }
    }

    fn datum(self, group: &TaskGroup, datum: TransferDatum<'_>, contents: Contents) -> Result<(), Error> {
        if group.link().is_aborted() {
            return Ok(());
        }
        match contents {
            Contents::Poison => self.status(group, group.poison_of(datum.record()).as_ref()),
            Contents::Value if let Err(cause) = group.check_poison(datum.record()) => self.status(group, Some(&cause)),
            Contents::Value | Contents::Bytes => {
                contain(|| self.elements(group, datum)).inspect_err(|cause| self.status(group, Some(cause)))?;
            }
        }
        Ok(())
    }

    /// Sends a failure, or says that there is none.
    fn status(self, group: &TaskGroup, failure: Option<&Error>) {
        let fault = failure.map(|cause| RemoteError::of(&cause.clone().on_rank(group.rank())).encode());
        let (kind, fault) = fault.map_or((kind::NO_FAILURE, Vec::new()), |fault| (kind::POISON, fault));
        group.link().send(group, self.to, self.id, kind, fault.len(), |stream| stream.extend(fault));
    }

    fn elements(self, group: &TaskGroup, datum: TransferDatum<'_>) -> Result<(), Error> {
        let (link, Self { to, id }) = (group.link(), self);
        if group.is_dry() {
            if datum.is_packed() {
                let fault = "can't send a packed value in a dry run, where it has no size";
                return Err(Error::new(ErrorKind::DryRun, fault));
            }
            let len = datum.record().bytes();
            match datum.into_dry_buffer() {
                Some(buffer) => link.offer(group, to, id, buffer),
                None => link.send(group, to, id, kind::INLINE, len, |stream| stream.resize(stream.len() + len, 0)),
            }
            return Ok(());
        }
        match datum.open()? {
            OpenDatum::Packed(value) => {
                let packed = value.pack();
                link.send(group, to, id, kind::INLINE, packed.len(), |stream| stream.extend(packed));
            }
            OpenDatum::Small(bytes) => {
                link.send(group, to, id, kind::INLINE, bytes.len(), |stream| bytes.gather(stream))
            }
            OpenDatum::Large(buffer) => link.offer(group, to, id, buffer),
        }
        Ok(())
    }
}

/// The body of a receive. It has no datum if it only hears of a task's end.
fn receive(group: &TaskGroup, from: Rank, number: u64, into: Option<TransferDatum<'_>>) -> Result<(), Error> {
    let link = group.link();
    let Some((entry, contents)) = link.take_arrived(group, from, number) else { return Ok(()) };
    let is_offer = entry.kind == kind::OFFER;
    let datum = match into {
        _ if entry.kind == kind::POISON => return Err(RemoteError::decode(&contents).inherited()),
        _ if entry.kind == kind::NO_FAILURE => return Ok(()),
        Some(datum)
            if is_offer == datum.is_large() && (datum.is_packed() || entry.len == datum.record().bytes() as u64) =>
        {
            datum
        }
        _ => {
            if is_offer {
                link.discard(group, from, entry);
            }
            link.abort(group, diverged(format!("{from} sent {} bytes for a datum of another size", entry.len)));
            return Ok(());
        }
    };
    if group.is_dry() {
        if let Some(buffer) = datum.into_dry_buffer() {
            link.accept(group, from, entry.tag, buffer);
        }
        return Ok(());
    }
    match datum.open() {
        Ok(OpenDatum::Packed(value)) => value.unpack(&contents)?,
        Ok(OpenDatum::Small(mut bytes)) => bytes.scatter(&contents),
        Ok(OpenDatum::Large(buffer)) => link.accept(group, from, entry.tag, buffer),
        Err(error) => {
            if is_offer {
                link.discard(group, from, entry);
            }
            return Err(error);
        }
    }
    Ok(())
}
