//! The token lock, the progress thread and distributed flows, on in-process ranks.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use criterion::{Criterion, criterion_group, criterion_main};
use tasklane::{
    Runtime,
    comm::{Comm, Local, Rank, TokenLock},
};

fn token(criterion: &mut Criterion) {
    let (lock, mut group) = (TokenLock::new(&Comm::single(), Rank(0)).unwrap(), criterion.benchmark_group("token"));
    group.bench_function("uncontended", |bencher| bencher.iter(|| lock.lock().unwrap()));
    group.bench_function("abandoned", |bencher| bencher.iter(|| (lock.ticket().unwrap(), lock.ticket().unwrap())));
    group.bench_function("hand-off between 2 ranks", |bencher| {
        bencher.iter_custom(|turns| {
            let times = Local::new(2).run(move |comm| {
                let (lock, start) = (TokenLock::new(comm, Rank(0))?, Instant::now());
                (0..turns.div_ceil(2)).try_for_each(|_| lock.lock()?.release())?;
                Ok(comm.barrier().map(|()| start.elapsed())?)
            });
            times.unwrap()[0]
        });
    });
}

fn progress(criterion: &mut Criterion) {
    let (progress, mut group) = (Comm::single().progress(), criterion.benchmark_group("progress"));
    group.bench_function("start and stop", |bencher| bencher.iter(|| progress.start().unwrap()));
    group.measurement_time(Duration::from_millis(20)).warm_up_time(Duration::from_millis(200)).sample_size(20);
    group.bench_function("start and stop, from sleep", |bencher| {
        let once = |_| {
            std::thread::sleep(Duration::from_millis(1));
            let start = Instant::now();
            drop(progress.start().unwrap());
            start.elapsed()
        };
        bencher.iter_custom(|times| (0..times).map(once).sum());
    });
}

fn flows(criterion: &mut Criterion) {
    // Rank 0 would run the tasks, and leaves them out, so that this is the other rank's cost alone.
    criterion.bench_function("flows/skip another rank's task of two accesses", |bencher| {
        bencher.iter_custom(|tasks| {
            let times = Local::new(2).run(move |comm| {
                Ok(Runtime::on(comm)?.scope_on(comm, |flow| {
                    let (x, y) = (flow.declare_on(Rank(0), || 0u64)?, flow.declare_on(Rank(0), || 0u64)?);
                    let start = Instant::now();
                    for _ in 0..tasks * flow.rank().0 as u64 {
                        flow.task((black_box(x).update(), black_box(y).read())).run(|(x, y)| *x += y);
                    }
                    Ok(start.elapsed())
                })?)
            });
            times.unwrap()[1]
        });
    });
}

criterion_group!(benches, token, progress, flows);
criterion_main!(benches);
