//! Messages between threads.
//!
//! 1. A send and a receive meet under the lock of the receiver's mailbox, where the later one copies the data and ends both.
//! 2. So a transfer is either listed in a mailbox or over, and taking it off the list is enough to withdraw it.

use alloc::{boxed::Box, collections::BTreeMap, sync::Arc, vec::Vec};
use core::{
    any::Any,
    ptr,
    sync::atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::{Job, window::Parts};
use crate::{
    Envelope, Error, Rank,
    allocation::copy_of,
    backend::{Channel, Memory, Operation, Operations, Pattern, Started, Transport},
    error::error,
    matching::{MatchQueue, Serial},
};

/// Shorter messages are copied, so that their senders go on.
const EAGER: usize = 64 << 10;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the ends of a communicator share.
pub(super) struct Group {
    job: Arc<Job>,
    /// Each member's rank in the job.
    members: Vec<usize>,
    mailboxes: Vec<[Mutex<Mailbox>; 2]>,
    /// What is being made from it, by the number of the call and the first member.
    unborn: Mutex<BTreeMap<(u64, Rank), Unborn>>,
}

struct Unborn {
    child: Arc<dyn Any + Send + Sync>,
    to_come: usize,
}

#[derive(Default)]
struct Mailbox {
    unmatched: MatchQueue<Envelope, Payload>,
    posted: MatchQueue<Pattern, (*mut [u8], Arc<Transfer>)>,
}

// SAFETY: the memory behind the pointers is the transfer's until it is over, and belongs to no thread.
unsafe impl Send for Mailbox {}

enum Payload {
    Copied(Box<[u8]>),
    Lent(*const [u8], Arc<Transfer>),
}

/// What an `Operation` points to.
struct Transfer {
    outcome: OnceLock<Result<Envelope, Error>>,
    mailbox: (Rank, Channel),
    /// Where it is in that mailbox, unless it is over.
    listing: Listing,
    /// Whom it waits for, if that is one rank.
    peer: Option<Rank>,
}

#[derive(Clone, Copy)]
enum Listing {
    Unmatched(Serial),
    Posted(Serial),
}

impl Transfer {
    fn new(mailbox: (Rank, Channel), listing: Listing, peer: Option<Rank>) -> Arc<Self> {
        Arc::new(Self { outcome: OnceLock::new(), mailbox, listing, peer })
    }

    fn into_operation(self: Arc<Self>) -> Operation {
        let mut operation = Operation::default();
        operation.0[0].write(Arc::into_raw(self).expose_provenance());
        operation
    }

    /// # Safety
    /// The operation came from `into_operation`.
    unsafe fn of(operation: &Operation) -> *const Self {
        // SAFETY: by the contract.
        ptr::with_exposed_provenance(unsafe { operation.0[0].assume_init() })
    }

    /// # Safety
    /// Both ranges are those of transfers that aren't over.
    unsafe fn deliver(&self, envelope: Envelope, data: *const [u8], into: *mut [u8]) {
        // SAFETY: by the contract.
        _ = self.outcome.set(unsafe { envelope.deliver(data, into) });
    }
}

impl Mailbox {
    fn find(&mut self, pattern: Pattern) -> Option<Envelope> {
        self.unmatched.find(pattern).map(|(_, envelope, _)| envelope)
    }

    /// # Safety
    /// As for `Transport::receive`.
    unsafe fn receive(&mut self, me: Rank, pattern: Pattern, into: *mut [u8]) -> Operation {
        let transfer = Transfer::new((me, pattern.channel), Listing::Posted(self.posted.next_serial()), pattern.from);
        match self.unmatched.take(pattern) {
            // SAFETY: by the contract.
            Some((envelope, Payload::Copied(data))) => unsafe { transfer.deliver(envelope, &*data, into) },
            Some((envelope, Payload::Lent(data, send))) => {
                // SAFETY: by the contract, and rule 2 for the send.
                unsafe { transfer.deliver(envelope, data, into) };
                _ = send.outcome.set(Ok(envelope));
            }
            None => _ = self.posted.push(pattern, (into, transfer.clone())),
        }
        transfer.into_operation()
    }
}

impl Group {
    pub(super) fn new(job: Arc<Job>, members: Vec<usize>) -> Self {
        Self { job, mailboxes: members.iter().map(|_| Default::default()).collect(), members, unborn: Mutex::default() }
    }

    fn mailbox(&self, (rank, channel): (Rank, Channel)) -> MutexGuard<'_, Mailbox> {
        lock(&self.mailboxes[rank.0][channel as usize])
    }
}

pub(super) struct End {
    group: Arc<Group>,
    me: Rank,
    children: AtomicU64,
    /// All the other members below this one are known to have returned.
    returned_below: AtomicUsize,
}

impl End {
    pub(super) fn new(group: Arc<Group>, me: Rank) -> Self {
        Self { group, me, children: AtomicU64::new(0), returned_below: AtomicUsize::new(0) }
    }

    fn have_others_returned(&self) -> bool {
        let Group { job, members, .. } = &*self.group;
        let is_running = |&member: &usize| member != self.me.0 && !job.has_returned(members[member]);
        // Another thread that relies on this one's looks must also see what those ranks sent.
        let running = (self.returned_below.load(Acquire)..members.len()).find(is_running);
        self.returned_below.store(running.unwrap_or(members.len()), Release);
        running.is_none()
    }

    /// Fails if there is no point in waiting for `peer`, or for any other rank.
    fn expect(&self, peer: Option<Rank>) -> Result<(), Error> {
        let Group { job, members, .. } = &*self.group;
        let gone = match peer {
            Some(peer) => job.has_returned(members[peer.0]),
            None => members.len() > 1 && self.have_others_returned(),
        };
        job.check()?;
        match (gone, peer) {
            (false, _) => Ok(()),
            (true, Some(peer)) => Err(error!(RankFailed, "{} waits for {peer}, whose function has returned", self.me)),
            (true, None) => {
                Err(error!(RankFailed, "{} waits for a message, but all other ranks have returned", self.me))
            }
        }
    }

