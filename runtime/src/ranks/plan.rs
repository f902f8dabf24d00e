//! From what a step of the program needs to the transfers that bring it about. Every rank that a step concerns goes
//! through the same plan, and carries out its own side.

use std::mem;

use tasklane_comm::Rank;

use super::{
    codec::AccessReducer,
    distribution::{Distribution, Partial, RemoteCopy, Sequel},
    link::Link,
    transfer::Contents,
};
use crate::{
    base::{Error, Label},
    data::NodeId,
    graph::{Graph, Reducer},
    schedule::TaskGroup,
    task::Ticket,
};

pub(crate) struct Planner<'a> {
    pub(super) graph: &'a mut Graph,
    pub(super) distribution: &'a mut Distribution,
    pub(super) group: &'a TaskGroup,
    pub(super) link: &'a Link,
    /// Of the step.
    pub(super) label: &'a Label,
    pub(super) priority: i32,
    pub(super) digest: u64,
    pub(super) is_task: bool,
}

impl Planner<'_> {
    /// The other one, if this rank is one of two.
    pub(super) fn other(&self, a: Rank, b: Rank) -> Option<Rank> {
        [(a, b), (b, a)]
            .into_iter()
            .find(|&(one, other)| one == self.distribution.me && other != one)
            .map(|(_, other)| other)
    }

    /// Sees that `holder` has the node's present value. Returns where, on that rank.
    pub(super) fn fetch(&mut self, node: NodeId, holder: Rank) -> Result<Option<NodeId>, Error> {
        let (owner, task) = (self.distribution.place(node).owner, self.distribution.steps);
        let Some(peer) = self.other(owner, holder) else { return Ok((holder == self.distribution.me).then_some(node)) };
        let index = match self.distribution.place(node).copies.iter().position(|copy| copy.peer == peer) {
            Some(index) => index,
            None => self.add_copy(node, peer),
        };
        let copy = &mut self.distribution.place(node).copies[index];
        let (is_again, mut at) = (mem::replace(&mut copy.used_by, task) != task, copy.node);
        // A submitter may ask many times, after time-outs, so only a task's use of a current copy leaves a trace.
        copy.is_favoured |= is_again && self.is_task;
        if mem::replace(&mut copy.is_current, true) {
            if self.is_task {
                self.distribution.peers[peer.0].note(self.digest, self.label.location);
            }
            return Ok(at);
        }
        if let Some(held) = at.filter(|&at| self.graph.is_claimed(at)) {
            self.discard(held);
            at = Some(self.add_blank(node));
            self.distribution.place(node).copies[index].node = at;
        }
        self.transfer(node, (owner, holder), at.unwrap_or(node))?;
        Ok(at)
    }

    /// Returns its index among the node's copies.
    fn add_copy(&mut self, node: NodeId, peer: Rank) -> usize {
        let (is_holder, bytes) = (self.distribution.place(node).owner == peer, self.graph.data().record(node).bytes());
        self.make_room(peer, is_holder, bytes);
        self.distribution.watch(self.graph.data(), node);
        let ledger = &mut self.distribution.peers[peer.0].ledgers[usize::from(is_holder)];
        (ledger.serials, ledger.count, ledger.bytes) =
            (ledger.serials + 1, ledger.count + 1, ledger.bytes + bytes as u128);
        ledger.queue.push_back((node, ledger.serials));
        let (serial, used_by) = (ledger.serials, self.distribution.steps);
        let at = is_holder.then(|| self.add_blank(node));
        let copies = &mut self.distribution.place(node).copies;
        copies.push(RemoteCopy { peer, is_current: false, is_favoured: false, used_by, serial, node: at });
        copies.len() - 1
    }

    /// Evicts the oldest copies, but gives a second chance to those that have been used again. A task's own copies
    /// stay, even if they are over the cap together.
    fn make_room(&mut self, peer: Rank, is_holder: bool, bytes: usize) {
        let (side, task, cap) = (usize::from(is_holder), self.distribution.steps, self.distribution.cap);
        let mut queue = mem::take(&mut self.distribution.peers[peer.0].ledgers[side].queue);
        let find = |distribution: &mut Distribution, (node, serial): (NodeId, u64)| {
            let place = distribution.get(node).filter(|place| (place.owner == peer) == is_holder)?;
            place.copies.iter().position(|copy| (copy.peer, copy.serial) == (peer, serial))
        };
        if queue.len() > 2 * self.distribution.peers[peer.0].ledgers[side].count + 16 {
            queue.retain(|&entry| find(self.distribution, entry).is_some());
        }
        for _ in 0..2 * queue.len() {
            let is_full = self.distribution.peers[peer.0].ledgers[side].bytes + bytes as u128 > cap as u128;
            let Some(entry) = queue.pop_front_if(|_| is_full) else { break };
            let Some(index) = find(self.distribution, entry) else { continue };
            let copy = &mut self.distribution.place(entry.0).copies[index];
            if mem::take(&mut copy.is_favoured) || copy.used_by == task {
                queue.push_back(entry);
            } else if let Some(release) = self.drop_copy(entry.0, index) {
                let earlier = self.distribution.peers[peer.0].eviction;
                [earlier, release].into_iter().for_each(|release| self.graph.tasks_mut().follow(release));
                self.distribution.peers[peer.0].eviction = self.graph.tasks_mut().join();
            }
        }
        self.distribution.peers[peer.0].ledgers[side].queue = queue;
    }

    fn drop_copy(&mut self, node: NodeId, index: usize) -> Option<Ticket> {
        let RemoteCopy { peer, node: at, .. } = self.distribution.place(node).copies.remove(index);
        let ledger = &mut self.distribution.peers[peer.0].ledgers[usize::from(at.is_some())];
        (ledger.count, ledger.bytes) =
            (ledger.count - 1, ledger.bytes - self.graph.data().record(node).bytes() as u128);
        self.discard(at?)
    }

    /// Releases a copy, and those that guards held until lately. One that is held now has to wait.
    fn discard(&mut self, copy: NodeId) -> Option<Ticket> {
        self.distribution.pinned.push(copy);
        let free: Vec<_> = self.distribution.pinned.extract_if(.., |&mut copy| !self.graph.is_claimed(copy)).collect();
        free.into_iter().fold(None, |_, copy| Some(self.graph.release_datum(copy, self.label.location)))
    }

    /// Hands in a root's partial results, and drops the copies of it and of its parts.
    pub(super) fn recall(&mut self, root: NodeId) -> Result<(), Error> {
        self.settle(root, |_, _| true)?;
        for member in self.graph.data().family(root) {
            (0..self.distribution.place(member).copies.len()).rev().for_each(|index| _ = self.drop_copy(member, index));
        }
        Ok(())
    }

    pub(super) fn hand_over(&mut self, root: NodeId, to: Rank) -> Result<(), Error> {
        let from = self.distribution.place(root).owner;
        if from != to {
            self.recall(root)?;
            self.transfer_contents(root, (from, to), root, Contents::Bytes)?;
            for member in self.graph.data().family(root) {
                self.transfer_contents(member, (from, to), member, Contents::Poison)?;
                self.distribution.place(member).owner = to;
            }
        }
        Ok(())
    }

    /// Declares a blank local datum of the node's type and shape.
    fn add_blank(&mut self, node: NodeId) -> NodeId {
        let location = self.distribution.family(node).location;
        self.distribution.codecs.add_blank(self.graph, node, location)
    }

    /// Notes that the node is being written, so that no copy of any element of it is current.
    pub(super) fn outdate(&mut self, node: NodeId) {
        if self.distribution.place(node).is_watched {
            let others =
                if self.distribution.family(node).has_parts { self.graph.data().overlapping(node) } else { Vec::new() };
            for node in others.into_iter().chain([node]) {
                self.distribution.place(node).copies.iter_mut().for_each(|copy| copy.is_current = false);
            }
        }
    }

    /// Where `rank` should add its part to the node, if this is that rank.
    ///
    /// A rank keeps one partial result for a run of unordered members. An ordered member has one to itself, even on the
    /// owner, so that what is merged, and in what order, doesn't depend on who ran what.
    pub(super) fn accumulator(&mut self, node: NodeId, rank: Rank, reducer: AccessReducer<'_>) -> Option<NodeId> {
        let (me, owner) = (self.distribution.me, self.distribution.place(node).owner);
        if let Some(peer) = self.other(rank, owner) {
            self.distribution.peers[peer.0].note(self.digest, self.label.location);
        }
        let is_ordered = reducer.get().is_ordered();
        if me != rank && me != owner {
            return None;
        } else if rank == owner && !is_ordered {
            return Some(node);
        }
        let partials = &self.distribution.family(node).partials;
        if let Some(partial) = partials.iter().find(|partial| (partial.target, partial.rank) == (node, rank)) {
            return partial.node;
        }
        let (reducer, location) = (reducer.share(), self.label.location);
        let at = (me == rank).then(|| self.distribution.codecs.add_identities(self.graph, node, &reducer, location));
        let partial = Partial { target: node, rank, node: at, reducer };
        if is_ordered {
            self.distribution.sequels.push(Sequel::HandIn(partial));
        } else {
            self.distribution.watch(self.graph.data(), node);
            let (root, family) = (self.distribution.place(node).root, self.distribution.family(node));
            family.partials.push(partial);
            let number = family.number;
            self.distribution.reducing.insert((number, root));
        }
        at
    }

    /// Hands in the partial results that an access to the node must see. It is a `reduce` if it has a reducer.
    pub(super) fn settle_before(&mut self, node: NodeId, reducer: Option<&dyn Reducer>) -> Result<(), Error> {
        if self.distribution.reducing.is_empty() {
            return Ok(());
        }
        let root = self.distribution.place(node).root;
        self.settle(root, |graph, partial| {
            let is_alike = partial.target == node && reducer.is_some_and(|reducer| partial.reducer.is_same_as(reducer));
            !is_alike && graph.data().record(partial.target).overlaps(graph.data().record(node))
        })
    }

    pub(super) fn settle(&mut self, root: NodeId, is_due: impl Fn(&Graph, &Partial) -> bool) -> Result<(), Error> {
        let family = self.distribution.family(root);
        let due: Vec<_> = family.partials.extract_if(.., |partial| is_due(self.graph, partial)).collect();
        if family.partials.is_empty() {
            let number = family.number;
            self.distribution.reducing.remove(&(number, root));
        }
        due.into_iter().try_for_each(|partial| self.hand_in(partial))
    }

    fn hand_in(&mut self, Partial { target, rank, reducer, node }: Partial) -> Result<(), Error> {
        let owner = self.distribution.place(target).owner;
        let part = node.unwrap_or_else(|| self.add_blank(target));
        self.transfer(target, (rank, owner), part)?;
        if owner == self.distribution.me {
            let chore = self.chore(false);
            self.distribution.codecs.launch_merge(self.graph, chore, target, part, reducer.clone())?;
        }
        self.graph.release_datum(part, self.label.location);
        Ok(())
    }

    /// Does what was left for after the step's own task.
    pub(super) fn conclude(&mut self) -> Result<(), Error> {
        let mut sequels = mem::take(&mut self.distribution.sequels);
        for sequel in sequels.drain(..) {
            match sequel {
                Sequel::Outdate(node) => self.outdate(node),
                Sequel::HandIn(partial) => self.hand_in(partial)?,
                Sequel::WriteBack(node, writer) => {
                    let owner = self.distribution.place(node).owner;
                    let peer = self.other(owner, writer);
                    let Some(copy) =
                        self.distribution.place(node).copies.iter_mut().find(|copy| Some(copy.peer) == peer)
                    else {
                        continue;
                    };
                    copy.is_current = true;
                    let at = copy.node.unwrap_or(node);
                    self.transfer(node, (writer, owner), at)?;
                }
            }
        }
        self.distribution.sequels = sequels;
        Ok(())
    }
}
