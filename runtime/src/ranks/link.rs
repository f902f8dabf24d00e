//! A flow's traffic with its other ranks. Tasks only leave things here. Whichever thread passes by *pumps*, and only that
//! calls the communicator.
//!
//! 1. Both ends number the transfers of a pair of ranks in the order of the program. They happen in any order.
//! 2. A transfer is sent only once it has been *granted*: its receiver has submitted it, or nearly. A send that hasn't been
//!    is an unfinished task, so a fast rank comes up against its own window, and a slow one buffers little.
//! 3. The earliest unfinished transfer has always been granted, so rule 2 can't deadlock.
//! 4. Fewer transfers are granted and incomplete than there are tags, so an offer always finds a free one.
//! 5. An *abort* cancels the flow on every rank. What was held is let go, and what is offered is received and discarded,
//!    since its sender can't withdraw it.

use std::{
    collections::VecDeque,
    fmt, mem,
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use rustc_hash::FxHashMap;
use tasklane_comm as comm;
use tasklane_comm::{ANY_RANK, Comm, MAX_TAG, Rank, Receive, Request};

use super::{
    verdict::{Council, Fault},
    wire::{Entry, TransferId, Wire, kind, let_go},
};
use crate::{
    base::{Error, ErrorKind, Instant, Label, Mutex, MutexGuard, SourceLine, now, simulation},
    schedule::{Hold, Outstanding, ProgressSource, TaskGroup},
};

/// How many transfers a sender may be ahead of its receiver's submission. Grants go out in steps of half of this.
pub(crate) const CREDIT: u64 = 256;
/// A batch is sent when it has this many bytes, without waiting for more.
const BATCH: usize = 32 << 10;
/// A look for messages costs a few tenths of a microsecond, so a worker that has tasks takes one this seldom.
const PERIOD_NANOS: u64 = 8_000;
/// So that a pump ends, however fast the batches come.
const BATCHES_AT_ONCE: usize = 16;

/// What a rank has sent for a flow, from [`Flow::traffic`](crate::Flow::traffic).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Transfers of a datum.
    pub transfers: u64,
    /// The bytes of those data.
    pub bytes: u64,
    /// Messages of any kind. One can carry many small transfers.
    pub messages: u64,
}

pub(crate) struct Link {
    pub(super) rank: Rank,

    state: Mutex<LinkState>,
    /// Under an MPI that allows no calls in the background.
    only_thread: Option<ThreadId>,
    is_aborted: AtomicBool,
    /// Something is waiting to be sent or started.
    is_dirty: AtomicBool,
    born: Instant,
    /// When to pump next, in nanoseconds since then.
    due: AtomicU64,
}

pub(crate) struct LinkState {
    pub(super) comm: Comm,
    peers: Vec<Channel>,
    /// The peers whose outboxes aren't empty.
    dirty: Vec<Rank>,
    starts: Vec<Start>,
    batch: Option<Receive<Vec<u8>>>,
    spare: Vec<u8>,
    taking: Vec<(Rank, u32, Receive<Wire>)>,
    /// Sends that their receivers have had, and so are about to be over.
    taken: Vec<Request<Wire>>,
    /// Entries sent and received, but for those that ask who is stuck.
    pub(super) counts: [u64; 2],
    traffic: Traffic,
    pub(super) abort: Option<Error>,
    /// The communicator has failed, or been closed.
    pub(super) is_dead: bool,
    pub(super) council: Council,
}

#[derive(Default)]
struct Channel {
    outbox: Vec<u8>,
    /// Sent, and received.
    batches: [u64; 2],
    /// This rank's transfers below this number, plus `CREDIT`, have been granted.
    allowed: u64,
    ungranted: VecDeque<(u64, Hold)>,
    offers: FxHashMap<u32, Request<Wire>>,
    free_tags: Vec<u32>,
    /// Of the peer's transfers to this rank. The last is less `CREDIT`, as above.
    submitted: u64,
    completed: u64,
    granted: u64,
    expected: FxHashMap<u64, Expected>,
    arrived: FxHashMap<u64, (Entry, Vec<u8>)>,
}

/// A receive that has been submitted, and whose entry has yet to come.
pub(crate) struct Expected {
    pub(super) stamp: TransferId,
    pub(super) label: Label,
    /// Where the datum was registered. An order between tasks has none.
    pub(super) origin: Option<&'static Location<'static>>,
    pub(super) hold: Hold,
}

