//! The real primitives, or loom's under `--cfg loom`.

#[cfg(not(loom))]
mod chosen {
    use spin::RelaxStrategy;

    pub(crate) use core::sync::atomic::AtomicUsize;
    #[cfg(feature = "std")]
    pub(crate) use std::sync::{Condvar, Mutex, atomic::fence};

    #[cfg(feature = "std")]
    type Patient = spin::relax::Yield;
    #[cfg(not(feature = "std"))]
    type Patient = spin::relax::Spin;

    #[inline]
    pub(crate) fn pause(times: u32) {
        (0..times).for_each(|_| spin::relax::Spin::relax());
    }

    #[inline]
    pub(crate) fn give_way() {
        Patient::relax();
    }

    macro_rules! constructor {
        ($(#[$doc:meta])* $vis:vis const fn $($rest:tt)*) => { $(#[$doc])* $vis const fn $($rest)* };
    }
    pub(crate) use constructor;
}

#[cfg(loom)]
mod chosen {
    pub(crate) use loom::{
        sync::{
            Condvar, Mutex,
            atomic::{AtomicUsize, fence},
        },
        thread::yield_now as give_way,
    };

    pub(crate) fn pause(_times: u32) {
        give_way();
    }

    /// Loom's primitives can't be built in a constant, so this drops the `const`.
    macro_rules! constructor {
        ($(#[$doc:meta])* $vis:vis const fn $($rest:tt)*) => { $(#[$doc])* $vis fn $($rest)* };
    }
    pub(crate) use constructor;
}

pub(crate) use chosen::*;

/// A [`Wait`](crate::Wait) in its first state.
macro_rules! unused {
    ($wait:ty) => {{
        #[cfg(not(loom))]
        let wait = <$wait>::UNUSED;
        #[cfg(loom)]
        let wait = <$wait>::default();
        wait
    }};
}
pub(crate) use unused;
