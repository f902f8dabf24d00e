//! Accesses as a device's body gets them. Only plain data can have one.

use std::slice;

use tasklane_core::{AccessMode, WorkerId};
use tasklane_devices::{DeviceMut, DeviceRef, Pod};

use crate::{
    base::Error,
    data::{Datum, RecordRef, Site},
    graph::{Access, Bind, Exclusive, List, Read, Reduce, Scratch, Views},
};

/// The buffers of a task's operands, in order.
pub type Buffers<'a, 'b> = slice::Iter<'b, DeviceMut<'a, u8>>;

pub trait BindDevice<'s>: Bind<'s> + for<'a> DeviceView<'a> {
    /// Visits the single accesses, in the order of their views.
    #[doc(hidden)]
    fn operands(grant: &mut Self::Grant, visit: &mut dyn FnMut(&mut dyn Operand));

    /// Takes a buffer for each of them.
    #[doc(hidden)]
    fn device_view<'a>(grant: &Self::Grant, buffers: &mut Buffers<'a, '_>) -> <Self as DeviceView<'a>>::Out
    where
        Self: 'a;
}

/// What one access needs on a device.
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Need {
    /// None for scratch, and for what is empty.
    pub(crate) site: Option<Site>,
    pub(crate) mode: AccessMode,
    pub(crate) bytes: usize,
}

/// The grant of one access to plain data.
pub trait Operand {
    fn shape(&self) -> (usize, usize);

    /// The bytes of its buffer, and a key that is the same for all who would share that.
    fn buffer(&self) -> (usize, Option<usize>);

    /// Gets the host's side ready, when it is the task's turn or the task has been adopted.
    fn need(&mut self, worker: WorkerId) -> Result<Need, Error>;

    /// The task has been launched, or won't be launched here.
    fn set_down(&mut self, _worker: WorkerId) {}
}

impl Operand for (RecordRef, AccessMode) {
    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    fn buffer(&self) -> (usize, Option<usize>) {
        (self.0.bytes(), Some(self.0.key()))
    }

    fn need(&mut self, _worker: WorkerId) -> Result<Need, Error> {
        self.0.materialise()?;
        // SAFETY: it is the task's turn, and it has a device's body only if its data are plain.
        Ok(Need { site: unsafe { self.0.site() }, mode: self.1, bytes: self.0.bytes() })
    }
}

/// Makes one kind of access a single operand.
macro_rules! single {
    ($access:ty, [$($bound:tt)*], $view:ident, $grant:ident => $operand:expr, $shape:expr, $convert:expr) => {
        impl<'a, 's, D: Datum<Element: Pod $($bound)*> + ?Sized> DeviceView<'a> for $access {
            type Out = $view<'a, D::Element>;
        }

        impl<'s, D: Datum<Element: Pod $($bound)*> + ?Sized> BindDevice<'s> for $access {
            fn operands($grant: &mut Self::Grant, visit: &mut dyn FnMut(&mut dyn Operand)) {
                visit($operand);
            }

            fn device_view<'a>($grant: &Self::Grant, buffers: &mut Buffers<'a, '_>) -> $view<'a, D::Element>
            where
                Self: 'a,
            {
                let (rows, columns) = $shape;
                $convert(buffers.next().and_then(|buffer| buffer.reshape(rows, columns)).expect("it was made to fit"))
            }
        }
    };
}

fn read_only<T: Pod>(view: DeviceMut<'_, T>) -> DeviceRef<'_, T> {
    *view
}

single!(Read<'s, D>, [], DeviceRef, grant => &mut (*grant, AccessMode::Read), grant.shape(), read_only);
single!(Exclusive<'s, D>, [], DeviceMut, grant => grant, grant.shape(), std::convert::identity);
single!(Reduce<'_, 's, D>, [], DeviceMut, grant => grant, grant.shape(), std::convert::identity);
single!(Scratch<'s, D>, [+ Default], DeviceMut, grant => grant, grant.shape(), std::convert::identity);

macro_rules! tuple {
    ($($A:ident $index:tt),*) => {
        impl<'a, $($A: DeviceView<'a>),*> DeviceView<'a> for ($($A,)*) {
            type Out = ($($A::Out,)*);
        }

        #[allow(unused_variables, clippy::unused_unit, reason = "for the empty tuple")]
        impl<'s, $($A: BindDevice<'s>),*> BindDevice<'s> for ($($A,)*) {
            fn operands(grant: &mut Self::Grant, visit: &mut dyn FnMut(&mut dyn Operand)) {
                $($A::operands(&mut grant.$index, visit);)*
            }

            fn device_view<'a>(grant: &Self::Grant, buffers: &mut Buffers<'a, '_>) -> <Self as DeviceView<'a>>::Out
            where
                Self: 'a,
            {
                ($($A::device_view(&grant.$index, buffers),)*)
            }
        }
    };
}

crate::graph::for_each_tuple!(tuple);

macro_rules! collection {
    ([$($generics:tt)*] $collection:ty => $out:ty, $grants:ident, $each:ident => $views:expr) => {
        impl<'a, A: DeviceView<'a>, $($generics)*> DeviceView<'a> for $collection {
            type Out = $out;
        }

        impl<'s, A: BindDevice<'s>, $($generics)*> BindDevice<'s> for $collection {
            fn operands(grants: &mut Self::Grant, visit: &mut dyn FnMut(&mut dyn Operand)) {
                grants.iter_mut().for_each(|grant| A::operands(grant, visit));
            }

            fn device_view<'a>($grants: &Self::Grant, buffers: &mut Buffers<'a, '_>) -> <Self as DeviceView<'a>>::Out
            where
                Self: 'a,
            {
                let $each = |grant| A::device_view(grant, buffers);
                $views
            }
        }
    };
}

collection!([const N: usize] [A; N] => [A::Out; N], grants, each => grants.each_ref().map(each));
collection!([] Option<A> => Option<A::Out>, grant, each => grant.as_ref().map(each));
collection!([] List<A> => Views<A::Out>, grants, each => Views(grants.iter().map(each).collect()));
collection!([] Vec<A> => Views<A::Out>, grants, each => Views(grants.iter().map(each).collect()));

/// An [`Access`] to data whose elements are all [plain](crate::devices::Pod), and so can go to a device.
pub trait DeviceAccess<'s>: Access<'s> + BindDevice<'s> {}

impl<'s, A: BindDevice<'s>> DeviceAccess<'s> for A {}

/// What a device's body that runs for `'a` gets for a [`DeviceAccess`].
pub trait DeviceView<'a, Bound = &'a Self> {
    /// The view.
    type Out;
}
