//! A list that is usually short.
//!
//! It has one variant for each short length. Unlike a buffer with a count, that is never indexed by a variable while it
//! is built, so the compiler keeps it in registers, and moving it from call to call costs nothing.

use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

/// Four covers a 2-D stencil's neighbours, and leaves most of a task's block for its closure.
#[derive(Debug)]
#[repr(usize)]
pub enum Few<T> {
    Zero([T; 0]),
    One([T; 1]),
    Two([T; 2]),
    Three([T; 3]),
    Four([T; 4]),
    Many(Vec<T>),
}

impl<T> FromIterator<T> for Few<T> {
    #[inline(always)]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut items = items.into_iter();
        let Some(a) = items.next() else { return Self::Zero([]) };
        let Some(b) = items.next() else { return Self::One([a]) };
        let Some(c) = items.next() else { return Self::Two([a, b]) };
        let Some(d) = items.next() else { return Self::Three([a, b, c]) };
        let Some(e) = items.next() else { return Self::Four([a, b, c, d]) };
        Self::Many(spill([a, b, c, d, e], items))
    }
}

#[inline(never)]
fn spill<T>(first: [T; 5], rest: impl Iterator<Item = T>) -> Vec<T> {
    first.into_iter().chain(rest).collect()
}

impl<T> Few<T> {
    #[inline]
    pub(super) fn into_small_vec(self) -> SmallVec<[T; 4]> {
        match self {
            Self::Zero(items) => SmallVec::from_iter(items),
            Self::One(items) => SmallVec::from_iter(items),
            Self::Two(items) => SmallVec::from_iter(items),
            Self::Three(items) => SmallVec::from_iter(items),
            Self::Four(items) => SmallVec::from_buf(items),
            Self::Many(items) => SmallVec::from_vec(items),
        }
    }
}

macro_rules! as_slice {
    ($few:expr) => {
        match $few {
            Few::Zero(items) => items,
            Few::One(items) => items,
            Few::Two(items) => items,
            Few::Three(items) => items,
            Few::Four(items) => items,
            Few::Many(items) => items,
        }
    };
}

impl<T> Deref for Few<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        as_slice!(self)
    }
}

impl<T> DerefMut for Few<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        as_slice!(self)
    }
}
