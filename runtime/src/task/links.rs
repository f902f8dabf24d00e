//! The edges between tasks: all that two threads ever share of a task, in one cache line.
//!
//! 1. A task's incoming edges are stored in the task itself, and each is pushed on its predecessor's list. An edge is
//!    only a `next` pointer; rounding its address down to the line gives the task.
//! 2. Only the submitter pushes. The finisher closes the list with one swap, so a push either comes first and is
//!    released by the finisher, or fails and is released by the submitter.
//! 3. `pending` starts at the number of edges and holds, before any is pushed. Whoever takes it to zero alone may run
//!    the task, and sees all that its predecessors and its submitter wrote.
//! 4. A task is reused only after it has been closed, so its edges stay valid until they are released, and no longer.

use std::ptr::{self, NonNull};

use self::flag::Flags;
use crate::base::sync::atomic::{
    AtomicPtr, AtomicU32,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};

/// As many as fill the line. A task with more predecessors reaches them through joins.
pub(crate) const EDGES: usize = if cfg!(loom) { 2 } else { 6 };
const LINE: usize = 64;

/// In a pointer to an edge: a failure of the predecessor dooms the task.
const EXPLICIT: usize = 1;
/// In `pending`, once that has been zero: the rest is the worker that began the task.
const BEGUN: u32 = 1 << 31;
const SUCCEEDED: *mut Edge = ptr::without_provenance_mut(2);
const FAILED: *mut Edge = ptr::without_provenance_mut(4);

/// Why a task is not a plain one. Later changes are ordered by `pending`, or made by whoever is running it.
pub(crate) mod flag {
    pub(crate) type Flags = u32;

    /// It has no job, and finishes as soon as it is ready.
    pub(crate) const JOIN: Flags = 1;
    /// The submitter is waiting for this join.
    pub(crate) const AWAITED: Flags = 2;
    /// It is the runtime's own work, which neither poison nor cancelling skips.
    pub(crate) const CHORE: Flags = 4;
    /// It has yet to lock the data on which it commutes.
    pub(crate) const WANTS_TURN: Flags = 8;
    /// It has locked them.
    pub(crate) const HAS_TURN: Flags = 16;
    /// An explicit predecessor failed or was skipped.
    pub(crate) const DOOMED: Flags = 32;
    /// An event that it waited for was dropped.
    pub(crate) const ABANDONED: Flags = 64;
    /// It names a declared datum, which another task may be making.
    pub(crate) const DECLARED: Flags = 128;
    /// Its identity has a worker that it is tied to, or a mark.
    pub(crate) const TIED: Flags = 256;
    pub(crate) const MARKED: Flags = 512;
    /// Its context was deleted while its worker was away.
    pub(crate) const EVICTED: Flags = 1024;
    /// The user's policy lost it.
    pub(crate) const FORFEIT: Flags = 2048;
    /// It is running, and waits for tasks that a pause holds back.
    pub(crate) const HELD_BACK: Flags = 4096;
    /// It names a datum that may have copies on devices.
    pub(crate) const ROAMS: Flags = 1 << 13;
    /// Its job is an offer, which the planner places.
    pub(crate) const OFFER: Flags = 1 << 14;
    /// Its placement, unless that is the cores.
    pub(crate) const ON_DEVICE: Flags = 1 << 15;
    pub(crate) const STRANDED: Flags = 1 << 16;
    /// An engine took it before it was ready.
    pub(crate) const ADOPTED: Flags = 1 << 17;
    /// Its body has run on a device.
    pub(crate) const LAUNCHED: Flags = 1 << 18;
    /// It is an offer that will only fail.
    pub(crate) const HOPELESS: Flags = 1 << 19;
    /// Its device has no room for its data at present.
    pub(crate) const WANTS_MEMORY: Flags = 1 << 20;
}

#[repr(transparent)]
struct Edge(AtomicPtr<Edge>);

#[repr(C, align(64))]
pub(crate) struct Links {
    pending: AtomicU32,
    flags: AtomicU32,
    successors: AtomicPtr<Edge>,
    edges: [Edge; EDGES],
}

const _: () = assert!(size_of::<Links>() == LINE && align_of::<Links>() == LINE);

impl Links {
    /// The links of an unused block, which look like those of a finished task.
    pub(crate) fn new() -> Self {
        Self {
            pending: AtomicU32::new(0),
            flags: AtomicU32::new(0),
            successors: AtomicPtr::new(SUCCEEDED),
            edges: std::array::from_fn(|_| Edge(AtomicPtr::new(ptr::null_mut()))),
        }
    }

