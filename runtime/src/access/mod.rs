//! What a task declares, and what its body gets in return. Only generic code needs to name these types.
//!
//! | Declared | The body gets |
//! |---|---|
//! | `()` | `()` |
//! | [`read`](crate::Handle::read) | `&D` |
//! | any other method of a [`Handle`](crate::Handle) | `&mut D` |
//! | a tuple of up to 12, or an array | a tuple or an array of views |
//! | an `Option` | an `Option` of a view |
//! | a `Vec`, or [`each`](crate::each) over an iterator | [`Views`], which acts as a slice of views |
//!
//! A device's body gets a [`DeviceRef`](crate::devices::DeviceRef) in place of `&D`, and a
//! [`DeviceMut`](crate::devices::DeviceMut) in place of `&mut D`.
//!
//! These nest. A task may read one datum several times, but what it writes must overlap none of its other accesses.

pub(crate) mod bind;
pub(crate) mod device;
mod direct;
mod few;
pub(crate) mod list;
pub(crate) mod reduce;
pub(crate) mod reducer;
mod scratch;
mod tuple;

pub use {
    direct::{Exclusive, Read},
    list::{IntoViews, List, Views},
    reduce::Reduce,
    scratch::Scratch,
};

/// Accesses to the data of a flow whose scope is `'s`. It can't be implemented outside this crate.
#[diagnostic::on_unimplemented(
    message = "`{Self}` doesn't say how a task uses its data",
    label = "give each handle a mode, as in `x.read()` or `x.update()`",
    note = "a task takes one access, `()`, or a tuple, array, `Option` or `Vec` of accesses"
)]
pub trait Access<'s>: bind::Bind<'s> {}

#[diagnostic::do_not_recommend]
impl<'s, A: bind::Bind<'s>> Access<'s> for A {}

/// What a body that runs for `'a` gets for an [`Access`].
///
/// `Bound` only implies `Self: 'a`. Stating that as a `where` clause would force every datum to be `'static`.
pub trait View<'a, Bound = &'a Self> {
    /// The view.
    type Out;
}

/// An [`Access`] to data whose elements are all [plain](crate::devices::Pod), and so can go to a device.
pub trait DeviceAccess<'s>: Access<'s> + device::Stage<'s> {}

impl<'s, A: device::Stage<'s>> DeviceAccess<'s> for A {}

/// What a device's body that runs for `'a` gets for a [`DeviceAccess`].
pub trait DeviceView<'a, Bound = &'a Self> {
    /// The view.
    type Out;
}
