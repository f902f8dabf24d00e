//! Flows that follow each other, that are open at once, and that are nested.

use std::time::Duration;

use tasklane::Runtime;

use crate::{
    Dimension,
    setup::{OwnedFlow, Program, builder, run, runtime},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "flows/in_turn", items: 3_000, run: |n| run(n, in_turn) },
    Dimension { name: "flows/open_at_once", items: 2_000, run: |n| run(n, open_at_once) },
    Dimension { name: "flows/nested", items: 3_000, run: |n| run(n, nested) },
    Dimension { name: "flows/deep", items: 500, run: deep },
    Dimension { name: "flows/watched", items: 2_000, run: watched },
    Dimension { name: "flows/cancelled", items: 2_000, run: cancelled },
];

pub fn in_turn(program: &Program, flows: usize) {
    (0..flows).for_each(|_| program.flow.runtime().scope(|flow| _ = flow.task(()).run(|()| ())).unwrap());
}

/// Opens flows, each with a task that can't start before the pause that the caller holds is over.
fn open(runtime: &Runtime, flows: usize) -> Vec<OwnedFlow> {
    let flows = Vec::from_iter((0..flows).map(|_| runtime.flow()));
    flows.iter().for_each(|flow| _ = flow.task(()).run(|()| ()));
    flows
}

fn open_and_wait(runtime: &Runtime, flows: usize) {
    let pause = runtime.pause();
    let flows = open(runtime, flows);
    pause.resume();
    flows.iter().rev().for_each(|flow| flow.wait().unwrap());
}

pub fn open_at_once(program: &Program, flows: usize) {
    open_and_wait(program.flow.runtime(), flows);
}

/// Each task opens a flow.
pub fn nested(program: &Program, flows: usize) {
    for _ in 0..flows {
        let runtime = program.flow.runtime().clone();
        program.task(()).run(move |()| descend(&runtime, 1));
    }
}

fn descend(runtime: &Runtime, depth: usize) {
    if depth > 0 {
        runtime.scope(|flow| _ = flow.task(()).run(|()| descend(runtime, depth - 1))).unwrap();
    }
}

fn deep(depth: usize) {
    descend(&runtime(), depth);
}

fn watched(flows: usize) {
    open_and_wait(&builder().watchdog(Duration::from_secs(60)).build().unwrap(), flows);
}

/// Each is cancelled while the tasks of the others are queued.
fn cancelled(flows: usize) {
    let runtime = runtime();
    let _pause = runtime.pause();
    for flow in open(&runtime, flows) {
        flow.cancel();
        assert!(flow.wait().is_err());
    }
}
