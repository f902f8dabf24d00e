//! Which CPUs the calling thread may run on. A seat moves between threads, so each pins itself when it takes one.

use std::cell::Cell;

thread_local! {
    /// The one CPU to which this module has confined the thread.
    static PINNED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Puts the thread's mask back when it is dropped.
pub(super) struct Affinity {
    cpus: Vec<usize>,
    pinned: Option<usize>,
}

impl Affinity {
    pub(super) fn save() -> Self {
        Self { cpus: allowed_cpus(), pinned: PINNED.get() }
    }

    pub(super) fn pin(cpu: usize) {
        if PINNED.replace(Some(cpu)) != Some(cpu) {
            set_allowed_cpus([cpu]);
        }
    }

    /// Confines the thread until the result is dropped.
    pub(super) fn confine(cpus: impl IntoIterator<Item = usize>) -> Self {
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

/// Empty where the system doesn't say.
#[cfg(target_os = "linux")]
pub(crate) fn allowed_cpus() -> Vec<usize> {
    // SAFETY: a set of zeros is valid, the call is given its true size, and every index is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// The CPUs come from [`allowed_cpus`]. If the process has lost them since, the call fails and the mask stays as it is.
#[cfg(target_os = "linux")]
fn set_allowed_cpus(cpus: impl IntoIterator<Item = usize>) {
    // SAFETY: as above.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cpus.into_iter().for_each(|cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn allowed_cpus() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
fn set_allowed_cpus(_cpus: impl IntoIterator<Item = usize>) {}
