//! Reductions: private accumulators, merged into the datum before anything else uses it.
//!
//! Unordered members reuse their worker's accumulator, and the task that closes the group merges those. Ordered members
//! each have a fresh one, and whichever finds the next in line merges it, so few wait at any time.
//!
//! An accumulator on a device is a datum like any other: it starts on the host, and comes home to be merged.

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
    bind::{Bind, Grant, Visit, Visitor},
};
use crate::{
    base::{Error, Mutex, Stash, contain},
    data::{Datum, Handle, Matrix, MatrixBuf, OwnDirectory, Record, RecordRef, Rectangle, Site},
    graph::{binder::Binder, history::Merge},
    offload::{Need, Operand},
};

/// How accumulators of `T` start, and how one is merged into another. On a slice or a matrix it acts on each element.
///
/// ```
/// use tasklane::Reduction;
///
/// # let flow = tasklane::Runtime::new()?.flow();
/// let sum = Reduction::ordered(|| 0.0, |total, part| *total += part);
/// let total = flow.own(0.0);
/// for n in 1..=100 {
///     flow.task(total.reduce(&sum)).run(move |total| *total += 1.0 / f64::from(n));
/// }
/// assert_eq!(*flow.read(total)?, (1..=100).map(|n| 1.0 / f64::from(n)).sum::<f64>());
/// # Ok::<(), tasklane::Error>(())
/// ```
pub struct Reduction<'a, T> {
    pub(crate) operator: Arc<dyn Operator<T> + 'a>,
    pub(crate) ordered: bool,
}

/// The user's two closures, applied to whole buffers so that the loops are compiled around them.
pub(crate) trait Operator<T>: Send + Sync {
    fn identity(&self, shape: (usize, usize)) -> Result<MatrixBuf<T>, Error>;
    fn merge(&self, total: &mut Matrix<T>, part: MatrixBuf<T>);
}

impl<T, I: Fn() -> T + Send + Sync, M: Fn(&mut T, T) + Send + Sync> Operator<T> for (I, M) {
    fn identity(&self, (rows, columns): (usize, usize)) -> Result<MatrixBuf<T>, Error> {
        MatrixBuf::from_fn(rows, columns, |_, _| self.0())
    }

    fn merge(&self, total: &mut Matrix<T>, part: MatrixBuf<T>) {
        let mut part = part.into_vec().into_iter();
        for column in total.iter_columns_mut().take(part.len()) {
            column.iter_mut().zip(&mut part).for_each(|(total, part)| self.1(total, part));
        }
    }
}

impl<'a, T> Reduction<'a, T> {
    /// A reduction whose `merge` is associative and commutative. A task may find that earlier ones have added to its
    /// accumulator, and the order of merging may differ from run to run.
    pub fn new(identity: impl Fn() -> T + Send + Sync + 'a, merge: impl Fn(&mut T, T) + Send + Sync + 'a) -> Self {
        Self { operator: Arc::new((identity, merge)), ordered: false }
    }

    /// A reduction that gives the same bits on any number of workers. Each task starts from the identity, and the results
    /// are merged into the datum one by one, in the order of submission. That costs an accumulator for each task.
    pub fn ordered(identity: impl Fn() -> T + Send + Sync + 'a, merge: impl Fn(&mut T, T) + Send + Sync + 'a) -> Self {
        Self { ordered: true, ..Self::new(identity, merge) }
    }
}

impl<T> Clone for Reduction<'_, T> {
    fn clone(&self) -> Self {
        Self { operator: self.operator.clone(), ordered: self.ordered }
    }
}

impl<T> fmt::Debug for Reduction<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reduction").field("ordered", &self.ordered).finish_non_exhaustive()
    }
}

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
    fn site(&self) -> Option<Site> {
        let (directory, whole) = (&self.copies.as_ref()?.0, self.buffer.region());
        // SAFETY: the buffer outlives the directory, has one holder at a time, and has a directory only if it is plain.
        unsafe { Site::new(directory, whole, size_of::<T>(), &Rectangle::whole(whole.rows, whole.columns)) }
    }

    fn bring_home(&self) -> Result<(), Error> {
        self.site().map_or(Ok(()), |site| site.bring_home(AccessMode::Update, None))
    }
}

/// One group's accumulators.
struct Accumulators<'s, T> {
    reduction: Reduction<'s, T>,
    /// Only the submitter counts them.
    members: AtomicUsize,
    unordered: Stash<Accumulator<T>>,
    ordered: Mutex<Queue<T>>,
}

