//! Finding the nearest busy worker to steal from, on two sockets of four cores.

use tasklane_collections::{CollectionError, GroupId, TopologyTree, WorkerCollection, WorkerId, WorkerSet};

fn main() -> Result<(), CollectionError> {
    let (mut machine, busy): (TopologyTree<8, 2>, WorkerSet) = Default::default();
    for first in [0, 4] {
        let socket = machine.add_group(GroupId::ROOT)?;
        (first..first + 4).try_for_each(|core| machine.insert_into(socket, WorkerId::new(core)).map(drop))?;
        busy.insert(WorkerId::new(first))?;
    }

    let thief = WorkerId::new(7);
    let victim = machine.iter_from(thief).find(|&worker| busy.contains(worker)).expect("two are busy");
    assert_eq!(victim, WorkerId::new(4));
    println!("{thief} steals from {victim}");
    Ok(())
}
