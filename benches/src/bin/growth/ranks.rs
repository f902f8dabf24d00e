//! The dimensions of distributed flows and of the communicator. All ranks are threads of this process.

use tasklane::{
    Builder, Error, Flow, Reduction, Runtime, Split,
    comm::{ANY_RANK, ANY_TAG, Comm, Local, Rank, TokenLock, Window},
    each,
};

use crate::Dimension;

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "ranks/transfers", items: 5000, run: transfers },
    Dimension { name: "ranks/large_transfers", items: 500, run: large_transfers },
    Dimension { name: "ranks/copies_of_ranges", items: 1000, run: copies_of_ranges },
    Dimension { name: "ranks/reduced_parts", items: 1000, run: reduced_parts },
    Dimension { name: "ranks/accesses_of_a_task", items: 2000, run: accesses_of_a_task },
    Dimension { name: "ranks/copies_over_the_cap", items: 2000, run: copies_over_the_cap },
    Dimension { name: "ranks/changes_of_owner", items: 1000, run: changes_of_owner },
    Dimension { name: "ranks/guards_on_copies", items: 1000, run: guards_on_copies },
    Dimension { name: "ranks/skipped_tasks", items: 20_000, run: skipped_tasks },
    Dimension { name: "ranks/failed_waits", items: 300, run: failed_waits },
    Dimension { name: "ranks/flows", items: 100, run: flows },
    Dimension { name: "comm/unmatched_messages", items: 10_000, run: unmatched_messages },
    Dimension { name: "comm/posted_receives", items: 10_000, run: posted_receives },
    Dimension { name: "comm/dropped_receives", items: 20_000, run: dropped_receives },
    Dimension { name: "comm/detached_sends", items: 4000, run: detached_sends },
    Dimension { name: "comm/communicators", items: 10_000, run: communicators },
    Dimension { name: "comm/windows", items: 500, run: windows },
    Dimension { name: "comm/tickets", items: 100_000, run: tickets },
    #[cfg(feature = "sim")]
    Dimension { name: "sim/detached_sends", items: 1000, run: simulated::detached_sends },
    #[cfg(feature = "sim")]
    Dimension { name: "sim/open_requests", items: 3000, run: simulated::open_requests },
    #[cfg(feature = "sim")]
    Dimension { name: "sim/senders_to_a_wildcard", items: 3000, run: simulated::senders_to_a_wildcard },
];

const OWNER: Rank = Rank(0);
const OTHER: Rank = Rank(1);

fn builder() -> Builder {
    Runtime::builder().workers(1).devices("none")
}

/// Runs a program as one flow on two ranks.
fn on_two_ranks(builder: fn() -> Builder, n: usize, program: fn(&Flow<'_, '_>, usize) -> Result<(), Error>) {
    Local::new(2).run(move |comm| Ok(builder().build()?.scope_on(comm, |flow| program(flow, n))?)).unwrap();
}

/// One datum is changed, and read on the other rank, again and again.
fn transfers(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        let (source, sum) = (flow.declare_on(OWNER, || 0_u64)?, flow.declare_on(OTHER, || 0_u64)?);
        for _ in 0..n {
            flow.task(source.update()).run(|source| *source += 1);
            flow.task((sum.update(), source.read())).run(|(sum, source)| *sum += source);
        }
        Ok(())
    });
}

/// Data that are just large enough for messages of their own are fetched, and released.
fn large_transfers(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        (0..n).try_for_each(|_| {
            let datum = flow.declare_slice_on(OWNER, 1025, |_| 0_u64)?;
            flow.fetch(datum, OTHER).and(flow.release(datum))
        })
    });
}

/// The other rank keeps a copy of each block with its halo, and each write outdates a few of those.
fn copies_of_ranges(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        let field = flow.declare_slice_on(OWNER, 4 * n + 2, |_| 0_u64)?;
        for start in (0..4 * n).step_by(4) {
            flow.task(flow.chunk(field, start..start + 6)?.read()).on_rank(OTHER).run(|_| ());
        }
        for start in (0..4 * n).step_by(4) {
            flow.task(flow.chunk(field, start + 1..start + 5)?.update()).run(|block| block[0] += 1);
        }
        Ok(())
    });
}

