//! Transfers as tasks of the runtime's own, which the histories order as they do any reader or writer.
//!
//! A small transfer is one task at each end, which copies into the stream or out of it. A large one is two: the first
//! starts it, and the second is held until it is over. Poison travels in place of a datum that a failure has spoilt.

use std::{mem, sync::Arc};

use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::{
    buffer::{Passage, TransferBuffer},
    codec::{Bytes, Packing},
    distribution::mix,
    link::{
        channel::ExpectedReceive,
        entry::{TransferId, kind},
    },
    plan::Planner,
    remote_error::{RemoteError, diverged},
};
use crate::{
    base::{Error, ErrorKind, Label, Mutex, contain},
    data::{NodeId, Permit},
    flow::TaskId,
    graph::{Chore, Reducer, TracedMessage},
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

/// How a datum travels.
#[derive(Clone, Copy)]
struct Cargo {
    packing: Option<Packing>,
    contents: Contents,
}

impl Planner<'_> {
    /// This rank's side of moving a value of the node. `here` is where that lies, or will lie, on this rank.
    pub(super) fn transfer(&mut self, node: NodeId, (from, to): (Rank, Rank), here: NodeId) -> Result<(), Error> {
        self.convey(node, (from, to), here, Contents::Value)
    }

    pub(super) fn convey(
        &mut self,
        node: NodeId,
        (from, to): (Rank, Rank),
        here: NodeId,
        contents: Contents,
    ) -> Result<(), Error> {
        let Some(peer) = self.other(from, to) else { return Ok(()) };
        let (id, family, is_sender) = (self.distribution.place(node).id, self.distribution.family(node), peer == to);
        let (packing, datum, origin) = (family.codec.packing, family.number as u32, Some(family.location));
        let (stamp, bytes) = (self.stamp(peer, is_sender, id, datum), self.graph.data().record(here).bytes());
        let passage =
            (contents != Contents::Poison && packing.is_none() && bytes > SMALL).then(Arc::<Mutex<Passage>>::default);
        let (cargo, buffer) = (Cargo { packing, contents }, passage.clone().map(TransferBuffer::new));
        let uses = [(here, if is_sender { AccessMode::Read } else { AccessMode::Write })];
        let (_, hold) = if is_sender {
            let chore = self.chore(passage.is_some() || stamp.number >= self.distribution.peers[peer.0].granted);
            let sending = Sending { to, stamp };
            self.graph.launch_chore(
                chore,
                uses,
                |_| (),
                move |flow, [datum]| sending.datum(flow, datum, cargo, buffer),
            )?
        } else {
            // An evicted copy's readers may be waiting for an event, which may be waiting for this.
            let eviction =
                if self.distribution.has_events { Ticket::NONE } else { self.distribution.peers[peer.0].eviction };
            let (chore, number) = (self.chore(true), stamp.number);
            let body = move |flow: &TaskGroup, [datum]: [Permit<'_>; 1]| {
                receive(flow, from, number, Some((datum, packing)), buffer)
            };
            self.graph.launch_chore(chore, uses, |graph| graph.tasks_mut().follow(eviction), body)?
        };
        let (is_large, bytes) = (passage.is_some(), if contents == Contents::Poison { 0 } else { bytes as u64 });
        if let Some(passage) = passage {
            // It has the rights that the first had, so it can't be refused. That one drops the wire, or starts it.
            let (chore, received) = (self.chore(true), (!is_sender).then(|| passage.clone()));
            let (_, second) = self.graph.launch_chore(
                chore,
                uses,
                |_| (),
                move |flow, [datum]| {
                    complete(flow, datum, received);
                    Ok(())
                },
            )?;
            passage.lock().second = second;
        }
        self.log(TracedMessage { peer, is_sent: is_sender, number: stamp.number, bytes, is_large });
        match hold {
            None => {}
            Some(hold) if is_sender => {
                self.distribution.peers[peer.0].granted = self.link.release_when_granted(to, stamp.number, hold)
            }
            Some(hold) => self.link.release_on_arrival(
                self.flow,
                from,
                ExpectedReceive { id: stamp, label: self.label.clone(), origin, hold },
            ),
        }
        Ok(())
    }

    /// This rank's side of telling `to` that a task has ended. On that rank it returns a task that ends likewise.
    pub(super) fn signal(&mut self, task: TaskId, (from, to): (Rank, Rank)) -> Result<Option<TaskId>, Error> {
        let Some(peer) = self.other(from, to) else { return Ok(None) };
        let (stamp, chore) = (self.stamp(peer, peer == to, 0, u32::MAX), self.chore(true));
        let (launched, hold) = if peer == to {
            self.graph.launch_chore(
                chore,
                [],
                |graph| _ = task.precede_next(graph),
                move |flow, []| {
                    Sending { to, stamp }.end_of(flow, task.sequence());
                    Ok(())
                },
            )?
        } else {
            self.graph.launch_chore(chore, [], |_| (), move |flow, []| receive(flow, from, stamp.number, None, None))?
        };
        self.log(TracedMessage { peer, is_sent: peer == to, number: stamp.number, bytes: 0, is_large: false });
        let hold = hold.expect("the chore is held");
        if peer == to {
            self.link.release_when_granted(to, stamp.number, hold);
            return Ok(None);
        }
        self.link.release_on_arrival(
            self.flow,
            from,
            ExpectedReceive { id: stamp, label: self.label.clone(), origin: None, hold },
        );
        Ok(Some(TaskId::new(self.flow, launched)))
    }

    /// Merges a partial result into its datum.
    pub(super) fn absorb(&mut self, total: NodeId, part: NodeId, reducer: Arc<dyn Reducer>) -> Result<(), Error> {
        let (chore, uses) = (self.chore(false), [(total, AccessMode::Update), (part, AccessMode::Update)]);
        let merge = move |flow: &TaskGroup, [total, part]: [Permit<'_>; 2]| {
            flow.check_poison(total.record()).and(flow.check_poison(part.record())).map_err(Error::inherited)?;
            if flow.is_dry() {
                return Ok(());
            }
            total.open().and(part.open())?;
            // SAFETY: both are open, are this task's to change, and hold the reducer's elements.
            unsafe { reducer.absorb(total, part) }
        };
        self.graph.launch_chore(chore, uses, |_| (), merge).map(drop)
    }

    /// Comes after the launch of the message's tasks.
    fn log(&mut self, message: TracedMessage) {
        if let Some(journal) = self.graph.journal() {
            journal.message(message);
        }
    }

    fn stamp(&mut self, peer: Rank, is_sender: bool, id: u64, datum: u32) -> TransferId {
        let (peer, location) = (&mut self.distribution.peers[peer.0], self.label.location);
        peer.note(mix(self.digest, id), location);
        let next = &mut peer.numbers[usize::from(!is_sender)];
        TransferId { number: mem::replace(next, *next + 1), digest: peer.digest, datum, line: location.line() }
    }

    /// Transfers go before tasks, since another rank may be idle for want of one.
    fn chore(&self, is_held: bool) -> Chore {
        let priority = URGENT + (URGENT / 2 + self.priority.clamp(-URGENT / 2, URGENT / 2 - 1));
        Chore { priority, is_held, ..Chore::new(Label::named("transfer", self.label.location)) }
    }
}

