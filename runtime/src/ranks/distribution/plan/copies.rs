//! Making copies of other ranks' data, keeping them current, and evicting them.

use std::mem;

use tasklane_comm::Rank;

use super::Planner;
use crate::{
    base::Error,
    data::{Key, NodeId},
    ranks::distribution::{Distribution, RemoteCopy},
    task::Ticket,
};

impl Planner<'_> {
    /// Makes sure that `holder` has the node's present value. Returns the local datum that has it, if this is that
    /// rank.
    pub(super) fn fetch(&mut self, node: NodeId, holder: Rank) -> Result<Option<NodeId>, Error> {
        let (owner, task) = (self.distribution.place(node).owner, self.distribution.steps);
        let Some(peer) = self.other(owner, holder) else { return Ok((holder == self.distribution.me).then_some(node)) };
        let index = match self.distribution.place(node).copies.iter().position(|copy| copy.peer == peer) {
            Some(index) => index,
            None => self.add_copy(node, peer),
        };
        let copy = &mut self.distribution.place(node).copies[index];
        let (is_again, mut at) = (mem::replace(&mut copy.used_by, task) != task, copy.node);
        // After time-outs, one rank's submitter may ask more often than another's. So only a task's use of a current
        // copy is recorded.
        copy.is_reused |= is_again && self.is_task;
        if mem::replace(&mut copy.is_current, true) {
            if self.is_task {
                self.distribution.peers[peer.0].record_use(self.digest, self.label.location);
            }
            return Ok(at);
        }
        if let Some(held) = at.filter(|&at| self.graph.is_claimed(at)) {
            self.release_copy(held);
            at = Some(self.add_blank(node));
            self.distribution.place(node).copies[index].node = at;
        }
        self.transfer(node, (owner, holder), at.unwrap_or(node))?;
        Ok(at)
    }

    /// Brings the node's value to one rank or to all, for their submitters. Returns the key of this rank's copy, if it
    /// is among them.
    pub(in crate::ranks) fn fetch_for_submitters(
        &mut self,
        node: NodeId,
        to: Option<Rank>,
    ) -> Result<Option<Key>, Error> {
        self.merge_partials_before(node, None)?;
        let mut holders = to.map_or(0..self.distribution.peers.len(), |to| to.0..to.0 + 1).map(Rank);
        let here = holders.try_fold(None, |here, holder| self.fetch(node, holder).map(|at| here.or(at)))?;
        Ok(here.map(|here| self.graph.data().key(here)))
    }

    /// Records that the node is being written, so that no copy that overlaps it is current.
    pub(in crate::ranks) fn outdate(&mut self, node: NodeId) {
        if self.distribution.place(node).is_watched {
            let others = if self.distribution.root_info(node).has_parts {
                let (data, root) = (self.graph.data(), self.distribution.place(node).root);
                data.family(root).into_iter().filter(|&other| data.record(other).overlaps(data.record(node))).collect()
            } else {
                Vec::new()
            };
            for node in others.into_iter().chain([node]) {
                self.distribution.place(node).copies.iter_mut().for_each(|copy| copy.is_current = false);
            }
        }
    }

    /// Merges a root's partial results, and drops the copies of it and of its parts.
    pub(super) fn drop_copies(&mut self, root: NodeId) -> Result<(), Error> {
        self.merge_partials(root, |_, _| true)?;
        for member in self.graph.data().family(root) {
            (0..self.distribution.place(member).copies.len()).rev().for_each(|index| _ = self.drop_copy(member, index));
        }
        Ok(())
    }

    /// Adds a copy that is out of date. Returns its index among the node's copies.
    fn add_copy(&mut self, node: NodeId, peer: Rank) -> usize {
        let (is_holder, bytes) = (self.distribution.place(node).owner == peer, self.graph.data().record(node).bytes());
        self.make_room(peer, is_holder, bytes);
        self.distribution.watch(self.graph.data(), node);
        let cache = &mut self.distribution.peers[peer.0].caches[usize::from(is_holder)];
        cache.last_serial += 1;
        cache.count += 1;
        cache.bytes += bytes as u128;
        cache.queue.push_back((node, cache.last_serial));
        let (serial, used_by) = (cache.last_serial, self.distribution.steps);
        let at = is_holder.then(|| self.add_blank(node));
        let copies = &mut self.distribution.place(node).copies;
        copies.push(RemoteCopy { peer, is_current: false, is_reused: false, used_by, serial, node: at });
        copies.len() - 1
    }

    /// Evicts the oldest copies, but gives a second chance to those that have been used again. The current step's
    /// copies stay, even if together they exceed the cap.
    fn make_room(&mut self, peer: Rank, is_holder: bool, bytes: usize) {
        let (side, task, cap) = (usize::from(is_holder), self.distribution.steps, self.distribution.cap);
        let mut queue = mem::take(&mut self.distribution.peers[peer.0].caches[side].queue);
        let find = |distribution: &mut Distribution, (node, serial): (NodeId, u64)| {
            let place = distribution.get(node).filter(|place| (place.owner == peer) == is_holder)?;
            place.copies.iter().position(|copy| (copy.peer, copy.serial) == (peer, serial))
        };
        if queue.len() > 2 * self.distribution.peers[peer.0].caches[side].count + 16 {
            queue.retain(|&entry| find(self.distribution, entry).is_some());
        }
        for _ in 0..2 * queue.len() {
            let is_full = self.distribution.peers[peer.0].caches[side].bytes + bytes as u128 > cap as u128;
            let Some(entry) = queue.pop_front_if(|_| is_full) else { break };
            let Some(index) = find(self.distribution, entry) else { continue };
            let copy = &mut self.distribution.place(entry.0).copies[index];
            if mem::take(&mut copy.is_reused) || copy.used_by == task {
                queue.push_back(entry);
            } else if let Some(release) = self.drop_copy(entry.0, index) {
                let earlier = self.distribution.peers[peer.0].eviction;
                [earlier, release].into_iter().for_each(|release| self.graph.tasks_mut().follow(release));
                self.distribution.peers[peer.0].eviction = self.graph.tasks_mut().join();
            }
        }
        self.distribution.peers[peer.0].caches[side].queue = queue;
    }

    /// Returns the task that frees the copy's memory, if this rank is the holder.
    fn drop_copy(&mut self, node: NodeId, index: usize) -> Option<Ticket> {
        let RemoteCopy { peer, node: at, .. } = self.distribution.place(node).copies.remove(index);
        let cache = &mut self.distribution.peers[peer.0].caches[usize::from(at.is_some())];
        cache.count -= 1;
        cache.bytes -= self.graph.data().record(node).bytes() as u128;
        self.release_copy(at?)
    }

    /// Releases a copy, unless a guard holds it, and the earlier ones whose guards have gone. Returns the task of the
    /// last release.
    fn release_copy(&mut self, copy: NodeId) -> Option<Ticket> {
        self.distribution.held_copies.push(copy);
        let free: Vec<_> =
            self.distribution.held_copies.extract_if(.., |&mut copy| !self.graph.is_claimed(copy)).collect();
        free.into_iter().fold(None, |_, copy| Some(self.graph.release_datum(copy, self.label.location)))
    }
}
