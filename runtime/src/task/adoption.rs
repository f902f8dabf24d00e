//! What a device's engine and the planner do with a task, including taking it before it is ready.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tasklane_core::{AccessMode, WorkerId};

use super::{
    block::{Placement, Task},
    links::flag,
    ready::Ready,
};
use crate::{
    data::Record,
    offload::{Offer, Terms},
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

    /// Its predecessors have finished.
    pub(crate) fn disown(&self) {
        self.0.links().lower(flag::ADOPTED);
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.flags() & flag::HOPELESS != 0
    }

    /// Marks it as one that any core can finish, since it will only fail.
    pub(crate) fn abandon(self) -> Self {
        self.0.links().raise(flag::HOPELESS);
        self.set_placement(Placement::Device);
        self
    }

    pub(crate) fn set_placement(&self, placement: Placement) {
        let (links, wanted) = (self.0.links(), [0, flag::ON_DEVICE, flag::STRANDED][placement as usize]);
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
        if !flow.is_healthy() {
            self.touches(&mut |record, _| is_poisoned |= flow.check_poison(record).is_err());
        }
        is_poisoned || flow.is_cancelled() || self.flags() & flag::DOOMED != 0 || self.refusal(self.flags()).is_some()
    }

    /// Tells the observers that it is ready.
    pub(crate) fn note_ready(&self) {
        if self.context().is_observed() && !self.is_chore() {
            let info = self.info();
            self.context().observers.audience().tell(|observer| observer.pushed(&info));
        }
    }

    /// From now on it counts as running.
    pub(crate) fn note_launch(&self, worker: WorkerId) {
        self.0.links().raise(flag::LAUNCHED);
        if self.context().is_observed() {
            let info = self.info();
            self.context().observers.audience().tell(|observer| observer.popped(worker, &info));
        }
    }
}

type Predecessors = SmallVec<[Task; 2]>;

/// Finds the tasks that wait for nothing but some that one thread holds.
///
/// A task's `pending` counts all its edges from before the first is pushed. So if it equals the edges seen here, the
/// submitter is done with the task, and no other thread can take it to zero: the task is as good as ours.
#[derive(Default)]
pub(crate) struct Scout {
    /// The tasks that have been visited, by their successor.
    edges: FxHashMap<usize, Predecessors>,
    found: Vec<(Task, Predecessors)>,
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
            let edges = self.edges.entry(edge.task.addr().get()).or_default();
            edges.push(task.0);
            let barred = flag::JOIN | flag::ADOPTED | flag::WANTS_TURN | flag::DOOMED | flag::ABANDONED;
            if successor.links().awaits_only(edges.len() as u32)
                && successor.links().flags() & (barred | flag::OFFER) == flag::OFFER
            {
                successor.prefetch_job();
                self.found.push((successor, std::mem::take(edges)));
            }
        }
    }

    /// The most urgent of them that is `wanted`. It mustn't be finished before its predecessors.
    ///
    /// It may yet turn out that one of those failed, and that it should have been skipped. So it must change no datum that
    /// such a failure wouldn't spoil anyway.
    pub(crate) fn adopt(&mut self, mut wanted: impl FnMut(&mut Ready) -> bool) -> Option<Ready> {
        self.found
            .sort_unstable_by_key(|(task, _)| (task.header().priority, std::cmp::Reverse(task.identity().sequence)));
        let changes = |mode| matches!(mode, AccessMode::Write | AccessMode::Update);
        let spoils = |task: Task, key: usize| {
            let mut spoils = false;
            Ready(task).touches(&mut |record, mode| spoils |= changes(mode) && record.key() == key);
            spoils
        };
        std::iter::from_fn(|| self.found.pop()).find_map(|(task, predecessors)| {
            let (mut task, mut is_safe) = (Ready(task), true);
            task.touches(&mut |record, mode| {
                is_safe &=
                    record.is_made() && (!changes(mode) || predecessors.iter().all(|&task| spoils(task, record.key())));
            });
            (is_safe && wanted(&mut task)).then(|| {
                task.0.links().raise(flag::ADOPTED);
                // SAFETY: it is unfinished, so none of its edges has been released.
                unsafe { task.0.links().successors().next() }.inspect(|next| Task(next.task.cast()).prefetch());
                task
            })
        })
    }
}
