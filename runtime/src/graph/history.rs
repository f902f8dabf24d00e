//! Finding a task's predecessors. Each datum remembers its last writer and its readers since, privately to the flow, so
//! this takes no lock, atomic or hash.
//!
//! # Parts
//!
//! A datum and its parts overlap, and each has its own history. As with a cache line, a node's [`Rights`] say which
//! accesses its history alone can order. An access that lacks them first *acquires* them: it folds in the histories of
//! the nodes that overlap, and takes away their conflicting rights. So a run of accesses to tiles, or to the whole, pays
//! once, and only tasks that really share an element are ordered.
//!
//! # Groups
//!
//! A run of `commute` accesses, or of `reduce` accesses with one reduction, is a group. To the history it is a write that
//! opens it, a read for each member, and a write that closes it, which is a task of the runtime's own.

use std::{collections::BTreeSet, mem, panic::Location, sync::Arc};

use tasklane_core::{AccessMode, WorkerId};

use crate::{
    base::{Error, Label},
    data::{DataTree, NodeId, Record, RecordRef},
    flow::Claim,
    schedule::{Pace, TaskGroup},
    task::{Flags, Job, Plan, Slab, Ticket, flag},
};

/// More readers than this are stood for by one join before other nodes inherit them.
const MANY_READERS: usize = 2;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Rights {
    None,
    /// A group is open, and no node that overlaps has any rights.
    Group,
    /// No node that overlaps has been written since this one last looked.
    Read,
    /// No node that overlaps has been touched since this one last looked.
    Write,
}

impl Rights {
    #[inline]
    pub(crate) fn to(mode: AccessMode) -> Self {
        match mode {
            AccessMode::Read => Self::Read,
            AccessMode::Commute | AccessMode::Reduce => Self::Group,
            _ => Self::Write,
        }
    }
}

pub(crate) struct History {
    pub(crate) rights: Rights,
    /// What a task that names this node must be flagged with. They are among the low ones, to keep a node in one line.
    flags: u16,
    /// The number of the last submission to name this node, which is even, plus one if that may write it.
    named: u32,
    /// What a reader must follow: the last writer, and whatever was inherited from other nodes since.
    writer: Ticket,
    /// The last writer alone. Other nodes inherit this, since they may not overlap what this one inherited.
    own_writer: Ticket,
    /// Each follows the writer of its time, so a writer that follows them needn't.
    readers: Vec<Ticket>,
}