    #[inline]
    pub(crate) fn flags(&self) -> Flags {
        self.flags.load(Relaxed)
    }

    pub(crate) fn toggle(&self, flags: Flags) {
        self.flags.fetch_xor(flags, Relaxed);
    }

    pub(crate) fn raise(&self, flags: Flags) {
        self.flags.fetch_or(flags, Relaxed);
    }

    pub(crate) fn lower(&self, flags: Flags) {
        self.flags.fetch_and(!flags, Relaxed);
    }

    /// If so, the caller sees all that the task did.
    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        is_closed(self.successors.load(Acquire))
    }

    /// Whether it is queued or running.
    pub(crate) fn is_runnable(&self) -> bool {
        matches!(self.pending.load(Relaxed), 0 | BEGUN..) && !self.is_finished()
    }

    /// For the task's owner. No edge or hold is left to change the word.
    #[inline]
    pub(crate) fn begin(&self, worker: u16) {
        self.pending.store(BEGUN | u32::from(worker), Relaxed);
    }

    pub(crate) fn begun_by(&self) -> Option<u16> {
        self.pending.load(Relaxed).checked_sub(BEGUN).map(|worker| worker as u16)
    }

    /// Gives up `count` edges or holds. True means that the caller now owns the task (rule 3).
    #[inline]
    #[must_use]
    pub(crate) fn release(&self, count: u32) -> bool {
        self.pending.fetch_sub(count, AcqRel) == count
    }

    /// Marks the task finished, and returns its successors, latest first. The caller must release each.
    #[inline]
    pub(crate) fn close(&self, failed: bool) -> Successors {
        Successors(self.successors.swap(if failed { FAILED } else { SUCCEEDED }, AcqRel))
    }

    /// Whether these edges, which the caller has found and will release, are all that it waits for. If so, the caller sees
    /// all that the submitter and the other predecessors wrote.
    pub(crate) fn awaits_only(&self, edges: u32) -> bool {
        self.pending.load(Acquire) == edges
    }

    /// The successors so far, for the submitter or the task's holder to look at.
    pub(crate) fn successors(&self) -> Successors {
        let head = self.successors.load(Acquire);
        Successors(if is_closed(head) { ptr::null_mut() } else { head })
    }
}

#[inline]
fn is_closed(head: *mut Edge) -> bool {
    head == SUCCEEDED || head == FAILED
}

/// One end of an edge.
#[derive(Clone, Copy)]
pub(crate) struct Neighbour {
    pub(crate) task: NonNull<Links>,
    pub(crate) explicit: bool,
}

/// Starts a task's life behind its predecessors and `holds` further counts. True means that the caller owns it.
///
/// # Safety
///
/// The caller is the submitter. The task is unused, and it and the predecessors are valid until they are closed.
#[inline]
#[must_use]
pub(crate) unsafe fn link(task: NonNull<Links>, flags: Flags, predecessors: &[Neighbour], holds: u32) -> bool {
    assert!(predecessors.len() <= EDGES);
    // SAFETY: the caller's promise.
    let links = unsafe { task.as_ref() };
    let pending = predecessors.len() as u32 + holds;
    links.pending.store(pending, Relaxed);
    links.flags.store(flags, Relaxed);
    links.successors.store(ptr::null_mut(), Relaxed);

    let mut finished = 0;
    for (index, predecessor) in predecessors.iter().enumerate() {
        // SAFETY: in bounds, by the assertion. The pointer comes from `task`, so that it can lead back to the block.
        let edge = unsafe { &raw mut (*task.as_ptr()).edges[index] };
        let edge = edge.map_addr(|address| address | if predecessor.explicit { EXPLICIT } else { 0 });
        // SAFETY: the caller's promise.
        let list = unsafe { &predecessor.task.as_ref().successors };
        let mut head = list.load(Acquire);
        if !is_closed(head) {
            links.edges[index].0.store(head, Relaxed);
            // By rule 2 this can lose only to the closing swap.
            match list.compare_exchange(head, edge, Release, Acquire) {
                Ok(_) => continue,
                Err(closed) => head = closed,
            }
        }
        if head == FAILED && predecessor.explicit {
            links.raise(flag::DOOMED);
        }
        finished += 1;
    }

    if finished == pending {
        // Nobody else has heard of the task.
        links.pending.store(0, Relaxed);
        return true;
    }
    finished > 0 && links.release(finished)
}

