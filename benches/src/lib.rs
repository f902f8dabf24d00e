//! The work that tasklane's drivers share with the peers in `peers/`.

pub mod graph;
