//! Data that may move between threads, but not be shared by them.
//!
//! Nothing in this file may reach the value through a `&Unshared<T>`. That rules out `Deref`, and deriving `Clone`,
//! `Debug` or `PartialEq`.

use std::{fmt, io, ptr};

/// Makes a [`Datum`](crate::Datum) of a value that is `Send` but not `Sync`, such as a `Box<dyn Write + Send>`.
///
/// Only a mutable reference reaches the value, so a task takes it with `update`, `write` or `commute`. A `read` still
/// orders the task, but shows it nothing. The wrapper has no lock and takes no space.
///
/// A body calls [`get_mut`](Self::get_mut). A wrapped [reader](io::Read) or [writer](io::Write) can also be used as it is.
///
/// ```
/// use std::{cell::Cell, io::Write};
/// use tasklane::Unshared;
///
/// # let runtime = tasklane::Runtime::new()?;
/// let log: Box<dyn Write + Send> = Box::new(std::io::stdout());
/// let mut lines = Cell::new(0);
/// runtime.scope(|flow| {
///     let (log, lines) = (flow.own(Unshared::new(log)), flow.data(Unshared::from_mut(&mut lines)));
///     for step in 0..3 {
///         flow.task((log.update(), lines.update())).try_run(move |(log, lines)| {
///             lines.get_mut().update(|lines| lines + 1);
///             Ok(writeln!(log, "step {step}")?)
///         });
///     }
/// })?;
/// assert_eq!(lines.get(), 3);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Default)]
#[repr(transparent)]
pub struct Unshared<T>(T);

// SAFETY: a shared reference to the wrapper gives no access to the value, so threads that share one don't share the value.
unsafe impl<T> Sync for Unshared<T> {}

impl<T> Unshared<T> {
    /// Wraps a value, for a flow to [own](crate::Flow::own) or [declare](crate::Flow::declare).
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    /// Wraps a value where it lies, for a flow to [borrow](crate::Flow::data).
    pub const fn from_mut(value: &mut T) -> &mut Self {
        // SAFETY: the wrapper has the layout of its value, and the result takes over the exclusive borrow.
        unsafe { &mut *ptr::from_mut(value).cast() }
    }

    /// Wraps each element where it lies, so that a flow can borrow the slice and [split](crate::Flow::chunks) it.
    pub const fn from_mut_slice(values: &mut [T]) -> &mut [Self] {
        // SAFETY: each wrapper has the layout of its element, and the result takes over the exclusive borrow.
        unsafe { &mut *(ptr::from_mut(values) as *mut [Self]) }
    }

    /// The value.
    pub const fn get_mut(&mut self) -> &mut T {
        &mut self.0
    }

    /// Unwraps the value.
    pub fn into_inner(self) -> T {
        self.0
    }
}

/// It doesn't show the value.
impl<T> fmt::Debug for Unshared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Unshared").finish_non_exhaustive()
    }
}

impl<T: io::Read> io::Read for Unshared<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(buffers)
    }

    fn read_to_end(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        self.0.read_to_end(bytes)
    }

    fn read_to_string(&mut self, text: &mut String) -> io::Result<usize> {
        self.0.read_to_string(text)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(buffer)
    }
}

impl<T: io::Write> io::Write for Unshared<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, buffers: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.0.write_vectored(buffers)
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn write_fmt(&mut self, text: fmt::Arguments<'_>) -> io::Result<()> {
        self.0.write_fmt(text)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
