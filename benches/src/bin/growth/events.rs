//! Events, and the tasks and flows that wait for them.

use tasklane::Event;

use crate::{
    Dimension,
    setup::{Program, run, run_held, runtime},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "events/one_for_each_task", items: 10_000, run: |n| run(n, one_for_each_task) },
    Dimension { name: "events/all_for_one_task", items: 10_000, run: |n| run(n, all_for_one_task) },
    Dimension { name: "events/waiting_flows", items: 2_000, run: waiting_flows },
    Dimension { name: "events/running_past_held", items: 5_000, run: |n| run_held(n, running_past_held) },
];

pub fn one_for_each_task(program: &Program, events: usize) {
    let submit = |_| {
        let (event, trigger) = Event::new();
        program.task(()).after_event(&event).run(|()| ());
        trigger
    };
    Vec::from_iter((0..events).map(submit)).into_iter().for_each(|trigger| trigger.complete());
}

fn all_for_one_task(program: &Program, events: usize) {
    let (events, triggers): (Vec<_>, Vec<_>) = (0..events).map(|_| Event::new()).unzip();
    events.iter().fold(program.task(()), |task, event| task.after_event(event)).run(|()| ());
    triggers.into_iter().for_each(|trigger| trigger.complete());
}

fn waiting_flows(flows: usize) {
    let (runtime, (event, trigger)) = (runtime(), Event::new());
    let flows = Vec::from_iter((0..flows).map(|_| runtime.flow()));
    flows.iter().for_each(|flow| _ = flow.task(()).after_event(&event).run(|()| ()));
    trigger.complete();
    flows.iter().for_each(|flow| flow.wait().unwrap());
}

/// A chain runs on the workers, while as many held tasks keep the window full.
fn running_past_held(program: &Program, tasks: usize) {
    let counter = program.flow.own(0);
    program.flow.set_helping(false);
    (0..tasks).for_each(|_| _ = program.task(()).run(|()| ()));
    (0..tasks).for_each(|_| _ = program.flow.task(counter.update()).run(|counter| *counter += 1));
}
