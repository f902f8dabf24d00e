//! Transfers as tasks of the runtime's own, which the histories order as they do any reader or writer.
//!
//! A small transfer is one task at each end, which copies into the stream or out of it. A large one is two: the first starts
//! it, and the second is held until it is over. Poison travels in place of a datum that a failure has spoilt.

use std::{mem, sync::Arc};

use tasklane_comm::Rank;
use tasklane_core::{AccessMode, WorkerId};

use super::{
    codec::{Bytes, Packing},
    distribution::mix,
    link::{Expected, URGENT, diverged},
    plan::Planner,
    verdict::Fault,
    wire::{Passage, TransferId, Wire, kind},
};
use crate::{
    base::{Error, ErrorKind, Label, Mutex, contain},
    data::{NodeId, Record, RecordRef},
    flow::TaskId,
    graph::{Message, Reducer, Rights},
    schedule::TaskGroup,
    task::{Hold, Job, Plan, Slab, Ticket, flag},
};

/// Plain data of more bytes than this are worth a message of their own, and no copy.
const SMALL: usize = 8 << 10;

/// What goes of a datum. When it changes hands the two go apart, since it must survive a failure, and part of it may be sound.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    /// Its bytes, or else any poison that overlaps it.
    Value,
    Bytes,
    /// Only that of this very node.
    Poison,
}

/// What a transfer carries.
#[derive(Clone, Copy)]
enum Cargo {
    Datum(RecordRef, Option<Packing>, Contents),
    /// The news that this task, on the sender, has finished.
    End(u64),
}

impl Planner<'_> {
    /// This rank's side of moving a value of the node. `here` is where that lies, or will lie, on this rank.
    pub(crate) fn transfer(&mut self, node: NodeId, (from, to): (Rank, Rank), here: NodeId) -> Result<(), Error> {
        self.convey(node, (from, to), here, Contents::Value)
    }

    pub(crate) fn convey(
        &mut self,
        node: NodeId,
        (from, to): (Rank, Rank),
        here: NodeId,
        contents: Contents,
    ) -> Result<(), Error> {
        let Some(peer) = self.other(from, to) else { return Ok(()) };
        let (id, family, is_sender) = (self.distribution.place(node).id, self.distribution.family(node), peer == to);
        let (packing, datum, origin) = (family.codec.packing, family.number as u32, Some(family.location));
        let (stamp, record) = (self.stamp(peer, is_sender, id, datum), self.graph.data.record(here));
        let passage = (contents != Contents::Poison && packing.is_none() && record.bytes() > SMALL)
            .then(Arc::<Mutex<Passage>>::default);
        let (cargo, wire) = (Cargo::Datum(record, packing, contents), passage.clone().map(Wire::new));
        let uses = [(here, if is_sender { AccessMode::Read } else { AccessMode::Write })];

        let (_, hold) = if is_sender {
            let is_held = passage.is_some() || stamp.number >= self.distribution.peers[peer.0].granted;
            self.launch(&uses, is_held, |_| (), Sending { to, stamp, cargo, wire })?
        } else {
            // An evicted copy's readers may be waiting for an event, which may be waiting for this.
            let eviction =
                if self.distribution.has_events { Ticket::NONE } else { self.distribution.peers[peer.0].eviction };
            self.launch(
                &uses,
                true,
                |tasks| tasks.follow(eviction),
                Receiving { from, number: stamp.number, cargo, wire },
            )?
        };
        let (is_large, bytes) =
            (passage.is_some(), if contents == Contents::Poison { 0 } else { record.bytes() as u64 });
        if let Some(passage) = passage {
            // It has the rights that the first had, so it can't be refused. That one drops the wire, or starts it.
            let second =
                self.launch(&uses, true, |_| (), Completing((!is_sender).then(|| (record, passage.clone()))))?.1;
            passage.lock().second = second;
        }
        self.log(Message { peer, is_sent: is_sender, number: stamp.number, bytes, is_large });
        match hold {
            None => {}
            Some(hold) if is_sender => {
                self.distribution.peers[peer.0].granted = self.link.admit(to, stamp.number, hold)
            }
            Some(hold) => {
                self.link.expect(self.flow, from, Expected { stamp, label: self.label.clone(), origin, hold });
            }
        }
        Ok(())
    }

    /// This rank's side of telling `to` that a task has ended. On that rank it returns a task that ends likewise.
    pub(crate) fn signal(&mut self, task: TaskId, (from, to): (Rank, Rank)) -> Result<Option<TaskId>, Error> {
        let Some(peer) = self.other(from, to) else { return Ok(None) };
        let (stamp, cargo) = (self.stamp(peer, peer == to, 0, u32::MAX), Cargo::End(task.sequence));
        let message = Message { peer, is_sent: peer == to, number: stamp.number, bytes: 0, is_large: false };
        if peer == to {
            let follow = |tasks: &mut Slab| {
                tasks.journal.iter_mut().for_each(|journal| journal.after(task.sequence));
                tasks.follow_explicitly(task.slot, task.sequence);
            };
            let (_, hold) = self.launch(&[], true, follow, Sending { to, stamp, cargo, wire: None })?;
            self.log(message);
            hold.into_iter().for_each(|hold| _ = self.link.admit(to, stamp.number, hold));
            return Ok(None);
        }
        let (id, hold) = self.launch(&[], true, |_| (), Receiving { from, number: stamp.number, cargo, wire: None })?;
        self.log(message);
        hold.into_iter().for_each(|hold| {
            self.link.expect(self.flow, from, Expected { stamp, label: self.label.clone(), origin: None, hold });
        });
        Ok(Some(id))
    }

    /// Merges a partial result into its datum.
    pub(crate) fn absorb(&mut self, total: NodeId, part: NodeId, reducer: Arc<dyn Reducer>) -> Result<(), Error> {
        let job = Absorbing { total: self.graph.data.record(total), part: self.graph.data.record(part), reducer };
        self.launch(&[(total, AccessMode::Update), (part, AccessMode::Update)], false, |_| (), job).map(drop)
    }

    /// Comes after the launch of the message's tasks.
    fn log(&mut self, message: Message) {
        self.graph.tasks.journal.iter_mut().for_each(|journal| journal.message(message));
    }

    fn stamp(&mut self, peer: Rank, is_sender: bool, id: u64, datum: u32) -> TransferId {
        let (peer, location) = (&mut self.distribution.peers[peer.0], self.label.location);
        peer.note(mix(self.digest, id), location);
        let next = &mut peer.numbers[usize::from(!is_sender)];
        TransferId { number: mem::replace(next, *next + 1), digest: peer.digest, datum, line: location.line() }
    }

    /// The job touches only the data in `uses`, as they allow, and borrows no more than those do.
    fn launch(
        &mut self,
        uses: &[(NodeId, AccessMode)],
        is_held: bool,
        follow: impl FnOnce(&mut Slab),
        job: impl Job,
    ) -> Result<(TaskId, Option<Hold>), Error> {
        let (graph, mut flags) = (&mut *self.graph, flag::CHORE);
        graph.tasks.replenish();
        for &(node, mode) in uses {
            if !graph.claims.is_empty() {
                graph.check_claims(node, mode)?;
            }
            if graph.data[node].rights < Rights::to(mode) {
                graph.acquire(node, Rights::to(mode));
            }
            flags |= graph.data[node].flags();
        }
        graph.uses.clear();
        graph.uses.extend_from_slice(uses);
        follow(&mut graph.tasks);
        let (label, priority) = (
            Label { name: Some("transfer".into()), location: self.label.location },
            URGENT + (URGENT / 2 + self.priority.clamp(-URGENT / 2, URGENT / 2 - 1)),
        );
        // SAFETY: as this function asks, and each access has its rights, so the histories give every task that conflicts.
        let draft = unsafe { graph.tasks.draft(Plan { label, priority, flops: 0, flags }, job) };
        let id = graph.identify(self.flow, &draft);
        graph.enter_histories(&draft);
        Ok((id, graph.tasks.launch(draft, is_held.into()).next()))
    }
}

