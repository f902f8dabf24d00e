//! Finding the deadlocks in which an initialiser waits for its own datum, directly or by way of tasks and other initialisers.
//!
//! One list for the process has two sorts of waits: those for an initialiser, and those of an initialiser for tasks. No
//! other wait is listed, or takes the list's lock.
//!
//! 1. A wait *holds up* the task and the initialisers that its thread is in the middle of, and the tasks that have been
//!    set aside for those initialisers. A wait that needs any of these can't end before it does.
//! 2. So a cycle can form only when a wait is listed or a task is set aside, and both look for one.
//! 3. Every wait of a cycle fails, since some of them can't leave. The end of a flow, for one, has to wait again.
//!
//! The list's lock is taken before that of a [`Making`].

use std::{
    cell::RefCell,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::making::Making;
use crate::{
    base::{Error, ErrorKind, Parker},
    schedule::{TaskGroup, running},
};

static WAITS: Mutex<Vec<Arc<ListedWait>>> = Mutex::new(Vec::new());

thread_local! {
    /// The initialisers that this thread is in the middle of, innermost last.
    static INITIALISERS: RefCell<Vec<Arc<Making>>> = const { RefCell::new(Vec::new()) };
}

fn waits() -> MutexGuard<'static, Vec<Arc<ListedWait>>> {
    WAITS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It is empty on a thread that is ending, and has dropped its list.
fn initialisers() -> Vec<Arc<Making>> {
    INITIALISERS.try_with(|initialisers| initialisers.borrow().clone()).unwrap_or_default()
}

/// While this lives, the calling thread counts as running an initialiser.
pub(super) struct InInitialiser(());

impl InInitialiser {
    pub(super) fn enter(making: &Arc<Making>) -> Self {
        _ = INITIALISERS.try_with(|initialisers| initialisers.borrow_mut().push(making.clone()));
        Self(())
    }
}

impl Drop for InInitialiser {
    fn drop(&mut self) {
        _ = INITIALISERS.try_with(|initialisers| initialisers.borrow_mut().pop());
    }
}

/// Which of a flow's tasks a wait needs.
pub(crate) enum NeededTasks {
    All,
    /// Those with these sequence numbers.
    Only(Vec<u64>),
    /// Enough to make room in the window. Such a wait can give way, and so end a cycle without an error.
    Enough,
}

enum Needed {
    /// The parker is the one that the waiting thread sleeps on.
    Datum(Arc<Making>, Arc<Parker<()>>),
    Tasks(Arc<TaskGroup>, NeededTasks),
}

struct ListedWait {
    needed: Needed,
    initialisers: Vec<Arc<Making>>,
    /// The group and the sequence number of the task that is waiting, if one is.
    task: Option<(Arc<TaskGroup>, u64)>,
    is_deadlocked: AtomicBool,
}

impl ListedWait {
    fn is_in(&self, making: &Arc<Making>) -> bool {
        self.initialisers.iter().any(|own| Arc::ptr_eq(own, making))
    }

    fn needs_task(&self, group: &TaskGroup, sequence: u64) -> bool {
        match &self.needed {
            Needed::Datum(..) => false,
            Needed::Tasks(awaited, NeededTasks::All | NeededTasks::Enough) => group.is_within(awaited),
            Needed::Tasks(awaited, NeededTasks::Only(sequences)) => {
                group.id() == awaited.id() && sequences.contains(&sequence)
            }
        }
    }

    /// Whether it needs something that another wait holds up (rule 1).
    fn is_held_up_by(&self, other: &Self) -> bool {
        if let Needed::Datum(making, _) = &self.needed {
            return other.is_in(making);
        }
        let needs = |group: &TaskGroup, sequence: u64| self.needs_task(group, sequence);
        other.task.as_ref().is_some_and(|(group, sequence)| needs(group, *sequence))
            || other.initialisers.iter().any(|making| making.holds_up_any(|task| needs(task.owner(), task.sequence())))
    }

    fn can_give_way(&self) -> bool {
        matches!(self.needed, Needed::Tasks(_, NeededTasks::Enough))
    }

    fn fail(&self) {
        // The parker's lock publishes this.
        self.is_deadlocked.store(true, Relaxed);
        match &self.needed {
            Needed::Datum(_, parker) => parker.unpark(),
            Needed::Tasks(group, _) => group.parker().unpark(),
        }
    }
}

/// The waits of a cycle through `start`, if there is one. Those that have failed are about to leave, and don't count.
fn find_cycle<'a>(waits: &'a [Arc<ListedWait>], start: &'a ListedWait) -> Option<Vec<&'a ListedWait>> {
    let mut unvisited: Vec<_> = waits.iter().map(|wait| &**wait).collect();
    unvisited.retain(|wait| !wait.is_deadlocked.load(Relaxed));
    let mut path = vec![start];
    while let Some(last) = path.last() {
        match unvisited.extract_if(.., |other| last.is_held_up_by(other)).next() {
            Some(next) if std::ptr::eq(next, start) => return Some(path),
            Some(next) => path.push(next),
            None => _ = path.pop(),
        }
    }
    None
}

/// Fails the waits of every cycle through `start` (rule 3). If one of a cycle can give way, the others go on waiting.
fn break_cycles(waits: &[Arc<ListedWait>], start: &ListedWait) {
    while !start.is_deadlocked.load(Relaxed)
        && let Some(cycle) = find_cycle(waits, start)
    {
        match cycle.iter().find(|wait| wait.can_give_way()) {
            Some(wait) => wait.fail(),
            None => cycle.iter().for_each(|wait| wait.fail()),
        }
    }
}

/// It must follow setting a task aside for this initialiser (rule 2). That can close a cycle only if a wait needs the task.
pub(super) fn find_deadlocks_through(making: &Arc<Making>, group: &TaskGroup, sequence: u64) {
    let waits = waits();
    if waits.iter().any(|wait| wait.needs_task(group, sequence)) {
        waits.iter().filter(|wait| wait.is_in(making)).for_each(|wait| break_cycles(&waits, wait));
    }
}

/// Keeps the calling thread's wait in the list. That thread is unparked if the wait turns out to be a deadlock.
pub(crate) struct DeadlockWatch(Arc<ListedWait>);

impl DeadlockWatch {
    /// For a wait for an initialiser, which sleeps on this parker.
    pub(super) fn for_datum(making: &Arc<Making>, parker: &Arc<Parker<()>>) -> Self {
        Self::new(Needed::Datum(making.clone(), parker.clone()), initialisers())
    }

    /// For a wait for a group's tasks, which sleeps on the group's parker. Returns none outside an initialiser.
    pub(crate) fn for_tasks(group: &Arc<TaskGroup>, tasks: impl FnOnce() -> NeededTasks) -> Option<Self> {
        let initialisers = initialisers();
        (!initialisers.is_empty()).then(|| Self::new(Needed::Tasks(group.clone(), tasks()), initialisers))
    }

    fn new(needed: Needed, initialisers: Vec<Arc<Making>>) -> Self {
        let task = running::with_current_task(|task| (task.share_owner(), task.sequence()));
        let wait = Arc::new(ListedWait { needed, initialisers, task, is_deadlocked: AtomicBool::new(false) });
        let mut waits = waits();
        waits.push(wait.clone());
        break_cycles(&waits, &wait);
        Self(wait)
    }

    /// Fails if the wait is part of a deadlock.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !self.0.is_deadlocked.load(Relaxed) {
            return Ok(());
        }
        let fault = match (&self.0.needed, self.0.initialisers.last()) {
            (Needed::Datum(making, _), _) => format!(
                "waited for the datum declared at {}, whose initialiser can't return until this wait is over",
                making.declared_at()
            ),
            (Needed::Tasks(..), making) => format!(
                "the initialiser of the datum declared at {} waited for tasks that can't finish until it returns",
                making.expect("only an initialiser's wait for tasks is listed").declared_at()
            ),
        };
        let cure = "compute the value in a task instead, with an access to each datum that it needs";
        Err(Error::new(ErrorKind::Deadlock, format!("{fault}; {cure}")))
    }
}

impl Drop for DeadlockWatch {
    fn drop(&mut self) {
        waits().retain(|wait| !Arc::ptr_eq(wait, &self.0));
    }
}
