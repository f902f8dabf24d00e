//! Keeping the panics of the user's code from unwinding through the runtime.

use std::{
    any::Any,
    mem,
    panic::{self, AssertUnwindSafe},
};

use super::error::{Error, ErrorKind};

/// Runs the user's code, and turns its panic into an error. All of it that a worker runs goes through here.
#[inline(always)]
pub(crate) fn contain<T>(code: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    panic::catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|payload| Err(panicked(payload)))
}

/// [`contain`] for code that has no error of its own.
#[inline(always)]
pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Error> {
    contain(|| Ok(code()))
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<&str>().copied().or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let error = Error::new(ErrorKind::Panicked, format!("panicked: {}", text.unwrap_or("(the payload is not text)")));
    drop_quietly(payload);
    error
}

pub(crate) fn drop_quietly<T>(value: T) {
    // The second payload is leaked, since its destructor could panic in turn.
    panic::catch_unwind(AssertUnwindSafe(|| drop(value))).unwrap_or_else(mem::forget);
}