struct Queue<T> {
    /// The member whose result is to be merged next. It moves on only after that merge, so one thread merges at a time.
    next: usize,
    waiting: BTreeMap<usize, Accumulator<T>>,
    /// Kept for the closing task, since which member happened to be merging depends on timing.
    fault: Option<Error>,
}

impl<T> Accumulators<'_, T> {
    /// # Safety
    ///
    /// The record is materialised and holds `T`s, and nothing else is using them.
    unsafe fn merge(&self, record: &Record, part: Accumulator<T>) -> Result<(), Error> {
        part.bring_home().and_then(|()| record.open(AccessMode::Update))?;
        drop(part.copies);
        // SAFETY: the caller's promise. Every datum is also a matrix of its elements.
        self.reduction.operator.merge(unsafe { &mut *record.view::<Matrix<T>>() }, part.buffer);
        Ok(())
    }

    /// # Safety
    ///
    /// The record is the group's, is materialised, and the group is still open.
    unsafe fn merge_in_order(&self, record: &Record, member: usize, mut part: Accumulator<T>) {
        let mut queue = self.ordered.lock();
        if member != queue.next {
            queue.waiting.insert(member, part);
            return;
        }
        loop {
            drop(queue);
            // SAFETY: only members can reach the datum, and only the one that has `next` merges.
            let merged = contain(|| unsafe { self.merge(record, part) });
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
    unsafe fn merge_into(&self, record: &Record) -> Result<(), Error> {
        // SAFETY: the caller's promise. A member materialised the record before it left an accumulator.
        self.unordered.take_all().try_for_each(|(_, part)| unsafe { self.merge(record, part) })?;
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
        // SAFETY: only a member that is running asks, and the closing task comes after it.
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
        let (workers, window) = (binder.settings.seats(), binder.settings.window);
        // An ordered group is cut short, or one slow member would keep the results of any number of later ones waiting.
        let (room, stashes) = if reduction.ordered { (window, 0) } else { (usize::MAX, workers) };
        let make = || Accumulators {
            reduction: reduction.clone(),
            members: AtomicUsize::new(0),
            unordered: Stash::new(stashes),
            ordered: Mutex::new(Queue { next: 0, waiting: BTreeMap::new(), fault: None }),
        };
        // SAFETY: an open group keeps its operator alive, so an equal address means this operator, and so this type.
        let (record, group) = unsafe { binder.reduce(datum.key, Arc::as_ptr(&reduction.operator).addr(), room, make) }?;
        Some(Member { record, group, number: group.members.fetch_add(1, Relaxed), accumulator: None })
    }

    #[inline(always)]
    fn visit(&mut self, visitor: &mut Visitor<impl Visit>) {
        (visitor.0)(&mut self.0.key, AccessMode::Reduce, Some(self.1));
    }

    unsafe fn view<'a>(grant: &'a mut Self::Grant) -> &'a mut D
    where
        Self: 'a,
    {
        let accumulator = grant.accumulator.as_mut().expect("the grant is prepared");
        // SAFETY: the accumulator is the grant's own, and has the shape of a `D`.
        unsafe { &mut *D::__at(accumulator.buffer.region_ptr()) }
    }
}

impl<T: Send> Grant for Member<'_, T> {
    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        visit(&self.record, AccessMode::Reduce);
    }

    fn prepare(&mut self, worker: WorkerId) -> Result<(), Error> {
        // A worker's own accumulators are never on a device, since those are workers too.
        self.check_out(worker).map(drop)
    }

    unsafe fn conclude(&mut self, worker: WorkerId) {
        let Some(accumulator) = self.accumulator.take() else { return };
        if self.group().reduction.ordered {
            // SAFETY: this member is still running, and `prepare` materialised the record.
            unsafe { self.group().merge_in_order(&self.record, self.number, accumulator) };
        } else {
            self.group().unordered.put(worker, accumulator);
        }
    }
}

impl<T: Send> Operand for Member<'_, T> {
    fn shape(&self) -> (usize, usize) {
        self.record.shape()
    }

    fn buffer(&self) -> (usize, Option<usize>) {
        (self.record.bytes(), None)
    }

    fn need(&mut self, worker: WorkerId) -> Result<Need, Error> {
        let (bytes, accumulator) = (self.record.bytes(), self.check_out(worker)?);
        accumulator.copies.get_or_insert_default();
        Ok(Need { site: accumulator.site(), mode: AccessMode::Update, bytes })
    }

    /// The device's queue is in order, so its next task can have the accumulator before this one is over.
    fn set_down(&mut self, worker: WorkerId) {
        if !self.group().reduction.ordered {
            self.accumulator.take().into_iter().for_each(|accumulator| self.group().unordered.put(worker, accumulator));
        }
    }
}
