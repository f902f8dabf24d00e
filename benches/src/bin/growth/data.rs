//! Whole data, and the guards that reach them.

use tasklane::{Event, Reduction, each};

use crate::{
    Dimension,
    setup::{Program, builder, counters, run, run_held, run_held_on, run_on},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "data/owned", items: 10_000, run: |n| run(n, owned) },
    Dimension { name: "data/temporaries", items: 10_000, run: |n| run(n, temporaries) },
    Dimension { name: "data/temporaries_held", items: 10_000, run: |n| run_held(n, temporaries) },
    Dimension { name: "data/budget", items: 5_000, run: |n| run(n, budget) },
    Dimension { name: "data/budget_held", items: 5_000, run: |n| run_held(n, budget) },
    Dimension { name: "data/budget_giving_way", items: 5_000, run: |n| run(n, budget_giving_way) },
    Dimension { name: "data/taken", items: 10_000, run: |n| run(n, taken) },
    Dimension { name: "data/kept", items: 10_000, run: |n| run(n, kept) },
    Dimension { name: "data/scratch", items: 10_000, run: |n| run(n, scratch) },
    Dimension { name: "data/reductions", items: 5_000, run: |n| run(n, reductions) },
    Dimension { name: "data/reduction_members_held", items: 10_000, run: |n| run_held(n, reduction_members) },
    Dimension { name: "data/ordered_members", items: 10_000, run: |n| run(n, ordered_members) },
    Dimension { name: "data/one_initialiser_held", items: 10_000, run: |n| run_held(n, one_initialiser) },
    Dimension { name: "data/guards", items: 10_000, run: |n| run(n, guards) },
    Dimension { name: "data/guards_after_readers", items: 10_000, run: |n| run(n, guards_after_readers) },
    Dimension { name: "data/waits", items: 5_000, run: |n| run(n, waits) },
    Dimension {
        name: "data/results_in_order",
        items: 2_000,
        run: |n| run_on(&builder().workers(1).window(4 * n).build().unwrap(), n, results_in_order),
    },
    Dimension {
        name: "data/nested_initialiser",
        items: 5_000,
        run: |n| run_held_on(&builder().workers(4).build().unwrap(), n, nested_initialiser),
    },
];

fn owned(program: &Program, data: usize) {
    for counter in counters(&program.flow, data) {
        program.task(counter.update()).run(|counter| *counter += 1);
    }
}

/// Each is declared, used to make the next, and released.
pub fn temporaries(program: &Program, data: usize) {
    let step = |last: tasklane::Handle<'static, usize>, _| {
        let next = program.flow.declare(|| 0);
        program.task((last.read(), next.write())).run(|(last, next)| *next = last + 1);
        program.flow.release(last).unwrap();
        next
    };
    let last = (0..data).fold(program.flow.declare(|| 0), step);
    program.task(last.read()).run(move |&last| assert_eq!(last, data));
}

/// Every block could be made at once, but the budget has room for only a few.
fn budget(program: &Program, blocks: usize) {
    let total = program.flow.own(0);
    program.flow.set_budget(4 << 10).unwrap();
    for _ in 0..blocks {
        let block = program.flow.declare_sized(1 << 10, || 0);
        program.task(block.write()).run(|block| *block = 1);
        program.task((total.commute(), block.read())).run(|(total, block)| *total += block);
        program.flow.release(block).unwrap();
    }
    program.task(total.read()).run(move |&total| assert_eq!(total, blocks));
}

/// The blocks' sink is behind an event, so the budget has to give way for each of them.
fn budget_giving_way(program: &Program, blocks: usize) {
    let (flow, (event, trigger)) = (&program.flow, Event::new());
    let (total, last) = (flow.own(0), flow.declare(|| 0));
    flow.set_budget(0).unwrap();
    flow.task(total.update()).after_event(&event).run(|_| ());
    for _ in 0..blocks {
        let block = flow.declare(|| 0);
        flow.task(block.write()).run(|block| *block = 1);
        flow.task((total.update(), block.read())).run(|(total, block)| *total += block);
        flow.release(block).unwrap();
    }
    flow.task(last.write()).run(|_| trigger.complete());
    assert_eq!(flow.take(total).unwrap(), blocks);
}

