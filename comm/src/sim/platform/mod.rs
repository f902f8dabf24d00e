//! Hosts, links and routes.

mod builder;
mod units;
mod xml;

use std::{boxed::Box, fmt, format, string::String, sync::Arc, vec::Vec};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use self::builder::{Cluster, PlatformBuilder};

/// A machine to simulate. Clones share it.
///
/// ```
/// use std::time::Duration;
/// use tasklane_comm::sim::{Cluster, Link, Platform};
///
/// let ethernet = Link::duplex(125e6, Duration::from_micros(50));
/// let platform = Platform::builder().cluster(Cluster::new("node-", 16, 1e9, ethernet).cores(4)).build()?;
/// assert_eq!(platform.hosts().nth(2), Some("node-10"));
/// # Ok::<(), tasklane_comm::Error>(())
/// ```
#[derive(Clone)]
pub struct Platform(pub(super) Arc<Layout>);

pub(super) struct Layout {
    /// What errors call it.
    name: String,
    pub(super) hosts: Vec<Host>,
    /// The hosts, by name. Routes count them in the order of declaration.
    pub(super) sorted: Vec<HostId>,
    /// A duplex link is two of these in a row.
    pub(super) wires: Vec<Wire>,
    routes: FxHashMap<(HostId, HostId), Box<[WireId]>>,
}

pub(super) type HostId = u32;
pub(super) type WireId = u32;
pub(super) type Route = SmallVec<[WireId; 4]>;

/// What a host outside any cluster talks to itself through.
const LOOPBACK: WireId = 0;

pub(super) struct Host {
    pub(super) name: Arc<str>,
    /// Of one core, in flop/s.
    pub(super) speed: f64,
    pub(super) cores: usize,
    port: Option<Port>,
}

/// How a host is joined to its cluster.
#[derive(Clone, Copy)]
pub(super) struct Port {
    cluster: u32,
    up: WireId,
    down: WireId,
    backbone: Option<WireId>,
    loopback: Option<WireId>,
}

/// One capacity.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wire {
    pub(super) bandwidth: f64,
    pub(super) latency: f64,
    pub(super) is_fatpipe: bool,
}

/// A link's bandwidth in bytes a second, its latency, and how transfers share it.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    wire: Wire,
    is_duplex: bool,
}

impl Link {
    /// Both directions share the bandwidth.
    pub fn shared(bandwidth: f64, latency: core::time::Duration) -> Self {
        Self { wire: Wire { bandwidth, latency: latency.as_secs_f64(), is_fatpipe: false }, is_duplex: false }
    }

    /// Each direction has the whole bandwidth.
    pub fn duplex(bandwidth: f64, latency: core::time::Duration) -> Self {
        Self { is_duplex: true, ..Self::shared(bandwidth, latency) }
    }

    /// Each transfer can have the whole bandwidth.
    pub fn fatpipe(bandwidth: f64, latency: core::time::Duration) -> Self {
        let link = Self::shared(bandwidth, latency);
        Self { wire: Wire { is_fatpipe: true, ..link.wire }, ..link }
    }
}

impl Platform {
    /// An empty platform, to describe in code.
    pub fn builder() -> PlatformBuilder {
        PlatformBuilder::default()
    }

    /// The hosts' names, sorted as text. Ranks are dealt to them in this order.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.sorted.iter().map(|&host| &*self.0.hosts[host as usize].name)
    }
}

impl Layout {
    pub(super) fn find(&self, name: &str) -> Option<HostId> {
        let at = self.sorted.binary_search_by_key(&name, |&host| &self.hosts[host as usize].name).ok()?;
        Some(self.sorted[at])
    }

    /// The routes there and back. Acknowledgements take the second, so a transfer needs both.
    pub(super) fn round_trip(&self, from: HostId, to: HostId) -> Result<[Route; 2], String> {
        let route = |from: HostId, to: HostId| {
            let [source, target] = [from, to].map(|host| &self.hosts[host as usize].name);
            self.route(from, to)
                .ok_or_else(|| format!("{} has no route from host {source:?} to host {target:?}", self.name))
        };
        Ok([route(from, to)?, route(to, from)?])
    }

    fn route(&self, from: HostId, to: HostId) -> Option<Route> {
        match (self.hosts[from as usize].port, self.hosts[to as usize].port) {
            (Some(Port { loopback: Some(loopback), .. }), _) if from == to => Some(Route::from_slice(&[loopback])),
            (Some(source), Some(target)) if source.cluster == target.cluster => {
                let down = Some(target.down).filter(|&down| down != source.up);
                Some([Some(source.up), source.backbone, down].into_iter().flatten().collect())
            }
            _ => {
                let listed = self.routes.get(&(from, to)).map(|route| &route[..]);
                listed.or((from == to).then_some(&[LOOPBACK])).map(Route::from_slice)
            }
        }
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Platform").field("name", &self.0.name).field("hosts", &self.0.hosts.len()).finish()
    }
}
