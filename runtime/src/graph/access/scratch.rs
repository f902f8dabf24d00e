//! Private buffers that tasks on one worker reuse.

use std::{fmt, sync::Arc};

use tasklane_core::{AccessMode, WorkerId};

use super::{
    View,
    bind::{Bind, Grant, Visit, Visitor},
};
use crate::{
    base::{Error, Stash},
    data::{Datum, Handle, MatrixBuf, ReadOnly, Record},
    graph::binder::Binder,
    offload::{Need, Operand},
};

/// The access that [`Handle::scratch`] makes.
#[must_use = "an access does nothing until it is given to a task"]
pub struct Scratch<'s, D: ?Sized>(Handle<'s, D, ReadOnly>);

impl<'s, D: Datum<Element: Default> + ?Sized, P> Handle<'s, D, P> {
    /// The task gets a private buffer of the datum's shape, holding defaults or whatever an earlier task left there.
    ///
    /// The datum itself is not touched, so this orders nothing, and one that was only declared is never made.
    ///
    /// ```
    /// # let flow = tasklane::Runtime::new()?.flow();
    /// let (line, workspace) = (flow.own_slice(vec![1, 2, 3]), flow.declare_slice(3, |_| 0));
    /// flow.task((line.update(), workspace.scratch())).run(|(line, copy)| {
    ///     copy.copy_from_slice(line);
    ///     line.iter_mut().zip(copy.iter().rev()).for_each(|(x, mirrored)| *x += mirrored);
    /// });
    /// assert_eq!(*flow.read(line)?, [4, 4, 4]);
    /// # Ok::<(), tasklane::Error>(())
    /// ```
    pub fn scratch(self) -> Scratch<'s, D> {
        Scratch(self.read_only())
    }
}

#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct ScratchGrant<T> {
    shape: (usize, usize),
    spares: Arc<Stash<MatrixBuf<T>>>,
    buffer: Option<MatrixBuf<T>>,
}

impl<'a, D: ?Sized> View<'a> for Scratch<'_, D> {
    type Out = &'a mut D;
}

impl<'s, D: Datum<Element: Default> + ?Sized> Bind<'s> for Scratch<'s, D> {
    type Grant = ScratchGrant<D::Element>;

    fn bind(&self, binder: &mut Binder<'_>) -> Option<Self::Grant> {
        // SAFETY: a key has one `D`, which lives for `'s`.
        let (record, spares) = unsafe { binder.scratch(self.0.key) }?;
        Some(ScratchGrant { shape: record.shape(), spares, buffer: None })
    }

    #[inline(always)]
    fn visit(&mut self, _visitor: &mut Visitor<impl Visit>) {}

    unsafe fn view<'a>(grant: &'a mut Self::Grant) -> &'a mut D
    where
        Self: 'a,
    {
        let buffer = grant.buffer.as_mut().expect("the grant is prepared");
        // SAFETY: the buffer is the grant's own, and has the shape of a `D`.
        unsafe { &mut *D::__at(buffer.region_ptr()) }
    }
}

impl<T: Default + Send> Grant for ScratchGrant<T> {
    fn touches(&self, _visit: &mut dyn FnMut(&Record, AccessMode)) {}

    fn prepare(&mut self, worker: WorkerId) -> Result<(), Error> {
        let fresh = || MatrixBuf::from_fn(self.shape.0, self.shape.1, |_, _| T::default());
        self.buffer = Some(self.spares.take(worker).map_or_else(fresh, Ok)?);
        Ok(())
    }

    unsafe fn conclude(&mut self, worker: WorkerId) {
        self.buffer.take().into_iter().for_each(|buffer| self.spares.put(worker, buffer));
    }
}

impl<T> Operand for ScratchGrant<T> {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn buffer(&self) -> (usize, Option<usize>) {
        (self.shape.0.saturating_mul(self.shape.1).saturating_mul(size_of::<T>()), None)
    }

    fn need(&mut self, _worker: WorkerId) -> Result<Need, Error> {
        Ok(Need { site: None, mode: AccessMode::Scratch, bytes: self.buffer().0 })
    }
}

impl<D: ?Sized> fmt::Debug for Scratch<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}.scratch()", self.0)
    }
}
