//! The names of the built-in scheduling policies, one of which is a setting.

use std::{fmt, str::FromStr};

use super::error::{Error, ErrorKind};

/// A policy that comes with the runtime. It parses from the name that it prints.
///
/// Between the cores and the devices, `shuffle` chooses at random, and those that have no models take the shortest queue.
///
/// ```
/// use tasklane::policy::Builtin;
///
/// assert_eq!("shuffle:7".parse::<Builtin>()?, Builtin::Shuffle { seed: 7 });
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Builtin {
    /// `earliest-finish`: a task with [several bodies](crate::Bodies) goes to the cores or the device that would finish it
    /// first, counting its copies and the queued work of at least its priority. Otherwise it is `work-stealing`.
    #[default]
    EarliestFinish,
    /// `work-stealing`: a task stays with the worker that made it ready, and an idle worker steals from the nearest.
    /// Priorities are followed closely, but not strictly. It is by far the cheapest.
    WorkStealing,
    /// `central`: one queue, in the order in which tasks became ready. Priorities are ignored.
    Central,
    /// `priority`: one queue, with the highest priority first, and otherwise as `central`.
    Priority,
    /// `shuffle` or `shuffle:SEED`: a random order, to expose accesses that a program forgot to declare.
    Shuffle {
        /// With the order of submission, it decides which of two ready tasks goes first.
        seed: u64,
    },
}

impl Builtin {
    pub(crate) fn steals(self) -> bool {
        matches!(self, Self::EarliestFinish | Self::WorkStealing)
    }
}

impl fmt::Display for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EarliestFinish => f.write_str("earliest-finish"),
            Self::WorkStealing => f.write_str("work-stealing"),
            Self::Central => f.write_str("central"),
            Self::Priority => f.write_str("priority"),
            Self::Shuffle { seed } => write!(f, "shuffle:{seed}"),
        }
    }
}

impl FromStr for Builtin {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = match name.trim().to_ascii_lowercase().as_str() {
            "earliest-finish" => Some(Self::EarliestFinish),
            "work-stealing" => Some(Self::WorkStealing),
            "central" => Some(Self::Central),
            "priority" => Some(Self::Priority),
            "shuffle" => Some(Self::Shuffle { seed: 0 }),
            other => other.strip_prefix("shuffle:").and_then(|seed| Some(Self::Shuffle { seed: seed.parse().ok()? })),
        };
        known.ok_or_else(|| {
            let cure =
                "give earliest-finish, work-stealing, central, priority, shuffle, or shuffle:SEED with a whole number";
            Error::new(ErrorKind::InvalidArgument, format!("there is no policy {name:?}; {cure}"))
        })
    }
}
