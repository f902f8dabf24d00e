//! What this thread is in the middle of. Each running task has a frame on its thread's stack, which holds its seat, so
//! that a flow which the task opens can use that seat.

use std::{cell::Cell, iter, ptr, sync::Arc};

use tasklane_core::WorkerId;

use super::{Scheduler, Seat, bell::Bell, pool::Claimant};
use crate::{
    flow::shared::Shared,
    task::{block::Ready, execute::Done},
};

struct Frame {
    /// Lives in `execute`'s task, whose flow outlasts the frame.
    flow: *const Shared,
    /// Empty while the task is inside the runtime, or is only being discarded.
    seat: Cell<Option<Seat>>,
    outer: *const Frame,
}

thread_local! {
    static INNERMOST: Cell<*const Frame> = const { Cell::new(ptr::null()) };
}

/// Looks at this thread's frames, innermost first.
#[inline]
fn with_frames<R>(look: impl for<'a> FnOnce(&mut dyn Iterator<Item = (&'a Frame, &'a Shared)>) -> R) -> R {
    // SAFETY: `execute` links a frame only while it and its flow are alive, and that call is further up this stack.
    let open = |frame: *const Frame| unsafe { frame.as_ref().map(|frame| (frame, &*frame.flow)) };
    look(&mut iter::successors(open(INNERMOST.get()), |(frame, _)| open(frame.outer)))
}

#[inline]
fn with_innermost<R>(look: impl FnOnce(&Frame, &Shared) -> Option<R>) -> Option<R> {
    // SAFETY: as above.
    let (frame, flow) = unsafe { INNERMOST.get().as_ref().map(|frame| (frame, &*frame.flow)) }?;
    look(frame, flow)
}

/// Runs a task inside a frame.
#[inline]
pub(super) fn execute(task: Ready, seat: Option<Seat>) -> (Done, Option<Seat>) {
    let worker = seat.as_ref().map_or(WorkerId::new(0), |seat| seat.worker);
    let frame = Frame { flow: task.flow(), seat: Cell::new(seat), outer: INNERMOST.get() };
    INNERMOST.set(&frame);
    let done = task.execute(worker);
    INNERMOST.set(frame.outer);
    (done, frame.seat.into_inner())
}

/// The worker that is running the calling task, or none outside a task.
///
/// No other task runs on that worker meanwhile, unless this one waits, as it does at the end of a nested flow. After a
/// wait it may be on another worker.
///
/// ```
/// # let runtime = tasklane::Runtime::new()?;
/// runtime.scope(|flow| {
///     flow.task(()).run(|()| assert!(tasklane::current_worker().unwrap().index() < runtime.workers()));
/// })?;
/// assert_eq!(tasklane::current_worker(), None);
/// # Ok::<(), tasklane::Error>(())
/// ```
pub fn current_worker() -> Option<WorkerId> {
    with_innermost(|frame, _| {
        let seat = frame.seat.take()?;
        let worker = seat.worker;
        frame.seat.set(Some(seat));
        Some(worker)
    })
}

/// The flow of the calling task.
pub(crate) fn current_flow() -> Option<Arc<Shared>> {
    with_innermost(|_, flow| flow.this.upgrade())
}

/// Whether `flow` can't finish before the calling task does.
pub(crate) fn is_inside(flow: &Shared) -> bool {
    with_frames(|mut frames| Iterator::any(&mut frames, |(_, running)| running.is_within(flow)))
}

/// Takes the calling task's seat, if it is one of this scheduler's. It must be put back before the task goes on.
#[inline]
pub(super) fn take_seat(scheduler: &Scheduler) -> Option<Seat> {
    with_innermost(|frame, flow| ptr::eq(&*flow.scheduler, scheduler).then(|| frame.seat.take())?)
}

#[inline]
pub(super) fn put_seat(seat: Seat) {
    with_innermost(|frame, _| frame.seat.replace(Some(seat)));
}

/// While this lives, the calling task's seat is free for others.
pub(crate) struct Absence(Option<Arc<Scheduler>>);

impl Absence {
    pub(crate) fn begin() -> Self {
        Self(with_innermost(|frame, flow| {
            flow.scheduler.release(frame.seat.take()?);
            Some(flow.scheduler.clone())
        }))
    }
}

impl Drop for Absence {
    fn drop(&mut self) {
        self.0.iter().for_each(|scheduler| put_seat(scheduler.regain_seat()));
    }
}

impl Scheduler {
    /// Waits for a seat on which a task can go on.
    pub(super) fn regain_seat(&self) -> Seat {
        let bell = Arc::new(Bell::new());
        let mut seat = self.pool.claim(&bell, Claimant::Task);
        loop {
            if let Some(seat) = seat {
                return seat;
            }
            bell.sleep(None);
            seat = bell.take_seat();
        }
    }
}