impl Expected {
    fn describe(&self) -> String {
        let Self { stamp, label, origin, .. } = self;
        match origin {
            Some(origin) => format!("datum {} (from {}) for {label}", stamp.datum, SourceLine(origin)),
            None => format!("the end of a task that {label} comes after"),
        }
    }
}

enum Start {
    Offer(Rank, TransferId, Wire),
    Take(Rank, u32, Wire),
}

impl Link {
    pub(super) fn new(comm: Comm, only_thread: Option<ThreadId>) -> Self {
        let rank = comm.rank();
        let state = LinkState {
            peers: comm.ranks().map(|_| Channel::default()).collect(),
            council: Council::new(&comm),
            comm,
            dirty: Vec::new(),
            starts: Vec::new(),
            batch: None,
            spare: Vec::new(),
            taking: Vec::new(),
            taken: Vec::new(),
            counts: [0; 2],
            traffic: Traffic::default(),
            abort: None,
            is_dead: false,
        };
        let (is_aborted, is_dirty, due) = Default::default();
        Self { rank, state: Mutex::new(state), only_thread, is_aborted, is_dirty, born: now(), due }
    }

    pub(super) fn lock<'a>(&'a self, flow: &'a TaskGroup) -> LinkGuard<'a> {
        LinkGuard { link: self, flow, state: self.state.lock() }
    }

    #[inline]
    pub(super) fn is_aborted(&self) -> bool {
        self.is_aborted.load(Relaxed)
    }

    /// Whether other threads than the submitter pump.
    pub(super) fn has_helpers(&self) -> bool {
        self.only_thread.is_none()
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        self.is_aborted().then(|| self.state.lock().abort.clone()).flatten().map_or(Ok(()), Err)
    }

    pub(super) fn traffic(&self) -> Traffic {
        self.state.lock().traffic
    }

    /// The senders of the receives that are waiting for theirs, by sequence number.
    fn sources(&self, flow: &TaskGroup) -> FxHashMap<u64, Rank> {
        let guard = self.lock(flow);
        let peers = guard.state.comm.ranks().zip(&guard.state.peers);
        peers
            .flat_map(|(from, peer)| peer.expected.values().map(move |expected| (expected.hold.sequence(), from)))
            .collect()
    }

    pub(super) fn abort(&self, flow: &TaskGroup, reason: Error) {
        self.lock(flow).abort(reason);
    }

    /// Lets a send go once it is granted. Returns the number below which all are.
    pub(super) fn admit(&self, to: Rank, number: u64, hold: Hold) -> u64 {
        let state = &mut *self.state.lock();
        let peer = &mut state.peers[to.0];
        if number < peer.allowed + CREDIT || state.abort.is_some() {
            let_go(hold);
        } else {
            peer.ungranted.push_back((number, hold));
        }
        peer.allowed + CREDIT
    }

    /// Lets a receive go once its entry is here.
    pub(super) fn expect(&self, flow: &TaskGroup, from: Rank, expected: Expected) {
        let mut guard = self.lock(flow);
        let is_aborted = guard.state.abort.is_some();
        let peer = &mut guard.state.peers[from.0];
        peer.submitted += 1;
        match peer.arrived.get(&expected.stamp.number) {
            _ if is_aborted => let_go(expected.hold),
            Some(&(entry, _)) => guard.meet(from, entry.stamp, expected),
            None => drop(peer.expected.insert(expected.stamp.number, expected)),
        }
        guard.grant(from);
    }

    /// The entry of a receive that has been let go. There is none after an abort.
    pub(super) fn collect(&self, flow: &TaskGroup, from: Rank, number: u64) -> Option<(Entry, Vec<u8>)> {
        let mut guard = self.lock(flow);
        let (entry, bytes) = guard.state.peers[from.0].arrived.remove(&number)?;
        if entry.kind != kind::OFFER {
            guard.complete(from);
        }
        Some((entry, bytes))
    }

    /// Sends what `write` appends, which is none of the user's code.
    pub(super) fn send(
        &self,
        flow: &TaskGroup,
        to: Rank,
        stamp: TransferId,
        kind: u32,
        len: usize,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let mut guard = self.lock(flow);
        if kind == kind::INLINE {
            guard.state.traffic.transfers += 1;
            guard.state.traffic.bytes += len as u64;
        }
        write(guard.append(to, Entry { kind, tag: 0, len: len as u64, stamp }));
    }