impl History {
    pub(crate) fn new(is_root: bool, is_declared: bool) -> Self {
        let rights = if is_root { Rights::Write } else { Rights::None };
        let flags = if is_declared { flag::DECLARED as u16 } else { 0 };
        Self { rights, flags, named: 0, writer: Ticket::NONE, own_writer: Ticket::NONE, readers: Vec::new() }
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> Flags {
        self.flags.into()
    }

    pub(crate) fn roams(&self) -> bool {
        self.flags() & flag::ROAMS != 0
    }

    pub(crate) fn note_made(&mut self) {
        self.flags &= !(flag::DECLARED as u16);
    }

    pub(crate) fn let_roam(&mut self) {
        self.flags |= flag::ROAMS as u16;
    }

    pub(crate) fn clear(&mut self) {
        (self.writer, self.own_writer, self.readers) = (Ticket::NONE, Ticket::NONE, Vec::new());
    }

    /// A join that wakes the submitter when an access, to which this has the rights, may begin. It takes the place of the
    /// tasks that it stands for, so that asking again and again builds no more.
    pub(crate) fn await_turn(&mut self, rights: Rights, tasks: &mut Slab) -> Ticket {
        self.precede(rights, tasks);
        let join = tasks.join_awaited();
        if rights == Rights::Write && !self.readers.is_empty() {
            self.readers.clear();
            self.readers.push(join);
        } else {
            self.writer = join;
        }
        join
    }

    /// Adds a reader that has followed no writer, and so must not stand for one.
    pub(crate) fn add_bystander(&mut self, task: Ticket) {
        self.readers.extend([self.writer, task]);
    }

    /// Notes an access of a submission, and says whether it may clash with an earlier one of the same. That can be a
    /// false alarm, since the numbers wrap around.
    #[inline(always)]
    pub(crate) fn name(&mut self, submission: u32, writes: bool) -> bool {
        let before = mem::replace(&mut self.named, submission | u32::from(writes));
        before | u32::from(writes) == submission | 1
    }

    /// Makes the task being built follow all that conflicts with an access, to which this has the rights.
    #[inline(always)]
    pub(crate) fn precede(&self, rights: Rights, tasks: &mut Slab) {
        if rights == Rights::Write && !self.readers.is_empty() {
            self.readers.iter().for_each(|&reader| tasks.follow(reader));
        } else {
            tasks.follow(self.writer);
        }
    }

    #[inline(always)]
    pub(crate) fn record(&mut self, rights: Rights, task: Ticket, tasks: &Slab) {
        if rights == Rights::Write {
            (self.writer, self.own_writer) = (task, task);
            self.readers.clear();
        } else {
            if self.readers.len() == self.readers.capacity() {
                self.prune(tasks);
            }
            self.readers.push(task);
        }
    }

    /// Drops finished readers, and leaves room for as many again, so that the list follows the tasks in flight.
    #[inline(never)]
    fn prune(&mut self, tasks: &Slab) {
        self.readers.retain(|&reader| tasks.is_live(reader));
        self.readers.reserve(self.readers.len());
    }
}

/// The accumulators of a `reduce` group.
pub(crate) trait Merge: Send + Sync {
    /// # Safety
    ///
    /// The group's members are over, and the caller has the datum to itself.
    unsafe fn merge_into(&self, record: &Record) -> Result<(), Error>;
}

pub(crate) struct AccessGroup {
    /// The address of its reduction, or 0 for `commute`.
    pub(crate) kind: usize,
    /// How many more members it takes.
    pub(crate) room: usize,
    pub(crate) merge: Option<Arc<dyn Merge>>,
    pub(crate) location: &'static Location<'static>,
}

struct Closing {
    record: RecordRef,
    merge: Option<Arc<dyn Merge>>,
    /// The run of accesses goes on in another group, so this must do nothing to the later members that an earlier one
    /// wouldn't. Where a run is cut depends on the settings.
    is_cut: bool,
}

impl Job for Closing {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        if !self.is_cut {
            flow.seal(&self.record);
        }
        match self.merge.take() {
            // SAFETY: this task follows every member, as a writer.
            Some(merge) if flow.check_poison(&self.record).is_ok() && !flow.is_dry() => unsafe {
                merge.merge_into(&self.record)
            },
            _ => Ok(()),
        }
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        visit(&self.record, if self.is_cut { AccessMode::Reduce } else { AccessMode::Update });
    }
}

/// All that only the submitter touches. The tasks come first, so that they are known to be over before data are dropped.
pub(crate) struct Graph {
    pub(crate) tasks: Slab,
    pub(crate) data: DataTree,
    /// The accesses of the task being submitted.
    pub(crate) uses: Vec<(NodeId, AccessMode)>,
    /// Its number, for [`History::name`].
    pub(crate) submission: u32,
    /// The data that the submitter is holding.
    pub(crate) claims: Vec<Claim>,
    pub(crate) pace: Pace,
    /// By node: the sequence number of the latest task when it was last released.
    pub(crate) vacated: Vec<u64>,
    groups: BTreeSet<NodeId>,
}

impl Graph {
    pub(crate) fn new(flow: &Arc<TaskGroup>) -> Self {
        let (uses, submission, claims, pace, vacated, groups) = Default::default();
        Self { tasks: Slab::new(flow.clone()), data: DataTree::new(), uses, submission, claims, pace, vacated, groups }
    }

