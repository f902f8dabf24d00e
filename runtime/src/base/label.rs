//! How messages name tasks and source lines.

use std::{borrow::Cow, fmt, panic::Location};

/// A number of tasks, in words.
pub(crate) struct TaskCount(pub(crate) u64);

impl fmt::Display for TaskCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} task{}", self.0, if self.0 == 1 { "" } else { "s" })
    }
}

/// What messages call a task.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub(crate) name: Option<Cow<'static, str>>,
    pub(crate) location: &'static Location<'static>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "task {name:?} ({})", SourceLine(self.location)),
            None => write!(f, "the task at {}", SourceLine(self.location)),
        }
    }
}

/// A source location as `file:line`.
#[derive(Clone, Copy)]
pub(crate) struct SourceLine(pub(crate) &'static Location<'static>);

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.file(), self.0.line())
    }
}

impl Label {
    /// A task with no name, at the caller's line.
    #[track_caller]
    #[inline]
    pub(crate) fn here() -> Self {
        Self { name: None, location: Location::caller() }
    }

    pub(crate) fn named(name: &'static str, location: &'static Location<'static>) -> Self {
        Self { name: Some(name.into()), location }
    }
}
