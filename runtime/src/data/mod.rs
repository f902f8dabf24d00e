//! Data: their types and shapes, their parts, and the history from which a task's predecessors are read.

pub(crate) mod datum;
pub(crate) mod handle;
pub(crate) mod held;
pub(crate) mod kept;
pub(crate) mod matrix;
pub(crate) mod record;
pub(crate) mod split;
pub(crate) mod tree;
