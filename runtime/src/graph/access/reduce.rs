//! Reductions: private accumulators, merged into the datum before anything else uses it.
//!
//! Unordered members reuse their worker's accumulator, and the task that closes the group merges those. Ordered members
//! each have a fresh one, and whichever finds the next in line merges it, so few wait at any time.
//!
//! An accumulator on a device is a datum like any other: it starts on the host, and is copied back to be merged.

use std::{
    collections::BTreeMap,
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tasklane_core::{AccessMode, WorkerId};

use super::{
    View,
    bind::{Bind, Grant, Prepared, Visit, Visitor},
    reduction::{Reduction, swap_elements},
};
use crate::{
    base::{Deadline, Error, Mutex, Spares, contain},
    data::{Datum, Extent, Handle, Matrix, MatrixBuf, OwnDirectory, Permit, Record, RecordRef, Rectangle},
    graph::{binder::Binder, groups::Merge},
    task::Running,
};

/// The access that [`Handle::reduce`] makes.
#[must_use = "an access does nothing until it is given to a task"]
pub struct Reduce<'r, 's, D: Datum + ?Sized>(Handle<'s, D>, &'r Reduction<'s, D::Element>);

impl<'s, D: Datum + ?Sized> Handle<'s, D> {
    /// The task adds to a private accumulator of the datum's shape, which is merged into what the datum held.
    ///
    /// It runs alongside the tasks next to it that use this handle with the same reduction, or with a clone of it.
    pub fn reduce<'r>(self, reduction: &'r Reduction<'s, D::Element>) -> Reduce<'r, 's, D> {
        Reduce(self, reduction)
    }
}

impl<D: Datum + ?Sized> fmt::Debug for Reduce<'_, '_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}.reduce({:?})", self.0, self.1)
    }
}

struct Accumulator<T> {
    /// Only if it has been to a device. It is dropped before the buffer.
    copies: Option<OwnDirectory>,
    buffer: MatrixBuf<T>,
}

impl<T> Accumulator<T> {
    fn extent(&self) -> Option<Extent> {
        let (directory, whole) = (self.copies.as_ref()?.get(), self.buffer.region());
        // SAFETY: the buffer outlives the directory, has one holder at a time, and has a directory only if it is plain.
        unsafe { Extent::new(directory, whole, size_of::<T>(), &Rectangle::whole(whole.rows, whole.columns)) }
    }

    fn copy_to_host(&self) -> Result<(), Error> {
        self.extent().map_or(Ok(()), |extent| extent.copy_to_host(AccessMode::Update, Deadline::NEVER))
    }
}

/// One group's accumulators.
struct Accumulators<'s, T> {
    reduction: Reduction<'s, T>,
    /// The key of the record that they are for.
    datum: usize,
    /// The datum only carries one member's result to the real one. Merging it here too would merge it twice.
    is_single_result: bool,
    /// Only the submitter counts them.
    members: AtomicUsize,
    unordered: Spares<Accumulator<T>>,
    ordered: Mutex<MergeQueue<T>>,
}

struct MergeQueue<T> {
    /// The member whose result is to be merged next. It moves on only after that merge, so one thread merges at a time.
    next: usize,
    waiting: BTreeMap<usize, Accumulator<T>>,
    /// Kept for the closing task, since which member happened to be merging depends on timing.
    fault: Option<Error>,
}

impl<T> Accumulators<'_, T> {
    fn merge(&self, datum: Permit<'_>, part: Accumulator<T>) -> Result<(), Error> {
        assert!(datum.record().key() == self.datum && datum.mode().writes());
        part.copy_to_host().and_then(|()| datum.open())?;
        drop(part.copies);
        // SAFETY: it is open and ours to change. It is the group's datum, and so is also a matrix of `T`s.
        let total = unsafe { &mut *datum.view::<Matrix<T>>() };
        if self.is_single_result {
            let mut result = part.buffer;
            swap_elements(total, &mut result);
        } else {
            self.reduction.operator.merge(total, part.buffer);
        }
        Ok(())
    }

    /// Merges the result of a member that is running, if it is the next in line, and then any that were waiting for it.
    fn merge_in_order(&self, _member: Running<'_>, record: &Record, member: usize, mut part: Accumulator<T>) {
        let mut queue = self.ordered.lock();
        if member != queue.next {
            queue.waiting.insert(member, part);
            return;
        }
        loop {
            drop(queue);
            // SAFETY: while a member runs only members can reach the datum, and only the one that has `next` merges.
            let datum = unsafe { Permit::new(record, AccessMode::Update) };
            let merged = contain(|| self.merge(datum, part));
            queue = self.ordered.lock();
            if let Err(fault) = merged {
                queue.fault = Some(fault);
                return;
            }
            queue.next += 1;
            let next = queue.next;
            let Some(waiting) = queue.waiting.remove(&next) else { return };
            part = waiting;
        }
    }
}

impl<T: Send> Merge for Accumulators<'_, T> {
    fn merge_into(&self, datum: Permit<'_>) -> Result<(), Error> {
        self.unordered.take_all().try_for_each(|(_, part)| self.merge(datum, part))?;
        mem::take(&mut self.ordered.lock().fault).map_or(Ok(()), Err)
    }
}

