//! An initialiser that one thread is running, and the tasks and threads that wait for it.
//!
//! A task that has yet to start is *set aside*, and takes no thread. A task that has started may hold a lock, or be nested in
//! one that does, so it keeps its seat idle, for the reason that a [`reservation`](super::reservation) does. That is safe while
//! the initialiser has a seat of its own, on which it can finish alone. So the waiting task gives up its seat only if:
//!
//! - the initialiser began without a seat of the same runtime;
//! - the initialiser has since had to give up its seat; or
//! - the seat is the initialiser's own, which has come to this thread by way of [`stand_in`](super::stand_in)s.

use std::{cell::RefCell, mem, sync::Arc, time::Duration};

use super::{
    Scheduler, Seat,
    deadlock::DeadlockWatch,
    group::{Ready, Task},
    running::{self, IdleSeat},
};
use crate::base::{Deadline, Error, ErrorKind, Mutex, Parker, Process, SourceLine, Wait, WaitStep, block_on};

thread_local! {
    /// The initialisers that this thread is in the middle of, innermost last.
    static RUNNING: RefCell<Vec<Arc<Initialisation>>> = const { RefCell::new(Vec::new()) };
    /// The initialisers whose seat this thread has as a stand-in.
    static LENDERS: RefCell<Vec<Arc<Initialisation>>> = const { RefCell::new(Vec::new()) };
}

/// One run of an initialiser.
pub(crate) struct Initialisation {
    declared_at: SourceLine,
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_over: bool,
    /// The id of the scheduler on one of whose seats it has been all along, if there is one.
    seated_in: Option<u64>,
    tasks: Vec<Ready>,
    threads: Vec<Arc<Parker<Seat>>>,
}

impl Initialisation {
    /// The calling thread is the one that must [`run`](Self::run) it.
    pub(crate) fn new(declared_at: SourceLine) -> Arc<Self> {
        let state = State { seated_in: running::seated_in(), ..State::default() };
        Arc::new(Self { declared_at, process: Process::current(), state: Mutex::new(state) })
    }

    /// Calls the initialiser, which must not unwind.
    pub(crate) fn run<R>(self: &Arc<Self>, initialiser: impl FnOnce() -> R) -> R {
        // A thread that is ending may have dropped its list.
        _ = RUNNING.try_with(|running| running.borrow_mut().push(self.clone()));
        let outcome = initialiser();
        _ = RUNNING.try_with(|running| running.borrow_mut().pop());
        outcome
    }

    /// Lets all that wait for it go on.
    pub(crate) fn end(&self) {
        let State { tasks, threads, .. } =
            mem::replace(&mut *self.state.lock(), State { is_over: true, ..State::default() });
        tasks.into_iter().for_each(queue_again);
        threads.iter().for_each(|parker| parker.unpark());
    }

    /// Keeps a task that needs the result, and queues it again at the end. That may be at once.
    pub(crate) fn set_aside(&self, task: Ready) {
        let mut state = self.state.lock();
        if state.is_over {
            drop(state);
            queue_again(task);
        } else {
            state.tasks.push(task);
        }
    }

    /// Shows the tasks that have been set aside.
    pub(super) fn visit_tasks(&self, mut visit: impl FnMut(&Task)) {
        self.state.lock().tasks.iter().for_each(|task| visit(task));
    }

    /// Blocks until it has ended.
    pub(crate) fn wait(self: &Arc<Self>) -> Result<(), Error> {
        let parker = Arc::new(Parker::new());
        self.state.lock().threads.push(parker.clone());
        let is_lender = |lenders: &RefCell<Vec<_>>| lenders.borrow().iter().any(|lender| Arc::ptr_eq(lender, self));
        let mut wait = InitialisationWait {
            awaited: self,
            parker: &parker,
            watch: DeadlockWatch::new(),
            seat: IdleSeat::take(),
            is_seat_borrowed: LENDERS.try_with(is_lender).unwrap_or(false),
        };
        block_on(&mut wait, &*parker, Deadline::NEVER)
    }
}

