//! The life of an access: bound at submission, and then prepared, viewed and concluded by the task.

use tasklane_core::{AccessMode, WorkerId};

use super::{View, reducer::Reducer};
use crate::{
    base::Error,
    data::{Key, Record},
    graph::binder::Binder,
};

pub trait Visit: FnMut(&mut Key, AccessMode, Option<&dyn Reducer>) {}

impl<F: FnMut(&mut Key, AccessMode, Option<&dyn Reducer>)> Visit for F {}

/// Users can call a hidden method through the `Access` bound, but can't make one of these, and so can't swap keys.
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Visitor<F>(pub(crate) F);

impl<F: FnMut(&mut Key, AccessMode, Option<&dyn Reducer>)> Visitor<F> {
    #[inline(always)]
    pub(crate) fn new(visit: F) -> Self {
        Self(visit)
    }
}

pub trait Bind<'s>: for<'a> View<'a> + Sized {
    /// What the task carries.
    #[doc(hidden)]
    type Grant: Grant + 's;

    /// Declares every access to the binder, even after one has failed. It runs none of the user's code.
    #[doc(hidden)]
    fn bind(&self, binder: &mut Binder<'_>) -> Option<Self::Grant>;

    /// Visits the handles whose data it reads or writes. A key may be replaced by that of a datum of the same type.
    #[doc(hidden)]
    fn visit(&mut self, visitor: &mut Visitor<impl Visit>);

    /// # Safety
    ///
    /// The grant is prepared, and no conflicting access is under way while the view lives.
    #[doc(hidden)]
    unsafe fn view<'a>(grant: &'a mut Self::Grant) -> <Self as View<'a>>::Out
    where
        Self: 'a;
}

pub trait Grant: Send {
    /// Visits the data that it reads or writes.
    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode));

    /// Gets memory ready for the body.
    fn prepare(&mut self, worker: WorkerId) -> Result<(), Error>;

    /// Hands back what `prepare` took, after a body that succeeded.
    ///
    /// # Safety
    ///
    /// It is still the task's turn.
    #[inline]
    unsafe fn conclude(&mut self, _worker: WorkerId) {}
}
