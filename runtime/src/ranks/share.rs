//! A rank's share of its node.

use std::num::NonZero;

use tasklane_comm::Comm;

use crate::base::{Error, allowed_cpus, simulation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    pub(crate) cores: usize,
    /// How many of the mask's CPUs are left to the ranks before this one.
    pub(crate) skipped: usize,
    /// This rank's place among those of the node, and their number.
    place: (usize, usize),
}

/// How many cores the process's mask and quota allow, or how many a simulated host has.
pub(crate) fn all_cores() -> usize {
    simulation::current()
        .map_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get), |host| host.cores)
}

impl Share {
    /// Works out this rank's share. It is collective.
    pub(crate) fn agree(comm: &Comm) -> Result<Self, Error> {
        let nodes = comm.nodes();
        if comm.is_simulated() {
            // A simulated host has no masks, and asking for them would take time.
            return Ok(Self::of(&vec![vec![0]; nodes.local_ranks().len()], nodes.local_rank(), all_cores()));
        }
        let Some(node) = comm.split(nodes.index() as u32, 0)? else { unreachable!("every rank has a colour") };
        let masks = node.all_gather_uneven(&allowed_cpus())?;
        node.close()?;
        Ok(Self::of(&masks, nodes.local_rank(), all_cores()))
    }

    /// Divides this rank's mask, or what the quota leaves of it, among the ranks whose masks overlap it. That respects
    /// a launcher's binding.
    fn of(masks: &[Vec<usize>], me: usize, available: usize) -> Self {
        let meets =
            |other: &usize| *other == me || masks[*other].iter().any(|cpu| masks[me].binary_search(cpu).is_ok());
        let (before, sharers) = ((0..me).filter(meets).count(), (0..masks.len()).filter(meets).count());
        let bound = |place: usize| (place * available).div_ceil(sharers);
        let skipped = if sharers > available { before } else { bound(before) };
        Self { cores: (bound(before + 1) - bound(before)).max(1), skipped, place: (me, masks.len()) }
    }

    /// Whether this rank takes one of the `count` devices that it sees. Ranks share a device only if there are too few.
    pub(crate) fn takes(self, device: usize, count: usize) -> bool {
        let (me, ranks) = self.place;
        if count >= ranks { device % ranks == me } else { device == me % count }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn shares(masks: &[std::ops::Range<usize>], quota: usize) -> Vec<(usize, usize)> {
        let masks: Vec<Vec<_>> = masks.iter().map(|mask| mask.clone().collect()).collect();
        let share = |me: usize| Share::of(&masks, me, masks[me].len().min(quota));
        (0..masks.len()).map(share).map(|share| (share.skipped, share.cores)).collect()
    }

    #[test]
    fn ranks_divide_the_cores_that_they_have_in_common() {
        assert_eq!(shares(&[0..8, 0..8, 0..8], 99), [(0, 3), (3, 3), (6, 2)]);
        assert_eq!(shares(&[0..4, 4..8, 0..4], 99), [(0, 2), (0, 4), (2, 2)]);
        assert_eq!(shares(&[0..8, 0..8], 4), [(0, 2), (2, 2)]);
        assert_eq!(shares(&[0..2, 0..2, 0..2], 99), [(0, 1), (1, 1), (2, 1)]);
    }

    #[test]
    fn every_device_has_a_rank_and_every_rank_a_device() {
        let taken = |ranks, count| {
            let of = |me| {
                (0..count)
                    .filter(|&device| Share { cores: 1, skipped: 0, place: (me, ranks) }.takes(device, count))
                    .collect()
            };
            (0..ranks).map(of).collect::<Vec<Vec<_>>>()
        };
        assert_eq!(taken(2, 3), [vec![0, 2], vec![1]]);
        assert_eq!(taken(3, 2), [[0], [1], [0]]);
    }
}
