//! What a device's engine and the planner do with a task, including taking it before it is ready.

use rustc_hash::FxHashMap;
use tasklane_core::{AccessMode, WorkerId};

use super::{
    block::{Berth, Task},
    links::flag,
    ready::Ready,
};
use crate::{
    data::record::Record,
    offload::offer::{Offer, Terms},
};

/// How many of a task's successors a scout looks at. A task with more makes ready work enough.
const BREADTH: usize = 32;

impl Ready {
    #[inline]
    pub(crate) fn is_offer(&self) -> bool {
        self.flags() & flag::OFFER != 0
    }

    pub(crate) fn roams(&self) -> bool {
        self.flags() & flag::ROAMS != 0
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.flags() & flag::ADOPTED != 0
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.flags() & flag::HOPELESS != 0
    }

    /// Marks it as one that any core can finish, since it will only fail.
    pub(crate) fn abandon(self) -> Self {
        self.0.links().raise(flag::HOPELESS);
        self.set_berth(Berth::Device);
        self
    }

    pub(crate) fn set_berth(&self, berth: Berth) {
        let (links, wanted) = (self.0.links(), [0, flag::ON_DEVICE, flag::STRANDED][berth as usize]);
        let change = links.flags() & (flag::ON_DEVICE | flag::STRANDED) ^ wanted;
        if change != 0 {
            links.toggle(change);
        }
    }

    /// It must be an [offer](Self::is_offer) that isn't running.
    pub(crate) fn offer(&mut self) -> &mut dyn Offer {
        // SAFETY: the job is ours, and alive.
        unsafe { self.job().as_mut() }.offer().expect("it is an offer")
    }

    /// As for [`offer`](Self::offer).
    pub(crate) fn terms(&self) -> &Terms {
        // SAFETY: as above.
        unsafe { self.job().as_ref() }.terms().expect("it is an offer")
    }

    /// It mustn't be running.
    pub(crate) fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        // SAFETY: as above.
        unsafe { self.job().as_ref() }.touches(visit);
    }

    /// Whether finishing it now would find that it is to be skipped or refused.
    pub(crate) fn is_void(&self) -> bool {
        let (flow, mut is_poisoned) = (self.flow(), false);
        if !flow.is_calm() {
            self.touches(&mut |record, _| is_poisoned |= flow.vouch_for(record).is_err());
        }
        is_poisoned || flow.is_cancelled() || self.flags() & flag::DOOMED != 0 || self.refusal(self.flags()).is_some()
    }

    /// Tells the observers that it is ready.
    pub(crate) fn note_ready(&self) {
        if self.domain().is_observed() && !self.is_chore() {
            let info = self.info();
            self.domain().observers.audience().tell(|observer| observer.pushed(&info));
        }
    }

    /// From now on it counts as running.
    pub(crate) fn note_launch(&self, worker: WorkerId) {
        self.0.links().raise(flag::LAUNCHED);
        if self.domain().is_observed() {
            let info = self.info();
            self.domain().observers.audience().tell(|observer| observer.popped(worker, &info));
        }
    }
}

/// Finds the tasks that wait for nothing but some that one thread holds.
///
/// A task's `pending` counts all its edges from before the first is pushed. So if it equals the edges seen here, the
/// submitter is done with the task, and no other thread can take it to zero: the task is as good as ours.
#[derive(Default)]
pub(crate) struct Scout {
    edges: FxHashMap<usize, u32>,
    found: Vec<Task>,
}

impl Scout {
    pub(crate) fn clear(&mut self) {
        self.edges.clear();
        self.found.clear();
    }

    /// # Safety
    ///
    /// Until the scout is cleared, the task is not visited again, and is not finished. If a successor is adopted, the same
    /// thread finishes the task, and then leaves the successor to its adopter.
    pub(crate) unsafe fn visit(&mut self, task: &Ready) {
        // A mark's observer must act before any successor starts.
        if task.flags() & flag::MARKED != 0 {
            return;
        }
        let mut successors = task.0.links().successors();
        // SAFETY: the task is unfinished, so none of its edges has been released.
        for edge in std::iter::from_fn(|| unsafe { successors.next() }).take(BREADTH) {
            let successor = Task(edge.task.cast());
            let edges = self.edges.entry(edge.task.addr().get()).and_modify(|edges| *edges += 1).or_insert(1);
            let barred = flag::JOIN | flag::ADOPTED | flag::WANTS_TURN | flag::DOOMED | flag::ABANDONED;
            if successor.links().awaits_only(*edges)
                && successor.links().flags() & (barred | flag::OFFER) == flag::OFFER
            {
                self.found.push(successor);
            }
        }
    }

    /// The most urgent of them that is `wanted`. It mustn't be finished before its predecessors.
    pub(crate) fn adopt(&mut self, mut wanted: impl FnMut(&mut Ready) -> bool) -> Option<Ready> {
        self.found.sort_by_key(|task| (task.header().priority, std::cmp::Reverse(task.identity().sequence)));
        std::iter::from_fn(|| self.found.pop()).map(Ready).find_map(|mut task| {
            let mut is_made = true;
            task.touches(&mut |record, _| is_made &= record.is_made());
            (is_made && wanted(&mut task)).then(|| {
                task.0.links().raise(flag::ADOPTED);
                task
            })
        })
    }
}
