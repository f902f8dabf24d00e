//! Giving a flow its data, and letting them go.

use std::{borrow::Cow, panic::Location, ptr::NonNull};

use tasklane_core::{AccessMode, WorkerId};

use super::Flow;
use crate::{
    base::{Error, ErrorKind, Label},
    data::{Datum, Handle, Kept, Matrix, MatrixBuf, Memory, NodeId, ReadOnly, Record, RecordBox, Remains, Tenure},
    graph::Graph,
    schedule::TaskGroup,
    task::{Job, Plan, Ticket},
};

impl<'s> Flow<'s, '_> {
    /// Borrows a value, a slice (`&mut vec[..]`) or a matrix (`&mut *matrix`) until the scope ends.
    #[track_caller]
    pub fn data<D: Datum + ?Sized>(&self, datum: &'s mut D) -> Handle<'s, D> {
        self.borrowed(datum.into())
    }

    /// Borrows a datum that tasks will only read. Other flows and threads may read it meanwhile.
    #[track_caller]
    pub fn data_ref<D: Datum + ?Sized>(&self, datum: &'s D) -> Handle<'s, D, ReadOnly> {
        self.borrowed(datum.into())
    }

    /// Takes a value, and drops it when it is [released](Self::release) or the flow ends.
    #[track_caller]
    pub fn own<T: Send + Sync + 's>(&self, value: T) -> Handle<'s, T> {
        self.owning(MatrixBuf::one_column(vec![value]))
    }

    /// [`own`](Self::own) for a slice, which can be split.
    #[track_caller]
    pub fn own_slice<T: Send + Sync + 's>(&self, elements: Vec<T>) -> Handle<'s, [T]> {
        self.owning(MatrixBuf::one_column(elements))
    }

    /// [`own`](Self::own) for a matrix, which can be split.
    #[track_caller]
    pub fn own_matrix<T: Send + Sync + 's>(&self, matrix: MatrixBuf<T>) -> Handle<'s, Matrix<T>> {
        self.owning(matrix)
    }

    /// Declares a value that is made only when the first task to use it starts. With [`release`](Self::release), memory
    /// then follows the tasks that are running, not those that are submitted.
    ///
    /// If the initialiser panics, or there is no memory, every task that needs the datum fails.
    #[track_caller]
    pub fn declare<T: Send + Sync + 's>(&self, value: impl FnOnce() -> T + Send + 's) -> Handle<'s, T> {
        self.declared((1, 1), || Ok(MatrixBuf::one_column(vec![value()])))
    }

    /// [`declare`](Self::declare) for a slice, with each element made from its index.
    #[track_caller]
    pub fn declare_slice<T: Send + Sync + 's>(
        &self,
        len: usize,
        mut element: impl FnMut(usize) -> T + Send + 's,
    ) -> Handle<'s, [T]> {
        self.declared((len, 1), move || MatrixBuf::from_fn(len, 1, |index, _| element(index)))
    }

    /// [`declare`](Self::declare) for a matrix, with each element made from its row and its column.
    #[track_caller]
    pub fn declare_matrix<T: Send + Sync + 's>(
        &self,
        rows: usize,
        columns: usize,
        element: impl FnMut(usize, usize) -> T + Send + 's,
    ) -> Handle<'s, Matrix<T>> {
        self.declared((rows, columns), move || MatrixBuf::from_fn(rows, columns, element))
    }

    /// Borrows a kept datum until it is [released](Self::release) or the flow ends. Nothing else may be using it.
    #[track_caller]
    pub fn borrow<D: Datum + ?Sized + 'static>(&self, kept: &Kept<D>) -> Result<Handle<'s, D>, Error> {
        Ok(self.present(kept.lend(true)?))
    }

    /// Borrows a kept datum that tasks will only read. Others may read it too, but nothing may be changing it.
    #[track_caller]
    pub fn borrow_ref<D: Datum + ?Sized + 'static>(&self, kept: &Kept<D>) -> Result<Handle<'s, D, ReadOnly>, Error> {
        Ok(self.present(kept.lend(false)?))
    }

    /// Gives a datum a name for errors to use. Its parts are called `name[2]` or `name[2,3]`.
    pub fn name<D: ?Sized, P>(&self, datum: Handle<'s, D, P>, name: impl Into<Cow<'static, str>>) -> Result<(), Error> {
        let (name, mut graph) = (name.into(), self.submitter.graph.borrow_mut());
        let id = graph.find(datum.key)?;
        graph.data.details(id).name = Some(name);
        Ok(())
    }

    /// A datum's rows and columns. A slice is one column, and a value is 1 × 1.
    pub fn shape<D: ?Sized, P>(&self, datum: Handle<'s, D, P>) -> Result<(usize, usize), Error> {
        let graph = self.submitter.graph.borrow();
        Ok(graph.data.record(graph.find(datum.key)?).shape())
    }

    /// Says that no later task needs a datum, without waiting. Its handles and its parts' are stale from now on. After
    /// its last task, an owned or declared datum is dropped, a borrowed one leaves the devices, and a kept one is free
    /// for other flows.
    #[track_caller]
    pub fn release<D: ?Sized, P>(&self, datum: Handle<'s, D, P>) -> Result<(), Error> {
        let graph = self.submitter.graph.borrow();
        let id = graph.find(datum.key)?;
        let refuse = |kind, fault| Err(Error::new(kind, format!("can't release {}, {fault}", graph.data.describe(id))));
        if graph.data.root(id) != id {
            return refuse(ErrorKind::InvalidArgument, "which is a part; release the whole datum");
        } else if graph.is_claimed(id) || self.submitter.holds_copy(id) {
            return refuse(ErrorKind::InUse, "which a guard is holding; drop the guard first");
        }

        drop(graph);
        self.submitter.forget(datum.key)?;
        let mut graph = self.submitter.graph.borrow_mut();
        graph.release(id, Location::caller());
        self.submitter.dispatch(graph);
        Ok(())
    }

    #[track_caller]
    fn borrowed<D: Datum + ?Sized + 's, P>(&self, datum: NonNull<D>) -> Handle<'s, D, P> {
        // SAFETY: the callers borrow it for `'s`, which the flow's end is within.
        self.present((unsafe { Memory::new::<D::Element>(D::__region(datum), None) }, Tenure::Borrowed))
    }

    #[track_caller]
    fn owning<D: Datum + ?Sized + 's>(&self, buffer: MatrixBuf<D::Element>) -> Handle<'s, D> {
        // SAFETY: the elements live for `'s`, which the flow's end is within.
        self.present((unsafe { Memory::owning(buffer) }, Tenure::Owned))
    }

    #[track_caller]
    fn declared<D: Datum + ?Sized + 's>(
        &self,
        shape: (usize, usize),
        make: impl FnOnce() -> Result<MatrixBuf<D::Element>, Error> + Send + 's,
    ) -> Handle<'s, D> {
        // SAFETY: the elements live for `'s`, which the flow's end is within.
        let initialiser = Box::new(|| make().map(|buffer| unsafe { Memory::owning(buffer) }));
        // SAFETY: so does the initialiser, and the callers make a buffer of this shape.
        self.plant(unsafe { RecordBox::declared(shape, size_of::<D::Element>(), initialiser, Location::caller()) })
    }

    #[track_caller]
    fn present<D: ?Sized, P>(&self, (memory, tenure): (Memory, Tenure)) -> Handle<'s, D, P> {
        self.plant(RecordBox::present(memory, tenure, Location::caller()))
    }

    #[track_caller]
    fn plant<D: ?Sized, P>(&self, record: RecordBox) -> Handle<'s, D, P> {
        Handle::new(self.submitter.graph.borrow_mut().data.plant(record, Location::caller()))
    }
}

