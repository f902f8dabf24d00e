//! Putting a platform together, and every check on it. The XML reader calls the same steps.

use core::ops::RangeInclusive;
use std::{collections::HashMap, fmt, format, string::String, sync::Arc, vec, vec::Vec};

use super::{Host, HostId, Layout, Link, Platform, Port, Wire, WireId};
use crate::{Error, ErrorKind, allocation::check_available};

const MOST_HOSTS: usize = 1 << 20;
const MOST_CORES: usize = 1 << 20;
const LONGEST_NAME: usize = 255;
/// About how many bytes a host of a cluster takes besides its name, while the tables grow.
const HOST_BYTES: usize = 384;
/// Wider than any machine, and narrow enough that the model's arithmetic neither overflows nor divides by zero.
const RATES: RangeInclusive<f64> = 1e-6..=1e30;
const LATENCIES: RangeInclusive<f64> = 0.0..=1e9;

/// Equal hosts, each with its own link to a switch.
#[derive(Clone, Debug)]
#[must_use = "give it to a builder"]
pub struct Cluster {
    pub(super) prefix: String,
    pub(super) suffix: String,
    /// The first of each run, and its length.
    pub(super) numbers: Vec<(u64, u64)>,
    pub(super) speed: f64,
    pub(super) cores: usize,
    pub(super) link: Link,
    pub(super) backbone: Option<Link>,
    pub(super) loopback: Option<Link>,
}

impl Cluster {
    /// Hosts named `prefix` and a number from 0, each with one core of `speed` flop/s.
    pub fn new(prefix: impl Into<String>, hosts: usize, speed: f64, link: Link) -> Self {
        let (prefix, numbers) = (prefix.into(), vec![(0, hosts as u64)]);
        Self { prefix, suffix: String::new(), numbers, speed, cores: 1, link, backbone: None, loopback: None }
    }

    /// Gives each host this many cores.
    pub fn cores(self, cores: usize) -> Self {
        Self { cores, ..self }
    }

    /// A link that every route crosses. It can't be duplex.
    pub fn backbone(self, link: Link) -> Self {
        Self { backbone: Some(link), ..self }
    }

    /// A link within each host. Without one, a host reaches itself by way of the switch.
    pub fn loopback(self, link: Link) -> Self {
        Self { loopback: Some(link), ..self }
    }
}

/// A [`Platform`] in the making, of up to 2²⁰ hosts. The first mistake is the error from [`build`](Self::build).
#[must_use = "call `build`"]
pub struct PlatformBuilder {
    layout: Layout,
    hosts: HashMap<Arc<str>, HostId>,
    /// The wires for the two directions.
    links: HashMap<String, [WireId; 2]>,
    clusters: u32,
    mistake: Option<String>,
    /// The error, if the mistake is only that there was no memory.
    pub(super) shortage: Option<Error>,
}

impl Default for PlatformBuilder {
    fn default() -> Self {
        let wires = vec![Wire { bandwidth: 10e9, latency: 0.0, is_fatpipe: true }];
        let layout =
            Layout { name: "the platform".into(), hosts: vec![], sorted: vec![], wires, routes: Default::default() };
        Self { layout, hosts: HashMap::new(), links: HashMap::new(), clusters: 0, mistake: None, shortage: None }
    }
}

impl PlatformBuilder {
    /// Adds a host whose cores each do `speed` flop/s.
    pub fn host(self, name: &str, speed: f64, cores: usize) -> Self {
        self.attempt(|this| this.add_host(name, speed, cores, None))
    }

    /// Adds a link for routes to name.
    pub fn link(self, name: &str, link: Link) -> Self {
        self.attempt(|this| this.add_link(name, link))
    }

    /// Adds a route across these links, which also serves in reverse.
    pub fn route(self, from: &str, to: &str, links: &[&str]) -> Self {
        self.attempt(|this| {
            let wires = links.iter().map(|name| this.wires_of(name)).collect::<Result<Vec<_>, _>>()?;
            this.add_route(from, to, &wires, true)
        })
    }

    /// Adds a cluster, with the routes within it.
    pub fn cluster(self, cluster: Cluster) -> Self {
        self.attempt(|this| this.add_cluster(&cluster))
    }

    /// The platform.
    pub fn build(self) -> Result<Platform, Error> {
        if let Some(error) = self.shortage {
            return Err(error);
        }
        self.finish(None).map_err(|mistake| Error::new(ErrorKind::InvalidArgument, mistake))
    }

    fn attempt(mut self, step: impl FnOnce(&mut Self) -> Result<(), String>) -> Self {
        if self.mistake.is_none() {
            self.mistake = step(&mut self).err();
        }
        self
    }

    pub(super) fn finish(self, name: Option<String>) -> Result<Platform, String> {
        let Self { layout, mistake, .. } = self;
        mistake.or_else(|| layout.hosts.is_empty().then(|| "the platform has no hosts".into())).map_or(Ok(()), Err)?;
        let mut sorted: Vec<_> = (0..layout.hosts.len() as HostId).collect();
        sorted.sort_unstable_by_key(|&host| &layout.hosts[host as usize].name);
        Ok(Platform(Arc::new(Layout { name: name.unwrap_or(layout.name), sorted, ..layout })))
    }

