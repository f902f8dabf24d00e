//! The `tracing` driver of `peers/README.md`.

use std::{env, fs, path::Path, process, time::Instant};

use clap::ValueEnum;
use tasklane::{BoxError, Runtime};
use tasklane_benches::{
    graph::{Graph, Pattern},
    timing::race,
};

/// The nanoseconds that a task takes. An empty path means no trace.
fn run(graph: Graph, trace: &Path) -> Result<f64, BoxError> {
    let (runtime, mut cells) = (Runtime::builder().workers(graph.workers).trace(trace).build()?, graph.cells());
    let seconds = runtime.try_scope(|flow| {
        let cells: Vec<_> = cells.iter_mut().map(|cell| flow.data(cell)).collect();
        let start = Instant::now();
        graph.submit(flow, &cells);
        flow.wait().map(|()| start.elapsed().as_secs_f64())
    })?;
    runtime.end_trace()?;
    Ok(seconds * 1e9 / (graph.width * graph.steps) as f64)
}

fn main() -> Result<(), BoxError> {
    let workers = env::args().nth(1).map_or(Ok(2), |workers| workers.parse())?;
    let (mut added, mut count) = (0.0, 0);
    for &pattern in Pattern::value_variants() {
        let graph = Graph { pattern, width: 16, steps: 12_000, grain: 0, workers, seed: 7 };
        let [off, on] = race(9, |side| {
            count += 1;
            let file = env::temp_dir().join(format!("tasklane-{}-{count}.json", process::id()));
            if side == 0 {
                run(graph, Path::new(""))
            } else {
                run(graph, &file).and_then(|time| Ok(fs::remove_file(file).map(|()| time)?))
            }
        })?;
        println!("{pattern:?}: {off:.0} ns a task, and {on:.0} ns with a trace");
        added += (on - off) / Pattern::value_variants().len() as f64;
    }
    println!(r#"{{"added_ns": {added:.1}}}"#);
    Ok(())
}
