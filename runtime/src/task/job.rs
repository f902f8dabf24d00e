//! What a task does, and whose it is.

use std::any::Any;

use tasklane_core::AccessMode;

use super::{ready::Running, retired::Completions};
use crate::base::Error;

/// What a task does when it runs.
pub(crate) trait Job<O>: Send {
    /// Does the work. It is called at most once.
    fn run(&mut self, owner: &O, running: Running<'_>) -> Result<(), Error>;

    /// Visits the things that the job uses. Only the layer that made the job knows their type.
    fn resources<'a>(&'a self, visit: &mut dyn FnMut(&'a dyn Any, AccessMode));

    /// What the placer keeps in the job of a task that has `Needs::PLACER`.
    fn extension(&self) -> Option<&dyn Any> {
        None
    }

    fn extension_mut(&mut self) -> Option<&mut dyn Any> {
        None
    }
}

/// What a slab's tasks belong to. It hears when they have finished.
pub(crate) trait Owner: Send + Sync + Sized + 'static {
    /// Where a task runs. A block only stores a pointer to one.
    type Context: Send + Sync;

    fn completions(&self) -> &Completions;

    /// Wakes the thread that submits the tasks.
    fn wake(&self);
}
