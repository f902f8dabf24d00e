//! A task is one block, and these are the rights to it.
//!
//! 1. An unused block is the submitter's, which writes all of it and then links it.
//! 2. From then until it is retired, the label and the header are read-only, and the job belongs to the holder of the
//!    task's only [`Ready`].
//! 3. A flow frees its blocks, and lets go of its [`Shared`], only when every block has been retired.

use std::{
    cell::UnsafeCell,
    mem::{self, MaybeUninit},
    panic::Location,
    ptr::NonNull,
    sync::Arc,
};

use tasklane_core::{AccessMode, WorkerId};

use super::{
    links::{Links, flag},
    retired::Retired,
};
use crate::{Error, data::record::Record, error::Label, flow::shared::Shared, platform::prefetch_to_write};

/// What a task does, with the data that it was granted.
pub(crate) trait Job: Send {
    /// Called at most once, when the task's turn has come on all that it [`touches`](Self::touches).
    ///
    /// # Safety
    ///
    /// No conflicting access to those data is under way.
    unsafe fn run(&mut self, flow: &Shared, worker: WorkerId) -> Result<(), Error>;

    /// Visits its accesses.
    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode));
}

/// Room for a job inside its block: what is left of four cache lines.
type Payload = MaybeUninit<[u128; 7]>;

/// Ordered so that a worker touches as few lines as it can, and the label only after a failure.
#[repr(C)]
pub(super) struct Block {
    links: Links,
    header: UnsafeCell<Header>,
    payload: UnsafeCell<Payload>,
    identity: UnsafeCell<Identity>,
}

const _: () = assert!(size_of::<Block>() == 256);

struct Header {
    /// Points at the payload, or else at a box. A join has none.
    job: Option<NonNull<dyn Job>>,
    flow: *const Shared,
    slot: u32,
    priority: i32,
}

/// Which task a block holds.
pub(crate) struct Identity {
    /// Its place in the order of submission.
    pub(crate) sequence: u64,
    pub(crate) label: Label,
}

impl Block {
    pub(super) fn new(flow: &Arc<Shared>, slot: u32) -> Self {
        Self {
            links: Links::new(),
            header: UnsafeCell::new(Header { job: None, flow: Arc::as_ptr(flow), slot, priority: 0 }),
            payload: UnsafeCell::new(MaybeUninit::uninit()),
            identity: UnsafeCell::new(Identity {
                sequence: 0,
                label: Label { name: None, location: Location::caller() },
            }),
        }
    }
}

/// A block's address. Only the slab and the rights below hold one, each no longer than rule 3 keeps it valid.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Task(pub(super) NonNull<Block>);

// SAFETY: jobs are `Send`, and the rules above say which thread may touch what.
unsafe impl Send for Task {}

impl Task {
    #[inline]
    pub(super) fn links(&self) -> &Links {
        // SAFETY: the block is valid (rule 3), and its links are atomic.
        unsafe { &(*self.0.as_ptr()).links }
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: only the submitter writes it, through the methods below, while no such reference exists.
        unsafe { &*(*self.0.as_ptr()).header.get() }
    }

    #[inline]
    pub(super) fn slot(self) -> u32 {
        self.header().slot
    }

    pub(super) fn identity(&self) -> &Identity {
        // SAFETY: as for the header.
        unsafe { &*(*self.0.as_ptr()).identity.get() }
    }

    #[inline]
    fn payload(self) -> *mut Payload {
        // SAFETY: the block is valid (rule 3).
        unsafe { (*self.0.as_ptr()).payload.get() }
    }

    /// Fetches the lines that hold the links, the header and a small job.
    #[inline]
    pub(super) fn prefetch(self) {
        (0..3).for_each(|line| prefetch_to_write(self.0.as_ptr().wrapping_byte_add(64 * line)));
    }