    pub(super) fn offer(&self, flow: &TaskGroup, to: Rank, stamp: TransferId, wire: Wire) {
        self.lock(flow).start(Start::Offer(to, stamp, wire));
    }

    pub(super) fn take(&self, flow: &TaskGroup, from: Rank, tag: u32, wire: Wire) {
        self.lock(flow).start(Start::Take(from, tag, wire));
    }

    pub(super) fn discard(&self, flow: &TaskGroup, from: Rank, offer: Entry) {
        self.lock(flow).discard(from, offer);
    }

    /// Pumps between two tasks, if it is time to. While `more_is_coming`, a batch is left to grow.
    #[inline(never)]
    pub(super) fn tend(&self, flow: &TaskGroup, more_is_coming: bool) {
        let clock = (now() - self.born).as_nanos() as u64;
        if clock >= self.due.load(Relaxed) {
            self.due.store(clock + PERIOD_NANOS, Relaxed);
            self.pump_with(flow, LinkGuard::pump);
        } else if !more_is_coming && self.is_dirty.load(Relaxed) {
            self.pump_with(flow, LinkGuard::flush);
        }
    }

    /// Sends what is waiting and takes what has come, unless another thread is doing so.
    pub(super) fn pump(&self, flow: &TaskGroup) {
        self.pump_with(flow, LinkGuard::pump);
    }

    #[inline]
    fn pump_with<'a>(&'a self, flow: &'a TaskGroup, work: impl FnOnce(&mut LinkGuard<'a>) -> Result<(), comm::Error>) {
        if self.only_thread.is_none_or(|only| only == thread::current().id())
            && let Some(state) = self.state.try_lock().filter(|state| !state.is_dead)
        {
            let mut guard = LinkGuard { link: self, flow, state };
            simulation::without_blocking(|| work(&mut guard)).unwrap_or_else(|error| guard.die(error));
        }
    }

    /// Collective, once the last verdict is in: takes what is still on its way, so that nothing is left in the communicator.
    pub(super) fn close(&self, flow: &TaskGroup, limit: Option<Duration>) -> Result<(), Error> {
        self.pump_with(flow, LinkGuard::flush);
        let mut state = self.state.lock();
        if mem::replace(&mut state.is_dead, true) {
            return Ok(());
        }
        let (comm, batch, peers) = (state.comm.with_time_limit(limit), state.batch.take(), mem::take(&mut state.peers));
        let mut received: Vec<_> = peers.iter().map(|peer| peer.batches[1]).collect();
        let taking = mem::take(&mut state.taking);
        drop(state);
        let drain = || -> Result<(), comm::Error> {
            let sent = comm.all_to_all(&Vec::from_iter(peers.iter().map(|peer| peer.batches[0])))?;
            let mut late = Vec::from_iter(batch.map(Receive::wait).transpose()?);
            late.iter().for_each(|(_, envelope)| received[envelope.from.0] += 1);
            taking.into_iter().try_for_each(|(_, _, receive)| receive.wait().map(drop))?;
            for from in comm.ranks() {
                (received[from.0]..sent[from.0])
                    .try_for_each(|_| comm.receive_vec(from, 0).map(|batch| late.push(batch)))?;
            }
            comm.clone().close()
        };
        Ok(drain()?)
    }
}

/// The state, locked.
pub(crate) struct LinkGuard<'a> {
    link: &'a Link,
    pub(super) flow: &'a TaskGroup,
    pub(super) state: MutexGuard<'a, LinkState>,
}

