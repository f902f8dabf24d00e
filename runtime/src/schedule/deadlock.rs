//! Finding cycles among the waits for groups, for contexts and for initialisers.
//!
//! One list has the waits of the whole process, since a cycle may pass through several runtimes.
//!
//! 1. A wait *holds up* the tasks and the initialisers that its thread is in the middle of, the tasks in which those tasks are
//!    nested, and the tasks that have been set aside for those initialisers. It also holds up every task that follows one of
//!    these or wants its locks. None of them can finish while the wait lasts, so the list never claims too much.
//! 2. What a wait holds up can grow, and nothing says when. So a listed wait looks again from time to time. A cycle can form
//!    only when a wait is listed or holds up more, and the list is searched just then.
//! 3. A wait with a time limit ends anyway, and one outside any task or initialiser holds nothing up. Neither is listed.
//! 4. A task's wait for its own scope isn't listed, because by rule 1 the waits of the scope's tasks hold that task up. They
//!    don't hold up what lies further up its thread's stack, so it is listed if that is an initialiser or a watched wait.

use std::{
    cell::Cell,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Seat,
    context::state::ContextState,
    group::{Task, TaskGroup},
    initialisation::{self, Initialisation},
    running,
};
use crate::{
    base::{Instant, Parker, PerProcess, TaskKey, after, now},
    task::Dependants,
};

/// The time between a wait's looks doubles from the first period to the last. Most waits for a group are over within the first.
const FIRST_PERIOD: Duration = Duration::from_millis(1);
const LAST_PERIOD: Duration = Duration::from_secs(1);

/// The listed waits, by the address of their alarms.
type Waits = FxHashMap<usize, ListedWait>;

static WAITS: PerProcess<Waits> = PerProcess::new(|_| Waits::default());

thread_local! {
    /// How many watched waits this thread is in the middle of.
    static WATCHES: Cell<usize> = const { Cell::new(0) };
}

/// Which of a group's tasks a wait needs.
pub(crate) enum NeededTasks {
    All,
    /// Those with these sequence numbers.
    Only(Vec<u64>),
    /// Enough to make room in the window. Such a wait can give way, and so end a cycle without an error.
    Enough,
}

/// What a wait needs. A group is named by its id, and the others by their addresses.
enum Needed {
    Tasks(u64, NeededTasks),
    Context(usize),
    Initialisation(usize),
}

/// What can't finish while a wait lasts (rule 1).
#[derive(Default, PartialEq)]
struct HeldUp {
    /// These leave out the tasks that merely follow others, since a wait that needs a task also needs its predecessors.
    tasks: FxHashSet<TaskKey>,
    groups: FxHashSet<u64>,
    dependants: Dependants,
    initialisations: FxHashSet<usize>,
}

impl HeldUp {
    fn by_this_thread() -> Self {
        let mut held_up = Self::default();
        running::any_enclosing_task(|task| {
            held_up.add_with_lock_waiters(task);
            false
        });
        for initialisation in initialisation::on_this_thread() {
            held_up.initialisations.insert(Arc::as_ptr(&initialisation).addr());
            initialisation.visit_tasks(|task| held_up.add_with_lock_waiters(task));
        }
        held_up
    }

    fn add_with_lock_waiters(&mut self, task: &Task) {
        let mut add = |task: &Task| {
            self.tasks.insert((task.owner().id(), task.sequence()));
            self.groups.insert(task.owner().id());
            self.dependants.add(task);
        };
        add(task);
        task.owner().supervisor().visit_lock_waiters(task, &mut add);
    }

    fn includes(&self, needed: &Needed) -> bool {
        match needed {
            Needed::Tasks(group, NeededTasks::All | NeededTasks::Enough) => self.groups.contains(group),
            Needed::Tasks(group, NeededTasks::Only(sequences)) => {
                self.groups.contains(group)
                    && sequences.iter().any(|&sequence| self.tasks.contains(&(*group, sequence)))
            }
            Needed::Context(address) => self.dependants.include_one_of(*address),
            Needed::Initialisation(address) => self.initialisations.contains(address),
        }
    }
}

/// How a waiting thread is told of a deadlock.
struct Alarm {
    is_raised: AtomicBool,
    parker: Arc<Parker<Seat>>,
}

struct ListedWait {
    needed: Needed,
    held_up: HeldUp,
    alarm: Arc<Alarm>,
}

impl ListedWait {
    /// A wait that has failed is about to leave, and is part of no cycle.
    fn has_failed(&self) -> bool {
        self.alarm.is_raised.load(Relaxed)
    }

    fn fail(&self) {
        // The parker's lock publishes this.
        self.alarm.is_raised.store(true, Relaxed);
        self.alarm.parker.unpark();
    }
}

