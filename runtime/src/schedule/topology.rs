//! Which workers are near each other.

use std::{collections::HashMap, fs};

use tasklane_collections::{GroupId, TopologyTree};
use tasklane_core::WorkerId;

use crate::settings::MAX_WORKERS;

/// Files in a CPU's folder that list the CPUs with which it shares a socket, a last-level cache and a core.
const LEVELS: [&str; 3] = ["topology/package_cpus_list", "cache/index3/shared_cpu_list", "topology/core_cpus_list"];

pub(super) type Topology = TopologyTree<MAX_WORKERS, { LEVELS.len() * MAX_WORKERS }>;

/// Places worker `n` where the `n`th CPU of the inherited mask is. Where the system doesn't say, all are equally near.
pub(super) fn discover(workers: usize) -> Box<Topology> {
    let describe = |cpu| LEVELS.map(|file| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok());
    let places: Vec<_> = allowed_cpus().into_iter().take(workers).map(describe).collect();
    build(workers, &places)
}

fn build(workers: usize, places: &[[Option<String>; LEVELS.len()]]) -> Box<Topology> {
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

#[cfg(target_os = "linux")]
fn allowed_cpus() -> Vec<usize> {
    // SAFETY: a set of zeros is valid, the call is given its true size, and every index is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cpus() -> Vec<usize> {
    Vec::new()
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
    fn an_unknown_machine_is_flat() {
        assert!(build(3, &[]).iter_from(WorkerId::new(1)).map(WorkerId::index).eq([1, 2, 0]));
    }
}
