//! Names for elements in a device's memory. The host can't look through them.

use core::{any::Any, fmt, marker::PhantomData, ops::Deref, ptr};

use crate::{Driver, Pod, buffer::Owner, driver::Address};

/// Elements on a device that kernels and copies may read: a column-major matrix with no gaps, which starts its block. A
/// slice is one column, and a value is 1 × 1.
#[derive(Clone, Copy)]
pub struct DeviceRef<'a, T> {
    owner: &'a dyn Owner,
    block: Address,
    rows: usize,
    columns: usize,
    elements: PhantomData<fn() -> T>,
}

/// A [`DeviceRef`] whose elements may be written too.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMut<'a, T>(DeviceRef<'a, T>);

impl<'a, T: Pod> DeviceRef<'a, T> {
    /// Its height, which is also its leading dimension.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Its width.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.rows * self.columns
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The driver's name for its memory.
    pub fn address(&self) -> Address {
        self.block
    }

    /// The driver of its device, if that is a `D`.
    pub fn driver<D: Driver>(&self) -> Option<&'a D> {
        (self.owner as &dyn Any).downcast_ref()
    }

    /// Its first bytes as a matrix of `U`s, if there are enough.
    pub fn reshape<U: Pod>(self, rows: usize, columns: usize) -> Option<DeviceRef<'a, U>> {
        let fits = rows.checked_mul(columns)?.checked_mul(size_of::<U>())? <= self.len() * size_of::<T>();
        fits.then_some(DeviceRef { owner: self.owner, block: self.block, rows, columns, elements: PhantomData })
    }

    pub(crate) fn is_on(&self, driver: &dyn Any) -> bool {
        ptr::addr_eq(self.owner, driver)
    }
}

impl<'a, T: Pod> DeviceMut<'a, T> {
    pub(crate) fn new(owner: &'a dyn Owner, block: Address, len: usize) -> Self {
        Self(DeviceRef { owner, block, rows: len, columns: 1, elements: PhantomData })
    }

    /// Its first bytes as a matrix of `U`s, if there are enough.
    pub fn reshape<U: Pod>(self, rows: usize, columns: usize) -> Option<DeviceMut<'a, U>> {
        self.0.reshape(rows, columns).map(DeviceMut)
    }
}

impl<'a, T> Deref for DeviceMut<'a, T> {
    type Target = DeviceRef<'a, T>;

    fn deref(&self) -> &DeviceRef<'a, T> {
        &self.0
    }
}

impl<T> fmt::Debug for DeviceRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRef").field("rows", &self.rows).field("columns", &self.columns).finish_non_exhaustive()
    }
}
