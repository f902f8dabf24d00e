//! An allocator that refuses large blocks on demand.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// The size from which a block is large.
pub const LARGE: usize = 1 << 20;

/// The large block that brings this down to zero is refused.
static COUNTDOWN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static REFUSES_ALL: Cell<bool> = const { Cell::new(false) };
}

struct Refusing;

// SAFETY: it either refuses a call, or passes it on to the system's allocator.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_chosen = || COUNTDOWN.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)) == Ok(1);
        if layout.size() >= LARGE && (REFUSES_ALL.get() || is_chosen()) {
            return ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

/// Every test holds this, since the countdown is the whole process's.
pub fn alone() -> MutexGuard<'static, ()> {
    static TESTS: Mutex<()> = Mutex::new(());
    let guard = TESTS.lock().unwrap_or_else(PoisonError::into_inner);
    COUNTDOWN.store(0, Relaxed);
    guard
}

/// Refuses every large block that this thread asks for during `work`.
pub fn refusing_all<T>(work: impl FnOnce() -> T) -> T {
    REFUSES_ALL.set(true);
    let result = work();
    REFUSES_ALL.set(false);
    result
}

/// Refuses one large block on whichever thread: the `nth` from now, counting from 1.
pub fn refuse(nth: usize) {
    COUNTDOWN.store(nth, Relaxed);
}

/// Returns whether the block that [`refuse`] chose has been asked for. If not, it will no longer be refused.
pub fn has_refused() -> bool {
    COUNTDOWN.swap(0, Relaxed) == 0
}
