//! A reduction without its type, for the partial results of a distributed flow.

use std::{mem, panic::Location, sync::Arc};

use super::reduction::Reduction;
use crate::{
    base::Error,
    data::{Matrix, NewDatum, Permit, RecordBox},
};

/// What it makes must be dropped before anything that the reduction borrows, and the records hold its type of element.
pub trait Reducer: Send + Sync {
    /// The same for a reduction and its clones, while one of them lives.
    fn kind(&self) -> usize;

    fn is_ordered(&self) -> bool;

    /// # Safety
    ///
    /// As the trait says.
    unsafe fn share(&self) -> Arc<dyn Reducer>;

    /// A declared datum of identities.
    ///
    /// # Safety
    ///
    /// As the trait says.
    unsafe fn blank(&self, shape: (usize, usize), location: &'static Location<'static>) -> RecordBox;

    /// Merges `part` into `total`, and leaves identities in it.
    ///
    /// # Safety
    ///
    /// As the trait says, and both are open and the caller's to change.
    unsafe fn absorb(&self, total: Permit<'_>, part: Permit<'_>) -> Result<(), Error>;
}

impl<T: Send + Sync> Reducer for Reduction<'_, T> {
    fn kind(&self) -> usize {
        Arc::as_ptr(&self.operator).addr()
    }

    fn is_ordered(&self) -> bool {
        self.ordered
    }

    unsafe fn share(&self) -> Arc<dyn Reducer> {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        unsafe { mem::transmute::<Arc<dyn Reducer + '_>, Arc<dyn Reducer>>(Arc::new(self.clone())) }
    }

    unsafe fn blank(&self, shape: (usize, usize), location: &'static Location<'static>) -> RecordBox {
        let operator = self.operator.clone();
        // SAFETY: the caller's promise.
        unsafe { NewDatum::<Matrix<T>>::declared(shape, location, move || operator.identity(shape)).into_record() }
    }

    unsafe fn absorb(&self, total: Permit<'_>, part: Permit<'_>) -> Result<(), Error> {
        let mut taken = self.operator.identity(part.record().shape())?;
        // SAFETY: the caller's promise. Every datum is also a matrix of its elements.
        let (total, part) = unsafe { (&mut *total.view::<Matrix<T>>(), &mut *part.view::<Matrix<T>>()) };
        let len = part.rows() * part.columns();
        taken
            .iter_columns_mut()
            .zip(part.iter_columns_mut())
            .take(len)
            .for_each(|(taken, part)| taken.swap_with_slice(part));
        self.operator.merge(total, taken);
        Ok(())
    }
}
