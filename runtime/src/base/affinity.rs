//! Which CPUs the calling thread may run on. A seat moves between threads, so each pins itself when it takes one.

use std::cell::Cell;

use super::cpu::{allowed_cpus, set_allowed_cpus};

thread_local! {
    /// The one CPU to which this module has confined the thread.
    static PINNED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Puts the thread's mask back when it is dropped.
pub(crate) struct Affinity {
    cpus: Vec<usize>,
    pinned: Option<usize>,
}

impl Affinity {
    pub(crate) fn save() -> Self {
        Self { cpus: allowed_cpus(), pinned: PINNED.get() }
    }

    pub(crate) fn pin(cpu: usize) {
        if PINNED.replace(Some(cpu)) != Some(cpu) {
            set_allowed_cpus([cpu]);
        }
    }

    /// Confines the thread until the result is dropped.
    pub(crate) fn confine(cpus: impl IntoIterator<Item = usize>) -> Self {
        let saved = Self::save();
        PINNED.set(None);
        set_allowed_cpus(cpus);
        saved
    }
}

impl Drop for Affinity {
    fn drop(&mut self) {
        set_allowed_cpus(self.cpus.drain(..));
        PINNED.set(self.pinned);
    }
}
