//! Contexts, their observers and their policies.
//!
//! The number of contexts that exist at once is no dimension. It is at most 1,024, and an idle worker looks into each.

use std::collections::VecDeque;

use tasklane::{
    Deletion, Observer, WorkerId,
    policy::{self, Builtin, Policy, ReadyTask},
};

use crate::{
    Dimension,
    setup::{Program, builder, run, run_held, run_held_on, runtime},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "contexts/in_turn", items: 500, run: |n| run(n, in_turn) },
    Dimension { name: "contexts/spread_held", items: 10_000, run: |n| run_held(n, spread) },
    Dimension { name: "contexts/resizes", items: 3_000, run: resizes },
    Dimension { name: "contexts/observers", items: 10_000, run: |n| run(n, observers) },
    Dimension { name: "contexts/shuffle", items: 10_000, run: shuffle },
    Dimension { name: "contexts/policy_tokens", items: 10_000, run: |n| run_held(n, policy_tokens) },
    Dimension { name: "contexts/policy_flows_cancelled", items: 2_000, run: policy_flows_cancelled },
    Dimension { name: "contexts/commutes_beside_stranded", items: 2_000, run: commutes_beside_stranded },
];

struct OldestFirst(VecDeque<ReadyTask>);

impl Policy for OldestFirst {
    type Workers = policy::Set;

    fn push(&mut self, task: ReadyTask, _workers: &policy::Set) {
        self.0.push_back(task);
    }

    fn pop(&mut self, _worker: WorkerId, _workers: &policy::Set) -> Option<ReadyTask> {
        self.0.pop_front()
    }
}

struct Silent;

impl Observer for Silent {}

/// Each is created, runs a task, and is deleted.
fn in_turn(program: &Program, contexts: usize) {
    let runtime = program.flow.runtime();
    for _ in 0..contexts {
        let context = runtime.context("brief").all_workers().build().unwrap();
        context.scope(|flow| _ = flow.task(()).run(|()| ())).unwrap();
        context.delete(Deletion::Drain, &runtime.default_context()).unwrap();
    }
}

/// The tasks go to a few contexts that share the workers.
fn spread(program: &Program, tasks: usize) {
    let contexts = [(); 8].map(|()| program.flow.runtime().context("shared").all_workers().build().unwrap());
    contexts.iter().cycle().take(tasks).for_each(|context| _ = program.task(()).context(context).run(|()| ()));
}

/// A worker leaves and comes back, while as many tasks are queued.
fn resizes(resizes: usize) {
    let runtime = runtime();
    let (flow, context, pause) = (runtime.flow(), runtime.default_context(), runtime.pause());
    (0..resizes).for_each(|_| _ = flow.task(()).run(|()| ()));
    for _ in 0..resizes {
        assert!(context.remove(WorkerId::new(1)).unwrap() && context.add(WorkerId::new(1)).unwrap());
    }
    pause.resume();
    flow.wait().unwrap();
}

/// They all hear of one task.
fn observers(program: &Program, observers: usize) {
    let context = program.flow.context();
    let _observations = Vec::from_iter((0..observers).map(|_| context.observe(Silent).unwrap()));
    program.task(()).run(|()| ());
    program.flow.wait().unwrap();
}

fn shuffle(tasks: usize) {
    let runtime = builder().policy(Builtin::Shuffle { seed: 1 }).build().unwrap();
    run_held_on(&runtime, tasks, |program, tasks| (0..tasks).for_each(|_| _ = program.task(()).run(|()| ())));
}

fn policy_tokens(program: &Program, tasks: usize) {
    let context = program.flow.runtime().context("own").all_workers().policy(OldestFirst(VecDeque::new()));
    let context = context.build().unwrap();
    (0..tasks).for_each(|_| _ = program.task(()).context(&context).run(|()| ()));
}

/// Each flow is cancelled while a policy without workers has the tasks of the others.
fn policy_flows_cancelled(flows: usize) {
    let context = runtime().context("own").policy(OldestFirst(VecDeque::new())).build().unwrap();
    let flows = Vec::from_iter((0..flows).map(|_| context.flow().unwrap()));
    flows.iter().for_each(|flow| _ = flow.task(()).run(|()| unreachable!()));
    for flow in flows {
        flow.cancel();
        assert!(flow.wait().is_err());
    }
}

/// Tasks pass a lock to each other, while as many are tied to a worker that has left.
fn commutes_beside_stranded(tasks: usize) {
    let runtime = builder().workers(3).build().unwrap();
    let (stranded, busy, absent) = (runtime.flow(), runtime.flow(), WorkerId::new(2));
    let (counter, pause) = (busy.own(0), runtime.pause());
    for task in 0..tasks {
        stranded.task(()).worker(absent).run(|()| ());
        let tie = WorkerId::new(u16::from(task % 2 == 0));
        busy.task(counter.commute()).worker(tie).run(|counter| *counter += 1);
    }
    runtime.default_context().remove(absent).unwrap();
    pause.resume();
    assert_eq!(*busy.read(counter).unwrap(), tasks);
    runtime.default_context().add(absent).unwrap();
}
