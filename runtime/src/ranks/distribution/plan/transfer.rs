//! Launching transfers. They are tasks of the runtime's own, which are ordered like any other reader or writer.

use std::mem;

use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::Planner;
use crate::{
    base::{Error, Label},
    data::NodeId,
    flow::TaskId,
    graph::{Chore, Graph, TracedMessage},
    ranks::{
        buffer::{TransferDatum, launch_transfer},
        distribution::{Distribution, mix},
        link::{channel::ExpectedReceive, entry::TransferId},
        transfer::{Contents, Sending, receive},
    },
    schedule::{TaskGroup, URGENT},
    task::Ticket,
};

/// Plain data of more bytes than this are worth a message of their own, which saves copying them.
const SMALL: usize = 8 << 10;

impl Planner<'_> {
    /// Launches this rank's end of a transfer of the node's value. `here` is the local datum that has the value, or is
    /// to get it.
    pub(super) fn transfer(&mut self, node: NodeId, (from, to): (Rank, Rank), here: NodeId) -> Result<(), Error> {
        self.transfer_contents(node, (from, to), here, Contents::Value)
    }

    /// [`transfer`](Self::transfer), with a choice of what is sent.
    pub(super) fn transfer_contents(
        &mut self,
        node: NodeId,
        (from, to): (Rank, Rank),
        here: NodeId,
        contents: Contents,
    ) -> Result<(), Error> {
        let Some(peer) = self.other(from, to) else { return Ok(()) };
        let (place_id, root_info, is_sender) =
            (self.distribution.place(node).id, self.distribution.root_info(node), peer == to);
        let (datum, origin) = (root_info.number as u32, Some(root_info.location));
        let id = self.next_transfer_id(peer, is_sender, place_id, datum);
        let bytes = if contents.has_bytes() { self.graph.data().record(here).bytes() } else { 0 };
        let Distribution { codecs, peers, has_events, .. } = &*self.distribution;
        let is_large = bytes > SMALL && !codecs.is_packed(self.graph, here);
        let hold = if is_sender {
            let (chore, sending) = (self.chore(id.number >= peers[peer.0].granted), Sending::new(to, id));
            let body = move |group: &TaskGroup, datum: TransferDatum<'_>| sending.datum(group, datum, contents);
            launch_transfer(self.graph, codecs, chore, (here, AccessMode::Read), is_large, |_| (), body)?
        } else {
            // A receive waits for the room that an eviction frees. It must not if there are events: the evicted copy's
            // readers may be waiting for one, which may be waiting for this receive.
            let eviction = if *has_events { Ticket::NONE } else { peers[peer.0].eviction };
            let (chore, number) = (self.chore(true), id.number);
            let follow = |graph: &mut Graph| graph.tasks_mut().follow(eviction);
            let body = move |group: &TaskGroup, datum: TransferDatum<'_>| receive(group, from, number, Some(datum));
            launch_transfer(self.graph, codecs, chore, (here, AccessMode::Write), is_large, follow, body)?
        };
        self.log(TracedMessage { peer, is_sent: is_sender, number: id.number, bytes: bytes as u64, is_large });
        let Some(hold) = hold else { return Ok(()) };
        if is_sender {
            self.distribution.peers[peer.0].granted = self.link.release_when_granted(to, id.number, hold);
        } else {
            self.link.release_on_arrival(
                self.group,
                from,
                ExpectedReceive { id, label: self.label.clone(), origin, hold },
            );
        }
        Ok(())
    }

    /// Launches this rank's end of telling `to` that a task has ended. On `to` it returns a task that ends in the same
    /// way.
    pub(super) fn signal(&mut self, task: TaskId, (from, to): (Rank, Rank)) -> Result<Option<TaskId>, Error> {
        let Some(peer) = self.other(from, to) else { return Ok(None) };
        let (id, chore) = (self.next_transfer_id(peer, peer == to, 0, u32::MAX), self.chore(true));
        let (launched, hold) = if peer == to {
            self.graph.launch_chore(
                chore,
                [],
                |graph| _ = task.precede_next(graph),
                move |group, []| {
                    Sending::new(to, id).end_of(group, task.sequence());
                    Ok(())
                },
            )?
        } else {
            self.graph.launch_chore(chore, [], |_| (), move |group, []| receive(group, from, id.number, None))?
        };
        self.log(TracedMessage { peer, is_sent: peer == to, number: id.number, bytes: 0, is_large: false });
        let hold = hold.expect("the chore is held");
        if peer == to {
            self.link.release_when_granted(to, id.number, hold);
            return Ok(None);
        }
        self.link.release_on_arrival(
            self.group,
            from,
            ExpectedReceive { id, label: self.label.clone(), origin: None, hold },
        );
        Ok(Some(TaskId::new(self.group, launched)))
    }

    /// Adds a message to the trace. It must follow the launch of the message's tasks.
    fn log(&mut self, message: TracedMessage) {
        if let Some(journal) = self.graph.journal() {
            journal.message(message);
        }
    }

    /// Numbers a transfer, and records it as a use of the peer.
    fn next_transfer_id(&mut self, peer: Rank, is_sender: bool, place_id: u64, datum: u32) -> TransferId {
        let (peer, location) = (&mut self.distribution.peers[peer.0], self.label.location);
        peer.record_use(mix(self.digest, place_id), location);
        let next = &mut peer.numbers[usize::from(!is_sender)];
        TransferId { number: mem::replace(next, *next + 1), digest: peer.digest, datum, line: location.line() }
    }

    /// Describes a transfer's task. It goes before the user's tasks, since another rank may be idle until it has run.
    pub(super) fn chore(&self, is_held: bool) -> Chore {
        let priority = URGENT + (URGENT / 2 + self.priority.clamp(-URGENT / 2, URGENT / 2 - 1));
        Chore { priority, is_held, ..Chore::new(Label::named("transfer", self.label.location)) }
    }
}
