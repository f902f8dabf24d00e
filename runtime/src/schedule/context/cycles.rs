//! Finding a task's wait for a context that can never end.
//!
//! A waiting task holds up the tasks that wait for it, those that follow any of these, and those that want their locks. If the
//! awaited context has one of them, that is a deadlock. So it is if the context has a task that another such wait holds up, and
//! that wait leads back to the first in the same way.

use std::ptr;

use rustc_hash::FxHashMap;

use super::state::ContextState;
use crate::{
    base::{Error, ErrorKind, Mutex},
    schedule::running,
    task::Dependants,
};

/// The waits of tasks for contexts that have no time limit, by the frame of the waiting task.
#[derive(Default)]
pub(crate) struct TaskWaits(Mutex<FxHashMap<usize, TaskWait>>);

struct TaskWait {
    /// The address of the context.
    awaited: usize,
    /// It may have grown since the wait last looked.
    held_up: Dependants,
}

impl TaskWaits {
    /// Lists the calling task, if the caller is one, as waiting for a context. Fails instead if that closes a cycle.
    pub(super) fn enter(&self, context: &ContextState) -> Result<(), Error> {
        let (frame, mut held_up) = (running::current_frame(), Dependants::default());
        if frame == 0 {
            return Ok(());
        }
        running::any_enclosing_task(|task| {
            held_up.add(task);
            task.owner().supervisor().note_context_wait(task);
            task.owner().supervisor().visit_lock_waiters(task, &mut |waiter| held_up.add(waiter));
            false
        });
        let mut waits = self.0.lock();
        waits.remove(&frame);
        let awaited = ptr::from_ref(context).addr();
        let (mut needed, mut others) = (vec![awaited], Vec::from_iter(waits.values()));
        while let Some(next) = needed.pop() {
            if held_up.include_one_of(next) {
                let fault = format!("a task waited for context {:?}, whose tasks depend on it", context.name());
                let cure = "wait from outside the task, or order the tasks by their data";
                return Err(Error::new(ErrorKind::Deadlock, format!("{fault}; {cure}")));
            }
            needed.extend(others.extract_if(.., |other| other.held_up.include_one_of(next)).map(|other| other.awaited));
        }
        waits.insert(frame, TaskWait { awaited, held_up });
        Ok(())
    }

    /// The calling task's wait is over.
    pub(super) fn leave(&self) {
        self.0.lock().remove(&running::current_frame());
    }
}
