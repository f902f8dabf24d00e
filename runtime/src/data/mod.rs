//! Data: their types and shapes, where they lie, and their parts.

pub(crate) mod datum;
pub(crate) mod handle;
pub(crate) mod held;
pub(crate) mod kept;
pub(crate) mod matrix;
pub(crate) mod record;
pub(crate) mod split;
pub(crate) mod tree;
