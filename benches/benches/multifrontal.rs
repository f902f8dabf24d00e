//! The `multifrontal` example beside rayon: the time, and the peak of the working memory.
//!
//!     cargo bench -p tasklane-benches --bench multifrontal [-- WORKERS]

#[path = "../../runtime/examples/multifrontal/dissection.rs"]
mod dissection;
#[path = "../../runtime/examples/multifrontal/factor.rs"]
mod factor;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use tasklane::{BoxError, Error, MatrixBuf, Runtime};

use crate::dissection::Front;

const GRIDS: [[usize; 3]; 4] = [[255, 255, 1], [700, 500, 1], [24, 24, 24], [90, 20, 16]];
const RUNS: usize = 9;

static ALIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// Counts the bytes on the heap.
struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(ALIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that the system's allocator needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ALIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from the system's allocator, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

fn with_rayon(front: &Front) -> Result<MatrixBuf<f64>, Error> {
    let [left, right] = &front.children[..] else { return factor::finish(front, &[]) };
    let (left, right) = rayon::join(|| with_rayon(left), || with_rayon(right));
    factor::finish(front, &[left?, right?])
}

/// Returns the log-determinant, and then the milliseconds and the peak in megabytes.
fn measure(solve: &dyn Fn() -> Result<MatrixBuf<f64>, Error>) -> Result<(f64, [f64; 2]), Error> {
    let (before, start) = (ALIVE.load(Relaxed), Instant::now());
    PEAK.store(before, Relaxed);
    let log_determinant = solve()?[(0, 0)];
    Ok((log_determinant, [start.elapsed().as_secs_f64() * 1e3, (PEAK.load(Relaxed) - before) as f64 / 1e6]))
}

fn main() -> Result<(), BoxError> {
    // `cargo test` runs it without this flag, to see that it works.
    let (grids, runs) =
        if env::args().any(|flag| flag == "--bench") { (&GRIDS[..], RUNS) } else { (&[[9, 8, 7]][..], 1) };
    let workers = env::args().find_map(|count| count.parse().ok());
    let runtime = workers.into_iter().fold(Runtime::builder(), tasklane::Builder::workers).build()?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(runtime.workers()).build()?;

    for &sides in grids {
        let root = Front::of_grid(sides);
        let solvers: [&dyn Fn() -> _; 3] =
            [&|| factor::sequentially(&root), &|| pool.install(|| with_rayon(&root)), &|| {
                factor::in_one_flow(&runtime, &root)
            }];
        let (expected, mut samples) = (measure(solvers[0])?.0, [const { Vec::new() }; 3]);
        for _ in 0..runs {
            for (solve, samples) in solvers.iter().zip(&mut samples) {
                let (log_determinant, figures) = measure(solve)?;
                assert_eq!(log_determinant, expected);
                samples.push(figures);
            }
        }
        for (figure, unit) in ["ms", "MB"].into_iter().enumerate() {
            let [serial, rayon, flow] = samples.each_mut().map(|samples| {
                samples.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
                samples[runs / 2][figure]
            });
            println!(
                "{sides:?}, {unit}: serial {serial:.1}, rayon {rayon:.1}, tasklane {flow:.1}; {:.2} of rayon's",
                flow / rayon
            );
        }
    }
    Ok(())
}
