//! A flow's task blocks, and the building of each task from its predecessors. Only the submitter comes here, so
//! nothing is locked, and a predecessor that is known to have finished costs one comparison.

use std::{collections::hash_map::Entry, ptr::NonNull, sync::Arc};

use rustc_hash::FxHashMap;
use tasklane_core::{AccessMode, WorkerId};

use super::{
    block::{Block, Identity, Job, Plan, Task, Whereabouts},
    links::{
        self, EDGES, Neighbour, Successors,
        flag::{self, Flags},
    },
    ready::{Hold, Ready},
};
use crate::{
    data::NodeId,
    graph::Journal,
    schedule::{ContextState, TaskGroup},
};

/// Few, so that a short flow is cheap to open. Each later chunk doubles the total.
const FIRST_CHUNK: usize = 4;
const LARGEST_CHUNK: usize = 256;

/// A weak name for a task, which stops matching when its block is taken back.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Ticket {
    slot: u32,
    generation: u32,
}

impl Ticket {
    pub(crate) const NONE: Self = Self { slot: u32::MAX, generation: 0 };

    pub(crate) fn slot(self) -> u32 {
        self.slot
    }
}

struct Slot {
    task: Task,
    generation: u32,
    /// The stamp of the last list of predecessors, or the last search, that met this task.
    mark: u64,
    uses: Uses,
}

/// A task's first few accesses, by which the report of a stall names data. Its job has them all, but is out of reach.
#[derive(Clone, Copy, Default)]
pub(crate) struct Uses([u32; 5]);

impl Uses {
    #[inline(always)]
    pub(crate) fn set(&mut self, index: usize, node: NodeId, writes: bool) {
        self.0.get_mut(index).into_iter().for_each(|word| *word = (node.number() + 1) << 1 | u32::from(writes));
    }

    /// Each datum, and whether the task changes it.
    pub(crate) fn iter(self) -> impl Iterator<Item = (NodeId, bool)> {
        self.0.into_iter().filter(|&word| word != 0).map(|word| (NodeId::numbered((word >> 1) - 1), word & 1 == 1))
    }
}

/// A task that is written, but has no edges yet.
#[must_use = "a dropped `Draft` is a task that never runs"]
pub(crate) struct Draft {
    pub(crate) ticket: Ticket,
    task: Task,
    pub(crate) flags: Flags,
}

impl Draft {
    pub(crate) fn identity(&self) -> &Identity {
        self.task.identity()
    }

    /// # Safety
    ///
    /// This context, and not the flow's home, has counted the task.
    pub(crate) unsafe fn place(&mut self, context: &Arc<ContextState>, tie: Option<WorkerId>, mark: Option<u32>) {
        // SAFETY: a draft is filled and not linked, and the rest is the caller's promise.
        self.flags |= unsafe { self.task.place(context, tie, mark) };
    }
}

/// A task that has yet to finish, or has only just.
pub(crate) struct Unfinished<'a> {
    pub(crate) identity: &'a Identity,
    pub(crate) whereabouts: Whereabouts,
    pub(crate) flags: Flags,
    /// Whether it is queued or running.
    pub(crate) is_runnable: bool,
    /// The core that began it.
    pub(crate) worker: Option<WorkerId>,
    pub(crate) slot: u32,
    pub(crate) uses: Uses,
}

/// The question of which tasks lead to one task. Its answers are kept in the slots' marks.
#[derive(Clone, Copy)]
pub(crate) struct Search {
    leads: u64,
    misses: u64,
}

pub(crate) struct Slab {
    flow: Arc<TaskGroup>,
    chunks: Vec<NonNull<[Block]>>,
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// Empty between calls; kept for its capacity.
    returned: Vec<u32>,
    /// Blocks in use, which includes finished tasks that haven't been taken back.
    live: usize,
    sequence: u64,
    stamp: u64,
    /// Those of the task being built.
    predecessors: Vec<Neighbour>,
    /// Tasks that were ready at once. The flow hands them to the scheduler.
    pub(crate) ready: Vec<Ready>,
    pub(crate) journal: Option<Box<Journal>>,
}

// SAFETY: the pointers are to blocks that the slab owns, whose jobs are `Send`.
unsafe impl Send for Slab {}

impl Slab {
    pub(crate) fn new(flow: Arc<TaskGroup>) -> Self {
        Self {
            flow,
            chunks: Vec::new(),
            slots: Vec::new(),
            free: Vec::new(),
            returned: Vec::new(),
            live: 0,
            sequence: 0,
            stamp: 1,
            predecessors: Vec::new(),
            ready: Vec::new(),
            journal: None,
        }
    }

    #[inline]
    pub(crate) fn live(&self) -> usize {
        self.live
    }