/// The waits of a cycle through `start`, if there is one. `start` comes first.
fn find_cycle<'a>(waits: &'a Waits, start: &'a ListedWait) -> Option<Vec<&'a ListedWait>> {
    let mut unvisited = Vec::from_iter(waits.values().filter(|wait| !wait.has_failed()));
    let mut path = vec![start];
    while let Some(last) = path.last() {
        match unvisited.extract_if(.., |other| other.held_up.includes(&last.needed)).next() {
            Some(next) if ptr::eq(next, start) => return Some(path),
            Some(next) => path.push(next),
            None => _ = path.pop(),
        }
    }
    None
}

/// Breaks every cycle through `start`. It is enough to fail one wait for room, or else one for a context, since those always
/// leave. Otherwise all the waits fail, since some of them can't leave: the end of a scope has to wait again.
fn break_cycles(waits: &Waits, start: &ListedWait) {
    while !start.has_failed()
        && let Some(cycle) = find_cycle(waits, start)
    {
        let for_room = cycle.iter().find(|wait| matches!(wait.needed, Needed::Tasks(_, NeededTasks::Enough)));
        match for_room.or_else(|| cycle.iter().find(|wait| matches!(wait.needed, Needed::Context(_)))) {
            Some(wait) => wait.fail(),
            None => cycle.iter().for_each(|wait| wait.fail()),
        }
    }
}

/// Finds out whether the calling thread's wait is part of a deadlock. The wait must take a step at each
/// [`next_look`](Self::next_look), and whenever its parker is unparked.
pub(crate) struct DeadlockWatch {
    /// It is there once the wait has been listed.
    alarm: Option<Arc<Alarm>>,
    period: Duration,
    next_look: Option<Instant>,
}

impl DeadlockWatch {
    /// A watch for a wait for a context or an initialiser, unless the caller holds nothing up (rule 3).
    pub(super) fn new() -> Option<Self> {
        (running::current_frame() != 0 || initialisation::innermost().is_some()).then(Self::begin)
    }

    /// A watch for a wait for this group, unless that needs none (rules 3 and 4).
    pub(crate) fn for_group(group: &TaskGroup) -> Option<Self> {
        (group.is_foreign_to_calling_task() || WATCHES.get() > 0 || initialisation::innermost().is_some())
            .then(Self::begin)
    }

    fn begin() -> Self {
        WATCHES.set(WATCHES.get() + 1);
        Self { alarm: None, period: FIRST_PERIOD, next_look: None }
    }

    pub(crate) fn next_look(&self) -> Option<Instant> {
        self.next_look
    }

    /// Whether a wait for a group's tasks is a deadlock. Such waits are common and take many steps, so this looks only once a
    /// period has passed. A simulation's clock may stand still, so there it looks every time.
    pub(crate) fn finds_cycle_at_group(&mut self, group: &TaskGroup, tasks: impl FnOnce() -> NeededTasks) -> bool {
        let due = *self.next_look.get_or_insert_with(|| now() + FIRST_PERIOD);
        if now() >= due || group.scheduler().settings.simulated.is_some() {
            self.look(group.parker(), || Needed::Tasks(group.id(), tasks()));
        }
        self.is_alarmed()
    }

    /// Whether a wait for a context is a deadlock.
    pub(super) fn finds_cycle_at_context(&mut self, context: &ContextState, parker: &Arc<Parker<Seat>>) -> bool {
        self.look(parker, || Needed::Context(ptr::from_ref(context).addr()));
        self.is_alarmed()
    }

    /// Whether a wait for an initialiser is a deadlock.
    pub(super) fn finds_cycle_at_initialiser(&mut self, awaited: &Initialisation, parker: &Arc<Parker<Seat>>) -> bool {
        self.look(parker, || Needed::Initialisation(ptr::from_ref(awaited).addr()));
        self.is_alarmed()
    }

    fn is_alarmed(&self) -> bool {
        self.alarm.as_ref().is_some_and(|alarm| alarm.is_raised.load(Relaxed))
    }

    /// Lists the wait, or brings its entry up to date, and breaks the cycles that this closes (rule 2).
    fn look(&mut self, parker: &Arc<Parker<Seat>>, needed: impl FnOnce() -> Needed) {
        self.period = LAST_PERIOD.min(2 * self.period);
        self.next_look = after(self.period);
        let (held_up, needed) = (HeldUp::by_this_thread(), self.alarm.is_none().then(needed));
        let new_alarm = || Arc::new(Alarm { is_raised: AtomicBool::new(false), parker: parker.clone() });
        let alarm = self.alarm.get_or_insert_with(new_alarm);

        let (mut waits, key) = (WAITS.lock(), Arc::as_ptr(alarm).addr());
        if let Some(needed) = needed {
            waits.insert(key, ListedWait { needed, held_up, alarm: alarm.clone() });
        } else if let Some(wait) = waits.get_mut(&key).filter(|wait| wait.held_up != held_up) {
            wait.held_up = held_up;
        } else {
            return;
        }
        break_cycles(&waits, &waits[&key]);
    }
}

impl Drop for DeadlockWatch {
    fn drop(&mut self) {
        WATCHES.set(WATCHES.get() - 1);
        if let Some(alarm) = &self.alarm {
            WAITS.lock().remove(&Arc::as_ptr(alarm).addr());
        }
    }
}
