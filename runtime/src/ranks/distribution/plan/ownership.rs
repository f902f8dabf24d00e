//! Moving a whole datum to another owner, and taking it out of the distribution.

use tasklane_comm::Rank;

use super::Planner;
use crate::{base::Error, data::NodeId, ranks::transfer::Contents};

impl Planner<'_> {
    pub(in crate::ranks) fn change_owner(&mut self, root: NodeId, to: Rank) -> Result<(), Error> {
        let from = self.distribution.place(root).owner;
        if from != to {
            self.drop_copies(root)?;
            self.transfer_contents(root, (from, to), root, Contents::Bytes)?;
            for member in self.graph.data().family(root) {
                self.transfer_contents(member, (from, to), member, Contents::Poison)?;
                self.distribution.place(member).owner = to;
            }
        }
        Ok(())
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