    /// # Safety
    ///
    /// The block is unused (rule 1), and the task will be over before anything that the job borrows is.
    #[inline]
    pub(super) unsafe fn fill<'s, J: Job + 's>(self, job: J, priority: i32, identity: Identity) {
        let place: *mut J = if size_of::<J>() <= size_of::<Payload>() && align_of::<J>() <= align_of::<Payload>() {
            self.payload().cast()
        } else {
            Box::into_raw(Box::<J>::new_uninit()).cast()
        };
        // SAFETY: the place fits a `J`, the block is ours to write, and the caller answers for the erased lifetime.
        unsafe {
            place.write(job);
            let job = mem::transmute::<NonNull<dyn Job + 's>, NonNull<dyn Job>>(NonNull::new_unchecked(place));
            let block = self.0.as_ref();
            (*block.header.get()).job = Some(job);
            (*block.header.get()).priority = priority;
            *block.identity.get() = identity;
        }
    }
}

/// One count of a task's `pending`, held on behalf of an event.
#[must_use = "a dropped `Hold` is a task that never runs"]
pub(crate) struct Hold(pub(super) Task);

impl Hold {
    pub(crate) fn sequence(&self) -> u64 {
        self.0.identity().sequence
    }

    pub(crate) fn release(self, abandoned: bool) -> Option<Ready> {
        if abandoned {
            self.0.links().raise(flag::ABANDONED);
        }
        self.0.links().release(1).then_some(Ready(self.0))
    }
}

/// The right to run a task whose predecessors have all finished.
#[must_use = "a dropped `Ready` is a task that never runs"]
pub(crate) struct Ready(pub(super) Task);

impl Ready {
    #[inline]
    pub(crate) fn priority(&self) -> i32 {
        self.0.header().priority
    }

    #[inline]
    pub(crate) fn flow(&self) -> &Shared {
        // SAFETY: this task is not retired (rule 3).
        unsafe { &*self.0.header().flow }
    }

    /// The flow, for use after this task has gone.
    pub(crate) fn share_flow(&self) -> Arc<Shared> {
        let flow = self.0.header().flow;
        // SAFETY: the pointer came from an `Arc`, which is alive while this task is not retired (rule 3).
        unsafe {
            Arc::increment_strong_count(flow);
            Arc::from_raw(flow)
        }
    }

    /// Records that the data on which it commutes are now locked for it.
    pub(crate) fn grant_turn(&self) {
        self.0.links().toggle(flag::WANTS_TURN | flag::HAS_TURN);
    }

    /// The job, which is valid until [`drop_job`](Self::drop_job).
    #[inline]
    pub(super) fn job(&self) -> NonNull<dyn Job> {
        self.0.header().job.expect("only joins have no job, and they are never handed out")
    }

    /// # Safety
    ///
    /// This is the last use of the job.
    #[inline]
    pub(super) unsafe fn drop_job(&self) {
        let job = self.job().as_ptr();
        // SAFETY: the job is ours (rule 2), and `fill` put it in the payload or else in a box. A box of no size has a
        // dangling address, which could equal the payload's by chance, but has nothing to free either.
        unsafe {
            if job.cast() == self.0.payload() {
                job.drop_in_place();
            } else {
                drop(Box::from_raw(job));
            }
        }
    }

    /// Releases the successors, passing on those that became ready, latest first. Joins finish here, in a loop.
    #[inline(always)]
    pub(super) fn finish(self, failed: bool, retired: &mut Retired, mut ready: impl FnMut(Ready)) {
        retired.turn_to(&self);
        let (mut task, mut failed) = (self.0, failed);
        loop {
            let awaited = task.links().flags() & flag::AWAITED != 0;
            let mut successors = task.links().close(failed);
            // SAFETY: closing gave us these edges, and each is released only after the walk has left it.
            while let Some(edge) = unsafe { successors.next() } {
                let successor = Task(edge.task.cast());
                successor.prefetch();
                if failed && edge.explicit {
                    successor.links().raise(flag::DOOMED);
                }
                if successor.links().release(1) {
                    match successor.links().flags() & flag::JOIN {
                        0 => ready(Ready(successor)),
                        _ => retired.joins.push(successor),
                    }
                }
            }
            retired.push(task.slot(), awaited);
            let Some(join) = retired.joins.pop() else { return };
            (task, failed) = (join, join.links().flags() & flag::DOOMED != 0);
        }
    }
}
