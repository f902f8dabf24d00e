//! A task is one block, and this says who may touch it.
//!
//! 1. An unused block is the submitter's, which writes all of it and then links it.
//! 2. From then until it is retired, the label and the header are read-only, and the job belongs to the holder of the
//!    task's only [`Ready`](super::ready::Ready). An engine that has [adopted](super::offered) a task has that early, and
//!    drops the one that its last predecessor yields.
//! 3. A flow frees its blocks, and lets go of its [`TaskGroup`], only when every block has been retired.

use std::{
    cell::UnsafeCell,
    mem::{self, MaybeUninit},
    panic::Location,
    ptr::{self, NonNull},
    sync::Arc,
};

use tasklane_core::{AccessMode, WorkerId};

use super::links::{
    Links,
    flag::{self, Flags},
};
use crate::{
    base::{Error, Label, prefetch_to_write},
    data::Record,
    offload::{Offer, Terms},
    schedule::{ContextState, TaskGroup},
};

/// What a task does, with the data that it was granted.
pub(crate) trait Job: Send {
    /// Called at most once, when the task's turn has come on all that it [`touches`](Self::touches).
    ///
    /// # Safety
    ///
    /// No conflicting access to those data is under way.
    unsafe fn run(&mut self, flow: &TaskGroup, worker: WorkerId) -> Result<(), Error>;

    /// Visits its accesses.
    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode));

    /// These two are for a task that is flagged as an offer.
    fn terms(&self) -> Option<&Terms> {
        None
    }

    fn offer(&mut self) -> Option<&mut dyn Offer> {
        None
    }
}

/// Room for a job inside its block: what is left of four cache lines.
pub(crate) type Payload = MaybeUninit<[u128; 6]>;

/// Ordered so that a worker touches as few lines as it can, and the label only after a failure.
#[repr(C)]
pub(crate) struct Block {
    links: Links,
    header: UnsafeCell<Header>,
    payload: UnsafeCell<Payload>,
    identity: UnsafeCell<Identity>,
}

const _: () = assert!(size_of::<Block>() == 256);

pub(crate) struct Header {
    /// Points at the payload, or else at a box. A join has none.
    pub(crate) job: Option<NonNull<dyn Job>>,
    pub(crate) flow: *const TaskGroup,
    /// It came from an `Arc`, which is alive until the task is counted as finished.
    pub(crate) context: *const ContextState,
    pub(crate) flops: u64,
    slot: u32,
    pub(crate) priority: i32,
}

/// Which task a block holds.
pub(crate) struct Identity {
    /// Its place in the order of submission.
    pub(crate) sequence: u64,
    pub(crate) label: Label,
    /// These two mean something only with their flags.
    tie: WorkerId,
    pub(crate) mark: u32,
}

/// What a new task is, apart from its job.
pub(crate) struct Plan {
    pub(crate) label: Label,
    pub(crate) priority: i32,
    pub(crate) flops: u64,
    pub(crate) flags: Flags,
}

impl Plan {
    /// For the runtime's own work.
    pub(crate) fn chore(label: Label) -> Self {
        Self { label, priority: 0, flops: 0, flags: flag::CHORE }
    }
}

/// Where a task may run. The context is an address to compare, not to follow.
#[derive(Clone, Copy)]
pub(crate) struct Whereabouts {
    pub(crate) context: *const ContextState,
    pub(crate) tie: Option<WorkerId>,
    pub(crate) placement: Placement,
}

/// Which of its context's workers a task depends on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    Cores,
    /// A device has it, or would take it if the cores didn't.
    Device,
    /// None of them can run it.
    Stranded,
}

impl Block {
    pub(crate) fn new(flow: &Arc<TaskGroup>, slot: u32) -> Self {
        Self {
            links: Links::new(),
            header: UnsafeCell::new(Header {
                job: None,
                flow: Arc::as_ptr(flow),
                context: ptr::null(),
                flops: 0,
                slot,
                priority: 0,
            }),
            payload: UnsafeCell::new(MaybeUninit::uninit()),
            identity: UnsafeCell::new(Identity {
                sequence: 0,
                label: Label { name: None, location: Location::caller() },
                tie: WorkerId::new(0),
                mark: 0,
            }),
        }
    }
}

