//! Accesses whose view is the datum itself.

use std::fmt;

use tasklane_core::AccessMode;

use super::{
    View,
    bind::{Bind, Prepared, Visit, Visitor},
    grant::{ReadGrant, WriteGrant},
};
use crate::{
    data::{Datum, Handle, ReadOnly},
    graph::binder::Binder,
};

/// The access that [`Handle::read`] makes.
#[must_use = "an access does nothing until it is given to a task"]
pub struct Read<'s, D: ?Sized>(Handle<'s, D, ReadOnly>);

/// The access that [`Handle::write`], [`Handle::update`] and [`Handle::commute`] make, so one list can mix them.
#[must_use = "an access does nothing until it is given to a task"]
pub struct Exclusive<'s, D: ?Sized>(Handle<'s, D>, AccessMode);

impl<'s, D: Datum + ?Sized, P> Handle<'s, D, P> {
    /// The task reads the datum.
    #[inline]
    pub fn read(self) -> Read<'s, D> {
        Read(self.read_only())
    }
}

impl<'s, D: Datum + ?Sized> Handle<'s, D> {
    /// The task replaces the datum. It finds it initialised, but must not rely on what it holds.
    #[inline]
    pub fn write(self) -> Exclusive<'s, D> {
        Exclusive(self, AccessMode::Write)
    }

    /// The task reads and changes the datum.
    #[inline]
    pub fn update(self) -> Exclusive<'s, D> {
        Exclusive(self, AccessMode::Update)
    }

    /// The task reads and changes the datum, and may do so before or after the tasks next to it that also commute on
    /// this handle. They run one at a time, and a failure of one doesn't skip the others.
    #[inline]
    pub fn commute(self) -> Exclusive<'s, D> {
        Exclusive(self, AccessMode::Commute)
    }
}

impl<'a, D: ?Sized> View<'a> for Read<'_, D> {
    type Out = &'a D;
}

impl<'s, D: Datum + ?Sized> Bind<'s> for Read<'s, D> {
    type Grant = ReadGrant<D>;

    #[inline(always)]
    fn bind(&self, binder: &mut Binder<'_>) -> Option<Self::Grant> {
        ReadGrant::bind(self.0, binder)
    }

    #[inline(always)]
    fn visit(&mut self, visitor: &mut Visitor<impl Visit>) {
        (visitor.0)(self.0.key_mut(), AccessMode::Read, None);
    }

    #[inline]
    fn view<'a>(grant: &'a mut Self::Grant, prepared: Prepared<'a>) -> &'a D
    where
        Self: 'a,
    {
        grant.view(prepared)
    }
}

impl<'a, D: ?Sized> View<'a> for Exclusive<'_, D> {
    type Out = &'a mut D;
}

impl<'s, D: Datum + ?Sized> Bind<'s> for Exclusive<'s, D> {
    type Grant = WriteGrant<D>;

    #[inline(always)]
    fn bind(&self, binder: &mut Binder<'_>) -> Option<Self::Grant> {
        WriteGrant::bind(self.0, self.1, binder)
    }

    #[inline(always)]
    fn visit(&mut self, visitor: &mut Visitor<impl Visit>) {
        (visitor.0)(self.0.key_mut(), self.1, None);
    }

    #[inline]
    fn view<'a>(grant: &'a mut Self::Grant, prepared: Prepared<'a>) -> &'a mut D
    where
        Self: 'a,
    {
        grant.view(prepared)
    }
}

impl<D: ?Sized> Clone for Read<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: ?Sized> Copy for Read<'_, D> {}

impl<D: ?Sized> fmt::Debug for Read<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}.read()", self.0)
    }
}

impl<D: ?Sized> fmt::Debug for Exclusive<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}.{}()", self.0, self.1)
    }
}