    /// The sequence number of the latest task.
    #[inline]
    pub(crate) fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Makes later sequence numbers greater than this one.
    #[inline]
    pub(crate) fn advance(&mut self, sequence: u64) {
        self.sequence = self.sequence.max(sequence);
    }

    /// If no task is queued, running or in the middle of finishing: two numbers that change when one is submitted or ends.
    pub(crate) fn standstill(&self) -> Option<[u64; 2]> {
        let returned = self.flow.returns.count();
        let links = || self.slots.iter().map(|slot| slot.task.links());
        let unfinished = links().filter(|links| !links.is_finished()).count();
        (unfinished + returned == self.live && !links().any(|links| links.is_runnable()))
            .then_some([self.sequence, unfinished as u64])
    }

    /// False means that the task has finished. True means nothing.
    #[inline]
    pub(crate) fn is_live(&self, ticket: Ticket) -> bool {
        self.slots.get(ticket.slot as usize).is_some_and(|slot| slot.generation == ticket.generation)
    }

    pub(crate) fn is_finished(&self, ticket: Ticket) -> bool {
        !self.is_live(ticket) || self.slots[ticket.slot as usize].task.links().is_finished()
    }

    /// Makes the task being built follow this one.
    #[inline(always)]
    pub(crate) fn follow(&mut self, ticket: Ticket) {
        if let Some(slot) = self.slots.get_mut(ticket.slot as usize)
            && slot.generation == ticket.generation
            && slot.mark != self.stamp
        {
            slot.mark = self.stamp;
            self.predecessors.push(Neighbour { task: slot.task.0.cast(), explicit: false });
        }
    }

    /// Makes the task being built follow this one and share its failure. Returns false if that has finished already.
    /// These come before the other predecessors, so that a task that is both gets the stronger edge.
    pub(crate) fn follow_explicitly(&mut self, slot: u32, sequence: u64) -> bool {
        let Some(slot) = self.slots.get_mut(slot as usize) else { return false };
        let links = slot.task.links();
        // A join leaves the identity of the block's previous task in place.
        if slot.task.identity().sequence != sequence || links.flags() & flag::JOIN != 0 || links.is_finished() {
            return false;
        }
        if slot.mark != self.stamp {
            slot.mark = self.stamp;
            self.predecessors.push(Neighbour { task: slot.task.0.cast(), explicit: true });
        }
        true
    }

    /// Writes a task, which the caller must go on to [`launch`](Self::launch). It is never its own predecessor.
    ///
    /// # Safety
    ///
    /// The flow will wait for the task before anything that the job borrows is gone, and by its launch the predecessors
    /// will include every earlier task that conflicts with it. Unless it is a chore or is yet to be
    /// [placed](Draft::place), the flow's home has counted it.
    #[inline(always)]
    pub(crate) unsafe fn draft(&mut self, plan: Plan, job: impl Job) -> Draft {
        let ((ticket, task), flags) = (self.allocate(), plan.flags);
        self.sequence += 1;
        // SAFETY: the block is unused, and the caller answers for the borrows.
        unsafe { task.fill(job, plan, &self.flow.home, self.sequence) };
        Draft { ticket, task, flags }
    }

    #[inline(always)]
    pub(crate) fn uses(&mut self, draft: &Draft) -> &mut Uses {
        &mut self.slots[draft.ticket.slot as usize].uses
    }

    /// Starts a task behind the predecessors given so far. It also waits for the release of the `holds` that this returns.
    #[inline(always)]
    pub(crate) fn launch(
        &mut self,
        Draft { task, flags, .. }: Draft,
        holds: u32,
    ) -> impl Iterator<Item = Hold> + use<> {
        if self.link(task, flags, holds) {
            self.ready.push(Ready(task));
        }
        (0..holds).map(move |_| Hold(task))
    }

    /// Drafts a task and launches it at once. A trace has it as the next writer of a node, if it is given one that the journal knows.
    ///
    /// # Safety
    ///
    /// As for [`draft`](Self::draft).
    pub(crate) unsafe fn spawn(&mut self, plan: Plan, job: impl Job, written: Option<NodeId>) -> Ticket {
        // SAFETY: the caller's promise.
        let draft = unsafe { self.draft(plan, job) };
        let (ticket, Identity { label, sequence, .. }) = (draft.ticket, draft.identity());
        let usage = written.map(|node| (node, AccessMode::Update));
        self.journal.iter_mut().for_each(|journal| journal.task(label, *sequence, true, usage.as_slice()));
        drop(self.launch(draft, 0));
        ticket
    }

    /// Stands one task for all the predecessors given so far, building a join only if there are several.
    pub(crate) fn join(&mut self) -> Ticket {
        self.forget_finished();
        if let [only] = self.predecessors[..] {
            self.clear_predecessors();
            let slot = Task(only.task.cast()).slot();
            return Ticket { slot, generation: self.slots[slot as usize].generation };
        }
        self.build_join(flag::JOIN)
    }

