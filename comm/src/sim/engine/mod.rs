//! The virtual clock, and what takes time on it: timers, computations and transfers. It knows nothing of ranks. Each activity
//! is started with a token, which comes back when it is over.

mod agenda;
mod bundle;
mod sharing;

use std::{boxed::Box, collections::BTreeMap, string::String, vec::Vec};

use rustc_hash::FxHashMap;
use slab::Slab;

pub(super) use self::agenda::Handle;
use self::{
    agenda::Agenda,
    bundle::Bundle,
    sharing::{Demand, Loads, Sharing},
};
use super::{
    Network, Platform,
    platform::{HostId, Route},
};

/// Events closer than this are one, as in `SimGrid`. Rounding would otherwise part those that symmetry makes equal, and each
/// would cost a solve.
pub(super) const PRECISION: f64 = 1e-9;

enum Event<T> {
    Over(T),
    /// A transfer has waited out its latency.
    Flowing(Box<Transfer<T>>),
    /// The next transfer of a bundle has moved all its bytes.
    Drained(usize),
    Computed(HostId),
}

struct Transfer<T> {
    token: T,
    hosts: [HostId; 2],
    demand: Demand,
    /// The seconds that it would take at a share of 1.
    work: f64,
}

/// A host's computations, which all advance at one rate.
struct Processor<T> {
    /// The flops that one which had run all along would have done, as of `since`.
    odometer: f64,
    since: f64,
    /// By the reading at which each ends, and then by age.
    running: BTreeMap<(u64, u64), T>,
    serials: u64,
    next: Option<Handle>,
}

/// The way from one host to another, known to exist.
pub(super) struct Path {
    hosts: [HostId; 2],
    /// There and back.
    routes: [Route; 2],
}

pub(super) struct Engine<T> {
    pub(super) now: f64,
    platform: Platform,
    network: Network,
    agenda: Agenda<Event<T>>,
    sharing: Sharing,
    /// By their numbers in `sharing`.
    bundles: Vec<Option<Bundle>>,
    /// The numbers of the bundles, by their hosts.
    flows: FxHashMap<[HostId; 2], usize>,
    /// The tokens of the transfers in the bundles.
    moving: Slab<T>,
    processors: Vec<Processor<T>>,
}

impl<T> Engine<T> {
    pub(super) fn new(platform: &Platform, network: &Network) -> Self {
        let processor = |_| Processor { odometer: 0.0, since: 0.0, running: BTreeMap::new(), serials: 0, next: None };
        Self {
            now: 0.0,
            platform: platform.clone(),
            network: network.clone(),
            agenda: Agenda::new(),
            sharing: Sharing::new(&platform.0.wires),
            bundles: Vec::new(),
            flows: FxHashMap::default(),
            moving: Slab::new(),
            processors: platform.0.hosts.iter().map(processor).collect(),
        }
    }

    pub(super) fn after(&mut self, seconds: f64, token: T) -> Handle {
        self.agenda.insert(self.now + seconds, Event::Over(token))
    }

    /// Stops a timer that hasn't gone off.
    pub(super) fn cancel(&mut self, timer: Handle) {
        self.agenda.remove(timer);
    }

    pub(super) fn compute(&mut self, host: HostId, flops: f64, token: T) {
        self.change_load(host, |processor| {
            processor.serials += 1;
            processor.running.insert(((processor.odometer + flops).to_bits(), processor.serials), token);
        });
    }

    fn change_load(&mut self, id: HostId, change: impl FnOnce(&mut Processor<T>)) {
        let (host, processor) = (&self.platform.0.hosts[id as usize], &mut self.processors[id as usize]);
        let rate = |count: usize| host.speed * (host.cores as f64 / count as f64).min(1.0);
        processor.odometer = match processor.running.len() {
            0 => 0.0,
            count => processor.odometer + rate(count) * (self.now - processor.since),
        };
        processor.since = self.now;
        change(processor);
        processor.next.take().into_iter().for_each(|event| drop(self.agenda.remove(event)));
        processor.next = processor.running.first_key_value().map(|(&(end, _), _)| {
            let left = (f64::from_bits(end) - processor.odometer).max(0.0);
            self.agenda.insert(self.now + left / rate(processor.running.len()), Event::Computed(id))
        });
    }

