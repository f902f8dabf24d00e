//! Guards through which code outside any task reaches a datum.
//!
//! A guard's pointer is valid until its claim ends, and only dropping the guard ends that. A guard that is leaked keeps its
//! claim for ever.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

/// Keeps conflicting accesses away from a datum, and the datum alive, until a claim ends. If one never does, for ever.
pub(crate) trait Claimed {
    fn end_claim(&self, claim: u64);
}

/// A datum that is being read outside any task. Until it is dropped, nothing may write the datum.
pub struct Held<'a, D: ?Sized> {
    datum: *mut D,
    keeper: &'a dyn Claimed,
    claim: u64,
}

impl<'a, D: ?Sized> Held<'a, D> {
    /// # Safety
    ///
    /// The datum can be read until the claim ends.
    pub(crate) unsafe fn new(datum: *mut D, keeper: &'a dyn Claimed, claim: u64) -> Self {
        Self { datum, keeper, claim }
    }

    /// # Safety
    ///
    /// The claim is an exclusive one.
    pub(crate) unsafe fn exclusive(self) -> HeldMut<'a, D> {
        HeldMut(self, PhantomData)
    }
}

impl<D: ?Sized> Deref for Held<'_, D> {
    type Target = D;

    fn deref(&self) -> &D {
        // SAFETY: the claim lasts as long as the guard.
        unsafe { &*self.datum }
    }
}

impl<D: ?Sized> Drop for Held<'_, D> {
    fn drop(&mut self) {
        self.keeper.end_claim(self.claim);
    }
}

impl<D: ?Sized + fmt::Debug> fmt::Debug for Held<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// A datum that is being changed outside any task. Until it is dropped, nothing else may touch the datum.
pub struct HeldMut<'a, D: ?Sized>(Held<'a, D>, PhantomData<&'a mut D>);

impl<D: ?Sized> Deref for HeldMut<'_, D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.0
    }
}

impl<D: ?Sized> DerefMut for HeldMut<'_, D> {
    fn deref_mut(&mut self) -> &mut D {
        // SAFETY: the claim is exclusive, and lasts as long as the guard.
        unsafe { &mut *self.0.datum }
    }
}

impl<D: ?Sized + fmt::Debug> fmt::Debug for HeldMut<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
