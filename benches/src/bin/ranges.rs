//! The time of an empty task on ranges of one slice: in a stencil with halos, and with a new range for each task.

use std::{mem, ops::Range, time::Instant};

use tasklane::{Error, Flow, Runtime};

const SWEEPS: usize = 10;
const RUNS: usize = 5;
/// The length of the slice that the new ranges are taken from.
const LEN: usize = 4_000_000;

type OwnedFlow = Flow<'static, 'static>;

/// The seconds of a task, in sweeps of a stencil whose blocks each read a range with a halo. The ranges are made beforehand.
fn halos(flow: &OwnedFlow, blocks: usize) -> Result<f64, Error> {
    let field = || -> Result<Vec<_>, Error> {
        let field = flow.own_slice(vec![0_u64; 4 * blocks + 2]);
        let part = |start: usize, len: usize| flow.chunk(field, start..start + len);
        (0..blocks).map(|block| Ok((part(4 * block, 6)?, part(4 * block + 1, 4)?))).collect()
    };
    let (mut from, mut to, start) = (field()?, field()?, Instant::now());
    for _ in 0..SWEEPS {
        for ((halo, _), (_, block)) in from.iter().zip(&to) {
            flow.task((halo.read(), block.write())).run(|(halo, block)| block[0] = halo[0]);
        }
        mem::swap(&mut from, &mut to);
    }
    flow.wait().map(|()| start.elapsed().as_secs_f64() / (SWEEPS * blocks) as f64)
}

/// The seconds of making a range and updating it.
fn new_ranges(flow: &OwnedFlow, count: usize, range: fn(usize) -> Range<usize>) -> Result<f64, Error> {
    let (slice, start) = (flow.own_slice(vec![0_u8; LEN]), Instant::now());
    for index in 0..count {
        flow.task(flow.chunk(slice, range(index))?.update()).run(|part| part[0] = 1);
    }
    flow.wait().map(|()| start.elapsed().as_secs_f64() / count as f64)
}

fn scattered(index: usize) -> Range<usize> {
    let hash = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let start = (hash >> 32) as usize % (LEN - 64);
    start..start + 1 + index % 64
}

fn main() -> Result<(), Error> {
    let runtime = Runtime::new()?;
    let report = |name: &str, sizes: [usize; 3], case: &dyn Fn(&OwnedFlow, usize) -> Result<f64, Error>| {
        for size in sizes {
            let mut times = (0..RUNS).map(|_| case(&runtime.flow(), size)).collect::<Result<Vec<_>, _>>()?;
            times.sort_by(f64::total_cmp);
            println!("{name}, {size}: {:.0} ns a task", times[RUNS / 2] * 1e9);
        }
        Ok::<_, Error>(())
    };
    report("halos", [1000, 10_000, 100_000], &halos)?;
    let sizes = [10_000, 100_000, 1_000_000];
    report("sliding", sizes, &|flow, count| new_ranges(flow, count, |index| index..index + 10))?;
    report("shrinking", sizes, &|flow, count| new_ranges(flow, count, |index| index..LEN))?;
    report("scattered", sizes, &|flow, count| new_ranges(flow, count, scattered))
}