#[derive(Clone, Copy)]
struct Sending {
    to: Rank,
    stamp: TransferId,
}

impl Sending {
    /// Sends the news that a task has finished.
    fn end_of(self, flow: &TaskGroup, task: u64) {
        let is_lost = flow.has_lost(task) || flow.is_cancelled();
        if !flow.link().is_aborted() {
            self.status(flow, is_lost.then(|| Error::new(ErrorKind::Skipped, "a task failed")).as_ref());
        }
    }

    fn datum(
        self,
        flow: &TaskGroup,
        datum: Permit<'_>,
        cargo: Cargo,
        buffer: Option<TransferBuffer>,
    ) -> Result<(), Error> {
        if flow.link().is_aborted() {
            return Ok(());
        }
        match cargo.contents {
            Contents::Poison => self.status(flow, flow.poison_of(datum.record()).as_ref()),
            Contents::Value if let Err(cause) = flow.check_poison(datum.record()) => self.status(flow, Some(&cause)),
            Contents::Value | Contents::Bytes => {
                contain(|| self.elements(flow, datum, cargo.packing, buffer))
                    .inspect_err(|cause| self.status(flow, Some(cause)))?;
            }
        }
        Ok(())
    }

    /// Sends a failure, or says that there is none.
    fn status(self, flow: &TaskGroup, failure: Option<&Error>) {
        let fault = failure.map(|cause| RemoteError::of(&cause.clone().on_rank(flow.rank())).encode());
        let (kind, fault) = fault.map_or((kind::NO_FAILURE, Vec::new()), |fault| (kind::POISON, fault));
        flow.link().send(flow, self.to, self.stamp, kind, fault.len(), |stream| stream.extend(fault));
    }

