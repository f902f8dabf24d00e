//! The worker collections, each beside what `std` offers, with 64 workers.

use std::{collections::BTreeSet, hint::black_box, sync::RwLock};

use criterion::{Criterion, criterion_group, criterion_main};
use tasklane::collections::{GroupId, TopologyTree, WorkerCollection, WorkerId, WorkerList, WorkerSet};

const WORKERS: usize = 64;
const MIDDLE: WorkerId = WorkerId::new(37);

fn workers() -> impl Iterator<Item = WorkerId> {
    (0..WORKERS as u16).map(WorkerId::new)
}

fn filled<C: WorkerCollection>(mut collection: C, workers: impl Iterator<Item = WorkerId>) -> C {
    workers.for_each(|worker| assert_eq!(collection.insert(worker), Ok(true)));
    collection
}

fn visit(workers: impl Iterator<Item = WorkerId>) {
    workers.for_each(|worker| _ = black_box(worker));
}

fn set(criterion: &mut Criterion) {
    let [ours, thirds]: [WorkerSet; 2] = [1, 3].map(|step| filled(WorkerSet::new(), workers().step_by(step)));
    let [locked, locked_thirds] = [1, 3].map(|step| RwLock::new(BTreeSet::from_iter(workers().step_by(step))));

    let mut group = criterion.benchmark_group("set, remove and insert");
    group.bench_function("tasklane", |bencher| bencher.iter(|| (ours.remove(black_box(MIDDLE)), ours.insert(MIDDLE))));
    group.bench_function("std", |bencher| {
        bencher.iter(|| {
            locked.write().unwrap().remove(&black_box(MIDDLE));
            locked.write().unwrap().insert(MIDDLE)
        });
    });
    group.finish();

    let mut group = criterion.benchmark_group("set, iterate");
    group.bench_function("tasklane", |bencher| bencher.iter(|| visit(ours.iter())));
    group.bench_function("std", |bencher| bencher.iter(|| visit(locked.read().unwrap().iter().copied())));
    group.finish();

    let mut group = criterion.benchmark_group("set, intersect");
    group.bench_function("tasklane", |bencher| bencher.iter(|| visit(ours.intersection(&thirds))));
    group.bench_function("std", |bencher| {
        bencher.iter(|| visit(locked.read().unwrap().intersection(&locked_thirds.read().unwrap()).copied()));
    });
}

fn list(criterion: &mut Criterion) {
    let (ours, vector) = (filled(WorkerList::<WORKERS>::new(), workers()), Vec::from_iter(workers()));
    let mut group = criterion.benchmark_group("list, iterate from a worker");
    group.bench_function("tasklane", |bencher| bencher.iter(|| visit(ours.iter_from(black_box(MIDDLE)))));
    group.bench_function("std", |bencher| {
        bencher.iter(|| {
            let origin = black_box(MIDDLE);
            let (before, onward) = vector.split_at(vector.iter().position(|&worker| worker == origin).unwrap());
            visit(onward.iter().chain(before).copied());
        });
    });
}

/// Two sockets, each with four caches of eight workers.
fn tree(criterion: &mut Criterion) {
    let mut ours = TopologyTree::<WORKERS, 10>::new();
    let sockets = [(); 2].map(|()| ours.add_group(GroupId::ROOT).unwrap());
    let caches: Vec<_> = (0..8).map(|cache| ours.add_group(sockets[cache / 4]).unwrap()).collect();
    workers().for_each(|worker| assert_eq!(ours.insert_into(caches[worker.index() / 8], worker), Ok(true)));

    let mut group = criterion.benchmark_group("tree, nearest first");
    group.bench_function("tasklane", |bencher| bencher.iter(|| visit(ours.iter_from(black_box(MIDDLE)))));
    group.bench_function("std", |bencher| {
        bencher.iter(|| {
            let (origin, mut sorted) = (black_box(MIDDLE).index(), Vec::from_iter(workers()));
            sorted.sort_by_key(|worker| [32, 8, 1].map(|span| worker.index() / span != origin / span));
            visit(sorted.into_iter());
        });
    });
}

criterion_group!(benches, set, list, tree);
criterion_main!(benches);
