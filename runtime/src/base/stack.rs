//! Giving a task's body the stack that it was promised, on whichever thread it runs.
//!
//! The runtime knows the extent of the stacks that it has made, and counts on nothing of any other. So a user's thread
//! always moves to a [`Stack`] of the runtime's before it runs tasks, which takes a few nanoseconds.

use std::{cell::Cell, io, ptr};

/// Room for the runtime's own frames and the system's, on top of what a body is promised.
const OVERHEAD: usize = 64 << 10;
/// Each stack takes two of the process's memory mappings, so a deep recursion must not be made of tiny ones.
const SMALLEST: usize = 1 << 20;

thread_local! {
    /// The lowest and the highest address of the stack in use, without its overhead, if the runtime has made it.
    static EXTENT: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

#[inline(always)]
fn stack_pointer() -> usize {
    let local = 0_u8;
    ptr::from_ref(&local).addr()
}

/// The size to ask of the system for a thread that is to have `bytes` of stack to itself.
pub(super) fn thread_stack_size(bytes: usize) -> usize {
    bytes + OVERHEAD + thread_locals_size()
}

/// The size of the program's thread-locals, which glibc takes out of each thread's stack.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn thread_locals_size() -> usize {
    use std::{
        ffi::{c_int, c_void},
        slice,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    unsafe extern "C" fn add_module(module: *mut libc::dl_phdr_info, _: usize, total: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded module, and passes on the pointer to the total below.
        let (headers, total) = unsafe {
            (slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into()), &mut *total.cast::<usize>())
        };
        for header in headers.iter().filter(|header| header.p_type == libc::PT_TLS) {
            *total += (header.p_memsz + header.p_align) as usize;
        }
        0
    }

    // It is fixed when the program starts. Asking takes the loader's lock, which a forked child may find held.
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    let mut total = SIZE.load(Relaxed);
    if total == 0 {
        // SAFETY: the callback is given the type of pointer that it expects.
        unsafe { libc::dl_iterate_phdr(Some(add_module), (&raw mut total).cast()) };
        SIZE.store(total, Relaxed);
    }
    total
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn thread_locals_size() -> usize {
    0
}

/// Notes that the caller has `bytes` of stack below it, besides the overhead. Returns the extent that was known before.
pub(super) fn note_fresh_stack(bytes: usize) -> (usize, usize) {
    let top = stack_pointer() + OVERHEAD / 4;
    EXTENT.replace((top.saturating_sub(bytes + OVERHEAD / 2), top))
}

/// Whether a body that is called from here is sure to have this many bytes of stack.
#[inline]
pub(crate) fn has_room(bytes: usize) -> bool {
    let (lowest, highest) = EXTENT.get();
    !switch::IS_POSSIBLE || (lowest + bytes..=highest).contains(&stack_pointer())
}

/// A stack with a guard page below it, which belongs to no thread.
pub(crate) struct Stack {
    memory: switch::DefaultStack,
    bytes: usize,
}

impl Stack {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        let bytes = bytes.max(SMALLEST);
        Ok(Self { memory: switch::DefaultStack::new(bytes + OVERHEAD)?, bytes })
    }

    /// Calls `code` on this stack, and on the caller's thread.
    pub(crate) fn run<R>(&mut self, code: impl FnOnce() -> R) -> R {
        struct Restore((usize, usize));

        impl Drop for Restore {
            fn drop(&mut self) {
                EXTENT.set(self.0);
            }
        }

        switch::on_stack(&mut self.memory, || {
            let _restore = Restore(note_fresh_stack(self.bytes));
            code()
        })
    }
}

cfg_select! {
    any(target_arch = "x86_64", all(unix, any(target_arch = "aarch64", target_arch = "riscv64"))) => {
        mod switch {
            pub(super) use corosensei::{on_stack, stack::DefaultStack};

            pub(super) const IS_POSSIBLE: bool = true;
        }
    }
    _ => {
        /// On other targets a body runs on what is left of its thread's stack.
        mod switch {
            pub(super) const IS_POSSIBLE: bool = false;

            pub(super) struct DefaultStack;

            impl DefaultStack {
                pub(super) fn new(_bytes: usize) -> std::io::Result<Self> {
                    Ok(Self)
                }
            }

            pub(super) fn on_stack<R>(_stack: &mut DefaultStack, code: impl FnOnce() -> R) -> R {
                code()
            }
        }
    }
}
