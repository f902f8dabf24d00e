//! After a wait, the heap holds the live data and little else. This counts the process's allocations, so it is one test in a
//! binary of its own.
#![cfg(not(loom))]

#[path = "harness/heap.rs"]
mod heap;

use std::sync::atomic::Ordering::Relaxed;

use tasklane::{Event, Flow, Reduction, Runtime, Split};

use crate::heap::BYTES;

/// The bytes that a program leaves behind in a flow that is still open.
fn left_by(workers: usize, program: impl FnOnce(&Flow<'static, 'static>)) -> usize {
    let flow = Runtime::builder().workers(workers).stack_size(256 << 10).devices("none").build().unwrap().flow();
    let before = BYTES.load(Relaxed);
    program(&flow);
    flow.wait().unwrap();
    BYTES.load(Relaxed).saturating_sub(before)
}

#[test]
fn a_wait_leaves_little_besides_the_live_data() {
    const LITTLE: usize = 1 << 20;

    let left = left_by(2, |flow| {
        let before = BYTES.load(Relaxed);
        let chunks = flow.chunks(flow.declare_slice(10_000_000, |_| 0_u8), Split::Parts(100)).unwrap();
        for workspace in chunks.into_iter().chain((0..100).map(|_| flow.declare_slice(100_000, |_| 0))) {
            flow.task(workspace.scratch()).run(move |_| assert!(BYTES.load(Relaxed) < before + 4 * LITTLE));
        }
    });
    assert!(left < LITTLE / 2, "scratch left {left} bytes");

    let left = left_by(2, |flow| {
        let (event, trigger) = Event::new();
        let data = Vec::from_iter((0..50_000).map(|_| flow.declare(|| 0)));
        data.iter().for_each(|datum| _ = flow.task(datum.update()).after_event(&event).run(|_| ()));
        data.into_iter().try_for_each(|datum| flow.release(datum)).unwrap();
        trigger.complete();
    });
    assert!(left < LITTLE, "a burst of data left {left} bytes");

    let left = left_by(2, |flow| {
        let whole = flow.own_slice(vec![0_u8; 50_000]);
        (0..50_000).for_each(|at| _ = flow.task(flow.chunk(whole, at..=at).unwrap().update()).run(|_| ()));
        flow.release(whole).unwrap();
    });
    assert!(left < LITTLE, "released ranges left {left} bytes");

    left_by(64, |flow| {
        let (before, sum) = (BYTES.load(Relaxed), Reduction::new(|| 0_u64, |total, part| *total += part));
        (0..2000).for_each(|_| _ = flow.task(flow.own(0).reduce(&sum)).run(|total| *total += 1));
        let each = (BYTES.load(Relaxed) - before) / 2000;
        assert!(each < 3000, "a reduction with one member takes {each} bytes");
    });
}
