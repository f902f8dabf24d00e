//! Tasks: the blocks that hold them, the edges between them, and their life from submission to reuse.

pub(crate) mod block;
pub(crate) mod execute;
pub(crate) mod links;
pub(crate) mod offered;
pub(crate) mod ready;
pub(crate) mod retired;
pub(crate) mod slab;
