//! Copies and launches, on the first device of each driver that has one.

#[path = "../../runtime/examples/cholesky/update.rs"]
mod update;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tasklane::{
    MatrixBuf, Runtime,
    devices::{self, Device, Driver, Stride},
};
use update::update;

const BURST: u64 = 1000;

fn copies<D: Driver>(criterion: &mut Criterion, device: &Device<D>) {
    let (queue, mut group) = (device.queue().unwrap(), criterion.benchmark_group(format!("{} copy", D::NAME)));
    for bytes in [64, 64 << 10, 16 << 20] {
        let (buffer, mut pinned) = (device.allocate::<u8>(bytes).unwrap(), device.pinned::<u8>(bytes).unwrap());
        let mut pageable = vec![1; 2 * bytes];
        group.throughput(Throughput::Bytes(bytes as u64));
        for (name, host) in [("pageable", &mut pageable[..bytes]), ("pinned", &mut pinned[..])] {
            group.bench_function(BenchmarkId::new(format!("in, {name}"), bytes), |bencher| {
                bencher.iter(|| queue.copies(|copies| copies.copy(&*host, buffer.view())).unwrap());
            });
            group.bench_function(BenchmarkId::new(format!("out, {name}"), bytes), |bencher| {
                bencher.iter(|| queue.copies(|copies| copies.copy(buffer.view(), &mut *host)).unwrap());
            });
        }
        let side = bytes.isqrt();
        let [from, to] = [2 * side, side].map(|leading_dimension| Stride { offset: 0, leading_dimension });
        group.bench_function(BenchmarkId::new("in, strided", bytes), |bencher| {
            bencher.iter(|| {
                queue
                    .copies(|copies| copies.copy_tile((&pageable[..], from), (buffer.view(), to), side, side))
                    .unwrap();
            });
        });
    }
}

/// Each kernel updates a tile of one element.
fn launches<D: Driver>(criterion: &mut Criterion, device: &Device<D>) {
    let (queue, [c, a]) = (device.queue().unwrap(), [(); 2].map(|()| device.allocate::<f64>(1).unwrap()));
    let flow = Runtime::builder().device(device.clone()).build().unwrap().flow();
    let [total, term] = [(); 2].map(|()| flow.own_matrix(MatrixBuf::from_vec(vec![1.0], 1, 1).unwrap()));
    let mut group = criterion.benchmark_group(format!("{} launch and wait", D::NAME));
    for kernels in [1, BURST] {
        group.throughput(Throughput::Elements(kernels));
        group.bench_function(BenchmarkId::new("on a queue", kernels), |bencher| {
            bencher.iter(|| {
                (0..kernels)
                    .try_for_each(|_| update(&queue, c.view(), *a.view(), *a.view()))
                    .and(queue.finish())
                    .unwrap();
            });
        });
        group.bench_function(BenchmarkId::new("as tasks", kernels), |bencher| {
            bencher.iter(|| {
                for _ in 0..kernels {
                    flow.task((total.update(), term.read())).on::<D>(|queue, (c, a)| update(queue, c, a, a)).submit();
                }
                flow.wait().unwrap();
            });
        });
    }
}

/// Returns whether there was a device.
fn measure<D: Driver>(criterion: &mut Criterion) -> bool {
    let found = Device::<D>::discover();
    found.reason.iter().for_each(|reason| eprintln!("no {} device: {reason}", D::NAME));
    found
        .devices
        .first()
        .inspect(|device| copies(criterion, device))
        .inspect(|device| launches(criterion, device))
        .is_some()
}

fn every_driver(criterion: &mut Criterion) {
    let found = [
        measure::<devices::opencl::OpenCl>(criterion),
        #[cfg(feature = "cuda")]
        measure::<devices::cuda::Cuda>(criterion),
    ];
    assert!(found.contains(&true), "there is no device to measure");
}

criterion_group!(benches, every_driver);
criterion_main!(benches);
