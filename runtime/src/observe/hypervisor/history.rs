//! What a hypervisor remembers of its moves, so that no worker goes back and forth and no context stays empty.

use std::{collections::HashMap, time::Duration};

use tasklane_core::WorkerId;

use crate::{
    base::{Instant, now},
    schedule::Context,
};

/// How many periods a worker stays where it has been moved.
const STAY: u32 = 4;

/// That doubles each time that it is moved again soon, this many times at most.
const DOUBLINGS: u32 = 7;

#[derive(Default)]
pub(super) struct MoveHistory {
    /// When each worker was last moved, and how often its stay has doubled.
    moves: HashMap<WorkerId, (Instant, u32)>,
    /// One for each context that a move has left with no cores or no devices, and that has had none since.
    last_workers: Vec<LastWorker>,
}

/// The last core or the last device of a context, and where it went.
pub(super) struct LastWorker {
    pub(super) worker: WorkerId,
    pub(super) emptied: Context,
    pub(super) moved_to: Context,
}

impl LastWorker {
    /// Whether its context still has no worker of its sort.
    fn is_missed(&self) -> bool {
        self.emptied.state().members_like(self.worker).is_empty()
    }
}

impl MoveHistory {
    /// Whether a worker has stayed long enough to be moved again. A context with no workers waits for no more than the
    /// shortest stay.
    pub(super) fn allows(&self, worker: WorkerId, period: Duration, is_starved: bool) -> bool {
        let stay = |doublings: u32| period * (STAY << if is_starved { 0 } else { doublings });
        self.moves.get(&worker).is_none_or(|&(moved, doublings)| now() - moved >= stay(doublings))
    }

    /// Notes a move that has been made.
    pub(super) fn note(&mut self, worker: WorkerId, from: &Context, to: &Context, period: Duration) {
        let now = now();
        let is_recent = |&&(moved, doublings): &&(Instant, u32)| now - moved < 4 * period * (STAY << doublings);
        let doublings = self.moves.get(&worker).filter(is_recent).map_or(0, |&(_, doublings)| doublings + 1);
        self.moves.insert(worker, (now, doublings.min(DOUBLINGS)));
        if from.state().members_like(worker).is_empty() {
            self.last_workers.push(LastWorker { worker, emptied: from.clone(), moved_to: to.clone() });
        }
    }

    /// Forgets the last workers that are no longer missed, and takes out those of the rest that `is_due` picks.
    pub(super) fn take_last_workers(&mut self, is_due: impl Fn(WorkerId) -> bool) -> impl Iterator<Item = LastWorker> {
        self.last_workers.retain(LastWorker::is_missed);
        self.last_workers.extract_if(.., move |last| is_due(last.worker))
    }

    /// Takes out all the last workers, and yields each that is still missed when its turn comes.
    pub(super) fn drain_last_workers(&mut self) -> impl Iterator<Item = LastWorker> {
        self.last_workers.drain(..).filter(LastWorker::is_missed)
    }
}
