//! Cancelling a flow from elsewhere.

use std::{fmt, sync::Arc};

use crate::schedule::TaskGroup;

/// Cancels a flow from any thread. A long task can also ask it whether to stop early.
///
/// ```
/// # let runtime = tasklane::Runtime::new()?;
/// let outcome = runtime.scope(|flow| {
///     let canceller = flow.canceller();
///     let first = flow.task(()).run(move |()| canceller.cancel());
///     flow.task(()).after(first).run(|()| unreachable!());
/// });
/// assert_eq!(outcome.unwrap_err().kind(), tasklane::ErrorKind::Cancelled);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone)]
pub struct Canceller(pub(super) Arc<TaskGroup>);

impl Canceller {
    /// Does what [`Flow::cancel`](crate::Flow::cancel) does, or nothing if the flow has ended.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Whether the flow has been cancelled, and no wait has reported that yet.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").field("flow", &self.0.id()).finish()
    }
}
