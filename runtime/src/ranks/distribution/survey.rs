//! The first look at a task, which is all that most tasks need in order to be skipped or launched.

use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::{Distribution, Whole};
use crate::{data::Key, flow::SEQUENCE_STRIDE};

/// What one pass over a task's accesses shows.
#[derive(Default)]
pub(crate) struct Survey {
    /// The task's place in the program.
    pub(in crate::ranks) number: u64,
    /// The owners of the first datum that it changes, of the first that it reads, and of the first that it reduces.
    pub(super) owners: [Option<Rank>; 3],
    /// Whether this rank owns some of its data, or has to record what it does to them.
    pub(in crate::ranks) is_concerned: bool,
    /// Whether running it here takes more than launching it.
    pub(in crate::ranks) needs_plan: bool,
    /// Whether it changes a datum that each rank has for itself.
    pub(in crate::ranks) changes_local: bool,
}

impl Survey {
    /// The rank that runs the task, unless it names one or changes a local datum.
    #[inline]
    pub(in crate::ranks) fn runner(&self) -> Option<Rank> {
        self.owners[0].or(self.owners[1]).or(self.owners[2])
    }

    /// The sequence number that this rank's tasks advance to before the task is submitted.
    #[inline]
    pub(in crate::ranks) fn sequence(&self) -> u64 {
        self.number * SEQUENCE_STRIDE
    }
}

impl Distribution {
    /// Counts a task of the program, and looks at its accesses.
    #[inline]
    pub(in crate::ranks) fn survey(&mut self, keys: &[(Key, AccessMode)]) -> Survey {
        let (mut survey, me) = (Survey { number: self.tasks, ..Survey::default() }, self.me);
        self.tasks += 1;
        for &(key, mode) in keys {
            let Some((_, place)) = self.find(key) else {
                survey.changes_local |= mode.writes();
                continue;
            };
            let (&Whole { owner, is_watched, .. }, [changed, read, reduced]) = (self.whole(place), &mut survey.owners);
            match mode {
                AccessMode::Reduce => *reduced = reduced.or(Some(owner)),
                AccessMode::Read => *read = read.or(Some(owner)),
                _ => *changed = changed.or(Some(owner)),
            }
            let must_record = is_watched && (mode.writes() || !self.reducing.is_empty());
            survey.is_concerned |= owner == me || must_record;
            survey.needs_plan |= owner != me || must_record || mode == AccessMode::Reduce;
        }
        survey
    }
}