    fn elements(
        self,
        flow: &TaskGroup,
        datum: Permit<'_>,
        packing: Option<Packing>,
        buffer: Option<TransferBuffer>,
    ) -> Result<(), Error> {
        let (link, Self { to, stamp }) = (flow.link(), self);
        if flow.is_dry() {
            if packing.is_some() {
                return Err(Error::new(
                    ErrorKind::DryRun,
                    "can't send a packed value in a dry run, where it has no size",
                ));
            }
            let len = datum.record().bytes();
            match buffer {
                Some(buffer) => link.offer(flow, to, stamp, buffer.standing_for(len)),
                None => link.send(flow, to, stamp, kind::INLINE, len, |stream| stream.resize(stream.len() + len, 0)),
            }
            return Ok(());
        }
        datum.open()?;
        // SAFETY: the datum is open, and the codec is its own. The second task keeps the right to it for the wire.
        unsafe {
            if let Some(packing) = packing {
                let mut packed = Vec::new();
                (packing.pack)(datum, &mut packed);
                link.send(flow, to, stamp, kind::INLINE, packed.len(), |stream| stream.extend(packed));
                return Ok(());
            }
            let bytes = Bytes::of(datum);
            match (buffer, bytes.contiguous()) {
                (None, _) => link.send(flow, to, stamp, kind::INLINE, bytes.len(), |stream| bytes.gather(stream)),
                (Some(buffer), Some(in_place)) => link.offer(flow, to, stamp, buffer.over(in_place)),
                (Some(buffer), None) => {
                    let mut staged = Vec::with_capacity(bytes.len());
                    bytes.gather(&mut staged);
                    link.offer(flow, to, stamp, buffer.staging(staged));
                }
            }
        }
        Ok(())
    }
}

/// The body of a receive. It has no datum if it only hears of a task's end.
fn receive(
    flow: &TaskGroup,
    from: Rank,
    number: u64,
    into: Option<(Permit<'_>, Option<Packing>)>,
    buffer: Option<TransferBuffer>,
) -> Result<(), Error> {
    let link = flow.link();
    let Some((entry, contents)) = link.take_arrived(flow, from, number) else { return Ok(()) };
    let is_offer = entry.kind == kind::OFFER;
    let (datum, packing) = match into {
        _ if entry.kind == kind::POISON => return Err(RemoteError::decode(&contents).inherited()),
        _ if entry.kind == kind::NO_FAILURE => return Ok(()),
        Some((datum, packing))
            if is_offer == buffer.is_some() && (packing.is_some() || entry.len == datum.record().bytes() as u64) =>
        {
            (datum, packing)
        }
        _ => {
            if is_offer {
                link.discard(flow, from, entry);
            }
            link.abort(flow, diverged(format!("{from} sent {} bytes for a datum of another size", entry.len)));
            return Ok(());
        }
    };
    if flow.is_dry() {
        if let Some(buffer) = buffer {
            link.accept(flow, from, entry.tag, buffer);
        }
        return Ok(());
    }
    datum.open().inspect_err(|_| _ = is_offer.then(|| link.discard(flow, from, entry)))?;
    // SAFETY: the datum is open for writing, and the codec is its own. The second task keeps the right to it for the
    // wire.
    unsafe {
        if let Some(packing) = packing {
            return (packing.unpack)(datum, &contents);
        }
        let bytes = Bytes::of(datum);
        match (buffer, bytes.contiguous()) {
            (None, _) => bytes.scatter(&contents),
            (Some(buffer), Some(in_place)) => link.accept(flow, from, entry.tag, buffer.over(in_place)),
            (Some(buffer), None) => link.accept(flow, from, entry.tag, buffer.staging(vec![0; bytes.len()])),
        }
    }
    Ok(())
}

/// The body of the second task of a large transfer. On the receiver, it fills a datum that has gaps.
fn complete(flow: &TaskGroup, datum: Permit<'_>, received: Option<Arc<Mutex<Passage>>>) {
    let Some(passage) = received.filter(|_| !flow.link().is_aborted()) else { return };
    let staged = mem::take(&mut passage.lock().staged);
    if !staged.is_empty() {
        // SAFETY: only plain data are staged, and the first task has opened this datum for writing.
        unsafe { Bytes::of(datum) }.scatter(&staged);
    }
}
