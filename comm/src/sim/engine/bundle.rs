//! The transfers that are moving bytes from one host to another.
//!
//! They take the same route, so they always have the same share. So they are one flow to the solver, and one entry in
//! the agenda, and a change of their share costs the same however many they are.

use core::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Handle, PRECISION};
use crate::sim::platform::HostId;

pub(super) struct Bundle {
    pub(super) hosts: [HostId; 2],
    /// The event at which the next transfer ends.
    pub(super) next: Option<Handle>,
    /// Each transfer's share, since `since`.
    share: f64,
    since: f64,
    /// The work that a transfer which had run all along would have done, as of `since`.
    odometer: f64,
    /// The reading at which each transfer ends, then its age, and then its number.
    running: BinaryHeap<Reverse<(u64, u64, usize)>>,
    serials: u64,
    /// Whether a transfer has come or gone since `next` was set.
    has_changed: bool,
}

impl Bundle {
    pub(super) fn new(hosts: [HostId; 2]) -> Self {
        let running = BinaryHeap::new();
        Self { hosts, next: None, share: 0.0, since: 0.0, odometer: 0.0, running, serials: 0, has_changed: false }
    }

    pub(super) fn len(&self) -> usize {
        self.running.len()
    }

    /// Adds a transfer that would take `work` seconds at a share of 1.
    pub(super) fn add(&mut self, now: f64, work: f64, transfer: usize) {
        self.catch_up(now);
        (self.serials, self.has_changed) = (self.serials + 1, true);
        self.running.push(Reverse(((self.odometer + work).to_bits(), self.serials, transfer)));
    }

    /// Takes out the transfer whose event has come, and all that end at the same moment.
    pub(super) fn finish(&mut self, now: f64, mut finished: impl FnMut(usize)) {
        self.catch_up(now);
        (self.next, self.has_changed) = (None, true);
        while let Some(Reverse((.., transfer))) = self.running.pop() {
            finished(transfer);
            if self.time_left().is_some_and(|left| left > PRECISION) {
                return;
            }
        }
    }

    /// Sets each transfer's share. Returns when the next one ends, unless that is as it was.
    pub(super) fn set_share(&mut self, now: f64, share: f64) -> Option<f64> {
        if share == self.share && !self.has_changed {
            return None;
        }
        self.catch_up(now);
        (self.share, self.has_changed) = (share, false);
        self.time_left().map(|left| now + left)
    }

    fn catch_up(&mut self, now: f64) {
        (self.odometer, self.since) = (self.odometer + self.share * (now - self.since), now);
    }

    /// How long after `since` the next transfer ends.
    fn time_left(&self) -> Option<f64> {
        let &Reverse((end, ..)) = self.running.peek()?;
        Some((f64::from_bits(end) - self.odometer).max(0.0) / self.share)
    }
}
