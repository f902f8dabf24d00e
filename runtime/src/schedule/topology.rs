//! Which workers are near each other.

use std::{collections::HashMap, fs};

use tasklane_collections::{GroupId, TopologyTree};
use tasklane_core::WorkerId;

use crate::base::{MAX_WORKERS, Settings, allowed_cpus};

/// Files in a CPU's folder that list the CPUs with which it shares a socket, a last-level cache and a core.
const LEVELS: [&str; 3] = ["topology/package_cpus_list", "cache/index3/shared_cpu_list", "topology/core_cpus_list"];

pub type Topology = TopologyTree<MAX_WORKERS, { LEVELS.len() * MAX_WORKERS }>;

/// With whom a CPU shares each of the levels, where the system says.
type CpuPlace = [Option<String>; LEVELS.len()];

/// The tree of the workers, and the CPUs of the inherited mask in the order in which workers are placed on them.
pub(crate) fn discover(
    &Settings { workers, first_cpu: first, simulated, .. }: &Settings,
) -> (Box<Topology>, Vec<usize>) {
    if simulated.is_some() {
        return (build(workers, &[]), Vec::new());
    }
    let describe = |cpu| LEVELS.map(|file| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok());
    let mut cpus = arrange(allowed_cpus().into_iter().map(|cpu| (cpu, describe(cpu))));
    let first = first.checked_rem(cpus.len()).unwrap_or(0);
    cpus.rotate_left(first);
    let (cpus, places): (_, Vec<_>) = cpus.into_iter().unzip();
    (build(workers, &places), cpus)
}

/// Puts one thread of every core before the second of any, and keeps those of a socket, and of a cache, together.
fn arrange(cpus: impl Iterator<Item = (usize, CpuPlace)>) -> Vec<(usize, CpuPlace)> {
    let (mut firsts, mut threads) = (HashMap::new(), HashMap::new());
    let mut cpus: Vec<_> = cpus
        .map(|(cpu, place)| {
            let [socket, cache] = [0, 1].map(|level| *firsts.entry((level, place[level].clone())).or_insert(cpu));
            let thread = place[2].clone().map_or(0, |core| *threads.entry(core).and_modify(|n| *n += 1).or_insert(0));
            ((thread, socket, cache, cpu), place)
        })
        .collect();
    cpus.sort();
    cpus.into_iter().map(|((.., cpu), place)| (cpu, place)).collect()
}

fn build(workers: usize, places: &[CpuPlace]) -> Box<Topology> {
    let (mut tree, mut groups) = (Box::<Topology>::default(), HashMap::new());
    let mut places = places.iter().cycle();
    for worker in (0..workers as u16).map(WorkerId::new) {
        let group = places.next().into_iter().flatten().flatten().fold(GroupId::ROOT, |parent, sharers| {
            *groups.entry((parent, sharers)).or_insert_with(|| tree.add_group(parent).expect("each level has room"))
        });
        tree.insert_into(group, worker).expect("the settings bound the workers");
    }
    tree
}

#[cfg(all(test, not(loom)))]
mod tests {
    use tasklane_collections::WorkerCollection;

    use super::*;

    #[test]
    fn stealing_goes_from_the_core_to_the_socket_to_the_machine() {
        // Two sockets of two cores, with each core's second thread numbered after all the first ones.
        let place = |cpu: usize| [Some(format!("socket {}", cpu % 4 / 2)), None, Some(format!("core {}", cpu % 4))];
        let tree = build(8, &(0..8).map(place).collect::<Vec<_>>());
        let order: Vec<_> = tree.iter_from(WorkerId::new(2)).map(WorkerId::index).collect();
        assert_eq!(order, [2, 6, 3, 7, 0, 4, 1, 5]);
    }

    #[test]
    fn workers_fill_a_sockets_cores_and_then_the_next_before_they_share_one() {
        // Each core's threads are adjacent, and the cores alternate between two sockets.
        let place = |cpu: usize| [Some(format!("socket {}", cpu / 2 % 2)), None, Some(format!("core {}", cpu / 2))];
        let order: Vec<_> = arrange((0..8).map(|cpu| (cpu, place(cpu)))).into_iter().map(|(cpu, _)| cpu).collect();
        assert_eq!(order, [0, 4, 2, 6, 1, 5, 3, 7]);
    }

    #[test]
    fn an_unknown_machine_is_flat() {
        assert!(build(3, &[]).iter_from(WorkerId::new(1)).map(WorkerId::index).eq([1, 2, 0]));
    }
}
