//! Checking a task's accesses at submission. A task with a mistake is replaced by one that fails, so that the mistake
//! travels as any failure does.

use std::{mem, panic::Location, sync::Arc};

use tasklane_core::{AccessMode, WorkerId};

use super::history::{AccessGroup, Graph, Merge, Rights};
use crate::{
    base::{Error, ErrorKind, Settings, Stash, prefetch_to_read},
    data::{AnyStash, Key, NodeId, Record, RecordRef},
    schedule::TaskGroup,
    task::{Flags, Job, flag},
};

/// Turns handles into records, and gets each the rights that its access needs.
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Binder<'g> {
    graph: &'g mut Graph,
    pub(crate) settings: &'g Settings,
    location: &'static Location<'static>,
    fault: Option<Error>,
    /// Whether the accesses may conflict: a node was named twice, or rights moved, as they must if two nodes overlap.
    suspect: bool,
    flags: Flags,
}

impl<'g> Binder<'g> {
    #[inline]
    pub(crate) fn new(graph: &'g mut Graph, settings: &'g Settings, location: &'static Location<'static>) -> Self {
        graph.uses.clear();
        graph.submission = graph.submission.wrapping_add(2);
        graph.tasks.replenish();
        Self { graph, settings, location, fault: None, suspect: false, flags: 0 }
    }

    #[inline]
    fn find(&mut self, key: Key) -> Option<NodeId> {
        let id = self.graph.data.find(key);
        if id.is_none() {
            self.refuse(self.graph.data.stale(key));
        }
        id
    }

    #[cold]
    fn refuse(&mut self, fault: Error) {
        self.fault.get_or_insert(fault);
    }

    #[inline]
    fn enlist(&mut self, key: Key, mode: AccessMode) -> Option<NodeId> {
        let id = self.find(key)?;
        self.graph.uses.push((id, mode));
        self.flags |= self.graph.data[id].flags();
        self.suspect |= self.graph.data[id].name(self.graph.submission, mode.writes());
        if !self.graph.claims.is_empty()
            && let Err(fault) = self.graph.check_claims(id, mode)
        {
            self.refuse(fault);
            return None;
        }
        Some(id)
    }

    /// For `read`, or else for `write` and `update`.
    #[inline(always)]
    pub(crate) fn plain<const WRITES: bool>(&mut self, key: Key, mode: AccessMode) -> Option<RecordRef> {
        let rights = if WRITES { Rights::Write } else { Rights::Read };
        let Graph { data, uses, submission, claims, .. } = self.graph;
        match data.open(key) {
            Some((id, record, history)) if history.rights >= rights && claims.is_empty() => {
                self.suspect |= history.name(*submission, WRITES);
                self.flags |= history.flags();
                uses.push((id, mode));
                // The task will read it, and with many data it has probably left the caches.
                prefetch_to_read::<Record>(&*record);
                Some(record)
            }
            _ => self.plain_with_care(key.flow, key.index, key.generation, mode),
        }
    }

    /// The key comes in pieces, so that the usual case needn't put it in memory.
    #[cold]
    fn plain_with_care(&mut self, flow: u64, index: u32, generation: u32, mode: AccessMode) -> Option<RecordRef> {
        let key = Key { flow, index, generation };
        let id = self.enlist(key, mode)?;
        if self.graph.data[id].rights < Rights::to(mode) {
            self.graph.acquire(id, Rights::to(mode));
            self.suspect = true;
        }
        Some(self.graph.data.record(id))
    }

    pub(crate) fn commute(&mut self, key: Key) -> Option<RecordRef> {
        self.flags |= flag::WANTS_TURN;
        self.join_group(key, AccessMode::Commute, 0, usize::MAX, || None).map(|(record, _)| record)
    }

