//! The `graph-mpi` driver of `peers/README.md`: the task loop of `graph`, with a block of columns on each rank.

use clap::Parser;
use tasklane::{
    Error, Owners, Runtime,
    comm::{self, Mpi},
};
use tasklane_benches::graph::{Graph, checksum};

fn main() -> Result<(), comm::Error> {
    let graph = Graph::parse();
    Mpi::new().run(|comm| {
        if !graph.is_valid() {
            return Err("the width of an fft must be a power of two above 1".into());
        }
        let (runtime, width) = (Runtime::builder().workers(graph.workers).build_on(comm)?, graph.width as usize);
        let (seconds, cells) = runtime.scope_on(comm, |flow| {
            let owner = |index: usize| Owners::block(width, comm.size()).of(index % width, 0);
            let cells =
                graph.cells().into_iter().enumerate().map(|(index, cell)| flow.declare_on(owner(index), move || cell));
            let cells = cells.collect::<Result<Vec<_>, _>>()?;
            flow.wait()?;
            let start = comm.now();
            graph.submit(flow, &cells);
            flow.wait()?;
            let seconds = (comm.now() - start).as_secs_f64();
            Ok((seconds, cells.into_iter().map(|cell| Ok(*flow.read(cell)?)).collect::<Result<Vec<_>, Error>>()?))
        })?;
        if comm.rank().0 == 0 {
            println!(r#"{{"seconds": {seconds:.9}, "checksum": "{:016x}"}}"#, checksum(&cells));
        }
        Ok(())
    })
}
