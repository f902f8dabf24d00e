//! What a runtime does to its process. These count the process's threads, so they are one test in a binary of their own.
#![cfg(all(target_os = "linux", not(loom)))]

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use tasklane::{Runtime, Split};

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn two_hundred_starts_and_stops_leak_no_thread() {
    // A sanitizer starts a thread of its own along with the first of ours.
    thread::spawn(|| ()).join().unwrap();
    let before = threads();
    for round in 0..200 {
        // Without helping, a nested flow needs a spare thread.
        let runtime = Runtime::builder().workers(1 + round % 4).helping(round % 3 > 0).build().unwrap();
        assert!(threads() >= before + runtime.workers());
        let nested = |()| _ = runtime.scope(|flow| flow.task(()).run(|()| ())).unwrap();
        runtime.scope(|flow| (0..round % 5).for_each(|_| _ = flow.task(()).run(nested))).unwrap();
    }

    // Tasks that need a datum which is still being made wait for it without a thread each.
    let (runtime, most) = (Runtime::builder().workers(2).build().unwrap(), AtomicUsize::new(0));
    let outcome = runtime.try_scope(|flow| {
        let slow = flow.declare_slice(1000, |_| {
            most.fetch_max(threads(), Relaxed);
            thread::yield_now();
        });
        flow.chunks(slow, Split::Every(1))?.iter().for_each(|chunk| _ = flow.task(chunk.update()).run(|_| ()));
        Ok(())
    });
    outcome.unwrap();
    assert!(most.into_inner() < before + 20);
    drop(runtime);

    // The kernel lists a thread for a moment after it has been joined.
    let start = Instant::now();
    while threads() > before {
        assert!(start.elapsed() < Duration::from_secs(60), "{} threads are left", threads() - before);
        thread::yield_now();
    }
}