#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Member<'s, T> {
    record: RecordRef,
    /// A pointer, since the closing task frees it while the flow's scope goes on.
    group: *const Accumulators<'s, T>,
    number: usize,
    accumulator: Option<Accumulator<T>>,
}

// SAFETY: the pointer stands for a shared reference to a type that is `Sync` when `T` is `Send`.
unsafe impl<T: Send> Send for Member<'_, T> {}

impl<'s, T> Member<'s, T> {
    fn group(&self) -> &Accumulators<'s, T> {
        // SAFETY: a member lives in its task's job, as `Binder::new` demands. The closing task, which frees the
        // accumulators, comes after that task.
        unsafe { &*self.group }
    }

    fn check_out(&mut self, worker: WorkerId) -> Result<&mut Accumulator<T>, Error> {
        self.record.materialise()?;
        let group = self.group();
        let used = if group.reduction.ordered { None } else { group.unordered.take(worker) };
        let fresh = || {
            Ok::<_, Error>(Accumulator {
                copies: None,
                buffer: group.reduction.operator.identity(self.record.shape())?,
            })
        };
        let accumulator = used.map_or_else(fresh, Ok)?;
        Ok(self.accumulator.insert(accumulator))
    }
}

impl<'a, D: Datum + ?Sized> View<'a> for Reduce<'_, '_, D> {
    type Out = &'a mut D;
}

impl<'s, D: Datum + ?Sized> Bind<'s> for Reduce<'_, 's, D> {
    type Grant = Member<'s, D::Element>;

    fn bind(&self, binder: &mut Binder<'_>) -> Option<Self::Grant> {
        let Self(datum, reduction) = *self;
        let (workers, window) = (binder.settings().all_workers(), binder.window());
        // An ordered group is cut short, or one slow member would keep the results of any number of later ones waiting.
        let room = if reduction.ordered { window } else { usize::MAX };
        let make = |record: &Record, is_single_result| {
            let accumulators = Arc::new(Accumulators {
                reduction: reduction.clone(),
                datum: record.key(),
                is_single_result,
                members: AtomicUsize::new(0),
                unordered: Spares::new(workers),
                ordered: Mutex::new(MergeQueue { next: 0, waiting: BTreeMap::new(), fault: None }),
            });
            // SAFETY: only the lifetime changes. The task that closes the group drops them, within the flow's `'s`.
            unsafe { mem::transmute::<Arc<dyn Merge + 's>, Arc<dyn Merge>>(accumulators) }
        };
        let (record, group) = binder.reduce(datum.key(), Arc::as_ptr(&reduction.operator).addr(), room, make)?;
        // SAFETY: the member goes to the task that the binder has just named this record for. An open group keeps its
        // operator alive, so an equal address means this operator, and so accumulators of this type.
        let (record, group) =
            unsafe { (RecordRef::new(record), &*Arc::as_ptr(group).cast::<Accumulators<'s, D::Element>>()) };
        Some(Member { record, group, number: group.members.fetch_add(1, Relaxed), accumulator: None })
    }

    #[inline(always)]
    fn visit(&mut self, visitor: &mut Visitor<impl Visit>) {
        (visitor.0)(self.0.key_mut(), AccessMode::Reduce, Some(self.1));
    }

    fn view<'a>(grant: &'a mut Self::Grant, _prepared: Prepared<'a>) -> &'a mut D
    where
        Self: 'a,
    {
        grant.accumulator.as_mut().expect("the grant is prepared").buffer.as_datum()
    }
}

impl<T: Send> Grant for Member<'_, T> {
    fn touches<'a>(&'a self, visit: &mut dyn FnMut(&'a Record, AccessMode)) {
        visit(&self.record, AccessMode::Reduce);
    }

    fn prepare(&mut self, running: Running<'_>) -> Result<(), Error> {
        // A worker's own accumulators are never on a device, since those are workers too.
        self.check_out(running.worker()).map(drop)
    }

    fn conclude(&mut self, running: Running<'_>) {
        let Some(accumulator) = self.accumulator.take() else { return };
        if self.group().reduction.ordered {
            self.group().merge_in_order(running, &self.record, self.number, accumulator);
        } else {
            self.group().unordered.put(running.worker(), accumulator);
        }
    }
}

impl<T> Member<'_, T> {
    pub(crate) fn record(&self) -> &Record {
        &self.record
    }

    /// Takes an accumulator for a device, and returns its place in a directory of its own.
    ///
    /// # Safety
    ///
    /// The elements are plain, and the extent is used only for this member's task.
    pub(crate) unsafe fn check_out_to_device(&mut self, device: WorkerId) -> Result<Option<Extent>, Error> {
        let accumulator = self.check_out(device)?;
        accumulator.copies.get_or_insert_default();
        Ok(accumulator.extent())
    }

    /// A device's queue is in order, so its next task can have the accumulator before this one is over.
    pub(crate) fn pass_on(&mut self, device: WorkerId) {
        if !self.group().reduction.ordered
            && let Some(accumulator) = self.accumulator.take()
        {
            self.group().unordered.put(device, accumulator);
        }
    }
}