impl Graph {
    /// Takes out a root that no guard holds. Returns the task that drops it.
    pub(crate) fn release(&mut self, root: NodeId, location: &'static Location<'static>) -> Ticket {
        self.tasks.replenish();
        let family = self.data.family(root);
        family.iter().for_each(|&member| self.close_group(member));
        self.follow_all(&family);
        for node in family.iter().map(|node| node.number() as usize) {
            self.vacated.resize(self.vacated.len().max(node + 1), 0);
            self.vacated[node] = self.tasks.sequence();
        }
        self.tasks.journal.iter_mut().for_each(|journal| journal.introduce(&self.data, &[(root, AccessMode::Update)]));
        let job = ReleaseJob(Some(self.data.uproot(&family)));
        // SAFETY: it follows every task that names the datum or a part, and borrows no more than the datum does.
        unsafe { self.tasks.spawn(Plan::chore(Label { name: Some("release".into()), location }), job, Some(root)) }
    }
}

struct ReleaseJob(Option<Remains>);

impl Job for ReleaseJob {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        self.0.take().map_or(Ok(()), |remains| {
            flow.forget(&remains.root);
            remains.root.let_go().map_err(|error| error.prefixed("found that"))
        })
    }

    fn touches(&self, _visit: &mut dyn FnMut(&Record, AccessMode)) {}
}
