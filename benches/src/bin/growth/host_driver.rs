//! A device whose memory is the host's, and whose commands are over as soon as they are given. It has no kernels, so all
//! the time that it takes is the runtime's own.

use std::{
    alloc::{self, Layout},
    ptr::{self, NonNull},
    task::{Poll, Waker},
    time::Duration,
};

use tasklane::devices::{
    Driver, Error, ErrorKind, Grid, Program, Properties,
    driver::{Address, Place, Transfer, Value},
};

/// A block's size is kept in this many bytes before it, which is also its alignment.
const HEADER: usize = 16;

pub struct HostDriver(Properties);

impl HostDriver {
    pub fn new() -> Self {
        Self(Properties::new(String::from("host"), 1 << 30))
    }
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(HEADER + bytes, HEADER).expect("no block is larger than the device")
}

fn pointer(Address(address): Address, offset: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize + offset)
}

fn no_kernels() -> Error {
    Error::new(ErrorKind::InvalidArgument, "this device has no kernels")
}

// SAFETY: each command is over when its call returns, so they are in order and every event is complete.
unsafe impl Driver for HostDriver {
    const NAME: &'static str = "host";
    type Queue = ();
    type Event = ();

    fn discover() -> Result<Vec<Self>, Error> {
        Ok(vec![Self::new()])
    }

    fn properties(&self) -> &Properties {
        &self.0
    }

    fn is_linked_to(&self, _peer: &Self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Address, Error> {
        // SAFETY: the header keeps the layout from being empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout(bytes)) });
        let start = start.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the host is full"))?;
        // SAFETY: the header has the room and the alignment for a size.
        unsafe { start.cast().write(bytes) };
        Ok(Address((start.as_ptr().expose_provenance() + HEADER) as u64))
    }

    unsafe fn free(&self, block: Address) {
        let start = pointer(block, 0).wrapping_sub(HEADER);
        // SAFETY: `allocate` made the block, with its size in the header, and the caller frees it only once.
        unsafe { alloc::dealloc(start, layout(start.cast::<usize>().read())) };
    }

    fn allocate_pinned(&self, _bytes: usize) -> Result<(NonNull<u8>, Address), Error> {
        Err(Error::new(ErrorKind::OutOfMemory, "this device has no pinned memory"))
    }

    unsafe fn free_pinned(&self, _start: NonNull<u8>, _block: Address) {}

    fn queue(&self) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn copy(&self, (): &(), transfer: Transfer<'_, Self>) -> Result<(), Error> {
        let Transfer { from, from_pitch, to, to_pitch, bytes, runs } = transfer;
        let [from, to] = [from, to].map(|place| match place {
            Place::Host(start) => start.as_ptr(),
            Place::Device(_, block, offset) => pointer(block, offset),
        });
        // SAFETY: the caller promises that every run lies within memory that this copy may use.
        (0..runs).for_each(|run| unsafe { from.add(run * from_pitch).copy_to(to.add(run * to_pitch), bytes) });
        Ok(())
    }

    fn build(&self, _program: &Program) -> Result<(), Error> {
        Err(no_kernels())
    }

    unsafe fn launch<'a>(
        &self,
        (): &(),
        _program: &Program,
        _kernel: &str,
        _grid: Grid,
        _arguments: impl ExactSizeIterator<Item = Value<'a>>,
    ) -> Result<(), Error> {
        Err(no_kernels())
    }

    fn start_clock(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn mark(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn follow(&self, (): &(), (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn poll(&self, (): &()) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn wait(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn wake(&self, (): &(), waker: Waker) {
        waker.wake();
    }

    fn elapsed(&self, (): &()) -> Option<Duration> {
        None
    }
}