    /// Gets a node the right to be read or written, if it lacks it. This may build joins and close groups.
    #[inline(never)]
    pub(crate) fn acquire(&mut self, id: NodeId, rights: Rights) {
        self.close_group(id);
        if self.data[id].rights >= rights {
            return;
        }
        let (others, writes) = (self.data.overlapping(id), rights == Rights::Write);
        for &other in &others {
            self.close_group(other);
            if writes && self.data[other].readers.len() > MANY_READERS {
                let readers = &mut self.data[other].readers;
                readers.drain(..).for_each(|reader| self.tasks.follow(reader));
                readers.push(self.tasks.join());
            }
        }
        for &other in &others {
            let other = &mut self.data[other];
            self.tasks.follow(other.own_writer);
            if writes {
                other.readers.iter().for_each(|&reader| self.tasks.follow(reader));
                other.rights = Rights::None;
            } else if other.rights == Rights::Write {
                other.rights = Rights::Read;
            }
        }
        let history = &mut self.data[id];
        self.tasks.follow(history.writer);
        (history.writer, history.rights) = (self.tasks.join(), rights);
        if writes && !history.readers.is_empty() {
            // Its readers came before what it has just inherited, so they no longer stand for the writer.
            history.readers.push(history.writer);
        }
    }

    /// Spares later tasks the care that a declared datum needs, once it has been made.
    #[inline(never)]
    pub(crate) fn note_made(&mut self) {
        for &(id, _) in &self.uses {
            if self.data[id].flags() & flag::DECLARED != 0 && self.data.record(id).is_made() {
                self.data[id].note_made();
            }
        }
    }

    pub(crate) fn open_group(&mut self, id: NodeId, group: AccessGroup) {
        if self.data.details(id).group.as_ref().is_some_and(|full| full.kind == group.kind) {
            self.end_group(id, true);
        }
        self.acquire(id, Rights::Write);
        let history = &mut self.data[id];
        history.precede(Rights::Write, &mut self.tasks);
        history.record(Rights::Write, self.tasks.join(), &self.tasks);
        history.rights = Rights::Group;
        self.data.details(id).group = Some(group);
        self.groups.insert(id);
    }

    pub(crate) fn close_group(&mut self, id: NodeId) {
        if self.data[id].rights == Rights::Group {
            self.end_group(id, false);
        }
    }

    fn end_group(&mut self, id: NodeId, is_cut: bool) {
        let AccessGroup { merge, location, .. } = self.data.details(id).group.take().expect("its rights say so");
        self.groups.remove(&id);
        let job = Closing { record: self.data.record(id), merge, is_cut };
        let plan = Plan::chore(Label { name: Some("merge".into()), location });
        let history = &mut self.data[id];
        history.precede(Rights::Write, &mut self.tasks);
        // SAFETY: it follows the group as a writer, and borrows no more than the members do.
        let task = unsafe { self.tasks.spawn(plan, job, Some(id)) };
        history.record(Rights::Write, task, &self.tasks);
        history.rights = Rights::Write;
    }

    pub(crate) fn close_groups(&mut self) {
        mem::take(&mut self.groups).into_iter().for_each(|id| self.close_group(id));
    }

    /// Makes the task being built follow everything that has touched these nodes, whose groups are closed.
    pub(crate) fn follow_all(&mut self, nodes: &[NodeId]) {
        for &id in nodes {
            let history = &self.data[id];
            history.readers.iter().chain([&history.own_writer]).for_each(|&task| self.tasks.follow(task));
        }
    }

    /// Gives back the memory of a burst that went past the bound. No task may be unfinished.
    pub(crate) fn shrink(&mut self, window: usize) {
        if self.tasks.shrink(2 * window) {
            self.data.histories().for_each(History::clear);
            self.data.forget_makers();
        }
    }
}
