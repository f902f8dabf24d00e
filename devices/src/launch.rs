//! Programs, and launching their kernels.

use alloc::{borrow::Cow, sync::Arc};
use core::{
    any::Any,
    fmt,
    hash::{Hash, Hasher},
};

use crate::{DeviceMut, DeviceRef, Driver, Error, Pod, Queue, driver::Value};

/// The source of some kernels: OpenCL C or PTX. A device builds it at its first use, and keeps the result for as long as
/// the device lives. Equal programs share that, and so do clones, which are quicker to compare.
#[derive(Clone, PartialEq, Eq)]
pub struct Program(Arc<Text>);

#[derive(PartialEq, Eq)]
struct Text {
    /// Stands for the source in a hash, so that a launch needn't read it all.
    digest: u64,
    options: Cow<'static, str>,
    source: Cow<'static, str>,
}

impl Program {
    /// A program with no options.
    pub fn new(source: impl Into<Cow<'static, str>>) -> Self {
        Self::with_options(source, "")
    }

    /// A program with options for the OpenCL compiler, such as `-D WIDTH=16`. PTX takes none.
    pub fn with_options(source: impl Into<Cow<'static, str>>, options: impl Into<Cow<'static, str>>) -> Self {
        let (source, options) = (source.into(), options.into());
        let digest =
            source.bytes().chain(options.bytes()).fold(0, |sum: u64, byte| sum.wrapping_mul(31) ^ u64::from(byte));
        Self(Arc::new(Text { digest, options, source }))
    }

    /// Its text.
    pub fn source(&self) -> &str {
        &self.0.source
    }

    /// Its options.
    pub fn options(&self) -> &str {
        &self.0.options
    }
}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.digest);
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("bytes", &self.source().len()).field("options", &self.options()).finish()
    }
}

/// How many work-items, or threads, a kernel runs on. They are rounded up to whole groups, so it must check its bounds.
///
/// A number is a grid of one dimension, and an array one of up to three.
///
/// ```
/// let grid = tasklane_devices::Grid::from([100, 30]).in_groups([16, 16]);
/// assert_eq!((grid.items, grid.group), ([100, 30, 1], Some([16, 16, 1])));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// The items in each dimension, in all. This is not CUDA's count of blocks.
    pub items: [usize; 3],
    /// The items in a work-group, or block. With none, OpenCL chooses, and CUDA has 256 in the first dimension.
    pub group: Option<[usize; 3]>,
    /// Bytes of fast memory for each group: CUDA's `extern __shared__`, or a last `__local` parameter in OpenCL.
    pub shared_bytes: usize,
}

impl Grid {
    /// Sets the [`group`](Self::group).
    pub fn in_groups<const N: usize>(self, group: [usize; N]) -> Self {
        Self { group: Some(Self::from(group).items), ..self }
    }

    /// Sets the [`shared_bytes`](Self::shared_bytes).
    pub fn sharing(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

impl From<usize> for Grid {
    fn from(items: usize) -> Self {
        [items].into()
    }
}

impl<const N: usize> From<[usize; N]> for Grid {
    fn from(items: [usize; N]) -> Self {
        const { assert!(N >= 1 && N <= 3, "a grid has one, two or three dimensions") };
        Self { items: [0, 1, 2].map(|axis| items.get(axis).copied().unwrap_or(1)), group: None, shared_bytes: 0 }
    }
}

/// What a kernel can be given: a view, for a pointer to global memory, or any plain value.
pub trait Argument: sealed::Argument {}

impl<A: sealed::Argument> Argument for A {}

mod sealed {
    use super::*;

    pub trait Argument {
        fn value(&self) -> Value<'_>;

        /// Whether a kernel of this driver's device can use it.
        fn is_for(&self, _driver: &dyn Any) -> bool {
            true
        }
    }

    impl<T: Pod> Argument for T {
        fn value(&self) -> Value<'_> {
            Value::Bytes(bytemuck::bytes_of(self))
        }
    }

    macro_rules! view {
        ($($view:ident),*) => {$(
            impl<T: Pod> Argument for $view<'_, T> {
                fn value(&self) -> Value<'_> {
                    Value::Block(self.address())
                }

                fn is_for(&self, driver: &dyn Any) -> bool {
                    self.is_on(driver)
                }
            }
        )*};
    }
    view!(DeviceRef, DeviceMut);
}

impl<D: Driver> Queue<D> {
    /// Enqueues a kernel, and builds its program first if this device has yet to. On an empty grid it does nothing.
    ///
    /// # Safety
    ///
    /// The arguments are those that the kernel declares, in number, order and size. The kernel stays within its views,
    /// writes none that is a [`DeviceRef`], and has no data race. The buffers live until it is over, as those that a task's
    /// body is given do.
    pub unsafe fn launch(
        &self,
        program: &Program,
        kernel: &str,
        grid: impl Into<Grid>,
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        let (driver, grid) = (self.device.driver(), grid.into());
        let group = grid.group.unwrap_or([1; 3]);
        let outcome = if let Some(index) = arguments.iter().position(|argument| !argument.is_for(driver)) {
            Err(Error::invalid(alloc::format!("argument {index} is on another device; copy it to this one")))
        } else if grid.items.iter().zip(group).any(|(items, group)| items.checked_next_multiple_of(group).is_none()) {
            Err(Error::invalid(alloc::format!("{:?} items can't be in groups of {group:?}", grid.items)))
        } else if grid.items.contains(&0) {
            Ok(())
        } else {
            // SAFETY: the caller's promise, and the views are this device's.
            unsafe {
                driver.launch(&self.raw, program, kernel, grid, arguments.iter().map(|argument| argument.value()))
            }
        };
        outcome.map_err(|error| error.during(format_args!("launching kernel {kernel:?}")))
    }
}