    /// Stands a join that wakes the submitter for all the predecessors given so far. If they are just such a join, it
    /// serves again.
    pub(crate) fn join_awaited(&mut self) -> Ticket {
        self.forget_finished();
        if matches!(self.predecessors[..], [only] if Task(only.task.cast()).links().flags() & flag::AWAITED != 0) {
            return self.join();
        }
        self.build_join(flag::JOIN | flag::AWAITED)
    }

    fn build_join(&mut self, flags: Flags) -> Ticket {
        if self.predecessors.is_empty() {
            self.clear_predecessors();
            return Ticket::NONE;
        }
        let (ticket, task) = self.allocate();
        if self.link(task, flags, 0) {
            self.finish_join(task);
        }
        ticket
    }

    /// Finishes a join whose predecessors all finished while it was being linked, so that nothing follows it yet.
    fn finish_join(&mut self, join: Task) {
        join.links().close(join.links().flags() & flag::DOOMED != 0);
        self.flow.returns.give(&[join.slot()]);
    }

    #[inline(always)]
    fn link(&mut self, task: Task, flags: Flags, holds: u32) -> bool {
        if self.predecessors.len() > EDGES {
            self.funnel();
        }
        // SAFETY: the task is unused, and no block is taken back between listing a predecessor and here.
        let ready = unsafe { links::link(task.0.cast(), flags, &self.predecessors, holds) };
        self.clear_predecessors();
        ready
    }

    /// Gathers the predecessors under a tree of joins, until a task has edges enough for them.
    #[inline(never)]
    fn funnel(&mut self) {
        self.forget_finished();
        let mut gathered = 0;
        while self.predecessors.len() - gathered > EDGES {
            let (_, join) = self.allocate();
            let group = &self.predecessors[gathered..gathered + EDGES];
            let explicit = group.iter().any(|predecessor| predecessor.explicit);
            // SAFETY: as in `link`.
            if unsafe { links::link(join.0.cast(), flag::JOIN, group, 0) } {
                self.finish_join(join);
            }
            self.predecessors.push(Neighbour { task: join.0.cast(), explicit });
            gathered += EDGES;
        }
        self.predecessors.drain(..gathered);
    }

    fn forget_finished(&mut self) {
        self.predecessors.retain(|other| other.explicit || !Task(other.task.cast()).links().is_finished());
    }

    #[inline]
    fn clear_predecessors(&mut self) {
        self.predecessors.clear();
        self.stamp += 1;
    }

    #[inline(always)]
    fn allocate(&mut self) -> (Ticket, Task) {
        let slot = self.free.pop().unwrap_or_else(|| self.grow());
        if let Some(&later) = self.free.get(self.free.len().wrapping_sub(3)) {
            // Its lines are probably with the core that ran it last.
            self.slots[later as usize].task.prefetch_whole();
        }
        self.live += 1;
        let Slot { task, generation, mark, uses } = &mut self.slots[slot as usize];
        (*mark, *uses) = (self.stamp, Uses::default());
        (Ticket { slot, generation: *generation }, *task)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let first = u32::try_from(self.slots.len()).expect("memory runs out long before slot numbers do");
        let slots = first..first + self.slots.len().clamp(FIRST_CHUNK, LARGEST_CHUNK) as u32;
        let blocks: Box<[Block]> = slots.clone().map(|slot| Block::new(&self.flow, slot)).collect();
        let chunk = NonNull::from(Box::leak(blocks));
        self.chunks.push(chunk);
        // SAFETY: each index is within the chunk.
        let tasks = (0..chunk.len()).map(|index| Task(unsafe { chunk.cast().add(index) }));
        self.slots.extend(tasks.map(|task| Slot { task, generation: 1, mark: 0, uses: Uses::default() }));
        self.free.extend(slots.skip(1).rev());
        first
    }

    /// Takes finished blocks back if the next task would otherwise need a new one. Not while a task is being built.
    #[inline]
    pub(crate) fn replenish(&mut self) {
        if self.free.is_empty() {
            self.reclaim();
        }
    }

    /// Takes back the blocks of finished tasks. Not while a task is being built.
    pub(crate) fn reclaim(&mut self) {
        if self.flow.returns.count() == 0 {
            return;
        }
        assert!(self.predecessors.is_empty());
        self.flow.returns.take(&mut self.returned);
        self.live -= self.returned.len();
        for index in self.returned.drain(..) {
            let slot = &mut self.slots[index as usize];
            slot.generation += 1;
            // A block whose generations have run out is left unused, so that no old ticket ever matches again.
            if slot.generation != u32::MAX {
                self.free.push(index);
            }
        }
    }

