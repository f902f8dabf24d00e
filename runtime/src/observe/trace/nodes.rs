//! The nodes of a flow that is being replayed. Its accesses go through the same [`History`] as they did in the flow.
//!
//! The journal doesn't record when rights moved or groups were opened, since the accesses imply both. The task that
//! closes a group is in it, as a chore that updates the node. A trace that was cut short may lack that task.

use std::ops::{Index, IndexMut};

use tasklane_core::AccessMode;

use super::{
    geometry::Geometry,
    steps::{RectangleId, StepGraph, StepId},
};
use crate::{
    base::allocation::{self, NoMemory},
    data::NodeId,
    graph::{History, JournalUse, NodePlace, NodeUse, Rights, acquire_rights},
};

#[derive(Default)]
pub(crate) struct TracedNodes {
    geometry: Geometry,
    /// By the ids that the geometry gives out.
    nodes: Vec<TracedNode>,
}

struct TracedNode {
    history: History<StepGraph>,
    rectangle: RectangleId,
    /// The mode of its latest group.
    group_mode: Option<AccessMode>,
}

impl TracedNodes {
    /// Makes room to [`describe`](Self::describe) one more node.
    pub(super) fn reserve_one(&mut self) -> Result<(), NoMemory> {
        allocation::reserve(&mut self.nodes, 1)?;
        self.geometry.reserve_one()
    }

    /// Adds a node, which the flow's `number` means from now on.
    pub(super) fn describe(&mut self, number: u32, place: NodePlace, graph: &mut StepGraph) {
        let rectangle = graph.add_rectangle(place.rectangle.clone());
        self.nodes.push(TracedNode { history: History::default(), rectangle, group_mode: None });
        self.geometry.describe(number, place);
    }

    /// Looks up the node of an access in the journal.
    pub(super) fn find(&self, (number, mode): JournalUse) -> Option<NodeUse> {
        Some((self.geometry.find(number)?, mode))
    }

    /// Enters a task's accesses, and returns the steps that it follows. The caller must add its `spans` steps next.
    pub(super) fn enter_task(&mut self, uses: &[NodeUse], spans: u32, graph: &mut StepGraph) -> Vec<StepId> {
        // All the rights come first, so that every join is added before the task and none of them follows it.
        for &(id, mode) in uses {
            match Rights::to(mode) {
                Rights::Group => self.join_group(id, mode, graph),
                // This is the write that closes the group.
                Rights::Write if self[id].rights() == Rights::Group => self[id].close_group(),
                rights => self.acquire(id, rights, graph),
            }
        }
        let last = graph.next_id() + spans - 1;
        for &(id, mode) in uses {
            let node = &mut self.nodes[id.number() as usize];
            let task = graph.add_access(last, node.rectangle, Rights::to(mode) == Rights::Write);
            node.history.access(mode, task, graph);
        }
        // The accesses of a task that was refused may have taken each other's rights, and then those that remain are
        // wrong.
        if uses.iter().any(|&(id, mode)| self[id].rights() < Rights::to(mode)) {
            uses.iter().for_each(|&(id, _)| self[id].revoke_rights());
        }
        graph.take_followed()
    }

    /// Returns the steps that the submitter has waited for to get a guard.
    pub(super) fn wait_for(&mut self, (id, mode): NodeUse, graph: &mut StepGraph) -> Vec<StepId> {
        self.acquire(id, Rights::to(mode), graph);
        self[id].follow_conflicts(mode.writes(), graph);
        graph.take_followed()
    }

    /// Gets a node the right to be read or written, if it lacks it.
    fn acquire(&mut self, id: NodeId, rights: Rights, graph: &mut StepGraph) {
        self.close_with_join(id, graph);
        if self[id].rights() < rights {
            let overlapping = self.geometry.overlapping(id);
            overlapping.iter().for_each(|&other| self.close_with_join(other, graph));
            acquire_rights(self, id, &overlapping, rights, graph);
        }
    }

    /// Opens a group, unless the node has an open one of this mode.
    fn join_group(&mut self, id: NodeId, mode: AccessMode, graph: &mut StepGraph) {
        let latest = self.nodes[id.number() as usize].group_mode.replace(mode);
        if self[id].rights() != Rights::Group || latest != Some(mode) {
            self.acquire(id, Rights::Write, graph);
            self[id].open_group(graph);
        }
    }

    /// If the node's group is still open, closes it with a join in place of the task that the trace lacks.
    fn close_with_join(&mut self, id: NodeId, graph: &mut StepGraph) {
        if self[id].rights() == Rights::Group {
            self[id].close_group_with_join(graph);
        }
    }
}

impl Index<NodeId> for TracedNodes {
    type Output = History<StepGraph>;

    fn index(&self, id: NodeId) -> &Self::Output {
        &self.nodes[id.number() as usize].history
    }
}

impl IndexMut<NodeId> for TracedNodes {
    fn index_mut(&mut self, id: NodeId) -> &mut Self::Output {
        &mut self.nodes[id.number() as usize].history
    }
}
