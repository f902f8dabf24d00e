//! What a device or its driver refused.

use alloc::{boxed::Box, string::String, sync::Arc};
use core::{error::Error as StdError, fmt};

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no driver, or it has no device.
    Unavailable,
    /// The device or the host has no room.
    OutOfMemory,
    /// A program doesn't compile. The message has the compiler's log.
    Build,
    /// A size, a view or a kernel's argument is impossible. Nothing was enqueued.
    InvalidArgument,
    /// A call or a command failed, and the device can go on.
    Failed,
    /// The device can't be used again, and what was in its memory is gone.
    Lost,
}

/// A failure of a device, or of code that was enqueueing work for one.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// For drivers.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Wraps an error of your own, such as a library's status.
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self { kind: ErrorKind::Failed, message: String::new(), source: Some(error.into().into()) }
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Says what was being done.
    pub(crate) fn during(mut self, action: fmt::Arguments<'_>) -> Self {
        self.message = alloc::format!("{action}: {}", self.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.source.iter().try_for_each(|source| write!(f, "{source}"))
    }
}

/// Readable, because this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.source.as_deref()?)
    }
}
