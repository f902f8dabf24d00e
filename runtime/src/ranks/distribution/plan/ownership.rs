//! Moving a whole datum to another owner, and taking it out of the distribution.

use tasklane_comm::Rank;

use super::Planner;
use crate::{base::Error, data::NodeId, ranks::transfer::Contents};

impl Planner<'_> {
    pub(in crate::ranks) fn change_owner(&mut self, root: NodeId, to: Rank) -> Result<(), Error> {
        let from = self.distribution.owner(root);
        if from != to {
            self.drop_copies(root)?;
            self.transfer_contents(root, (from, to), root, Contents::Bytes)?;
            self.transfer_poison(root, (from, to))?;
            self.distribution.whole_mut(root).owner = to;
        }
        Ok(())
    }

    /// Sends the poison of a root and of its parts. One transfer does for all that have elements. An empty part
    /// overlaps nothing, so only a transfer of its own follows the tasks that write it.
    fn transfer_poison(&mut self, root: NodeId, ends: (Rank, Rank)) -> Result<(), Error> {
        if self.other(ends.0, ends.1).is_none() {
            return Ok(());
        }
        let (is_empty, info) =
            (self.graph.data().record(root).rectangle().is_empty(), self.distribution.root_info(root));
        let contents = if info.has_parts && !is_empty { Contents::PoisonWithin } else { Contents::Poison };
        let empty_parts = info.empty_parts.clone();
        self.transfer_contents(root, ends, root, contents)?;
        empty_parts.into_iter().try_for_each(|part| self.transfer_contents(part, ends, part, Contents::Poison))
    }

    /// Gives every borrowed datum back to the rank that lent it.
    pub(in crate::ranks) fn return_borrowed(&mut self) -> Result<(), Error> {
        let away = self.distribution.away_from_lenders();
        away.into_iter().try_for_each(|(_, root, lender)| self.change_owner(root, lender))
    }

    /// Prepares for a root's release. It goes back to its lender, if it has one, and is no longer distributed.
    pub(in crate::ranks) fn forget(&mut self, root: NodeId) -> Result<(), Error> {
        if let Some(lender) = self.distribution.root_info(root).lender {
            self.change_owner(root, lender)?;
        }
        self.drop_copies(root)?;
        self.graph.data().family(root).into_iter().for_each(|member| self.distribution.remove(member));
        Ok(())
    }
}
