//! The counter and the barrier, each beside what `std` offers.

use std::{
    hint::black_box,
    sync::{self, Condvar, Mutex},
    thread,
    time::{Duration, Instant},
};

use criterion::{Criterion, criterion_group, criterion_main};
use tasklane::primitives::{Barrier, BarrierCounter, Sleep, Spin};

/// The usual way to count work in flight. It notifies only if a thread is waiting, since that is a system call.
#[derive(Default)]
struct LockedCounter(Mutex<Counts>, Condvar);

#[derive(Default)]
struct Counts {
    work: usize,
    waiters: usize,
}

impl LockedCounter {
    fn up_and_down(&self) {
        self.0.lock().unwrap().work += 1;
        let mut counts = self.0.lock().unwrap();
        counts.work -= 1;
        if counts.work == 0 && counts.waiters > 0 {
            self.1.notify_all();
        }
    }
}

/// The time for `threads` threads to do `step` `rounds` times each, at once.
fn together(threads: usize, rounds: u64, step: impl Fn() + Sync) -> Duration {
    let start = Instant::now();
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(|| (0..rounds).for_each(|_| step()))));
    start.elapsed()
}

fn counter(criterion: &mut Criterion) {
    for (name, threads) in [("counter, one thread", 1), ("counter, two threads", 2)] {
        let mut group = criterion.benchmark_group(name);
        let (ours, locked) = (BarrierCounter::<Sleep>::new(0), LockedCounter::default());
        group.bench_function("tasklane", |bencher| {
            bencher.iter_custom(|rounds| {
                together(threads, rounds, || _ = black_box((ours.increment(), ours.decrement())))
            });
        });
        group.bench_function("std", |bencher| {
            bencher.iter_custom(|rounds| together(threads, rounds, || locked.up_and_down()));
        });
    }
}

fn barrier(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("barrier, two threads");
    let (sleeping, spinning, standard) = (Barrier::<Sleep>::new(2), Barrier::<Spin>::new(2), sync::Barrier::new(2));
    group.bench_function("tasklane", |bencher| {
        bencher.iter_custom(|rounds| together(2, rounds, || _ = sleeping.wait()));
    });
    group.bench_function("tasklane, spinning", |bencher| {
        bencher.iter_custom(|rounds| together(2, rounds, || _ = spinning.wait()));
    });
    group.bench_function("std", |bencher| bencher.iter_custom(|rounds| together(2, rounds, || _ = standard.wait())));
}

criterion_group!(benches, counter, barrier);
criterion_main!(benches);