    fn withdraw(&self, transfer: &Transfer, reason: Error) {
        let mut mailbox = self.group.mailbox(transfer.mailbox);
        if transfer.outcome.get().is_none() {
            match transfer.listing {
                Listing::Unmatched(serial) => drop(mailbox.unmatched.remove(serial)),
                Listing::Posted(serial) => drop(mailbox.posted.remove(serial)),
            }
            _ = transfer.outcome.set(Err(reason));
        }
    }

    /// The one object that the `size` ranks led by `first` get from this collective call.
    fn child<T: Send + Sync + 'static>(
        &self,
        first: Rank,
        size: usize,
        make: impl FnOnce() -> T,
    ) -> Result<Arc<T>, Error> {
        let (key, mut unborn) = ((self.children.fetch_add(1, Relaxed), first), lock(&self.group.unborn));
        let entry = unborn.entry(key).or_insert_with(|| Unborn { child: Arc::new(make()), to_come: size });
        let child = entry.child.clone();
        entry.to_come -= 1;
        if entry.to_come == 0 {
            unborn.remove(&key);
        }
        child.downcast().map_err(|_| error!(Mismatch, "the ranks are making different things"))
    }
}

// SAFETY: rules 1 and 2.
unsafe impl Operations for End {
    unsafe fn test(&self, operation: &mut Operation) -> Option<Result<Envelope, Error>> {
        // SAFETY: by the contract.
        let pointer = unsafe { Transfer::of(operation) };
        // SAFETY: the operation holds a count until it is over.
        let transfer = unsafe { &*pointer };
        if transfer.outcome.get().is_none() {
            self.withdraw(transfer, self.expect(transfer.peer).err()?);
        }
        // SAFETY: it is over, so this is the count's last use.
        unsafe { Arc::from_raw(pointer) }.outcome.get().cloned()
    }

    unsafe fn cancel(&self, operation: &mut Operation) {
        // SAFETY: as in `test`.
        let transfer = unsafe { &*Transfer::of(operation) };
        self.withdraw(transfer, error!(Cancelled, "the transfer was withdrawn"));
    }
}

// SAFETY: rules 1 and 2.
unsafe impl Transport for End {
    unsafe fn send(&self, channel: Channel, to: Rank, tag: u32, data: *const [u8]) -> Started {
        self.group.job.check()?;
        let (envelope, mut mailbox) = (Envelope::new(self.me, tag, data.len()), self.group.mailbox((to, channel)));
        if let Some((_, (into, receive))) = mailbox.posted.take(envelope) {
            // SAFETY: by the contract, and rule 2 for the receive.
            unsafe { receive.deliver(envelope, data, into) };
            return Ok(None);
        }
        if data.len() < EAGER {
            // SAFETY: by the contract.
            let copy = copy_of(unsafe { &*data }, format_args!("a message that {to} has yet to receive"))?;
            mailbox.unmatched.push(envelope, Payload::Copied(copy.into()));
            return Ok(None);
        }
        let transfer = Transfer::new((to, channel), Listing::Unmatched(mailbox.unmatched.next_serial()), Some(to));
        mailbox.unmatched.push(envelope, Payload::Lent(data, transfer.clone()));
        Ok(Some(transfer.into_operation()))
    }

    unsafe fn receive(&self, pattern: Pattern, into: *mut [u8], _attended: bool) -> Result<Operation, Error> {
        // SAFETY: by the contract.
        Ok(unsafe { self.group.mailbox((self.me, pattern.channel)).receive(self.me, pattern, into) })
    }

    fn probe(&self, pattern: Pattern) -> Result<Option<Envelope>, Error> {
        let (hope, mut mailbox) = (self.expect(pattern.from), self.group.mailbox((self.me, pattern.channel)));
        mailbox.find(pattern).map_or(hope.map(|()| None), |envelope| Ok(Some(envelope)))
    }

    unsafe fn claim(&self, pattern: Pattern, room: &mut dyn FnMut(usize) -> Result<*mut [u8], Error>) -> Started {
        let (hope, mut mailbox) = (self.expect(pattern.from), self.group.mailbox((self.me, pattern.channel)));
        let Some(envelope) = mailbox.find(pattern) else { return hope.map(|()| None) };
        let into = room(envelope.bytes)?;
        // SAFETY: by the contract.
        Ok(Some(unsafe { mailbox.receive(self.me, pattern, into) }))
    }

    fn split(&self, members: &[Rank]) -> Result<Option<Arc<dyn Transport>>, Error> {
        let Some(me) = members.iter().position(|&member| member == self.me) else {
            self.children.fetch_add(1, Relaxed);
            return Ok(None);
        };
        let Group { job, members: in_job, .. } = &*self.group;
        let make = || Group::new(job.clone(), members.iter().map(|member| in_job[member.0]).collect());
        Ok(Some(Arc::new(Self::new(self.child(members[0], members.len(), make)?, Rank(me)))))
    }

    fn duplicate(&self) -> Result<Arc<dyn Transport>, Error> {
        let Group { job, members, .. } = &*self.group;
        let group = self.child(Rank(0), members.len(), || Group::new(job.clone(), members.clone()))?;
        Ok(Arc::new(Self::new(group, self.me)))
    }

    fn window(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        let size = self.group.members.len();
        self.child(Rank(0), size, || Parts::new(size))?.join(self.me, bytes, Some(self.group.job.clone()))
    }

    fn close(&self) -> Result<(), Error> {
        Ok(())
    }
}
