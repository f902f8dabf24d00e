//! A block whose size the user's data decide may be refused, and that is an error and not an abort.
#![cfg(not(loom))]

mod collectives;
#[cfg(feature = "sim")]
mod files;
mod refusal;
mod splits;
mod traces;
mod transfers;

use tasklane::{Builder, Error, ErrorKind, Runtime};

fn builder() -> Builder {
    Runtime::builder().workers(1).devices("none")
}

/// Checks that the error is for a lack of memory, and that it gives the size and the `purpose`.
#[track_caller]
fn assert_no_memory(error: &Error, purpose: &str) {
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{text}");
    assert!(text.contains("found no memory for") && text.contains("bytes") && text.contains(purpose), "{text}");
}
