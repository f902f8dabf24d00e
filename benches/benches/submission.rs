//! Submitting tasks and waiting for them, beside rayon, which infers no dependencies and so does less. Rayon spawns from
//! inside its pool, where it is quickest.

use std::{hint::black_box, time::Instant};

use criterion::{Bencher, Criterion, Throughput, criterion_group, criterion_main};
use tasklane::Runtime;

const TASKS: u64 = 10_000;

/// Times `work` on one of the pool's threads.
fn in_pool(pool: &rayon::ThreadPool, bencher: &mut Bencher<'_>, work: impl Fn() + Sync) {
    bencher.iter_custom(|rounds| {
        pool.install(|| {
            let start = Instant::now();
            (0..rounds).for_each(|_| work());
            start.elapsed()
        })
    });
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
        group.bench_function("rayon", |bencher| {
            in_pool(&pool, bencher, || {
                rayon::scope(|scope| (0..tasks).for_each(|n| scope.spawn(move |_| _ = black_box(n))));
            });
        });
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
    group.bench_function("rayon", |bencher| {
        /// Each task spawns the next, which is how rayon orders two.
        fn link<'s>(scope: &rayon::Scope<'s>, count: &'s mut u64) {
            *count += 1;
            if *count < TASKS {
                scope.spawn(|scope| link(scope, count));
            }
        }
        in_pool(&pool, bencher, || {
            let mut count = 0;
            rayon::scope(|scope| link(scope, &mut count));
        });
    });
}

criterion_group!(benches, submission);
criterion_main!(benches);
