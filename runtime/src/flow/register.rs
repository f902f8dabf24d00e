//! Giving a flow its data, and letting them go.

use std::{borrow::Cow, panic::Location};

use super::{Flow, router::DataStep, supervisor::FlowSupervisor};
use crate::{
    base::{Error, ErrorKind, Label, allocation},
    data::{Datum, Handle, Kept, Key, Matrix, MatrixBuf, NewDatum, NodeId, ReadOnly},
    graph::Graph,
    task::Ticket,
};

/// About how many bytes a release takes for each part, in the lists of what it drops.
const RELEASE_BYTES_PER_PART: usize = 64;

impl<'s> Flow<'s, '_> {
    /// Borrows a value, a slice (`&mut vec[..]`) or a matrix (`&mut *matrix`) until the scope ends.
    #[track_caller]
    pub fn data<D: Datum + ?Sized>(&self, datum: &'s mut D) -> Handle<'s, D> {
        self.add(NewDatum::borrowed(datum, Location::caller()))
    }

    /// Borrows a datum that tasks will only read. Other flows and threads may read it meanwhile.
    #[track_caller]
    pub fn data_ref<D: Datum + ?Sized>(&self, datum: &'s D) -> Handle<'s, D, ReadOnly> {
        self.add(NewDatum::shared(datum, Location::caller()))
    }

    /// Takes a value, and drops it when it is [released](Self::release) or the flow ends.
    #[track_caller]
    pub fn own<T: Send + Sync + 's>(&self, value: T) -> Handle<'s, T> {
        self.add(NewDatum::owned(MatrixBuf::one_column(vec![value]), Location::caller()))
    }

    /// [`own`](Self::own) for a slice, which can be split.
    #[track_caller]
    pub fn own_slice<T: Send + Sync + 's>(&self, elements: Vec<T>) -> Handle<'s, [T]> {
        self.add(NewDatum::owned(MatrixBuf::one_column(elements), Location::caller()))
    }

    /// [`own`](Self::own) for a matrix, which can be split.
    #[track_caller]
    pub fn own_matrix<T: Send + Sync + 's>(&self, matrix: MatrixBuf<T>) -> Handle<'s, Matrix<T>> {
        self.add(NewDatum::owned(matrix, Location::caller()))
    }

    /// Declares a value that is made only when the first task to use it starts. With [`release`](Self::release), memory
    /// then follows the tasks that are running, not those that are submitted.
    ///
    /// If the initialiser panics, or there is no memory, every task that needs the datum fails.
    #[track_caller]
    pub fn declare<T: Send + Sync + 's>(&self, value: impl FnOnce() -> T + Send + 's) -> Handle<'s, T> {
        self.declare_sized(0, value)
    }

    /// [`declare`](Self::declare) for a value that owns memory on the heap, or will once tasks have filled it. A
    /// [budget](Self::set_budget) counts `heap_bytes` for it, besides the size of a `T`.
    #[track_caller]
    pub fn declare_sized<T: Send + Sync + 's>(
        &self,
        heap_bytes: usize,
        value: impl FnOnce() -> T + Send + 's,
    ) -> Handle<'s, T> {
        let datum = NewDatum::declared((1, 1), Location::caller(), || Ok(MatrixBuf::one_column(vec![value()])));
        self.add_declared(datum, heap_bytes)
    }

    /// [`declare`](Self::declare) for a slice, with each element made from its index.
    #[track_caller]
    pub fn declare_slice<T: Send + Sync + 's>(
        &self,
        len: usize,
        mut element: impl FnMut(usize) -> T + Send + 's,
    ) -> Handle<'s, [T]> {
        let make = move || MatrixBuf::from_fn(len, 1, |index, _| element(index));
        self.add_declared(NewDatum::declared((len, 1), Location::caller(), make), 0)
    }

    /// [`declare`](Self::declare) for a matrix, with each element made from its row and its column.
    #[track_caller]
    pub fn declare_matrix<T: Send + Sync + 's>(
        &self,
        rows: usize,
        columns: usize,
        element: impl FnMut(usize, usize) -> T + Send + 's,
    ) -> Handle<'s, Matrix<T>> {
        let make = move || MatrixBuf::from_fn(rows, columns, element);
        self.add_declared(NewDatum::declared((rows, columns), Location::caller(), make), 0)
    }

    /// Gives the flow a datum whose bytes it counts.
    pub(crate) fn add_declared<D: Datum + ?Sized>(&self, datum: NewDatum<'s, D>, heap_bytes: usize) -> Handle<'s, D> {
        datum.enter_in(FlowSupervisor::ledger_of(&self.submitter.group), heap_bytes);
        self.add(datum)
    }

    /// Borrows a kept datum until it is [released](Self::release) or the flow ends. Nothing else may be using it.
    #[track_caller]
    pub fn borrow<D: Datum + ?Sized + 'static>(&self, kept: &Kept<D>) -> Result<Handle<'s, D>, Error> {
        Ok(self.add(kept.lend(Location::caller())?))
    }

    /// Borrows a kept datum that tasks will only read. Others may read it too, but nothing may be changing it.
    #[track_caller]
    pub fn borrow_ref<D: Datum + ?Sized + 'static>(&self, kept: &Kept<D>) -> Result<Handle<'s, D, ReadOnly>, Error> {
        Ok(self.add(kept.lend_ref(Location::caller())?))
    }

    /// Gives a datum a name for errors to use. Its parts are called `name[2]` or `name[2,3]`.
    pub fn name<D: ?Sized, P>(&self, datum: Handle<'s, D, P>, name: impl Into<Cow<'static, str>>) -> Result<(), Error> {
        let (name, mut graph) = (name.into(), self.submitter.graph.borrow_mut());
        let id = graph.find(datum.key())?;
        graph.data_mut().set_name(id, name);
        Ok(())
    }

    /// A datum's rows and columns. A slice is one column, and a value is 1 × 1.
    pub fn shape<D: ?Sized, P>(&self, datum: Handle<'s, D, P>) -> Result<(usize, usize), Error> {
        let graph = self.submitter.graph.borrow();
        Ok(graph.data().record(graph.find(datum.key())?).shape())
    }

    /// Says that no later task needs a datum, without waiting. Its handles and its parts' are stale from now on. After
    /// its last task, an owned or declared datum is dropped, a borrowed one leaves the devices, and a kept one is free
    /// for other flows.
    #[track_caller]
    pub fn release<D: ?Sized, P>(&self, datum: Handle<'s, D, P>) -> Result<(), Error> {
        let id = self.submitter.graph.borrow().check_release(datum.key(), "release")?;
        self.submitter.tell_router(DataStep::Release(datum.key()))?;
        let mut graph = self.submitter.graph.borrow_mut();
        graph.release_datum(id, Location::caller());
        self.submitter.dispatch(graph);
        Ok(())
    }
}

