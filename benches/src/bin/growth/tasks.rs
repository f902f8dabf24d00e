//! Tasks in flight, and what one task can have many of.

use std::time::Duration;

use tasklane::{ErrorKind, WorkerId, each};

use crate::{
    Dimension,
    setup::{Program, counters, run, run_held},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "tasks/independent", items: 20_000, run: |n| run(n, independent) },
    Dimension { name: "tasks/independent_held", items: 20_000, run: |n| run_held(n, independent) },
    Dimension { name: "tasks/chain", items: 20_000, run: |n| run(n, chain) },
    Dimension { name: "tasks/chain_held", items: 20_000, run: |n| run_held(n, chain) },
    Dimension { name: "tasks/readers_held", items: 20_000, run: |n| run_held(n, readers) },
    Dimension { name: "tasks/accesses", items: 20_000, run: |n| run(n, accesses) },
    Dimension { name: "tasks/fan_in_held", items: 10_000, run: |n| run_held(n, fan_in) },
    Dimension { name: "tasks/after_chain", items: 20_000, run: |n| run(n, after_chain) },
    Dimension { name: "tasks/after_all_held", items: 20_000, run: |n| run_held(n, after_all) },
    Dimension { name: "tasks/priorities_held", items: 20_000, run: |n| run_held(n, priorities) },
    Dimension { name: "tasks/tied_held", items: 20_000, run: |n| run_held(n, tied) },
    Dimension { name: "tasks/names", items: 20_000, run: |n| run(n, names) },
    Dimension { name: "tasks/timed_waits", items: 2_000, run: |n| run_held(n, timed_waits) },
    Dimension { name: "tasks/timed_reads", items: 2_000, run: |n| run_held(n, timed_reads) },
];

fn independent(program: &Program, tasks: usize) {
    (0..tasks).for_each(|_| _ = program.task(()).run(|()| ()));
}

pub fn chain(program: &Program, tasks: usize) {
    let counter = program.flow.own(0);
    (0..tasks).for_each(|_| _ = program.task(counter.update()).run(|counter| *counter += 1));
    program.task(counter.read()).run(move |&counter| assert_eq!(counter, tasks));
}

/// Many readers between two writers.
pub fn readers(program: &Program, tasks: usize) {
    let value = program.flow.own(0);
    program.task(value.write()).run(|value| *value = 1);
    (0..tasks).for_each(|_| _ = program.task(value.read()).run(|&value| assert_eq!(value, 1)));
    program.task(value.write()).run(|value| *value = 2);
}

/// A few tasks that each update all the data.
pub fn accesses(program: &Program, data: usize) {
    let counters = counters(&program.flow, data);
    for _ in 0..3 {
        let all = each(counters.iter().map(|counter| counter.update()));
        program.task(all).run(|all| all.into_iter().for_each(|counter| *counter += 1));
    }
}

/// One task reads what each of the others has written.
fn fan_in(program: &Program, tasks: usize) {
    let terms = counters(&program.flow, tasks);
    terms.iter().for_each(|term| _ = program.task(term.write()).run(|term| *term = 1));
    let all = each(terms.iter().map(|term| term.read()));
    program.task(all).run(move |all| assert_eq!(all.into_iter().sum::<u64>(), tasks as u64));
}

fn after_chain(program: &Program, tasks: usize) {
    let first = program.task(()).run(|()| ());
    (0..tasks).fold(first, |last, _| program.task(()).after(first).after(last).run(|()| ()));
}

/// One task comes after each of the others.
pub fn after_all(program: &Program, tasks: usize) {
    let earlier = Vec::from_iter((0..tasks).map(|_| program.task(()).run(|()| ())));
    earlier.into_iter().fold(program.task(()), |last, task| last.after(task)).run(|()| ());
}

fn priorities(program: &Program, tasks: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..tasks).for_each(|_| _ = program.task(()).priority(rng.i32(..)).run(|()| ()));
}

fn tied(program: &Program, tasks: usize) {
    (0..tasks).for_each(|task| _ = program.task(()).worker(WorkerId::new(u16::from(task % 2 == 0))).run(|()| ()));
}

pub fn names(program: &Program, tasks: usize) {
    (0..tasks).for_each(|task| _ = program.task(()).name(format!("task {task}")).run(|()| ()));
}

/// Polls the flow after each submission. The tasks must be held.
fn timed_waits(program: &Program, tasks: usize) {
    for _ in 0..tasks {
        program.task(()).run(|()| ());
        assert_eq!(program.flow.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

/// Polls the result of each task. The tasks must be held.
fn timed_reads(program: &Program, tasks: usize) {
    for result in counters(&program.flow, tasks) {
        program.task(result.write()).run(|result| *result = 1);
        assert_eq!(program.flow.read_timeout(result, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