/// The other rank has a partial result for each part.
fn reduced_parts(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        let (whole, sum) = (flow.declare_slice_on(OWNER, n, |_| 0_u64)?, Reduction::new(|| 0, |a, b| *a += b));
        for part in flow.chunks(whole, Split::Every(1))? {
            flow.task(part.reduce(&sum)).on_rank(OTHER).run(|part| part[0] += 1);
        }
        Ok(())
    });
}

/// One task changes every part of another rank's datum.
fn change_all_parts(flow: &Flow<'_, '_>, n: usize) -> Result<(), Error> {
    let parts = flow.chunks(flow.declare_slice_on(OWNER, n, |_| 0_u64)?, Split::Every(1))?;
    flow.task(each(parts.iter().map(|part| part.update()))).on_rank(OTHER).run(|_| ());
    Ok(())
}

fn accesses_of_a_task(n: usize) {
    on_two_ranks(builder, n, change_all_parts);
}

fn copies_over_the_cap(n: usize) {
    on_two_ranks(|| builder().copy_memory(0), n, change_all_parts);
}

/// A small matrix gets a new rectangle before each change of its owner.
fn changes_of_owner(n: usize) {
    const SIDE: usize = 24;
    on_two_ranks(builder, n, |flow, n| {
        let matrix = flow.declare_matrix_on(OWNER, (SIDE, SIDE), |_, _| 0_u8)?;
        let ranges = || (0..SIDE).flat_map(|start| (start + 1..=SIDE).map(move |end| start..end));
        let rectangles = ranges().flat_map(|rows| ranges().map(move |columns| (rows.clone(), columns)));
        for (step, (rows, columns)) in rectangles.cycle().take(n).enumerate() {
            flow.task(flow.tile(matrix, rows, columns)?.update()).run(|tile| tile[(0, 0)] ^= 1);
            flow.set_owner(matrix, Rank((step + 1) % 2))?;
        }
        Ok(())
    });
}

/// The other rank keeps a guard on each version of a datum.
fn guards_on_copies(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        let (datum, mut guards) = (flow.declare_on(OWNER, || 0_u64)?, Vec::new());
        for _ in 0..n {
            flow.task(datum.update()).run(|datum| *datum += 1);
            guards.push(flow.read_on(OTHER, datum)?);
        }
        Ok(())
    });
}

fn skipped_tasks(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        let datum = flow.declare_on(OWNER, || 0_u64)?;
        (0..n).for_each(|_| _ = flow.task(datum.update()).try_run(|_| Err("as planned".into())));
        assert!(flow.wait().is_err());
        Ok(())
    });
}

/// Each wait reports a failure, and there are more data at each.
fn failed_waits(n: usize) {
    on_two_ranks(builder, n, |flow, n| {
        for _ in 0..n {
            let parts = flow.chunks(flow.declare_slice_on(OWNER, 32, |_| 0_u8)?, Split::Every(1))?;
            flow.task(parts[0].update()).try_run(|_| Err("as planned".into()));
            assert!(flow.wait().is_err());
        }
        Ok(())
    });
}

fn flows(n: usize) {
    let job = Local::new(2).run(move |comm| {
        let runtime = builder().build()?;
        for _ in 0..n {
            runtime.scope_on(comm, |flow| flow.read(flow.declare_on(OWNER, || 0_u64)?).map(drop))?;
        }
        Ok(())
    });
    job.unwrap();
}

/// Tags that are all different for as long as they can be.
fn tags(n: usize) -> impl DoubleEndedIterator<Item = u32> {
    (0..n).map(move |at| (at * n.min(32_768) / n) as u32)
}

/// Messages are received in the opposite order to that of their sending.
fn unmatched_messages(n: usize) {
    let comm = Comm::single();
    tags(n).for_each(|tag| comm.send(OWNER, tag, &[tag]).unwrap());
    tags(n).rev().for_each(|tag| _ = comm.receive(OWNER, tag, &mut [0_u32]).unwrap());
}

