//! What the system or a check refused.

use alloc::string::String;
use core::fmt;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Memory, a file system or a limit of the process has no room for the segment.
    NoSpace,
    /// Huge pages were required, and can't be had.
    NoHugePages,
    /// No free run of a heap is long enough.
    Exhausted {
        /// The bytes asked for.
        requested: usize,
        /// The bytes in live blocks.
        used: usize,
        /// The bytes in free runs.
        available: usize,
    },
    /// An offset lies outside the segment, or isn't aligned for its type.
    OutOfBounds,
    /// The name is taken.
    AlreadyExists,
    /// There is no such segment or folder.
    NotFound,
    /// The segment is another user's, or the system forbids the call.
    PermissionDenied,
    /// A size, a name or a setting is impossible.
    InvalidArgument,
    /// A wait reached its time limit.
    TimedOut,
    /// Another failure of a system call.
    System,
}

/// A failure, with what to do about it.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self { kind, message: alloc::fmt::format(message) }
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+)) };
}
pub(crate) use error;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, because this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl core::error::Error for Error {}