/// A block's address. Only the slab and the rights in [`ready`](super::ready) hold one, each no longer than rule 3 keeps it valid.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Task(pub(crate) NonNull<Block>);

// SAFETY: jobs are `Send`, and the rules above say which thread may touch what.
unsafe impl Send for Task {}

impl Task {
    #[inline]
    pub(crate) fn links(&self) -> &Links {
        // SAFETY: the block is valid (rule 3), and its links are atomic.
        unsafe { &(*self.0.as_ptr()).links }
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: only the submitter writes it, through the methods below, while no such reference exists.
        unsafe { &*(*self.0.as_ptr()).header.get() }
    }

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        self.header().slot
    }

    pub(crate) fn identity(&self) -> &Identity {
        // SAFETY: as for the header.
        unsafe { &*(*self.0.as_ptr()).identity.get() }
    }

    pub(crate) fn whereabouts(&self) -> Whereabouts {
        let has = |flag| self.links().flags() & flag != 0;
        let usual = if has(flag::ON_DEVICE) { Placement::Device } else { Placement::Cores };
        let placement = if has(flag::STRANDED) { Placement::Stranded } else { usual };
        Whereabouts { context: self.header().context, tie: has(flag::TIED).then(|| self.identity().tie), placement }
    }

    #[inline]
    pub(crate) fn payload(self) -> *mut Payload {
        // SAFETY: the block is valid (rule 3).
        unsafe { (*self.0.as_ptr()).payload.get() }
    }

    /// Fetches the lines that hold the links, the header and a small job.
    #[inline]
    pub(crate) fn prefetch(self) {
        (0..3).for_each(|line| prefetch_to_write(self.0.as_ptr().wrapping_byte_add(64 * line)));
    }

    /// Fetches all of it, for the submitter.
    #[inline]
    pub(crate) fn prefetch_whole(self) {
        (0..4).for_each(|line| prefetch_to_write(self.0.as_ptr().wrapping_byte_add(64 * line)));
    }

    /// Fetches the label, and the first lines of a job that is in a box.
    pub(crate) fn prefetch_job(self) {
        prefetch_to_write(self.0.as_ptr().wrapping_byte_add(192));
        let Some(job) = self.header().job else { return };
        (0..4).for_each(|line| prefetch_to_write(job.as_ptr().cast::<u8>().wrapping_add(64 * line)));
    }

    /// # Safety
    ///
    /// The block is unused (rule 1), and the task will be over before anything that the job borrows is.
    #[inline(always)]
    pub(crate) unsafe fn fill<'s, J: Job + 's>(self, job: J, plan: Plan, context: &Arc<ContextState>, sequence: u64) {
        let place: *mut J = if size_of::<J>() <= size_of::<Payload>() && align_of::<J>() <= align_of::<Payload>() {
            self.payload().cast()
        } else {
            Box::into_raw(Box::<J>::new_uninit()).cast()
        };
        // SAFETY: the place fits a `J`, the block is ours to write, and the caller answers for the erased lifetime.
        unsafe {
            place.write(job);
            let job = mem::transmute::<NonNull<dyn Job + 's>, NonNull<dyn Job>>(NonNull::new_unchecked(place));
            let (header, identity) = (&mut *self.0.as_ref().header.get(), &mut *self.0.as_ref().identity.get());
            (header.job, header.context) = (Some(job), Arc::as_ptr(context));
            (header.priority, header.flops) = (plan.priority, plan.flops);
            (identity.sequence, identity.label) = (sequence, plan.label);
        }
    }

    /// Adds what few tasks have, and returns the flags that say so.
    ///
    /// # Safety
    ///
    /// The block is filled but not yet linked (rule 1), and the context has counted the task.
    pub(crate) unsafe fn place(self, context: &Arc<ContextState>, tie: Option<WorkerId>, mark: Option<u32>) -> Flags {
        // SAFETY: the block is ours to write.
        let (header, identity) = unsafe { (&mut *self.0.as_ref().header.get(), &mut *self.0.as_ref().identity.get()) };
        (header.context, identity.tie, identity.mark) =
            (Arc::as_ptr(context), tie.unwrap_or(identity.tie), mark.unwrap_or(0));
        tie.map_or(0, |_| flag::TIED) | mark.map_or(0, |_| flag::MARKED)
    }
}