fn taken(program: &Program, data: usize) {
    let counters = counters(&program.flow, data);
    counters.iter().for_each(|counter| _ = program.task(counter.update()).run(|counter| *counter += 1));
    counters.into_iter().for_each(|counter| assert_eq!(program.flow.take(counter).unwrap(), 1));
}

fn kept(program: &Program, data: usize) {
    for kept in Vec::from_iter((0..data).map(|_| program.flow.runtime().keep(0))) {
        program.task(program.flow.borrow(&kept).unwrap().update()).run(|counter| *counter += 1);
    }
}

fn scratch(program: &Program, data: usize) {
    for _ in 0..data {
        program.task(program.flow.own_slice(vec![0_u64; 4]).scratch()).run(|buffer| buffer[0] = 1);
    }
}

/// Every datum has an open group at once.
fn reductions(program: &Program, data: usize) {
    let (totals, sum) = (counters(&program.flow, data), Reduction::new(|| 0, |total, part| *total += part));
    totals.iter().for_each(|total| _ = program.task(total.reduce(&sum)).run(|total| *total += 1));
    let all = each(totals.iter().map(|total| total.read()));
    program.task(all).run(|all| assert!(all.into_iter().all(|&total| total == 1)));
}

fn count_with(program: &Program, tasks: usize, sum: &Reduction<'static, usize>) {
    let total = program.flow.own(0);
    (0..tasks).for_each(|_| _ = program.task(total.reduce(sum)).run(|total| *total += 1));
    program.task(total.read()).run(move |&total| assert_eq!(total, tasks));
}

fn reduction_members(program: &Program, tasks: usize) {
    count_with(program, tasks, &Reduction::new(|| 0, |total, part| *total += part));
}

fn ordered_members(program: &Program, tasks: usize) {
    count_with(program, tasks, &Reduction::ordered(|| 0, |total, part| *total += part));
}

/// All the tasks need one declared datum.
fn one_initialiser(program: &Program, tasks: usize) {
    let value = program.flow.declare(|| 1);
    (0..tasks).for_each(|_| _ = program.task(value.read()).run(|&value| assert_eq!(value, 1)));
}

/// The tasks are set aside while an initialiser waits for a flow of its own.
fn nested_initialiser(program: &Program, tasks: usize) {
    let runtime = program.flow.runtime().clone();
    let value = program.flow.declare(move || {
        let inner = runtime.flow();
        let count = inner.own(0);
        (0..tasks).for_each(|_| _ = inner.task(count.update()).run(|count| *count += 1));
        inner.wait().unwrap();
        *inner.read(count).unwrap()
    });
    (0..tasks).for_each(|_| _ = program.task(value.read()).run(move |&value| assert_eq!(value, tasks)));
}

/// Tasks are submitted while every guard is held.
fn guards(program: &Program, guards: usize) {
    let data = counters(&program.flow, guards);
    let _guards = Vec::from_iter(data.iter().map(|&datum| program.flow.read(datum).unwrap()));
    data.iter().for_each(|datum| _ = program.task(datum.read()).run(|_| ()));
}

pub fn guards_after_readers(program: &Program, guards: usize) {
    let counter = program.flow.own(0);
    (0..guards).for_each(|_| _ = program.task(counter.read()).run(|_| ()));
    (0..guards).for_each(|_| *program.flow.update(counter).unwrap() += 1);
}

/// A wait after each task, in a flow with as many data.
pub fn waits(program: &Program, waits: usize) {
    for counter in counters(&program.flow, waits) {
        program.task(counter.commute()).run(|counter| *counter += 1);
        program.flow.wait().unwrap();
    }
}

/// Reads the result of each step of a chain, with all the later steps in flight.
fn results_in_order(program: &Program, steps: usize) {
    let (state, results, pause) = (program.flow.own(0), counters(&program.flow, steps), program.flow.runtime().pause());
    for result in &results {
        program.task(state.update()).run(|state| *state += 1);
        program.task((state.read(), result.write())).run(|(state, result)| *result = *state);
    }
    pause.resume();
    (1..).zip(results).for_each(|(step, result)| assert_eq!(*program.flow.read(result).unwrap(), step));
}
