//! Ten times the items cost about ten times as much. These count bytes, and the `growth` driver measures time.
#![cfg(not(loom))]

#[expect(dead_code, reason = "the other test programs use the rest")]
mod harness;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    env, fs, process,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use harness::{BRIEFLY, expect, runtime};
use tasklane::{ErrorKind, Event, Observer, Runtime, WorkerId, each};

struct Counting;

thread_local! {
    /// All the bytes that this thread has asked for, whether or not it has freed them.
    static REQUESTED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        REQUESTED.set(REQUESTED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn bytes_requested(work: impl FnOnce()) -> usize {
    let before = REQUESTED.get();
    work();
    REQUESTED.get() - before
}

/// Checks that the cost of one item at most doubles from 200 items to 2,000.
#[track_caller]
fn assert_linear(cost: impl Fn(usize) -> usize) {
    let [small, large] = [200, 2000].map(cost);
    assert!(large <= 20 * small, "the cost grew from {small} to {large}");
}

#[test]
fn polling_a_flow_does_not_list_all_its_tasks_each_time() {
    assert_linear(|tasks| {
        let (flow, (gate, trigger)) = (runtime(1).flow(), Event::new());
        (0..tasks).for_each(|_| _ = flow.task(()).after_event(&gate).run(|()| ()));
        let count = format!("{tasks} tasks unfinished");
        let poll = |_| drop(expect(flow.wait_timeout(Duration::ZERO), ErrorKind::TimedOut, &[&count]));
        let bytes = bytes_requested(|| (0..tasks).for_each(poll));
        expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &[&count, "is waiting for an event"]);
        trigger.complete();
        bytes
    });
}

#[test]
fn attaching_an_observer_does_not_copy_the_others() {
    struct Silent;

    impl Observer for Silent {}

    assert_linear(|observers| {
        let context = runtime(1).default_context();
        bytes_requested(|| drop(Vec::from_iter((0..observers).map(|_| context.observe(Silent).unwrap()))))
    });
}

#[test]
fn a_trace_lists_the_readers_before_many_guards_only_once() {
    assert_linear(|guards| {
        let file = env::temp_dir().join(format!("tasklane-guards-{}-{guards}.json", process::id()));
        let runtime = Runtime::builder().workers(1).trace(&file).build().unwrap();
        let outcome = runtime.scope(|flow| {
            let counter = flow.own(0);
            (0..guards).for_each(|_| _ = flow.task(counter.read()).run(|_| ()));
            (0..guards).for_each(|_| *flow.update(counter).unwrap() += 1);
        });
        outcome.and_then(|()| runtime.end_trace()).unwrap();
        let trace = fs::read_to_string(&file).unwrap();
        fs::remove_file(file).unwrap();
        // The file has a limited number of arrows, but every edge is in a list.
        trace.split(r#""after":["#).skip(1).map(|rest| rest.split(']').next().unwrap().split(',').count()).sum()
    });
}

#[test]
fn tasks_that_commute_on_random_sets_all_run_and_never_share_a_datum() {
    for (data, most, is_tied) in [(3, 2, false), (8, 3, false), (8, 3, true), (40, 12, false), (40, 2, true)] {
        let (in_use, mut rng) =
            (Vec::from_iter((0..data).map(|_| AtomicBool::new(false))), fastrand::Rng::with_seed(1));
        let outcome = runtime(4).scope(|flow| {
            let (gate, trigger) = Event::new();
            let counters = Vec::from_iter((0..data).map(|_| flow.own(0)));
            let (mut expected, in_use) = (vec![0; data], &in_use);
            for _ in 0..2000 {
                let len = rng.usize(1..=most);
                let chosen = rng.choose_multiple(0..data, len);
                chosen.iter().for_each(|&index| expected[index] += 1);
                let task = flow.task(each(chosen.iter().map(|&index| counters[index].commute()))).after_event(&gate);
                let task = if is_tied && rng.bool() { task.worker(WorkerId::new(rng.u16(..4))) } else { task };
                task.run(move |counters| {
                    assert!(chosen.iter().all(|&index| !in_use[index].swap(true, SeqCst)));
                    counters.into_iter().for_each(|counter| *counter += 1);
                    thread::yield_now();
                    chosen.iter().for_each(|&index| in_use[index].store(false, SeqCst));
                });
            }
            trigger.complete();
            assert_eq!(Vec::from_iter(counters.iter().map(|&counter| *flow.read(counter).unwrap())), expected);
        });
        outcome.unwrap();
    }
}
