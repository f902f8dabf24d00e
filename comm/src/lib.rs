//! Messages, remote memory and a fair lock between ranks, which are MPI's processes, one process's threads,
//! or those of a simulated cluster.
//!
//! ```
//! use tasklane_comm::{Local, Rank};
//!
//! // `Mpi::new().run(…)` takes the same function.
//! let totals = Local::new(3).run(|comm| {
//!     let (me, ranks) = (comm.rank().0, comm.size());
//!     let mut from_left = [0];
//!     comm.send_receive(Rank((me + 1) % ranks), 0, &[me * 10], Rank((me + ranks - 1) % ranks), 0, &mut from_left)?;
//!     comm.all_reduce(&mut from_left, |a, b| a + b)?;
//!     Ok(from_left[0])
//! })?;
//! assert_eq!(totals, [30; 3]);
//! # Ok::<(), tasklane_comm::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | start ranks | [`run`], [`Local`], [`Comm::single`], and `Mpi` with the feature `mpi` |
//! | send, receive and combine | [`Comm`], [`Request`], [`Receive`] |
//! | reach another rank's memory | [`Window`] |
//! | take turns | [`TokenLock`] |
//! | answer while computing | [`Progress`] |
//! | use the machine's layout | [`Nodes`], [`NodeGroup`], [`Grid`] |
//! | keep a static for each rank | [`rank_local!`] |
//! | test on a virtual clock, and predict | `sim`, with the feature `sim` |
//! | run on another network, also without `std` | [`backend`] |
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod allocation;
pub mod backend;
mod collective;
mod comm;
mod error;
mod host;
#[cfg(feature = "std")]
mod launch;
#[cfg(feature = "std")]
mod local;
#[cfg(feature = "std")]
mod locals;
#[cfg(feature = "std")]
mod matching;
mod message;
#[cfg(feature = "mpi")]
mod mpi;
mod node;
mod number;
#[cfg(feature = "std")]
mod progress;
mod rank;
mod request;
#[cfg(feature = "sim")]
pub mod sim;
mod token;
mod window;

#[cfg(feature = "mpi")]
pub use self::mpi::{Mpi, RawComm, Threading};
pub use {
    comm::Comm,
    error::{BoxError, Error, ErrorKind},
    node::{Nodes, grid::Grid},
    number::{Number, Op},
    rank::{ANY_RANK, ANY_TAG, Envelope, MAX_TAG, Rank},
    request::{Buffer, BufferMut, Receive, Request},
    token::{Ticket, Token, TokenLock},
    window::Window,
};
#[cfg(feature = "std")]
pub use {
    launch::run,
    local::Local,
    locals::{Locals, RankLocal, args},
    node::group::{NodeBuffer, NodeGroup, Peers},
    progress::{Progress, ProgressGuard, ProgressStatistics},
};
