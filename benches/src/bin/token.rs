//! The yardstick's `token` driver: every rank takes and releases the lock, as in `peers/token.c`.

use clap::Parser;
use tasklane::comm::{Comm, Error, Mpi, Rank, TokenLock, Window};

#[derive(Parser)]
struct Arguments {
    /// Turns for each rank
    rounds: u64,
    /// Keep the counters in a window, even on one node
    #[arg(long)]
    rma: bool,
}

const LEADER: Rank = Rank(0);

fn take_turns(
    comm: &Comm,
    lock: &TokenLock,
    rounds: u64,
    mut turn: impl FnMut() -> Result<(), Error>,
) -> Result<f64, Error> {
    comm.barrier()?;
    let start = comm.now();
    for _ in 0..rounds {
        let token = lock.lock()?;
        turn()?;
        token.release()?;
    }
    comm.barrier()?;
    Ok((comm.now() - start).as_secs_f64())
}

fn main() -> Result<(), Error> {
    let Arguments { rounds, rma } = Arguments::parse();
    let rma = rma || std::env::var("OMPI_MCA_osc").is_ok_and(|osc| osc == "pt2pt");
    Mpi::new().run(|comm| {
        let lock = if rma { TokenLock::over_rma(comm, LEADER) } else { TokenLock::new(comm, LEADER) }?;
        let (guarded, mut served) = (Window::<u64>::new(comm, 1)?, [0]);
        let seconds = take_turns(comm, &lock, rounds, || Ok(()))?;
        // A read and then a write: it loses counts unless the lock excludes.
        take_turns(comm, &lock, rounds, || {
            guarded.get(LEADER, 0, &mut served)?;
            guarded.put(LEADER, 0, &[served[0] + 1])
        })?;
        guarded.get(LEADER, 0, &mut served)?;
        if comm.rank() == LEADER {
            println!(r#"{{"seconds": {seconds:.9}, "served": {}}}"#, served[0]);
        }
        Ok(())
    })
}
