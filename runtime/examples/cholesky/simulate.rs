//! Predicting the factorisation on a machine that isn't there, by a dry run of the same task program.

use std::path::Path;

use tasklane::{
    BoxError, Builder,
    comm::sim::{Platform, Report, Simulation},
};

use crate::{factor_and_wait, lower, memory};

/// Each rank's value is the bytes that it sent.
pub fn predict(
    platform: &Platform,
    ranks: usize,
    builder: Builder,
    order: usize,
    tile: usize,
) -> Result<Report<u64>, BoxError> {
    let (count, side) = (order.div_ceil(tile), move |index: usize| tile.min(order - index * tile));
    let tiles = count as f64 * (count as f64 + 1.0) / 2.0;
    memory::check(
        ranks as f64 * tiles * lower::TILE_OVERHEAD,
        &format!("a dry run of {tiles} tiles on {ranks} ranks"),
    )?;
    Ok(Simulation::new(platform).dry_run(true).run(ranks, move |comm| {
        Ok(builder.clone().build_on(comm)?.scope_on(comm, |flow| {
            let declare = |i, j| flow.declare_matrix_on(lower::owner(comm, i, j), (side(i), side(j)), |_, _| 0.0);
            let rows = (0..count).map(|i| (0..=i).map(|j| declare(i, j)).collect());
            factor_and_wait(flow, &rows.collect::<Result<Vec<_>, _>>()?, tile)
        })?)
    })?)
}

pub fn run(platform: &Path, ranks: Option<usize>, builder: Builder, order: usize, tile: usize) -> Result<(), BoxError> {
    let platform = Platform::read(platform)?;
    let Report { seconds, ranks, .. } =
        predict(&platform, ranks.unwrap_or(platform.hosts().len()), builder, order, tile)?;
    let bytes: u64 = ranks.iter().map(|rank| rank.value).sum();
    println!("order {order}, tiles of {tile}, ranks: {}, which would send {bytes} bytes", ranks.len());
    for rank in &ranks {
        let computing = 100.0 * rank.computing / seconds.max(f64::MIN_POSITIVE);
        println!("{} on {}: {computing:.1}% computing, {:.1}% waiting", rank.rank, rank.host, 100.0 - computing);
    }
    println!("predicted GFLOP/s: {:.1}", (order as f64).powi(3) / 3e9 / seconds);
    println!("predicted time: {seconds:.4} s");
    Ok(())
}
