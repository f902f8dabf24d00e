//! What every layer uses: errors, settings, the clock, threads, stacks, blocking, and the recorder of traces.

mod affinity;
pub(crate) mod allocation;
mod cpu;
mod error;
mod label;
mod parker;
mod policy;
mod process;
mod settings;
pub(crate) mod simulation;
mod spares;
pub(crate) mod stack;
pub(crate) mod sync;
mod thread;
mod trace;
mod unwind;
mod wait;

pub(crate) use self::{
    affinity::Affinity,
    cpu::{allowed_cpus, prefetch_to_read, prefetch_to_write},
    error::warn,
    label::{Label, SourceLine, TaskCount},
    parker::Parker,
    process::Process,
    settings::{MAX_WINDOW, MAX_WORKERS, Settings},
    spares::Spares,
    sync::{Mutex, MutexGuard},
    thread::{Instant, JoinHandle, Locals, after, now, spawn},
    trace::{
        Author, Direction, FlowOpening, Recorder, Recording, TraceNote, USUAL_TRACE_MEMORY,
        buffer::TraceBuffer,
        clock::Clock,
        log::{self, Span, SpanId, TaskKey, WorkerLog},
    },
    unwind::{catch, contain, drop_quietly},
    wait::{Deadline, Sleeper, Wait, WaitStep, block_on, earliest},
};
pub use self::{
    error::{BoxError, Error, ErrorKind},
    policy::Builtin,
};