/// Receives are matched in the opposite order to that of their posting.
fn posted_receives(n: usize) {
    let comm = Comm::single();
    let receives = Vec::from_iter(tags(n).map(|tag| comm.start_receive(ANY_RANK, tag, vec![0_u32]).unwrap()));
    tags(n).rev().for_each(|tag| comm.send(OWNER, tag, &[tag]).unwrap());
    receives.into_iter().for_each(|receive| _ = receive.wait().unwrap());
}

fn dropped_receives(n: usize) {
    let comm = Comm::single();
    let receives = Vec::from_iter((0..n).map(|_| comm.start_receive(ANY_RANK, ANY_TAG, vec![0_u32]).unwrap()));
    receives.into_iter().rev().for_each(drop);
}

/// A message that is long enough to wait for its receiver.
static LONG: [u8; 64 << 10] = [0; _];

fn detached_sends(n: usize) {
    let (comm, mut buffer) = (Comm::single(), LONG.to_vec());
    (0..n).for_each(|_| comm.send_detached(OWNER, 0, &LONG[..]).unwrap());
    for _ in 0..n {
        comm.receive(OWNER, 0, &mut buffer).and_then(|_| comm.poll()).unwrap();
    }
}

fn communicators(n: usize) {
    let comm = Comm::single();
    let duplicates = Vec::from_iter((0..n).map(|_| comm.duplicate().unwrap()));
    duplicates.into_iter().for_each(|duplicate| duplicate.close().unwrap());
}

fn windows(n: usize) {
    let comm = Comm::single();
    let windows = Vec::from_iter((0..n).map(|_| Window::<u64>::new(&comm, 1).unwrap()));
    windows.iter().for_each(|window| window.put(OWNER, 0, &[1]).unwrap());
    windows.into_iter().for_each(|window| window.close().unwrap());
}

/// Tickets are drawn a thousand at a time, and every other one is abandoned.
fn tickets(n: usize) {
    let lock = TokenLock::new(&Comm::single(), OWNER).unwrap();
    for _ in 0..n / 1000 {
        let kept = Vec::from_iter((0..1000).map(|_| lock.ticket().unwrap()).filter(|ticket| ticket.number() % 2 == 0));
        kept.into_iter().for_each(|ticket| drop(ticket.wait().unwrap()));
    }
}

#[cfg(feature = "sim")]
mod simulated {
    use std::time::Duration;

    use tasklane::comm::sim::{Cluster, Link, Platform, Simulation, Trace};

    use super::{LONG, OTHER, OWNER, tags};

    fn simulation() -> Simulation {
        let cluster = Cluster::new("node-", 2, 1e9, Link::duplex(1e9, Duration::from_micros(1)));
        Simulation::new(&Platform::builder().cluster(cluster).build().unwrap()).seed(1)
    }

    fn replay(lines: impl Iterator<Item = String>) {
        simulation().replay(&Trace::from_text("growth", &String::from_iter(lines), None).unwrap(), |_| ()).unwrap();
    }

    /// The sends end one by one, while their sender waits.
    pub(super) fn detached_sends(n: usize) {
        let job = simulation().run(2, move |comm| {
            let mut buffer = LONG.to_vec();
            for _ in 0..n {
                match comm.rank() {
                    OWNER => comm.send_detached(OTHER, 0, &LONG[..])?,
                    _ => _ = comm.receive(OWNER, 0, &mut buffer)?,
                }
            }
            Ok(())
        });
        job.unwrap();
    }

    /// Transfers of different lengths share one route, and are waited for in the opposite order.
    pub(super) fn open_requests(n: usize) {
        let sends = tags(n).map(|tag| format!("0 isend 1 {tag} {}\n", 100_000 + 10 * tag));
        let receives = tags(n).map(|tag| format!("1 irecv 0 {tag} 1000000\n"));
        replay(sends.chain(receives).chain(tags(n).rev().map(|tag| format!("1 wait 0 1 {tag}\n"))));
    }

    /// One rank takes a message from each of the others, in an order that the seed chooses.
    pub(super) fn senders_to_a_wildcard(n: usize) {
        replay((1..=n).map(|rank| format!("{rank} send 0 0 8\n0 recv -333 0 8\n")));
    }
}
