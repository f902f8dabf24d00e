//! How soon a computing rank answers a fetch-and-op, without and with its progress thread, and what that costs it.

use std::{hint::black_box, thread, time::Duration};

use tasklane::comm::{Comm, Error, Mpi, Op, Rank, Window};
use tasklane_benches::timing::median;

const PHASE: Duration = Duration::from_millis(200);
const RUNS: usize = 15;
const TARGET: Rank = Rank(0);

fn compute(comm: &Comm, rounds: u64) -> f64 {
    let start = comm.now();
    black_box(
        (0..black_box(rounds))
            .fold(1u64, |state, round| (state ^ state >> 29 ^ round).wrapping_mul(0x2545_f491_4f6c_dd1d)),
    );
    (comm.now() - start).as_secs_f64()
}

/// One phase. Returns the time of the computation on the target, and that of the operation on the other rank.
fn phase(comm: &Comm, window: &Window<u64>, rounds: u64, with_progress: bool) -> Result<f64, Error> {
    comm.barrier()?;
    if comm.rank() == TARGET {
        let guard = with_progress.then(|| comm.progress().start()).transpose()?;
        let seconds = compute(comm, rounds);
        return guard.map_or(Ok(()), |guard| guard.stop()).map(|()| seconds);
    }
    // By then the target is computing, and its thread has backed off all the way.
    thread::sleep(PHASE / 40);
    let start = comm.now();
    window.fetch_and_op(TARGET, 0, Op::Sum, 1)?;
    Ok((comm.now() - start).as_secs_f64())
}

fn main() -> Result<(), Error> {
    Mpi::new().run(|comm| {
        if comm.size() != 2 {
            return Err(format!("this needs 2 ranks, and has {}", comm.size()).into());
        }
        const TRIAL: u64 = 20_000_000;
        let rounds = (TRIAL as f64 * PHASE.as_secs_f64() / compute(comm, TRIAL)) as u64;
        let window = Window::new(comm, 1)?;
        let run = |_| Ok([phase(comm, &window, rounds, false)?, phase(comm, &window, rounds, true)?]);
        let runs: Vec<[f64; 2]> = (0..RUNS).map(run).collect::<Result<_, Error>>()?;
        if let Some(all) = comm.gather(TARGET, &runs)? {
            let (computed, waited) = all.split_at(RUNS);
            let [stalled, progressed] = [0, 1].map(|side| median(waited.iter().map(|run| run[side])));
            let slowdown = median(computed.iter().map(|[alone, beside]| beside / alone));
            println!(
                r#"{{"stalled_seconds": {stalled:.6}, "progressed_seconds": {progressed:.6}, "compute_slowdown": {slowdown:.4}}}"#
            );
        }
        Ok(())
    })
}
