//! Accesses that the submitter makes itself, in the middle of a flow.
//!
//! A guard is backed by a *claim*, which lasts until the guard is dropped. The submitter first waits for the earlier tasks
//! that conflict with it. While it lasts, later ones are refused, since they would otherwise wait for the submitter.

use std::mem;

use tasklane_core::AccessMode;

use super::{Graph, history::Rights};
use crate::{
    base::{Error, ErrorKind},
    data::{Key, NodeId},
    task::Ticket,
};

#[derive(Clone, Copy)]
pub(crate) struct Claim {
    node: NodeId,
    mode: AccessMode,
}

impl Claim {
    pub(crate) fn node(self) -> NodeId {
        self.node
    }

    /// Equal claims are interchangeable, so this is all that a guard needs to know.
    pub(crate) fn token(self) -> u64 {
        u64::from(self.node.number()) << 1 | u64::from(self.mode.writes())
    }
}

impl Graph {
    /// Makes a claim, and returns the two joins that the submitter must wait for before it uses that. A wait that `is_timed`
    /// can't run an initialiser itself, so then the second follows a task that does.
    pub(crate) fn claim(&mut self, key: Key, mode: AccessMode, is_timed: bool) -> Result<(Claim, [Ticket; 2]), Error> {
        let (node, writes) = (self.find(key)?, mode.writes());
        self.check_claims(node, mode).map_err(|error| error.prefixed("the submitter"))?;
        self.claims.push(Claim { node, mode });
        self.acquire(node, Rights::to(mode));
        self.data[node].follow_conflicts(writes, &mut self.tasks);
        let join = self.tasks.join_awaited();
        self.data[node].replace_conflicts(writes, join);
        let maker = if is_timed && !self.data.record(node).is_made() { self.maker(node) } else { Ticket::NONE };
        Ok((Claim { node, mode }, [join, maker]))
    }

    /// Notes in the trace that the submitter has waited for a claim.
    pub(crate) fn trace_claim(&mut self, Claim { node, mode }: Claim) {
        if let Some(journal) = &mut self.journal {
            journal.introduce(&self.data, &[(node, mode)]);
            journal.waited(Some((node, mode)));
        }
    }

    pub(crate) fn end_claim(&mut self, token: u64) {
        if let Some(index) = self.claims.iter().rposition(|claim| claim.token() == token) {
            self.claims.swap_remove(index);
        }
    }

    /// A join after which a declared datum exists.
    fn maker(&mut self, node: NodeId) -> Ticket {
        let root = self.data.root(node);
        if let Some(&maker) = self.makers.get(&root).filter(|&&maker| !self.tasks.is_finished(maker)) {
            return maker;
        }
        let task = self.launch_initialiser(root);
        self.tasks.follow(task);
        let maker = self.tasks.join_awaited();
        self.makers.insert(root, maker);
        maker
    }

    #[inline(never)]
    pub(super) fn check_claims(&self, id: NodeId, mode: AccessMode) -> Result<(), Error> {
        let record = self.data.record(id);
        let conflicts =
            |claim: &&Claim| claim.mode.conflicts_with(mode) && self.data.record(claim.node).overlaps(record);
        let Some(claim) = self.claims.iter().find(conflicts) else { return Ok(()) };
        let (wanted, held) = (self.data.describe(id), self.data.describe(claim.node));
        let held = if claim.node == id { "it" } else { &held };
        let message = format!(
            "takes {wanted} with {mode}() while a guard from Flow::{} holds {held}; drop the guard first",
            claim.mode
        );
        Err(Error::new(ErrorKind::InUse, message))
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    pub(crate) fn is_claimed(&self, root: NodeId) -> bool {
        self.claims.iter().any(|claim| self.data.root(claim.node) == root)
    }

    /// Leaks the data whose guards were leaked, since other data's destructors may have references through them.
    pub(super) fn leak_claimed(&mut self) {
        let mut roots: Vec<_> = mem::take(&mut self.claims).iter().map(|claim| self.data.root(claim.node)).collect();
        roots.sort_unstable();
        roots.dedup();
        for root in roots {
            mem::forget(self.data.remove(&self.data.family(root)));
        }
    }
}