struct Sending {
    to: Rank,
    stamp: TransferId,
    cargo: Cargo,
    wire: Option<Wire>,
}

impl Sending {
    /// # Safety
    ///
    /// It is this task's turn to read the record.
    unsafe fn send(&mut self, flow: &TaskGroup, record: &Record, packing: Option<Packing>) -> Result<(), Error> {
        let (link, to, stamp) = (flow.link(), self.to, self.stamp);
        if flow.is_dry() {
            if packing.is_some() {
                return Err(Error::new(
                    ErrorKind::DryRun,
                    "can't send a packed value in a dry run, where it has no size",
                ));
            }
            let len = record.bytes();
            match self.wire.take() {
                Some(wire) => link.offer(flow, to, stamp, wire.standing_for(len)),
                None => link.send(flow, to, stamp, kind::INLINE, len, |stream| stream.resize(stream.len() + len, 0)),
            }
            return Ok(());
        }
        record.open(AccessMode::Read)?;
        // SAFETY: the caller's promise. The codec is the record's, and the second task keeps the turn for the wire.
        unsafe {
            if let Some(packing) = packing {
                let mut packed = Vec::new();
                (packing.pack)(record, &mut packed);
                link.send(flow, to, stamp, kind::INLINE, packed.len(), |stream| stream.extend(packed));
                return Ok(());
            }
            let bytes = Bytes::of(record);
            match (self.wire.take(), bytes.contiguous()) {
                (None, _) => link.send(flow, to, stamp, kind::INLINE, bytes.len(), |stream| bytes.gather(stream)),
                (Some(wire), Some(in_place)) => link.offer(flow, to, stamp, wire.over(in_place)),
                (Some(wire), None) => {
                    let mut staged = Vec::with_capacity(bytes.len());
                    bytes.gather(&mut staged);
                    link.offer(flow, to, stamp, wire.staging(staged));
                }
            }
        }
        Ok(())
    }
}

