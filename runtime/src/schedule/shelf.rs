//! Where a guest leaves its seat while it is outside the runtime, so that the seat can be taken from it.
//!
//! 1. The stamp is odd while the seat is on the shelf, and only ever rises.
//! 2. While it is even, the cell belongs to whoever holds the seat.
//! 3. While it is odd, the cell goes to whoever first advances it by compare-and-swap. So a stamp is a receipt that works
//!    once, and a guest that has lost its seat can't take it from a later one.

use crate::base::sync::{
    UnsafeCell,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

pub(crate) struct Shelf<S> {
    stamp: AtomicU64,
    seat: UnsafeCell<Option<S>>,
}

// SAFETY: rules 2 and 3 give the cell to one thread at a time.
unsafe impl<S: Send> Sync for Shelf<S> {}

#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp(u64);

impl Stamp {
    /// The progress that guests have declared since `earlier`.
    pub(super) fn progress_since(self, earlier: Self) -> u64 {
        (self.0 - earlier.0) / 2
    }
}

impl<S> Shelf<S> {
    pub(super) fn new() -> Self {
        Self { stamp: AtomicU64::new(0), seat: UnsafeCell::new(None) }
    }

    /// # Safety
    ///
    /// This is the only seat that is ever put on this shelf.
    #[inline]
    pub(super) unsafe fn put(&self, seat: S, progress: u32) -> Stamp {
        // SAFETY: we hold the seat, so it isn't on the shelf, and the cell is ours (rule 2).
        self.seat.with_mut(|cell| unsafe { cell.write(Some(seat)) });
        let stamp = self.stamp.load(Relaxed) + 2 * u64::from(progress) + 1;
        self.stamp.store(stamp, Release);
        Stamp(stamp)
    }

    pub(super) fn stamp(&self) -> Stamp {
        Stamp(self.stamp.load(Relaxed))
    }

    /// Takes the seat if it was on the shelf at `stamp`, and hasn't moved since.
    #[inline]
    pub(super) fn take(&self, Stamp(stamp): Stamp) -> Option<S> {
        if stamp % 2 == 0 || self.stamp.compare_exchange(stamp, stamp + 1, Acquire, Relaxed).is_err() {
            return None;
        }
        // SAFETY: we advanced the stamp (rule 3).
        self.seat.with_mut(|cell| unsafe { (*cell).take() })
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use loom::thread;

    use super::*;

    #[test]
    fn a_seat_has_one_holder_and_a_lost_lease_never_works_again() {
        loom::model(|| {
            let shelf = Arc::new(Shelf::new());
            // SAFETY: the model has one seat, which counts its uses.
            let put = |shelf: &Shelf<u32>, uses: u32| unsafe { shelf.put(uses, 1) };
            let mut lease = put(&shelf, 0);

            // Takes the seat back, and lends it to another guest.
            let theirs = shelf.clone();
            let watcher = thread::spawn(move || theirs.take(theirs.stamp()).map(|uses| put(&theirs, uses + 100)));

            let mut uses = 0;
            for _ in 0..2 {
                if let Some(seat) = shelf.take(lease) {
                    assert_eq!(seat, uses);
                    uses += 1;
                    lease = put(&shelf, uses);
                }
            }
            match watcher.join().unwrap() {
                Some(later) => assert_eq!((shelf.take(lease), shelf.take(later)), (None, Some(uses + 100))),
                None => assert_eq!(shelf.take(lease), Some(2)),
            }
        });
    }
}
