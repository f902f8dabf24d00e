//! What a task declares, and what its body gets in return. Only generic code needs to name these types.
//!
//! | Declared | The body gets |
//! |---|---|
//! | `()` | `()` |
//! | [`read`](crate::Handle::read) | `&D` |
//! | [`access`](crate::Handle::access), with an [`AccessMode`] that is chosen at run time | a [`DynamicView`], which acts as `&D`, and gives `&mut D` if the mode allows |
//! | any other method of a [`Handle`](crate::Handle) | `&mut D` |
//! | a tuple of up to 12, or an array | a tuple or an array of views |
//! | an `Option` | an `Option` of a view |
//! | a `Vec`, or [`each`](crate::each) over an iterator | [`Views`], which acts as a slice of views |
//!
//! A device's body gets a [`DeviceRef`](crate::devices::DeviceRef) in place of `&D`, and a
//! [`DeviceMut`](crate::devices::DeviceMut) in place of `&mut D`. It can't take a mode that is chosen at run time.
//!
//! A body can narrow or split the view of a matrix, as with [`submatrix`](crate::Matrix::submatrix) and
//! [`split_at_row_mut`](crate::Matrix::split_at_row_mut). The value in an [`Unshared`](crate::Unshared) can be reached only
//! through `&mut D`.
//!
//! These nest. A task may read one datum several times, but what it writes must overlap none of its other accesses.

pub use tasklane_core::AccessMode;

pub use crate::{
    graph::{Access, Dynamic, DynamicView, Exclusive, IntoViews, List, Read, Reduce, Scratch, View, Views},
    offload::{DeviceAccess, DeviceView},
};