    /// Frees every block if none is in use and there are more than `keep`. If so, the caller must forget its tickets.
    #[must_use]
    pub(crate) fn shrink(&mut self, keep: usize) -> bool {
        let shrinks = self.live == 0 && self.slots.len() > keep.max(LARGEST_CHUNK);
        if shrinks {
            let kept = (self.sequence, self.stamp, self.journal.take());
            *self = Self::new(self.flow.clone());
            (self.sequence, self.stamp, self.journal) = kept;
        }
        shrinks
    }

    /// The tasks that are queued or running.
    pub(crate) fn runnable(&self) -> impl Iterator<Item = Unfinished<'_>> {
        self.slots.iter().filter(|slot| slot.task.links().is_runnable()).filter_map(describe)
    }

    /// Starts asking which tasks the `goals` wait for.
    pub(crate) fn search(&mut self, goals: [Ticket; 2]) -> Search {
        let search = Search { leads: self.stamp + 1, misses: self.stamp + 2 };
        self.stamp += 3;
        for goal in goals {
            if self.is_live(goal) {
                self.slots[goal.slot as usize].mark = search.leads;
            }
        }
        search
    }

    /// Whether the search's goal waits for this task of this flow.
    pub(crate) fn is_needed(&mut self, search: Search, task: &Ready) -> bool {
        self.leads(search, task.0.slot())
    }

    /// All the slots, or those that a search's goal waits for.
    pub(crate) fn needed(&mut self, search: Option<Search>) -> Vec<u32> {
        (0..self.slots.len() as u32).filter(|&slot| search.is_none_or(|search| self.leads(search, slot))).collect()
    }

    /// The unfinished tasks in these slots.
    pub(crate) fn describe(&self, slots: &[u32]) -> Vec<Unfinished<'_>> {
        slots.iter().filter_map(|&slot| describe(&self.slots[slot as usize])).collect()
    }

    /// By slot, the earliest unfinished task that each waits for directly, or by way of joins.
    pub(crate) fn blockers(&self) -> FxHashMap<u32, u32> {
        let (mut tasks, mut blockers) = (Vec::from_iter(self.slots.iter().filter_map(describe)), FxHashMap::default());
        tasks.sort_by_key(|task| task.identity.sequence);
        for task in tasks {
            let mut open = vec![self.slots[task.slot as usize].task.links().successors()];
            while let Some(successors) = open.last_mut() {
                // SAFETY: this is the submitter, and it reuses no task during the walk.
                let Some(next) = unsafe { successors.next() }.map(|edge| Task(edge.task.cast())) else {
                    open.pop();
                    continue;
                };
                if let Entry::Vacant(entry) = blockers.entry(next.slot()) {
                    entry.insert(task.slot);
                    open.extend((next.links().flags() & flag::JOIN != 0).then(|| next.links().successors()));
                }
            }
        }
        blockers
    }

    /// A depth-first walk along successors, which visits each task once in a whole search.
    fn leads(&mut self, search: Search, start: u32) -> bool {
        let mut path: Vec<(u32, Successors)> = Vec::new();
        let mut next = Some(start);
        loop {
            if let Some(index) = next {
                let slot = &mut self.slots[index as usize];
                if slot.mark == search.leads {
                    path.iter().for_each(|&(index, _)| self.slots[index as usize].mark = search.leads);
                    return true;
                } else if slot.mark != search.misses {
                    slot.mark = search.misses;
                    path.push((index, slot.task.links().successors()));
                }
            }
            let Some((_, successors)) = path.last_mut() else { return false };
            // SAFETY: this is the submitter, and it reuses no task during the walk.
            next = unsafe { successors.next() }.map(|edge| Task(edge.task.cast()).slot());
            if next.is_none() {
                path.pop();
            }
        }
    }
}

/// None for a join, or for a task that has finished.
fn describe(Slot { task, uses, .. }: &Slot) -> Option<Unfinished<'_>> {
    let (flags, is_runnable) = (task.links().flags(), task.links().is_runnable());
    let is_unfinished = !task.links().is_finished() && flags & flag::JOIN == 0;
    let (worker, slot, uses) = (task.links().begun_by().map(WorkerId::new), task.slot(), *uses);
    is_unfinished.then(|| Unfinished {
        identity: task.identity(),
        whereabouts: task.whereabouts(),
        flags,
        is_runnable,
        worker,
        slot,
        uses,
    })
}

impl Drop for Slab {
    fn drop(&mut self) {
        assert_eq!(self.live, 0, "a flow waits for its tasks before it frees them");
        for chunk in self.chunks.drain(..) {
            // SAFETY: it came from a box, and no block is in use.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
