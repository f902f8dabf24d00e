//! Submitting tasks and waiting for them, beside rayon, which infers no dependencies and so does less.

use std::{hint::black_box, time::Instant};

use criterion::{BenchmarkGroup, Criterion, Throughput, criterion_group, criterion_main, measurement::WallTime};
use tasklane::Runtime;

const TASKS: u64 = 10_000;

/// Times a rayon scope that is opened on one of the pool's threads, and then one that is opened outside. Either may be quicker.
fn with_rayon(
    group: &mut BenchmarkGroup<'_, WallTime>,
    pool: &rayon::ThreadPool,
    spawn: impl Fn(&rayon::Scope<'_>) + Sync,
) {
    group.bench_function("rayon, inside", |bencher| {
        bencher.iter_custom(|rounds| {
            pool.install(|| {
                let start = Instant::now();
                (0..rounds).for_each(|_| rayon::scope(&spawn));
                start.elapsed()
            })
        });
    });
    group.bench_function("rayon, outside", |bencher| bencher.iter(|| pool.in_place_scope(&spawn)));
}

/// Each task spawns the next, which is how rayon orders two.
fn link(scope: &rayon::Scope<'_>, count: u64) {
    if count < TASKS {
        scope.spawn(move |scope| link(scope, count + 1));
    }
}

fn submission(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(runtime.workers()).build().unwrap();

    for (name, tasks) in [("a scope with one task", 1), ("independent tasks", TASKS)] {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(tasks));
        group.bench_function("tasklane", |bencher| {
            bencher.iter(|| {
                runtime.scope(|flow| (0..tasks).for_each(|n| _ = flow.task(()).run(move |()| _ = black_box(n))))
            });
        });
        with_rayon(&mut group, &pool, |scope| (0..tasks).for_each(|n| scope.spawn(move |_| _ = black_box(n))));
    }

    let mut group = criterion.benchmark_group("a chain of updates");
    group.throughput(Throughput::Elements(TASKS));
    group.bench_function("tasklane", |bencher| {
        bencher.iter(|| {
            runtime.scope(|flow| {
                let count = flow.own(0_u64);
                (0..TASKS).for_each(|_| _ = flow.task(count.update()).run(|count| *count += 1));
            })
        });
    });
    with_rayon(&mut group, &pool, |scope| link(scope, 0));
}

criterion_group!(benches, submission);
criterion_main!(benches);
