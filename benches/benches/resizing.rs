//! Creating and resizing contexts. Creation is beside rayon, whose way to divide cores is to start another pool.

use criterion::{Criterion, criterion_group, criterion_main};
use tasklane::{Deletion, Runtime, WorkerId};

fn contexts(criterion: &mut Criterion) {
    let runtime = Runtime::builder().workers(2).build().unwrap();
    let (default, worker) = (runtime.default_context(), WorkerId::new(0));

    let mut group = criterion.benchmark_group("create, run a task and delete");
    group.bench_function("tasklane", |bencher| {
        bencher.iter(|| {
            let context = runtime.context("brief").all_workers().build().unwrap();
            context.scope(|flow| flow.task(()).run(|()| ())).unwrap();
            context.delete(Deletion::Drain, &default).unwrap();
        });
    });
    group.bench_function("rayon", |bencher| {
        bencher.iter(|| rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| ()));
    });
    group.finish();

    let (a, b) = (runtime.context("a").workers([worker]).build().unwrap(), runtime.context("b").build().unwrap());
    criterion.bench_function("move a worker there and back", |bencher| {
        bencher.iter(|| assert!(a.move_worker(worker, &b).unwrap() && b.move_worker(worker, &a).unwrap()));
    });
    criterion.bench_function("add and remove a worker", |bencher| {
        bencher.iter(|| assert!(b.add(worker).unwrap() && b.remove(worker).unwrap()));
    });
}

criterion_group!(benches, contexts);
criterion_main!(benches);