    fn check_room(&self, hosts: u128) -> Result<(), String> {
        match self.layout.hosts.len() as u128 + hosts {
            total if total > MOST_HOSTS as u128 => Err(format!("{total} hosts are over the limit of {MOST_HOSTS}")),
            _ => Ok(()),
        }
    }

    pub(super) fn add_host(&mut self, name: &str, speed: f64, cores: usize, port: Option<Port>) -> Result<(), String> {
        self.check_room(1)?;
        if name.len() > LONGEST_NAME {
            return Err(format!("a host's name has {} bytes, over the limit of {LONGEST_NAME}", name.len()));
        } else if !(1..=MOST_CORES).contains(&cores) {
            return Err(format!("host {name:?} has {cores} cores; give it 1 to {MOST_CORES}"));
        }
        within("a speed", speed, RATES, "flop/s")?;
        let name = Arc::<str>::from(name);
        if self.hosts.insert(name.clone(), self.layout.hosts.len() as HostId).is_some() {
            return Err(format!("there are two hosts named {name:?}"));
        }
        self.layout.hosts.push(Host { name, speed, cores, port });
        Ok(())
    }

    fn lay(&mut self, Link { wire, is_duplex }: Link) -> Result<[WireId; 2], String> {
        within("a bandwidth", wire.bandwidth, RATES, "bytes/s")?;
        within("a latency", wire.latency, LATENCIES, "s")?;
        let first = self.layout.wires.len() as WireId;
        self.layout.wires.extend(core::iter::repeat_n(wire, 1 + usize::from(is_duplex)));
        Ok([first, first + WireId::from(is_duplex)])
    }

    pub(super) fn add_link(&mut self, name: &str, link: Link) -> Result<(), String> {
        let wires = self.lay(link)?;
        self.links.insert(name.into(), wires).map_or(Ok(()), |_| Err(format!("there are two links named {name:?}")))
    }

    pub(super) fn wires_of(&self, link: &str) -> Result<[WireId; 2], String> {
        self.links.get(link).copied().ok_or_else(|| format!("a route names link {link:?}, and there is none"))
    }

    /// Each link is given as its wire on the way there, and its wire on the way back.
    pub(super) fn add_route(&mut self, from: &str, to: &str, links: &[[WireId; 2]], both: bool) -> Result<(), String> {
        let find = |name: &str| match self.hosts.get(name) {
            Some(&host) if self.layout.hosts[host as usize].port.is_none() => Ok(host),
            Some(_) => Err(format!("a route names host {name:?}, which is in a cluster and has only its routes")),
            None => Err(format!("a route names host {name:?}, and there is none")),
        };
        let (source, target, routes) = (find(from)?, find(to)?, &mut self.layout.routes);
        if links.is_empty() {
            return Err(format!("the route from {from:?} to {to:?} has no links"));
        }
        let mut earlier = routes.insert((source, target), links.iter().map(|wires| wires[0]).collect());
        if both && source != target {
            earlier = earlier.or(routes.insert((target, source), links.iter().rev().map(|wires| wires[1]).collect()));
        }
        earlier
            .map_or(Ok(()), |_| Err(format!("there are two routes between {from:?} and {to:?}; one serves both ways")))
    }

    pub(super) fn add_cluster(&mut self, cluster: &Cluster) -> Result<(), String> {
        let Cluster { prefix, suffix, numbers, speed, cores, link, backbone, loopback } = cluster;
        let hosts = numbers.iter().map(|&(_, count)| u128::from(count)).sum();
        self.check_room(hosts)?;
        let bytes = hosts as usize * (HOST_BYTES + LONGEST_NAME.min(prefix.len() + suffix.len()));
        check_available(bytes, format_args!("a cluster of {hosts} hosts"))
            .map_err(|error| format!("{}", self.shortage.insert(error)))?;
        if backbone.is_some_and(|link| link.is_duplex) {
            return Err("a backbone has no directions, so it can't be duplex".into());
        }
        let backbone = backbone.map(|link| self.lay(link)).transpose()?.map(|[wire, _]| wire);
        self.clusters += 1;
        for number in numbers.iter().flat_map(|&(first, count)| (0..count).map(move |step| first + step)) {
            let [up, down] = self.lay(*link)?;
            let loopback = loopback.map(|link| self.lay(link)).transpose()?.map(|[wire, _]| wire);
            let port = Port { cluster: self.clusters, up, down, backbone, loopback };
            self.add_host(&format!("{prefix}{number}{suffix}"), *speed, *cores, Some(port))?;
        }
        Ok(())
    }
}

fn within(what: &str, value: f64, range: RangeInclusive<f64>, unit: &str) -> Result<(), String> {
    let refuse = || format!("{what} of {value:e} {unit} is outside {:e} to {:e}", range.start(), range.end());
    range.contains(&value).then_some(()).ok_or_else(refuse)
}

impl fmt::Debug for PlatformBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlatformBuilder").field("hosts", &self.hosts.len()).field("mistake", &self.mistake).finish()
    }
}
