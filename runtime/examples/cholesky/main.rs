//! Factors a symmetric positive definite matrix as L Lᵀ. The task program is in `factor.rs`.

// Only launching a kernel is excepted.
#![deny(unsafe_code)]

mod factor;
mod lower;
mod market;
mod memory;
#[cfg(test)]
mod tests;

use std::{num::NonZero, path::PathBuf, process::ExitCode, time::Instant};

use clap::Parser;
use factor::{NotPositiveDefinite, factor};
use faer::Col;
use lower::Lower;
use tasklane::{BoxError, DeviceStatus, Runtime};

/// Factors a symmetric positive definite matrix, with one task for each tile kernel.
#[derive(Parser)]
struct Options {
    /// A Matrix Market file: symmetric or general, real or integer. Without one, a matrix is generated.
    file: Option<PathBuf>,
    /// The order of the generated matrix.
    #[arg(long, default_value = "4096", conflicts_with = "file")]
    size: NonZero<usize>,
    /// The order of a tile.
    #[arg(long, default_value = "128")]
    tile: NonZero<usize>,
    /// How many CPU workers to use [default: one for each core].
    #[arg(long)]
    workers: Option<usize>,
}

struct Report {
    order: usize,
    seconds: f64,
    /// ‖A x − L Lᵀ x‖ / ‖A x‖ for one fixed x, which needs no second copy of the matrix.
    residual: f64,
    log_determinant: f64,
}

fn solve(runtime: &Runtime, mut matrix: Lower, tile: usize) -> Result<Report, BoxError> {
    let order = matrix.order();
    // Small enough that no sum overflows, and irregular enough that no structure hides an error.
    let x = Col::from_fn(order, |i| (1.0 + (i as f64).powi(2)).sin() / order as f64);
    let expected = matrix.symmetric_product(&x);

    let start = Instant::now();
    let outcome = runtime.scope(|flow| {
        let tiles = matrix.tiles.iter_mut().map(|row| row.iter_mut().map(|tile| flow.data(&mut **tile)).collect());
        factor(flow, &tiles.collect::<Vec<_>>(), tile);
    });
    let seconds = start.elapsed().as_secs_f64();
    outcome
        .map_err(|error| error.downcast_ref::<NotPositiveDefinite>().map_or(error.to_string(), ToString::to_string))?;

    let residual = (matrix.factored_product(&x) - &expected).norm_l2() / expected.norm_l2();
    Ok(Report { order, seconds, residual, log_determinant: matrix.log_determinant() })
}

fn generate(order: usize, tile: usize) -> Result<Lower, BoxError> {
    Lower::from_fn(order, tile, |row, column| 1.0 / (1 + row.abs_diff(column)) as f64 + f64::from(row == column))
}

fn print_workers(runtime: &Runtime) -> Result<(), BoxError> {
    let (context, devices) = (runtime.default_context(), runtime.devices());
    for worker in context.workers()? {
        let tasks = context.finished_by(worker)?;
        match devices.iter().find(|device| device.worker == worker) {
            None => println!("{worker} (cpu): {tasks} tasks, 0 bytes in, 0 bytes out"),
            Some(DeviceStatus { driver, properties, uploads, downloads, peer_copies, .. }) => {
                let (name, bytes_in) = (&properties.name, uploads.bytes + peer_copies.bytes);
                println!(
                    "{worker} ({driver}: {name}): {tasks} tasks, {bytes_in} bytes in, {} bytes out",
                    downloads.bytes
                );
            }
        }
    }
    Ok(())
}

fn run(options: &Options) -> Result<(), BoxError> {
    let (builder, tile) = (Runtime::builder(), options.tile.get());
    let runtime = options.workers.into_iter().fold(builder, |builder, workers| builder.workers(workers)).build()?;
    for device in runtime.devices().iter().filter(|device| !device.properties.has_f64) {
        runtime.default_context().remove(device.worker)?;
    }
    let Report { order, seconds, residual, log_determinant } = match &options.file {
        None => solve(&runtime, generate(options.size.get(), tile)?, tile)?,
        Some(path) => market::read(path, tile)
            .and_then(|matrix| solve(&runtime, matrix, tile))
            .map_err(|error| format!("{}: {error}", path.display()))?,
    };
    println!("order {order}, tiles of {tile}, workers: {}", runtime.workers());
    print_workers(&runtime)?;
    println!("time: {seconds:.4} s");
    println!("GFLOP/s: {:.1}", (order as f64).powi(3) / 3e9 / seconds);
    println!("residual: {residual:.1e}");
    println!("log-determinant: {log_determinant:.12e}");
    Ok(())
}

fn main() -> ExitCode {
    run(&Options::parse()).map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
