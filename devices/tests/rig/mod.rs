//! The devices that tests run on, and their kernels. The runtime's tests use this too.
#![allow(dead_code, reason = "no test program uses all of it")]

pub mod mock;

use std::sync::LazyLock;

use mock::Mock;
use tasklane_devices::{Argument, Device, Driver, Error, Grid, Program, Queue};

pub trait Rig: Driver {
    /// A program that doesn't build, and words from its log.
    const FAULTY: (&'static str, &'static str);

    /// Two devices. It panics if the machine lacks them.
    fn pair() -> [Device<Self>; 2];

    fn kernels() -> &'static Program {
        static KERNELS: LazyLock<Program> = LazyLock::new(|| Program::new(include_str!("kernels.c")));
        &KERNELS
    }
}

/// Launches a kernel of `kernels.c`, with the arguments that it declares.
pub fn launch<D: Rig>(
    queue: &Queue<D>,
    kernel: &str,
    grid: impl Into<Grid>,
    arguments: &[&dyn Argument],
) -> Result<(), Error> {
    // SAFETY: the tests give each kernel its views' true lengths, and wait before they drop a buffer.
    unsafe { queue.launch(D::kernels(), kernel, grid, arguments) }
}

impl Rig for Mock {
    const FAULTY: (&'static str, &'static str) = ("#error no_such_thing", "no_such_thing");

    fn pair() -> [Device<Self>; 2] {
        [0, 1].map(|seed| Device::new(Mock::new(seed)))
    }
}

#[cfg(feature = "opencl")]
impl Rig for tasklane_devices::opencl::OpenCl {
    const FAULTY: (&'static str, &'static str) =
        ("kernel void k(global int *x) { *x = no_such_thing; }", "no_such_thing");

    fn pair() -> [Device<Self>; 2] {
        let found = Device::discover();
        let cure = "the tests need two OpenCL devices: install PoCL, and set POCL_DEVICES='pthread pthread'";
        found.devices.first_chunk().unwrap_or_else(|| panic!("{cure}; found {found:?}")).clone()
    }
}

#[cfg(feature = "cuda")]
impl Rig for tasklane_devices::cuda::Cuda {
    const FAULTY: (&'static str, &'static str) = (
        ".version 6.0\n.target sm_70\n.address_size 64\n.visible .entry k() {\n mov.u32 no_such_thing, 1;\n ret;\n}\n",
        "no_such_thing",
    );

    /// With one card, these are two handles to it.
    fn pair() -> [Device<Self>; 2] {
        [0, 1].map(|index| {
            let found = Device::discover();
            let device = found.devices.get(index).or(found.devices.first());
            device.unwrap_or_else(|| panic!("the tests need a CUDA device; found {found:?}")).clone()
        })
    }

    fn kernels() -> &'static Program {
        static KERNELS: LazyLock<Program> = LazyLock::new(|| Program::new(include_str!("kernels.ptx")));
        &KERNELS
    }
}

/// Makes each of these generic functions a test on every driver that has been compiled in.
macro_rules! on_every_driver {
    ($($test:ident),* $(,)?) => {
        mod mock {
            $(#[test] fn $test() { super::$test::<crate::rig::mock::Mock>() })*
        }
        #[cfg(feature = "opencl")]
        mod opencl {
            $(#[test] fn $test() { super::$test::<tasklane_devices::opencl::OpenCl>() })*
        }
        #[cfg(feature = "cuda")]
        mod cuda {
            $(#[test] fn $test() { super::$test::<tasklane_devices::cuda::Cuda>() })*
        }
    };
}

pub(crate) use on_every_driver;