impl LinkGuard<'_> {
    /// Writes an entry. The caller appends what follows it.
    pub(super) fn append(&mut self, to: Rank, entry: Entry) -> &mut Vec<u8> {
        self.link.is_dirty.store(true, Relaxed);
        let state = &mut *self.state;
        state.counts[0] += 1;
        let outbox = &mut state.peers[to.0].outbox;
        if outbox.is_empty() {
            outbox.reserve(512);
            state.dirty.push(to);
        } else if outbox.len() >= BATCH {
            self.link.due.store(0, Relaxed);
        }
        outbox.extend_from_slice(bytemuck::bytes_of(&entry));
        outbox
    }

    fn start(&mut self, start: Start) {
        if !self.state.is_dead {
            self.link.is_dirty.store(true, Relaxed);
            self.state.starts.push(start);
        }
    }

    fn discard(&mut self, from: Rank, offer: Entry) {
        let room = vec![0; if self.flow.is_dry() { 0 } else { offer.len as usize }];
        self.start(Start::Take(from, offer.tag, Wire::new(Arc::default()).staging(room)));
    }

    fn complete(&mut self, from: Rank) {
        self.state.peers[from.0].completed += 1;
        self.grant(from);
    }

    /// Rules 2 to 4.
    fn grant(&mut self, to: Rank) {
        let peer = &mut self.state.peers[to.0];
        let most = peer.submitted.min(peer.completed + u64::from(MAX_TAG) - CREDIT);
        if most >= peer.granted + CREDIT / 2 {
            peer.granted = most;
            self.append(
                to,
                Entry {
                    kind: kind::GRANT,
                    stamp: TransferId { number: most, ..TransferId::default() },
                    ..Entry::default()
                },
            );
        }
    }

    fn meet(&mut self, from: Rank, theirs: TransferId, expected: Expected) {
        if theirs != expected.stamp {
            let (me, ours, TransferId { number, datum, line, .. }) =
                (self.state.comm.rank(), expected.describe(), theirs);
            let difference = match (datum, line) == (expected.stamp.datum, expected.stamp.line) {
                true => format!("is {ours} on both, but that task's data differ, or earlier tasks of the two ranks do"),
                false => format!("is datum {datum} for a task at line {line} on {from}, and {ours} on {me}"),
            };
            self.abort(diverged(format!("transfer {number} from {from} to {me} {difference}")));
        }
        let_go(expected.hold);
    }

    /// Rule 5.
    pub(super) fn abort(&mut self, reason: Error) {
        if self.state.abort.is_some() {
            return;
        }
        let reason = reason.on_rank(self.state.comm.rank());
        self.state.abort = Some(reason.clone());
        self.link.is_aborted.store(true, Relaxed);
        self.flow.cancel();
        self.flow.parker().unpark();
        for (rank, index) in self.state.comm.ranks().zip(0..self.state.peers.len()) {
            let peer = &mut self.state.peers[index];
            peer.ungranted.drain(..).for_each(|(_, hold)| let_go(hold));
            peer.expected.drain().for_each(|(_, expected)| let_go(expected.hold));
            let offers = mem::take(&mut peer.arrived).into_values().filter(|(entry, _)| entry.kind == kind::OFFER);
            offers.for_each(|(offer, _)| self.discard(rank, offer));
        }
        self.spread_abort(Fault::of(&reason));
    }

    fn die(&mut self, error: comm::Error) {
        self.abort(error.into());
        let state = &mut *self.state;
        state.is_dead = true;
        state.peers.iter_mut().for_each(|peer| peer.offers.clear());
        (state.starts, state.batch, state.taking, state.taken) = Default::default();
    }

    fn flush(&mut self) -> Result<(), comm::Error> {
        for start in mem::take(&mut self.state.starts) {
            let state = &mut *self.state;
            match start {
                Start::Take(from, tag, wire) => {
                    state.taking.push((from, tag, state.comm.start_receive(from, tag, wire)?));
                }
                Start::Offer(to, stamp, wire) => {
                    let (peer, len) = (&mut state.peers[to.0], wire.len());
                    let tag = peer.free_tags.pop().unwrap_or(peer.offers.len() as u32 + 1);
                    peer.offers
                        .insert(tag, simulation::with_message_size(len, || state.comm.start_send(to, tag, wire))?);
                    let traffic = &mut state.traffic;
                    (traffic.transfers, traffic.bytes, traffic.messages) =
                        (traffic.transfers + 1, traffic.bytes + len, traffic.messages + 1);
                    self.append(to, Entry { kind: kind::OFFER, tag, len, stamp });
                }
            }
        }
        self.link.is_dirty.store(false, Relaxed);
        let state = &mut *self.state;
        for to in state.dirty.drain(..) {
            let peer = &mut state.peers[to.0];
            peer.batches[0] += 1;
            state.traffic.messages += 1;
            state.comm.send_detached(to, 0, mem::take(&mut peer.outbox))?;
        }
        Ok(())
    }

    fn pump(&mut self) -> Result<(), comm::Error> {
        self.flush()?;
        for _ in 0..BATCHES_AT_ONCE {
            let Some((mut bytes, from)) = self.next_batch()? else { break };
            let mut rest = &bytes[..];
            while let Some((entry, contents)) = Entry::take(&mut rest) {
                self.handle(from, entry, contents);
            }
            if bytes.capacity() <= 2 * BATCH {
                bytes.clear();
                self.state.spare = bytes;
            }
        }

        let mut index = 0;
        while let Some((_, _, receive)) = self.state.taking.get_mut(index) {
            if !receive.poll()? {
                index += 1;
                continue;
            }
            let (from, tag, receive) = self.state.taking.swap_remove(index);
            drop(receive);
            self.append(from, Entry { kind: kind::TAKEN, tag, ..Entry::default() });
            self.complete(from);
        }
        let mut outcome = Ok(());
        self.state.taken.retain_mut(|send| !send.poll().map_err(|error| outcome = Err(error)).unwrap_or(false));
        outcome.and_then(|()| self.flush())
    }

    fn next_batch(&mut self) -> Result<Option<(Vec<u8>, Rank)>, comm::Error> {
        let state = &mut *self.state;
        if state.batch.is_none() {
            let Some(envelope) = state.comm.try_probe(ANY_RANK, 0)? else { return Ok(None) };
            state.spare.resize(envelope.bytes, 0);
            state.batch = Some(state.comm.start_receive(envelope.from, 0, mem::take(&mut state.spare))?);
        }
        let is_here = state.batch.as_mut().map_or(Ok(false), Receive::poll)?;
        let Some((bytes, envelope)) = state.batch.take_if(|_| is_here).map(Receive::wait).transpose()? else {
            return Ok(None);
        };
        state.peers[envelope.from.0].batches[1] += 1;
        Ok(Some((bytes, envelope.from)))
    }

    fn handle(&mut self, from: Rank, entry: Entry, contents: &[u8]) {
        let state = &mut *self.state;
        state.counts[1] += 1;
        let peer = &mut state.peers[from.0];
        match entry.kind {
            kind::NOTE => self.hear(from, contents),
            kind::GRANT => {
                peer.allowed = entry.stamp.number;
                while let Some((_, hold)) = peer.ungranted.pop_front_if(|(number, _)| *number < peer.allowed + CREDIT) {
                    let_go(hold);
                }
            }
            kind::TAKEN => {
                state.taken.extend(peer.offers.remove(&entry.tag));
                peer.free_tags.push(entry.tag);
            }
            kind::OFFER if state.abort.is_some() => self.discard(from, entry),
            _ if state.abort.is_some() => {}
            _ => {
                peer.arrived.insert(entry.stamp.number, (entry, contents.to_vec()));
                peer.expected
                    .remove(&entry.stamp.number)
                    .into_iter()
                    .for_each(|expected| self.meet(from, entry.stamp, expected));
            }
        }
    }

    /// Whether nothing here will change unless a message comes.
    pub(super) fn is_at_rest(&self) -> bool {
        let LinkState { dirty, starts, batch, taking, taken, .. } = &*self.state;
        dirty.is_empty() && starts.is_empty() && batch.is_none() && taking.is_empty() && taken.is_empty()
    }

    /// The earliest thing that this rank is waiting for from another, as the end of a sentence.
    pub(super) fn awaited(&self) -> Option<String> {
        let peers = || self.state.comm.ranks().zip(&self.state.peers);
        let receives = peers().flat_map(|(from, peer)| peer.expected.values().map(move |expected| (from, expected)));
        let receive = receives.min_by_key(|(_, expected)| expected.hold.sequence());
        receive.map(|(from, expected)| format!("awaits from {from} {}", expected.describe())).or_else(|| {
            let (to, _) = peers().find(|(_, peer)| !peer.ungranted.is_empty() || !peer.offers.is_empty())?;
            Some(format!("has data for {to}, which hasn't asked for them"))
        })
    }
}

pub(crate) fn diverged(place: String) -> Error {
    let cure = "every rank must submit the same tasks in the same order, which the order of a HashMap is not";
    Error::new(ErrorKind::Diverged, format!("the ranks' programs differ: {place}; {cure}"))
}

impl ProgressSource for Link {
    fn poll(&self, group: &TaskGroup) {
        self.pump(group);
    }

    fn after_task(&self, group: &TaskGroup, more_is_coming: bool) {
        self.tend(group, more_is_coming);
    }

    fn check(&self) -> Result<(), Error> {
        Link::check(self)
    }

    fn outstanding(&self, group: &TaskGroup) -> Outstanding {
        let senders = self.sources(group).into_iter().map(|(task, rank)| (task, rank.to_string())).collect();
        Outstanding { senders, summary: self.awaited(group).map(|awaited| format!("this rank {awaited}")) }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rank.fmt(f)
    }
}
