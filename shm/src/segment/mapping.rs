//! A range of addresses, and what the kernel is told about it.

use alloc::format;
use core::{
    ffi::{c_int, c_ulong, c_void},
    ptr::{self, NonNull},
};

use crate::system::{self, Errno, File, call};

/// Readable and writable memory between two inaccessible margins. They let it start on any boundary, and keep the kernel
/// from merging it with a neighbour, so that its counts of huge pages are its own.
#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    with_margins: *mut [u8],
}

// SAFETY: it owns its range, which belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: through a shared reference it only makes system calls and gives out a raw pointer.
unsafe impl Sync for Mapping {}

/// # Safety
/// With `MAP_FIXED`, the range is the caller's and is unused.
unsafe fn map(at: *mut u8, len: usize, access: c_int, flags: c_int, file: Option<&File>) -> Result<NonNull<u8>, Errno> {
    let (flags, descriptor) = file.map_or((flags | libc::MAP_ANONYMOUS, -1), |file| (flags, file.raw()));
    // SAFETY: by the contract, it replaces nothing that is in use.
    let start = unsafe { libc::mmap(at.cast(), len, access, flags, descriptor, 0) };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED).ok_or_else(Errno::last)
}

impl Mapping {
    /// Maps whole pages of size `page` that cover `len` bytes, starting on such a page.
    pub(super) fn new(len: usize, page: usize, flags: c_int, file: Option<&File>) -> Result<Self, Errno> {
        let len = len.max(1).next_multiple_of(page);
        let span = len + page + system::page_size();
        // SAFETY: the kernel chooses the place.
        let outer = unsafe { map(ptr::null_mut(), span, libc::PROT_NONE, libc::MAP_PRIVATE, None) }?;
        let before = page - outer.addr().get() % page;
        // SAFETY: this is at most one `page` into the span.
        let start = unsafe { outer.add(before) };
        // SAFETY: the range lies within the span just mapped.
        let mapped =
            unsafe { map(start.as_ptr(), len, libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_FIXED, file) };
        mapped.inspect_err(|_| {
            // SAFETY: the margins are ours. Between them the failure may have left a hole that another thread has since
            // filled, so that part is left alone: at worst it wastes addresses.
            unsafe {
                libc::munmap(outer.as_ptr().cast(), before);
                libc::munmap(start.as_ptr().add(len).cast(), span - before - len);
            }
        })?;
        Ok(Self { start, len, with_margins: ptr::slice_from_raw_parts_mut(outer.as_ptr(), span) })
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn raw(&self) -> *mut c_void {
        self.start.as_ptr().cast()
    }

    /// Asks for transparent huge pages, or for none. A kernel that lacks them refuses, which changes nothing.
    pub(super) fn advise_huge(&self, huge: bool) {
        // SAFETY: neither advice changes the contents.
        unsafe { libc::madvise(self.raw(), self.len, if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE }) };
    }

    /// Faults in the first `len` bytes, which nobody else is using yet. What would be SIGBUS is an error, from Linux 5.14.
    pub(super) fn populate(&mut self, len: usize) -> Result<(), Errno> {
        // SAFETY: the advice doesn't change the contents.
        match call(|| unsafe { libc::madvise(self.raw(), len, libc::MADV_POPULATE_WRITE) }) {
            Err(Errno(libc::EINVAL)) => {
                // SAFETY: the bytes are within the mapping, unshared, and zero already.
                (0..len).step_by(system::page_size()).for_each(|at| unsafe { self.start.add(at).write_volatile(0) });
                Ok(())
            }
            result => result.map(drop),
        }
    }

    pub(super) fn bind(&self, node: usize) -> Result<(), Errno> {
        /// The most nodes that a kernel can be built for.
        const NODES: usize = 1024;
        const BITS: usize = c_ulong::BITS as usize;
        let mut mask: [c_ulong; NODES / BITS] = [0; _];
        *mask.get_mut(node / BITS).ok_or(Errno(libc::EINVAL))? = 1 << (node % BITS);
        // SAFETY: the call reads one bit fewer than it is told, which is the whole mask.
        call(|| unsafe {
            libc::syscall(libc::SYS_mbind, self.raw(), self.len, libc::MPOL_BIND, &mask, NODES + 1, 0usize)
        })
        .map(drop)
    }

    /// The bytes that this process has on transparent huge pages now.
    pub(super) fn transparent_bytes(&self) -> usize {
        let maps = system::read("/proc/self/smaps").unwrap_or_default();
        let ours = maps.split_once(&format!("\n{:08x}-", self.start.addr())).map_or("", |(_, rest)| rest);
        ["AnonHugePages:", "ShmemPmdMapped:"].iter().filter_map(|name| system::field(ours, name)).sum::<u64>() as usize
            * 1024
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever borrowed it has ended.
        unsafe { libc::munmap(self.with_margins.cast(), self.with_margins.len()) };
    }
}
