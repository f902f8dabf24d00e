//! Where a submitter keeps its graph.
//!
//! Only the holder of the graph can say what a flow's tasks are waiting for, and a submitter that is stuck in a body says
//! nothing. So in a watched runtime it leaves the graph to the watchdog before each task, and takes it back at its next use.

use std::{
    cell::{Ref, RefCell, RefMut},
    sync::Arc,
};

use crate::{base::Mutex, graph::Graph};

/// It has the graph while that is lent.
pub(super) type LentGraph = Arc<Mutex<Option<Graph>>>;

/// It is never borrowed while a body, an initialiser or a destructor runs, since that could reach an owned flow through a
/// thread-local. Observers are told of ready tasks while it is borrowed, and so must not submit.
pub(crate) struct GraphCell {
    here: RefCell<Option<Graph>>,
    lent: Option<LentGraph>,
}

impl GraphCell {
    pub(super) fn new(graph: Graph, lent: Option<LentGraph>) -> Self {
        Self { here: RefCell::new(Some(graph)), lent }
    }

    #[inline(always)]
    pub(crate) fn borrow(&self) -> Ref<'_, Graph> {
        if self.here.borrow().is_none() {
            drop(self.borrow_mut());
        }
        Ref::map(self.here.borrow(), |here| here.as_ref().expect("it has been taken back"))
    }

    #[inline(always)]
    pub(crate) fn borrow_mut(&self) -> RefMut<'_, Graph> {
        RefMut::map(self.here.borrow_mut(), |here| match here {
            Some(graph) => graph,
            None => self.take_back(here),
        })
    }

    #[cold]
    fn take_back<'a>(&self, here: &'a mut Option<Graph>) -> &'a mut Graph {
        here.insert(self.lent.as_ref().and_then(|lent| lent.lock().take()).expect("a graph that isn't here is lent"))
    }

    /// Leaves the graph to the watchdog, if there is one, until it is next borrowed.
    #[inline(always)]
    pub(super) fn lend(&self) {
        if let Some(lent) = &self.lent {
            self.move_to(lent);
        }
    }

    #[cold]
    fn move_to(&self, lent: &LentGraph) {
        if let Some(graph) = self.here.take() {
            *lent.lock() = Some(graph);
        }
    }
}
