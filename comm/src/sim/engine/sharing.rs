//! Weighted max-min fairness among the transfers that are moving bytes.
//!
//! A flow stands for any number of transfers on one route. Each of them gets the flow's share, and loads the wires with it.
//!
//! A flow's share is its *level* over its weight. All levels rise together from zero, and a flow freezes when it reaches its cap
//! or a wire that it loads fills. Flows that have no wire in common, even by way of others, can't affect each other, so only
//! the components that a change touches are solved again.

use core::cmp::Reverse;
use std::{collections::BinaryHeap, vec::Vec};

use slab::Slab;
use smallvec::SmallVec;

use crate::sim::platform::{Wire, WireId};

/// The wires that a flow loads, each with its load at a share of 1.
pub(super) type Loads = SmallVec<[(WireId, f64); 6]>;

pub(super) struct Demand {
    pub(super) loads: Loads,
    pub(super) weight: f64,
    /// The greatest share that it can use.
    pub(super) cap: f64,
}

struct Flow {
    wires: SmallVec<[WireId; 6]>,
    weight: f64,
    highest: f64,
}

#[derive(Default)]
struct Capacity {
    bandwidth: f64,
    /// Each flow, with the load of one of its transfers at a level of 1.
    users: Vec<(u32, f64)>,
    is_reached: bool,
}

/// In `levels`: the flow is in the component being solved, and is still rising.
const RISING: f64 = -1.0;
/// In `levels`: the flow has ended, and some wires may still list it.
const GONE: f64 = -2.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Limit {
    Cap(u32),
    Wire(WireId),
}

#[derive(Default)]
pub(super) struct Sharing {
    capacities: Vec<Capacity>,
    flows: Slab<Flow>,
    levels: Vec<f64>,
    /// How many transfers each flow stands for.
    counts: Vec<f64>,
    /// The wires that have gained or lost a flow, and during a solve, all that those lead to.
    reached: Vec<WireId>,
    ended: Vec<u32>,
    limits: Vec<Reverse<(u64, Limit)>>,
}

impl Sharing {
    pub(super) fn new(wires: &[Wire]) -> Self {
        let capacities = wires.iter().map(|wire| Capacity { bandwidth: wire.bandwidth, ..Capacity::default() });
        Self { capacities: capacities.collect(), ..Self::default() }
    }

    /// Adds a flow, which must then be given a count. The demand loads at least one wire.
    pub(super) fn add(&mut self, Demand { loads, weight, cap }: Demand) -> usize {
        let can_bind = loads.iter().all(|&(wire, load)| cap * load < self.capacities[wire as usize].bandwidth);
        let highest = if can_bind { cap * weight } else { f64::INFINITY };
        let flow = self.flows.insert(Flow { wires: loads.iter().map(|&(wire, _)| wire).collect(), weight, highest });
        self.levels.resize(self.levels.len().max(flow + 1), 0.0);
        self.counts.resize(self.levels.len(), 0.0);
        self.levels[flow] = 0.0;
        for (wire, load) in loads {
            self.capacities[wire as usize].users.push((flow as u32, load / weight));
        }
        flow
    }

    /// Says how many transfers a flow stands for. With none, it ends.
    pub(super) fn set_count(&mut self, flow: usize, count: usize) {
        self.counts[flow] = count as f64;
        if count == 0 {
            self.levels[flow] = GONE;
            self.ended.push(flow as u32);
        }
        reach(&self.flows[flow], &mut self.capacities, &mut self.reached);
    }

    /// Tells `share` of each flow that the changes since the last call could have affected.
    pub(super) fn solve(&mut self, mut share: impl FnMut(usize, f64)) {
        let Self { capacities, flows, levels, counts, reached, ended, limits } = self;
        for &wire in &*reached {
            capacities[wire as usize].users.retain(|&(flow, _)| levels[flow as usize] != GONE);
        }
        ended.drain(..).for_each(|flow| drop(flows.remove(flow as usize)));

        let (mut next, mut rising) = (0, 0);
        while let Some(&wire) = reached.get(next) {
            let (users, mut load) = (core::mem::take(&mut capacities[wire as usize].users), 0.0);
            for &(id, its_load) in &users {
                load += its_load * counts[id as usize];
                if core::mem::replace(&mut levels[id as usize], RISING) != RISING {
                    let flow = &flows[id as usize];
                    rising += 1;
                    reach(flow, capacities, reached);
                    limits.extend(flow.highest.is_finite().then(|| Reverse((flow.highest.to_bits(), Limit::Cap(id)))));
                }
            }
            let capacity = &mut capacities[wire as usize];
            limits.extend((load > 0.0).then(|| Reverse(((capacity.bandwidth / load).to_bits(), Limit::Wire(wire)))));
            (capacity.users, next) = (users, next + 1);
        }
        reached.drain(..).for_each(|wire| capacities[wire as usize].is_reached = false);

        // Freezing others only raises the level at which a wire fills, so its entry is a lower bound until it comes up.
        let mut queue = BinaryHeap::from(core::mem::take(limits));
        while let Some(Reverse((bound, limit))) = queue.pop().filter(|_| rising > 0) {
            let bound = f64::from_bits(bound);
            let (level, users) = match limit {
                Limit::Cap(id) => (bound, &[(id, 0.0)][..]),
                Limit::Wire(wire) => {
                    let capacity = &capacities[wire as usize];
                    let Some(level) = capacity.fills_at(levels, counts) else { continue };
                    (level.max(bound), &capacity.users[..])
                }
            };
            if queue.peek().is_some_and(|&Reverse((next, _))| next < level.to_bits()) {
                queue.push(Reverse((level.to_bits(), limit)));
                continue;
            }
            for &(id, _) in users {
                if levels[id as usize] == RISING {
                    (levels[id as usize], rising) = (level, rising - 1);
                    share(id as usize, level / flows[id as usize].weight);
                }
            }
        }
        *limits = queue.into_vec();
        limits.clear();
    }
}

fn reach(flow: &Flow, capacities: &mut [Capacity], reached: &mut Vec<WireId>) {
    reached.extend(
        flow.wires.iter().filter(|&&wire| !core::mem::replace(&mut capacities[wire as usize].is_reached, true)),
    );
}

impl Capacity {
    /// None if all its users are frozen. It is summed afresh, since weights can differ by more than a subtraction survives.
    fn fills_at(&self, levels: &[f64], counts: &[f64]) -> Option<f64> {
        let (mut left, mut rising) = (self.bandwidth, 0.0);
        for &(flow, load) in &self.users {
            let load = load * counts[flow as usize];
            match levels[flow as usize] {
                RISING => rising += load,
                level => left -= level * load,
            }
        }
        (rising > 0.0).then(|| left / rising)
    }
}
