//! Write sequential code, say what each task reads and writes, and it runs in parallel.
//!
//! ```
//! use tasklane::{Runtime, Split};
//!
//! let runtime = Runtime::new()?;
//! let (mut values, mut total) = (vec![1.0; 1000], 0.0);
//!
//! runtime.try_scope(|flow| {
//!     let (values, total) = (flow.data(&mut values[..]), flow.data(&mut total));
//!     for chunk in flow.chunks(values, Split::Parts(8))? {
//!         flow.task(chunk.update()).run(|chunk| chunk.iter_mut().for_each(|value| *value *= 2.0));
//!     }
//!     flow.task((values.read(), total.write())).run(|(values, total)| *total = values.iter().sum());
//!     Ok(())
//! })?;
//!
//! assert_eq!(total, 2000.0);
//! # Ok::<(), tasklane::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | start workers | [`Runtime`], [`Builder`] |
//! | submit, wait and cancel | [`Flow`], [`TaskBuilder`], [`Event`] |
//! | name data and say how a task uses them | [`Handle`], [`access`], [`Reduction`], [`Unshared`] |
//! | work on parts | [`Split`], [`Matrix`] |
//! | keep state | [`Kept`], [`PerWorker`] |
//! | divide the workers, and choose the order of tasks | [`Context`], [`policy`], [`hypervisor`] |
//! | run tasks on OpenCL and CUDA devices | [`Bodies`], [`devices`], [`DeviceStatus`] |
//! | run one flow on many ranks | [`Runtime::scope_on`], [`Owners`], [`Pack`] |
//! | talk between ranks, and share memory between processes | [`comm`], [`shm`] |
//! | test and predict on a simulated cluster | `comm::sim`, with the feature `sim` |
//! | see what a run did, how far it is, and why it is stuck | [`Builder::trace`], [`Monitor`], [`Builder::watchdog`] |
//! | handle failure | [`Error`] |

// The layers, from the bottom up. Each uses only those before it, which `.ci/layers` checks.
mod base;

mod task;

mod schedule;

mod data;

mod graph;

mod flow;

mod offload;

mod ranks;

mod observe;

mod builder;

pub mod access;

pub use {
    base::{BoxError, Error, ErrorKind},
    builder::Builder,
    data::{
        Datum, Handle, Held, HeldMut, Kept, Matrix, MatrixBuf, MatrixMut, MatrixRef, ReadOnly, Split, Tiles, Unshared,
        Writable,
    },
    flow::{Canceller, Flow, Monitor, TaskBuilder, TaskId},
    graph::{Reduction, each},
    observe::hypervisor,
    offload::{Bodies, DeviceStatus, LinkStatus},
    ranks::{Owners, Pack, Traffic},
    schedule::{
        Context, ContextBuilder, Counters, Deletion, Event, Loan, Observation, Observer, Pause, PerWorker, Runtime,
        TaskInfo, Trigger, current_context, current_worker, policy,
    },
    tasklane_collections as collections, tasklane_comm as comm, tasklane_core as primitives,
    tasklane_core::WorkerId,
    tasklane_devices as devices,
};
#[cfg(target_os = "linux")]
pub use {tasklane_comm::rank_local, tasklane_shm as shm};

/// The manual's programs are tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../../README.md"), include_str!("../../docs/guide.md"))]
#[doc = concat!(include_str!("../../docs/contexts.md"), include_str!("../../docs/devices.md"))]
#[doc = concat!(include_str!("../../docs/shm.md"), include_str!("../../docs/comm.md"))]
#[doc = include_str!("../../docs/distributed.md")]
#[cfg_attr(feature = "sim", doc = include_str!("../../docs/simulation.md"))]
struct Manual;
