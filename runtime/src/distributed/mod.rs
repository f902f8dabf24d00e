//! What a distributed flow says to its other ranks. Which transfers there are is decided in `flow::ranks`.

pub(crate) mod codec;
pub(crate) mod link;
pub(crate) mod owners;
pub(crate) mod share;
pub(crate) mod verdict;
pub(crate) mod wire;
