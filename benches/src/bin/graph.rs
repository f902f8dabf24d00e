//! The `graph` driver of `peers/README.md`.

use std::time::Instant;

use clap::Parser;
use tasklane::{Error, Runtime};
use tasklane_benches::graph::{Graph, checksum};

fn main() -> Result<(), Error> {
    let graph = Graph::parse();
    if !graph.is_valid() {
        return Err(Error::other("the width of an fft must be a power of two above 1"));
    }
    let runtime = Runtime::builder().workers(graph.workers).build()?;
    let mut cells = graph.cells();
    let seconds = runtime.try_scope(|flow| {
        let cells: Vec<_> = cells.iter_mut().map(|cell| flow.data(cell)).collect();
        let start = Instant::now();
        graph.submit(flow, &cells);
        flow.wait()?;
        Ok(start.elapsed().as_secs_f64())
    })?;
    println!(r#"{{"seconds": {seconds:.9}, "checksum": "{:016x}"}}"#, checksum(&cells));
    Ok(())
}
