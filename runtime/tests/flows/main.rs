//! The promises of the public interface, one test each.
#![cfg(not(loom))]

mod accesses;
mod data;
mod ending;
mod failure;
#[path = "../harness/mod.rs"]
mod harness;
mod initialisers;
mod locks;
mod modes;
mod nesting;
mod polling;
mod scheduling;
mod stacks;
mod stalls;
mod submatrices;
mod unshared;
mod waiting;

use harness::*;
