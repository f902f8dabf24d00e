//! Counters and barriers for workers. Sets of workers live in `tasklane-collections`.
//!
//! Nothing here allocates, and every constructor is a `const fn`. How a thread waits is a type parameter, [`Wait`]:
//! by default it sleeps with the `std` feature and spins without.
//!
//! ```
//! use tasklane_core::BarrierCounter;
//!
//! static UNFINISHED: BarrierCounter = BarrierCounter::new(0);
//!
//! for _ in 0..4 {
//!     UNFINISHED.increment()?;
//!     std::thread::spawn(|| UNFINISHED.decrement());
//! }
//! UNFINISHED.wait_until_empty();
//! # Ok::<(), tasklane_core::CountError>(())
//! ```
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "std")]
extern crate std;

mod backoff;
mod barrier;
mod counter;
mod id;
mod mode;
#[cfg(feature = "std")]
mod sleep;
mod sync; // picks real or loom atomics, so that no other file has to
mod wait;

#[cfg(feature = "std")]
pub use sleep::Sleep;
pub use {
    backoff::Backoff,
    barrier::Barrier,
    counter::{BarrierCounter, CountError},
    id::WorkerId,
    mode::AccessMode,
    wait::{DefaultWait, Spin, Wait},
};
