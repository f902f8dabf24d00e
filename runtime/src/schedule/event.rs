//! Tasks that wait for something outside the runtime.
//!
//! The waiting tasks are kept by their group, in its [`EventHolds`], so that cancelling can find them. An event only
//! lists the groups to tell. An event's lock is taken before that of a group's holds.

use std::{
    fmt, mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use super::{
    context::state::ContextState,
    group::{Hold, TaskGroup},
    running,
    weak_groups::WeakGroups,
};
use crate::{
    base::{Mutex, SpanId, TraceNote},
    task::Fate,
};

/// Something that happens once, outside the runtime: a read completes, a message arrives. Tasks of any flows can
/// [wait for it](crate::TaskBuilder::after_event) without occupying a worker.
///
/// ```
/// # let runtime = tasklane::Runtime::new()?;
/// let (loaded, trigger) = tasklane::Event::new();
/// runtime.scope(|flow| {
///     flow.task(()).after_event(&loaded).run(|()| println!("loaded"));
///     std::thread::spawn(|| trigger.complete());
/// })?;
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(Arc<Signal>);

/// Completes an [`Event`], from any thread. Dropping it instead fails the tasks that wait for the event.
#[derive(Debug)]
#[must_use = "dropping a trigger fails the tasks that wait for its event"]
pub struct Trigger(Event);

struct Signal {
    id: u64,
    state: Mutex<EventState>,
}

enum EventState {
    Pending(WeakGroups),
    Over { abandoned: bool, by: Option<SpanId> },
}

impl Event {
    /// An event that is yet to happen, and the one way to make it.
    pub fn new() -> (Self, Trigger) {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let event = Self(Arc::new(Signal {
            id: IDS.fetch_add(1, Relaxed),
            state: Mutex::new(EventState::Pending(WeakGroups::default())),
        }));
        (event.clone(), Trigger(event))
    }

    /// Keeps a task back until the event is over.
    pub(crate) fn hold_back(&self, group: &TaskGroup, context: &ContextState, hold: Hold) {
        if group.scheduler().has_forked() {
            // The task never runs, and the next wait says why.
            return;
        }
        context.note_event_group(group);
        let mut state = self.0.state.lock();
        match &mut *state {
            &mut EventState::Over { abandoned, by } => {
                drop(state);
                group.note_release(&hold, by);
                group.release([hold], abandoned);
            }
            EventState::Pending(groups) => {
                let mut by_event = group.event_holds().0.lock();
                let held = by_event.entry(self.0.id).or_insert_with(|| {
                    groups.insert(group);
                    Vec::new()
                });
                held.push(hold);
                drop((by_event, state));
                group.release_holds_if_cancelled();
                group.release_holds_if_ended(context);
            }
        }
    }

    fn end(&self, abandoned: bool) {
        let mut state = self.0.state.lock();
        let EventState::Pending(groups) = &mut *state else { return };
        let groups = mem::take(groups);
        let by = running::mark(|_| true);
        *state = EventState::Over { abandoned, by };
        drop(state);
        for group in groups.into_alive().filter(|group| !group.scheduler().has_forked()) {
            let holds = group.event_holds().0.lock().remove(&self.0.id).unwrap_or_default();
            group.release(holds.into_iter().inspect(|hold| group.note_release(hold, by)), abandoned);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.0.id).finish()
    }
}

impl Trigger {
    /// Lets the tasks that wait for the event run, and any that are submitted later.
    pub fn complete(self) {
        self.0.end(false);
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        self.0.end(true);
    }
}

/// A group's tasks that wait for events, by event.
#[derive(Default)]
pub(crate) struct EventHolds(Mutex<FxHashMap<u64, Vec<Hold>>>);

impl TaskGroup {
    /// Whether any of its tasks waits for an event.
    pub(crate) fn awaits_events(&self) -> bool {
        !self.event_holds().0.lock().is_empty()
    }

    /// Whether this task waits for an event.
    pub(crate) fn awaits_event(&self, sequence: u64) -> bool {
        self.event_holds().0.lock().values().flatten().any(|hold| hold.sequence() == sequence)
    }

    fn note_release(&self, hold: &Hold, by: Option<SpanId>) {
        if let Some(trace) = self.scheduler().trace() {
            trace.note(TraceNote::EventCompleted { task: (self.id(), hold.sequence()), by });
        }
    }

    fn release(&self, holds: impl IntoIterator<Item = Hold>, abandoned: bool) {
        holds
            .into_iter()
            .filter_map(|hold| hold.release(abandoned.then_some(Fate::EventDropped)))
            .for_each(|task| self.scheduler().queue(task));
    }

    /// Lets go of the tasks of a context that has been deleted, which will only be cancelled.
    pub(super) fn release_holds_if_ended(&self, context: &ContextState) {
        if context.has_ended() {
            let (mut by_event, mut holds) = (self.event_holds().0.lock(), Vec::new());
            by_event.retain(|_, held| {
                holds.extend(held.extract_if(.., |hold| ptr::eq(hold.context(), context)));
                !held.is_empty()
            });
            drop(by_event);
            self.release(holds, false);
        }
    }

    pub(super) fn release_holds_if_cancelled(&self) {
        let mut by_event = self.event_holds().0.lock();
        // The flag is read under the lock. Otherwise a wait could clear it and new tasks arrive, which would then run
        // without their event.
        if self.is_cancelled() {
            let holds = mem::take(&mut *by_event);
            drop(by_event);
            self.release(holds.into_values().flatten(), false);
        }
    }
}
