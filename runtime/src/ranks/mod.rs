//! What a distributed flow says to its other ranks. Which transfers there are is decided in `flow::ranks`.

mod codec;
mod distribution;
mod link;
mod owners;
mod plan;
mod register;
mod route;
mod scope;
pub(crate) mod share;
mod transfer;
mod verdict;
mod wire;

pub(crate) use self::share::Share;
pub use self::{codec::Pack, link::Traffic, owners::Owners};