impl Graph {
    /// Finds a datum that is about to leave the flow, unless it can't. The `verb` is what the user has asked for.
    pub(super) fn check_release(&self, key: Key, verb: &str) -> Result<NodeId, Error> {
        let (data, id) = (self.data(), self.find(key)?);
        if data.root(id) != id {
            let message = format!("can't {verb} {}, which is a part; {verb} the whole datum", data.describe(id));
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        } else if self.is_claimed(id) {
            return Err(self.refuse_to_release_held(id));
        }
        let parts = data.all_parts(id).len();
        allocation::check_available(parts * RELEASE_BYTES_PER_PART)
            .map_err(|refusal| refusal.needed_to(format_args!("{verb} the {parts} parts of {}", data.describe(id))))?;
        Ok(id)
    }

    /// Takes out a root that no guard holds. Returns the task that drops it.
    pub(crate) fn release_datum(&mut self, root: NodeId, location: &'static Location<'static>) -> Ticket {
        self.release(root, Label::named("release", location), |group, datum| {
            group.forget_poison(datum.record());
            datum.let_go().map_err(|error| error.prefixed("found that"))
        })
    }

    pub(crate) fn refuse_to_release_held(&self, root: NodeId) -> Error {
        let message =
            format!("can't release {}, which a guard is holding; drop the guard first", self.data().describe(root));
        Error::new(ErrorKind::InUse, message)
    }
}