fn queue_again(task: Ready) {
    task.share_owner().scheduler().queue_again(task);
}

/// The initialisers that this thread is in the middle of. A forked child is inside none of its parent's.
pub(super) fn on_this_thread() -> Vec<Arc<Initialisation>> {
    let mut running = RUNNING.try_with(|running| running.borrow().clone()).unwrap_or_default();
    running.retain(|initialisation| !initialisation.process.has_forked());
    running
}

/// Where the innermost initialiser that this thread is in the middle of was declared.
pub(crate) fn innermost() -> Option<SourceLine> {
    RUNNING.try_with(|running| running.borrow().last().map(|innermost| innermost.declared_at)).ok()?
}

/// Notes that this thread has no seat, and wakes the tasks that are keeping theirs while they wait for its initialisers.
pub(super) fn note_seatless() {
    for initialisation in on_this_thread() {
        let mut state = initialisation.state.lock();
        if state.seated_in.take().is_some() {
            state.threads.iter().for_each(|parker| parker.unpark());
        }
    }
}

/// The initialisers that can't go on until a stand-in has brought their seat back.
pub(super) struct Lenders(Vec<Arc<Initialisation>>);

impl Lenders {
    /// Those of the seat that the calling thread has.
    pub(super) fn of_this_thread() -> Self {
        let mut lenders = LENDERS.try_with(|lenders| lenders.borrow().clone()).unwrap_or_default();
        lenders.extend(on_this_thread());
        Self(lenders)
    }

    /// Does a stand-in's work on that seat.
    pub(super) fn lend<R>(&self, work: impl FnOnce() -> R) -> R {
        LENDERS.set(self.0.clone());
        let outcome = work();
        LENDERS.take();
        outcome
    }
}

/// The error for a wait that is in a cycle with an initialiser.
pub(crate) fn deadlock_error(fault: &str) -> Error {
    let cure = "compute the value in a task instead, with an access to each datum that it needs";
    Error::new(ErrorKind::Deadlock, format!("{fault}; {cure}"))
}

/// A wait for an initialiser that is running.
struct InitialisationWait<'a> {
    awaited: &'a Initialisation,
    parker: &'a Arc<Parker<Seat>>,
    /// It comes before the seat, so that the wait has left the list by the time that it asks for a seat again.
    watch: Option<DeadlockWatch>,
    seat: Option<IdleSeat>,
    /// Whether the seat is the initialiser's own.
    is_seat_borrowed: bool,
}

impl Wait for InitialisationWait<'_> {
    type Output = ();

    fn poll(&mut self) -> Result<WaitStep<()>, Error> {
        let State { is_over, seated_in, .. } = *self.awaited.state.lock();
        if is_over {
            return Ok(WaitStep::Done(()));
        }
        let Some(watch) = &mut self.watch else { return Ok(WaitStep::Pending(None)) };
        if watch.finds_cycle_at_initialiser(self.awaited, self.parker) {
            return Err(deadlock_error(&format!(
                "waited for the datum declared at {}, whose initialiser can't return until this wait is over",
                self.awaited.declared_at
            )));
        }
        if let Some(seat) = &mut self.seat {
            // A pause may hold the initialiser back until whoever claims this seat has had it. The next look finds such a claim.
            let is_claimed =
                |scheduler: &Scheduler| scheduler.is_paused() && scheduler.pool.is_claimed_by_task(seat.worker());
            if self.is_seat_borrowed || seated_in != Some(seat.scheduler().id) || is_claimed(seat.scheduler()) {
                seat.give_up();
            }
        }
        Ok(WaitStep::Pending(self.parker.soft_deadline(watch.next_look())))
    }

    fn timed_out(&mut self, limit: Duration) -> String {
        format!("timed out after {limit:?} while the datum declared at {} was being made", self.awaited.declared_at)
    }
}