/// A walk along a list of edges.
pub(crate) struct Successors(*mut Edge);

impl Successors {
    /// # Safety
    ///
    /// No edge still ahead has been released, or else the caller is the submitter and has reused no task since it got
    /// the list (rule 4).
    #[inline]
    pub(crate) unsafe fn next(&mut self) -> Option<Neighbour> {
        let explicit = self.0.addr() & EXPLICIT != 0;
        let task = NonNull::new(self.0.map_addr(|address| address & !(LINE - 1)))?.cast();
        // SAFETY: the caller's promise. This comes before the caller releases the edge, which may end its life.
        self.0 = unsafe { (*self.0.map_addr(|address| address & !EXPLICIT)).0.load(Relaxed) };
        Some(Neighbour { task, explicit })
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use loom::{cell::Cell, thread};

    use super::*;

    /// Three tasks, each with a plain cell that loom watches for races.
    struct Tasks([Links; 3], [Cell<u32>; 3]);
    // SAFETY: that the cells are never raced on is what the models check.
    unsafe impl Sync for Tasks {}

    impl Tasks {
        /// Runs task 2, which follows the other two.
        fn run_last(&self) {
            assert_eq!((self.1[0].get(), self.1[1].get()), (1, 1));
            self.1[2].set(self.1[2].get() + 1);
        }

        fn finish(&self, index: usize, failed: bool) {
            self.1[index].set(1);
            let mut successors = self.0[index].close(failed);
            // SAFETY: the tasks outlive the model.
            while let Some(successor) = unsafe { successors.next() } {
                assert_eq!(successor.task, NonNull::from(&self.0[2]));
                if failed && successor.explicit {
                    self.0[2].raise(flag::DOOMED);
                }
                if self.0[2].release(1) {
                    self.run_last();
                }
            }
        }
    }

    #[test]
    fn a_successor_that_awaits_only_our_edge_is_ours_and_has_all_its_inputs() {
        loom::model(|| {
            let tasks = Arc::new(Tasks([(); 3].map(|()| Links::new()), [0; 3].map(Cell::new)));
            // SAFETY: the tasks are unused, and outlive the model.
            assert!((0..2).all(|index| unsafe { link(NonNull::from(&tasks.0[index]), 0, &[], 0) }));
            tasks.1[0].set(1);
            let (scouts, finishers) = (tasks.clone(), tasks.clone());
            let finisher = thread::spawn(move || finishers.finish(1, false));
            let scout = thread::spawn(move || {
                // SAFETY: task 0 is never finished.
                let is_ours = unsafe { scouts.0[0].successors().next() }.is_some() && scouts.0[2].awaits_only(1);
                is_ours.then(|| scouts.run_last()).is_some()
            });
            tasks.1[2].set(10);
            let before = [0, 1].map(|index| Neighbour { task: NonNull::from(&tasks.0[index]), explicit: false });
            // SAFETY: as above.
            assert!(!unsafe { link(NonNull::from(&tasks.0[2]), 0, &before, 0) });
            finisher.join().unwrap();
            let adopted = scout.join().unwrap();
            assert_eq!(tasks.1[2].get(), 10 + u32::from(adopted));
        });
    }

    #[test]
    fn an_edge_racing_with_a_finish_runs_the_successor_once_after_both_predecessors() {
        for explicit in [false, true] {
            loom::model(move || {
                let tasks = Arc::new(Tasks([(); 3].map(|()| Links::new()), [0; 3].map(Cell::new)));
                let finishers = [0, 1].map(|index| {
                    // SAFETY: the task is unused, and outlives the model.
                    assert!(unsafe { link(NonNull::from(&tasks.0[index]), 0, &[], 0) });
                    let tasks = tasks.clone();
                    thread::spawn(move || tasks.finish(index, index == 0))
                });
                tasks.1[2].set(10);
                let before = [0, 1].map(|index| Neighbour { task: NonNull::from(&tasks.0[index]), explicit });
                // SAFETY: as above.
                if unsafe { link(NonNull::from(&tasks.0[2]), 0, &before, 0) } {
                    tasks.run_last();
                }
                finishers.into_iter().for_each(|finisher| finisher.join().unwrap());
                assert_eq!(tasks.1[2].get(), 11);
                assert_eq!(tasks.0[2].flags() == flag::DOOMED, explicit);
            });
        }
    }
}
