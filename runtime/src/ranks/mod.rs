//! What a distributed flow says to its other ranks. Which transfers there are is decided in `flow::ranks`.

mod buffer;
mod codec;
mod distribution;
mod link;
mod owners;
mod pack;
mod plan;
mod register;
mod remote_error;
mod report;
mod route;
mod scope;
pub(crate) mod share;
mod transfer;

pub(crate) use self::share::Share;
pub use self::{link::Traffic, owners::Owners, pack::Pack};