    /// Joins the datum's open group if that is of this `kind` and has room, or else a new one, which `make` equips.
    /// Returns the group's accumulators, which outlive its members.
    ///
    /// # Safety
    ///
    /// Every `M` made for one `kind` is of one type, and outlives the flow's tasks.
    pub(crate) unsafe fn reduce<'s, M: Merge + 's>(
        &mut self,
        key: Key,
        kind: usize,
        room: usize,
        make: impl FnOnce() -> M,
    ) -> Option<(RecordRef, &'s M)> {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let make = || Some(unsafe { mem::transmute::<Arc<dyn Merge + 's>, Arc<dyn Merge>>(Arc::new(make())) });
        let (record, group) = self.join_group(key, AccessMode::Reduce, kind, room, make)?;
        // SAFETY: the caller's promise gives the type, and the task that closes the group keeps it until the members end.
        Some((record, unsafe { &*Arc::as_ptr(group.merge.as_ref()?).cast::<M>() }))
    }

    fn join_group(
        &mut self,
        key: Key,
        mode: AccessMode,
        kind: usize,
        room: usize,
        make: impl FnOnce() -> Option<Arc<dyn Merge>>,
    ) -> Option<(RecordRef, &AccessGroup)> {
        let id = self.enlist(key, mode)?;
        if !self.graph.data.details(id).group.as_ref().is_some_and(|group| group.kind == kind && group.room > 0) {
            self.graph.open_group(id, AccessGroup { kind, room, merge: make(), location: self.location });
            self.suspect = true;
        }
        let record = self.graph.data.record(id);
        let group = self.graph.data.details(id).group.as_mut()?;
        group.room -= 1;
        Some((record, group))
    }

    /// A datum's record, and its spare buffers.
    ///
    /// # Safety
    ///
    /// `T` is the same for every call with this key, and outlives the flow.
    pub(crate) unsafe fn scratch<'s, T: Send + 's>(&mut self, key: Key) -> Option<(RecordRef, Arc<Stash<T>>)> {
        let id = self.find(key)?;
        let stash = self.graph.data.details(id).scratch.get_or_insert_with(|| {
            let stash = Arc::new(Stash::<T>::new(self.settings.workers));
            // SAFETY: only the lifetime changes, and the caller answers for it.
            unsafe { mem::transmute::<Arc<dyn Send + Sync + 's>, AnyStash>(stash) }
        });
        // SAFETY: it was made above, by this call or by one with the same `T`.
        let stash = unsafe { Arc::from_raw(Arc::into_raw(stash.clone()).cast::<Stash<T>>()) };
        Some((self.graph.data.record(id), stash))
    }

    /// Returns the task's flags if no access is at fault, and every one of them has its rights.
    #[inline(always)]
    pub(crate) fn finish(self) -> Result<Flags, Error> {
        match self.fault {
            Some(fault) => Err(fault),
            None if self.suspect => self.graph.check_aliasing().map(|()| self.flags),
            None => Ok(self.flags),
        }
    }
}

impl Graph {
    #[inline(never)]
    fn check_aliasing(&mut self) -> Result<(), Error> {
        self.uses.sort_by_key(|&(id, _)| id);
        let repeat = self.uses.array_windows().find(|[a, b]| a.0 == b.0 && a.1.conflicts_with(b.1)).copied();
        let has_rights = |&(id, mode): &(NodeId, AccessMode)| match Rights::to(mode) {
            Rights::Group => self.data[id].rights == Rights::Group,
            rights => self.data[id].rights >= rights,
        };
        let overlap = || {
            let loser = *self.uses.iter().find(|access| !has_rights(access))?;
            let clashes = |&&(id, mode): &&(NodeId, AccessMode)| {
                id != loser.0
                    && mode.conflicts_with(loser.1)
                    && self.data.record(id).overlaps(&self.data.record(loser.0))
            };
            Some([loser, *self.uses.iter().find(clashes).expect("only a conflict takes rights away")])
        };
        repeat.or_else(overlap).map_or(Ok(()), |pair| Err(self.explain_aliasing(pair)))
    }

    #[cold]
    pub(crate) fn explain_aliasing(
        &self,
        [(first, first_mode), (second, second_mode)]: [(NodeId, AccessMode); 2],
    ) -> Error {
        let (datum, other) = (self.data.describe(first), self.data.describe(second));
        let message = match first == second {
            true => format!("takes {datum} with both {first_mode}() and {second_mode}(); pass it once, with update()"),
            false => format!(
                "takes {datum} with {first_mode}() and {other} with {second_mode}(), which overlap; \
                 pass parts that don't, or only the whole"
            ),
        };
        Error::new(ErrorKind::Aliased, message)
    }

    /// Turns the accesses of a refused task into plain ones, for a task that only fails and so poisons what they write.
    /// Since they may conflict, the caller must [`strip`](Self::strip_rights) them once it has recorded them.
    #[cold]
    pub(crate) fn reject(&mut self, fault: Error) -> Rejection {
        for index in 0..self.uses.len() {
            let (id, mode) = &mut self.uses[index];
            *mode = if mode.writes() { AccessMode::Update } else { AccessMode::Read };
            let (id, rights) = (*id, Rights::to(*mode));
            self.acquire(id, rights);
        }
        Rejection { fault, data: self.uses.iter().map(|&(id, mode)| (self.data.record(id), mode)).collect() }
    }

    pub(crate) fn strip_rights(&mut self) {
        self.uses.iter().for_each(|&(id, _)| self.data[id].rights = Rights::None);
    }
}

pub(crate) struct Rejection {
    fault: Error,
    data: Vec<(RecordRef, AccessMode)>,
}

impl Job for Rejection {
    unsafe fn run(&mut self, _flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        Err(self.fault.clone())
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        self.data.iter().for_each(|(record, mode)| visit(record, *mode));
    }
}