    pub(super) fn path(&self, from: HostId, to: HostId) -> Result<Path, String> {
        self.platform.0.round_trip(from, to).map(|routes| Path { hosts: [from, to], routes })
    }

    pub(super) fn transfer(&mut self, path: &Path, payload: u64, token: T) {
        self.transfer_after(0.0, path, payload, token);
    }

    pub(super) fn transfer_after(&mut self, seconds: f64, path: &Path, payload: u64, token: T) {
        let &Path { hosts, routes: [ref there, ref back] } = path;
        let (wires, network) = (&self.platform.0.wires, &self.network);
        let size = payload.saturating_add(network.header);
        let (latency_factor, factor) = network.factors_for(size);
        let latency: f64 = there.iter().map(|&wire| wires[wire as usize].latency).sum();
        let slowness: f64 = there.iter().map(|&wire| network.weight / wires[wire as usize].bandwidth).sum();
        let (weight, mut cap) =
            if latency > 0.0 { (latency + slowness, network.window / (2.0 * latency)) } else { (1.0, f64::INFINITY) };

        let mut loads = Loads::new();
        let uses = there.iter().map(|&id| (id, 1.0)).chain(back.iter().map(|&id| (id, network.cross_traffic)));
        for (id, load) in uses.filter(|&(_, load)| load > 0.0) {
            match loads.iter_mut().find(|(other, _)| *other == id) {
                _ if wires[id as usize].is_fatpipe => cap = cap.min(wires[id as usize].bandwidth / load),
                Some((_, total)) => *total += load,
                None => loads.push((id, load)),
            }
        }
        let (delay, left) = (seconds + latency * latency_factor, size as f64);
        if loads.is_empty() {
            self.after(delay + left / (cap * factor), token);
        } else {
            let transfer = Transfer { token, hosts, demand: Demand { loads, weight, cap }, work: left / factor };
            self.agenda.insert(self.now + delay, Event::Flowing(Box::new(transfer)));
        }
    }

    /// When something next happens, if anything is under way.
    pub(super) fn next_time(&mut self) -> Option<f64> {
        self.share_out();
        self.agenda.next_time()
    }

    /// Moves the clock to the next moment at which something ends, and adds those tokens. It is false if nothing is under way.
    pub(super) fn advance(&mut self, over: &mut Vec<T>) -> bool {
        while over.is_empty() {
            let Some(time) = self.next_time() else { return false };
            self.now = time;
            while let Some(event) = self.agenda.pop_until(time + PRECISION) {
                self.happen(event, over);
            }
        }
        true
    }

    fn happen(&mut self, event: Event<T>, over: &mut Vec<T>) {
        match event {
            Event::Over(token) => over.push(token),
            Event::Flowing(transfer) => self.start_moving(*transfer),
            Event::Drained(flow) => {
                let bundle = self.bundles[flow].as_mut().expect("a flow has its bundle");
                bundle.finish(self.now, |transfer| over.push(self.moving.remove(transfer)));
                self.sharing.set_count(flow, bundle.len());
                if let Some(empty) = self.bundles[flow].take_if(|bundle| bundle.len() == 0) {
                    self.flows.remove(&empty.hosts);
                }
            }
            Event::Computed(host) => self.change_load(host, |processor| {
                processor.next = None;
                over.extend(processor.running.pop_first().map(|(_, token)| token));
            }),
        }
    }

    fn start_moving(&mut self, Transfer { token, hosts, demand, work }: Transfer<T>) {
        let flow = *self.flows.entry(hosts).or_insert_with(|| self.sharing.add(demand));
        self.bundles.resize_with(self.bundles.len().max(flow + 1), || None);
        let bundle = self.bundles[flow].get_or_insert_with(|| Bundle::new(hosts));
        bundle.add(self.now, work, self.moving.insert(token));
        self.sharing.set_count(flow, bundle.len());
    }

    fn share_out(&mut self) {
        let Self { now, agenda, sharing, bundles, .. } = self;
        sharing.solve(|flow, share| {
            let bundle = bundles[flow].as_mut().expect("a flow has its bundle");
            match (bundle.set_share(*now, share), bundle.next) {
                (Some(end), Some(event)) => agenda.reschedule(event, end),
                (Some(end), None) => bundle.next = Some(agenda.insert(end, Event::Drained(flow))),
                (None, _) => {}
            }
        });
    }
}
