//! Threads work in phases, and one of them reports at the end of each.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tasklane_core::Barrier;

const THREADS: u16 = 4;
static BARRIER: Barrier = Barrier::new(THREADS);
static DONE: AtomicUsize = AtomicUsize::new(0);

fn work() {
    for phase in 1..=3 {
        DONE.fetch_add(1, Relaxed);
        if BARRIER.wait() {
            assert_eq!(DONE.swap(0, Relaxed), usize::from(THREADS));
            println!("all {THREADS} threads have finished phase {phase}");
        }
        BARRIER.wait();
    }
}

fn main() {
    std::thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(work)));
}
