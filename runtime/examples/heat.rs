//! Heat spreads over a plate whose top edge is hot, until it stops changing. The tiles are dealt out to the ranks, and the
//! loop says nothing about them.
//!
//!     TASKLANE_RANKS=4 cargo run --release --example heat

use tasklane::{Error, Flow, Matrix, Owners, Reduction, Runtime, Split, comm};

/// Runs Jacobi's iteration on a square of `size` points a side. Returns the steps, the residual and the middle's temperature.
fn relax(flow: &Flow<'_, '_>, size: usize, tile: usize, tolerance: f64) -> Result<(usize, f64, f64), Error> {
    /// Looking at the residual waits for every rank, so it is done this seldom.
    const PERIOD: usize = 50;
    let (count, cuts) = (size.div_ceil(tile), (Split::Every(tile), Split::Every(tile)));
    let owners = |row, _| Owners::block(count, flow.rank_count()).of(row, 0);
    let plate = || flow.declare_tiles_on(owners, (size, size), cuts, |_, _| 0.0);
    let (mut old, mut new, residual) = (plate()?, plate()?, flow.declare_on(comm::Rank(0), || 0.0)?);
    // An ordered sum has the same bits on any number of ranks, so the number of steps is the same too.
    let sum = Reduction::ordered(|| 0.0, |total: &mut f64, part| *total += part);

    for step in 1_usize.. {
        let is_checked = step.is_multiple_of(PERIOD);
        for (i, j) in (0..count).flat_map(|i| (0..count).map(move |j| (i, j))) {
            // Only the edge of each neighbour is read, so only that travels.
            let edge = |(row, column): (usize, usize), is_row: bool, is_last: bool| -> Result<_, Error> {
                if row >= count || column >= count {
                    return Ok(None);
                }
                let (cut, whole) = ([if is_last { tile - 1 } else { 1 }], Split::Parts(1));
                let (rows, columns) = if is_row { (Split::At(&cut), whole) } else { (whole, Split::At(&cut)) };
                Ok(flow.tiles(old[(row, column)], rows, columns)?.iter().nth(is_last.into()).map(|edge| edge.read()))
            };
            let edges = [
                edge((i.wrapping_sub(1), j), true, true)?,
                edge((i + 1, j), true, false)?,
                edge((i, j.wrapping_sub(1)), false, true)?,
                edge((i, j + 1), false, false)?,
            ];
            let accesses = (new[(i, j)].write(), old[(i, j)].read(), edges, is_checked.then(|| residual.reduce(&sum)));
            flow.task(accesses).name("relax").run(|(new, old, edges, residual)| {
                let change = average(new, old, edges);
                residual.into_iter().for_each(|residual| *residual += change);
            });
        }
        std::mem::swap(&mut old, &mut new);
        if is_checked {
            let norm = flow.read(residual)?.sqrt();
            if norm < tolerance {
                let (at, within) = (size / 2 / tile, size / 2 % tile);
                return Ok((step, norm, flow.read(old[(at, at)])?[(within, within)]));
            }
            flow.task(residual.write()).run(|residual| *residual = 0.0);
        }
    }
    unreachable!("the steps never run out")
}

/// Sets each point to the mean of its neighbours, and returns the sum of the squares of the changes.
fn average(new: &mut Matrix<f64>, old: &Matrix<f64>, [above, below, left, right]: [Option<&Matrix<f64>>; 4]) -> f64 {
    let (rows, columns, mut change) = (old.rows(), old.columns(), 0.0);
    for (column, row) in (0..columns).flat_map(|column| (0..rows).map(move |row| (column, row))) {
        let north = if row > 0 { old[(row - 1, column)] } else { above.map_or(100.0, |edge| edge[(0, column)]) };
        let south = if row + 1 < rows { old[(row + 1, column)] } else { below.map_or(0.0, |edge| edge[(0, column)]) };
        let west = if column > 0 { old[(row, column - 1)] } else { left.map_or(0.0, |edge| edge[(row, 0)]) };
        let east = if column + 1 < columns { old[(row, column + 1)] } else { right.map_or(0.0, |edge| edge[(row, 0)]) };
        new[(row, column)] = (north + south + west + east) / 4.0;
        change += (new[(row, column)] - old[(row, column)]).powi(2);
    }
    change
}

fn main() -> Result<(), comm::Error> {
    comm::run(|comm| {
        let (steps, residual, middle) = Runtime::on(comm)?.scope_on(comm, |flow| relax(flow, 65, 17, 0.05))?;
        if comm.rank().0 == 0 {
            println!("{steps} steps, residual {residual:e}, middle {middle}");
        }
        Ok(())
    })
}

#[test]
fn the_middle_is_a_quarter_of_the_hot_edge_with_the_same_bits_on_any_ranks() {
    let alone = Runtime::new().unwrap().try_scope(|flow| relax(flow, 11, 4, 1e-6)).unwrap();
    assert!((alone.2 - 25.0).abs() < 1e-4);
    for ranks in [2, 5] {
        let job =
            comm::Local::new(ranks).run(|comm| Ok(Runtime::on(comm)?.scope_on(comm, |flow| relax(flow, 11, 4, 1e-6))?));
        assert_eq!(job.unwrap(), vec![alone; ranks]);
    }
}
