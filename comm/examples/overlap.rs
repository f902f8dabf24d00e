//! Each rank fetches the next rank's block while it works on the last one. The progress thread serves the others meanwhile.
//!
//!     TASKLANE_RANKS=4 cargo run --example overlap

use tasklane_comm::{BoxError, Comm, Error, Rank, Window};

const POINTS: usize = 500;

fn main() -> Result<(), Error> {
    tasklane_comm::run(|comm| {
        let total = total_distance(comm)?;
        if comm.rank() == Rank(0) {
            println!("total distance {total}, after {} polls in the background", comm.progress().statistics().polls);
        }
        Ok(())
    })
}

/// The sum of the distances between all pairs of points, of which each rank has a block.
fn total_distance(comm: &Comm) -> Result<u64, BoxError> {
    let me = comm.rank().0;
    let ours: Vec<u64> = (me * POINTS..(me + 1) * POINTS).map(|point| point as u64).collect();
    let mut window = Window::new(comm, POINTS)?;
    window.access(|points| points.copy_from_slice(&ours))?;

    let progress = comm.progress().start()?;
    let (mut total, mut theirs, mut spare) = ([0], ours.clone(), vec![0; POINTS]);
    for step in 1..=comm.size() {
        let next = window.start_get(Rank((me + step) % comm.size()), 0, spare)?;
        total[0] += ours.iter().flat_map(|a| theirs.iter().map(|b| a.abs_diff(*b))).sum::<u64>();
        spare = std::mem::replace(&mut theirs, next.wait()?);
    }
    progress.stop()?;

    window.close()?;
    comm.all_reduce(&mut total, |a, b| a + b)?;
    Ok(total[0] / 2)
}

#[test]
fn the_total_is_that_of_the_formula() {
    let points = 3 * POINTS as u64;
    assert_eq!(tasklane_comm::Local::new(3).run(total_distance).unwrap(), [(points.pow(3) - points) / 6; 3]);
}