impl Job for Sending {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        let (link, to, stamp, cargo) = (flow.link(), self.to, self.stamp, self.cargo);
        let poison = |cause: &Error| {
            let fault = Fault::of(&cause.clone().on_rank(flow.rank())).encode();
            link.send(flow, to, stamp, kind::POISON, fault.len(), |stream| stream.extend(fault));
        };
        match cargo {
            _ if link.is_aborted() => {}
            Cargo::End(task) if flow.has_lost(task) || flow.is_cancelled() => {
                poison(&Error::new(ErrorKind::Skipped, "a task failed"));
            }
            Cargo::End(_) => link.send(flow, to, stamp, kind::SOUND, 0, |_| ()),
            Cargo::Datum(record, _, Contents::Poison) => match flow.poison_of(&record) {
                Some(cause) => poison(&cause),
                None => link.send(flow, to, stamp, kind::SOUND, 0, |_| ()),
            },
            Cargo::Datum(record, packing, contents) => match flow.check_poison(&record) {
                Err(cause) if contents == Contents::Value => poison(&cause),
                // SAFETY: the caller's promise.
                _ => contain(|| unsafe { self.send(flow, &record, packing) }).inspect_err(poison)?,
            },
        }
        Ok(())
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        if let Cargo::Datum(record, ..) = self.cargo {
            visit(&record, AccessMode::Read);
        }
    }
}

struct Receiving {
    from: Rank,
    number: u64,
    cargo: Cargo,
    wire: Option<Wire>,
}

impl Job for Receiving {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        let (link, from) = (flow.link(), self.from);
        let Some((entry, contents)) = link.collect(flow, from, self.number) else { return Ok(()) };
        let is_offer = entry.kind == kind::OFFER;
        let (record, packing) = match self.cargo {
            _ if entry.kind == kind::POISON => return Err(Fault::decode(&contents).inherited()),
            _ if entry.kind == kind::SOUND => return Ok(()),
            Cargo::Datum(record, packing, _)
                if is_offer == self.wire.is_some() && (packing.is_some() || entry.len == record.bytes() as u64) =>
            {
                (record, packing)
            }
            _ => {
                is_offer.then(|| link.discard(flow, from, entry));
                link.abort(flow, diverged(format!("{from} sent {} bytes for a datum of another size", entry.len)));
                return Ok(());
            }
        };
        if flow.is_dry() {
            self.wire.take().into_iter().for_each(|wire| link.take(flow, from, entry.tag, wire));
            return Ok(());
        }
        record.open(AccessMode::Write).inspect_err(|_| _ = is_offer.then(|| link.discard(flow, from, entry)))?;
        // SAFETY: it is this task's turn to write. The codec is the record's, and the second task keeps the turn for the wire.
        unsafe {
            if let Some(packing) = packing {
                return (packing.unpack)(&record, &contents);
            }
            let bytes = Bytes::of(&record);
            match (self.wire.take(), bytes.contiguous()) {
                (None, _) => bytes.scatter(&contents),
                (Some(wire), Some(in_place)) => link.take(flow, from, entry.tag, wire.over(in_place)),
                (Some(wire), None) => link.take(flow, from, entry.tag, wire.staging(vec![0; bytes.len()])),
            }
        }
        Ok(())
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        if let Cargo::Datum(record, ..) = self.cargo {
            visit(&record, AccessMode::Write);
        }
    }
}

/// The second task of a large transfer. On the receiver it has the datum, which it may have to fill.
struct Completing(Option<(RecordRef, Arc<Mutex<Passage>>)>);

impl Job for Completing {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        let Some((record, passage)) = self.0.as_ref().filter(|_| !flow.link().is_aborted()) else { return Ok(()) };
        let staged = mem::take(&mut passage.lock().staged);
        if !staged.is_empty() {
            // SAFETY: the first task opened the record, and this one has the turn.
            unsafe { Bytes::of(record) }.scatter(&staged);
        }
        Ok(())
    }

    fn touches(&self, _visit: &mut dyn FnMut(&Record, AccessMode)) {}
}

struct Absorbing {
    total: RecordRef,
    part: RecordRef,
    reducer: Arc<dyn Reducer>,
}

impl Job for Absorbing {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        flow.check_poison(&self.total).and(flow.check_poison(&self.part)).map_err(Error::inherited)?;
        if flow.is_dry() {
            return Ok(());
        }
        self.total.open(AccessMode::Update).and(self.part.open(AccessMode::Update))?;
        // SAFETY: both are open, are this task's to change, and hold the reducer's elements.
        unsafe { self.reducer.absorb(&self.total, &self.part) }
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        [self.total, self.part].iter().for_each(|record| visit(record, AccessMode::Update));
    }
}
