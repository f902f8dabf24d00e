//! Counting and timing the copies of one device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::Direction;

/// Learns how long a device's copies take.
pub(crate) trait CopyTimes: Send + Sync {
    fn record(&self, direction: Direction, bytes: usize, seconds: f64);

    /// In seconds.
    fn predict(&self, direction: Direction, bytes: usize) -> f64;
}

/// The copies that have succeeded in one direction.
#[derive(Default)]
pub(crate) struct CopyCounts {
    copies: AtomicU64,
    bytes: AtomicU64,
}

impl CopyCounts {
    pub(super) fn add(&self, bytes: usize) {
        self.copies.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn copies(&self) -> u64 {
        self.copies.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}
