//! Tasks: the blocks that hold them, the edges between them, and their life from submission to reuse.

mod adoption;
mod block;
mod links;
mod ready;
mod retired;
mod slab;

pub(crate) use self::{
    adoption::Scout,
    block::{Identity, Job, Placement, Plan, Whereabouts},
    links::flag::{self, Flags},
    ready::{Hold, Ready, Running},
    retired::{Retired, Returns},
    slab::{Draft, Search, Slab, Ticket, Unfinished},
};
