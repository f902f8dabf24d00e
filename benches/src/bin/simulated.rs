//! Many simulated ranks, each a thread, pass a number round a ring and then add them all up.

use std::time::{Duration, Instant};

use clap::Parser;
use tasklane::comm::{
    Error, Rank,
    sim::{Cluster, Link, Platform, Simulation},
};

#[derive(Parser)]
struct Options {
    #[arg(default_value_t = 4096)]
    ranks: usize,
}

fn main() -> Result<(), Error> {
    let (Options { ranks }, start) = (Options::parse(), Instant::now());
    let cluster = Cluster::new("node-", ranks, 1e9, Link::duplex(125e6, Duration::from_micros(50)));
    let report = Simulation::new(&Platform::builder().cluster(cluster).build()?).run(ranks, move |comm| {
        let me = comm.rank().0;
        let (left, right, mut count) = (Rank((me + ranks - 1) % ranks), Rank((me + 1) % ranks), [0]);
        if me > 0 {
            comm.receive(left, 0, &mut count)?;
        }
        comm.send(right, 0, &[count[0] + 1])?;
        if me == 0 {
            comm.receive(left, 0, &mut count)?;
        }
        comm.all_reduce(&mut count, |a: usize, b| a + b)?;
        Ok(count[0])
    })?;
    assert!(report.ranks.iter().all(|rank| rank.value == ranks * (ranks + 1) / 2));
    println!(r#"{{"seconds": {:.3}, "simulated_seconds": {:.9}}}"#, start.elapsed().as_secs_f64(), report.seconds);
    Ok(())
}
