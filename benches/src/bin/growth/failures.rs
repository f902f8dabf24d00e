//! Failures, the poison that they leave, and cancelling.

use tasklane::{ErrorKind, Event, Split};

use crate::{
    Dimension,
    setup::{OwnedFlow, counters, runtime},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "failures/failing_tasks", items: 5_000, run: |n| fail(n, false, failing_tasks) },
    Dimension { name: "failures/skipped_chain", items: 10_000, run: |n| fail(n, false, skipped_chain) },
    Dimension { name: "failures/skipped_followers", items: 10_000, run: |n| fail(n, false, skipped_followers) },
    Dimension { name: "failures/poisoned_parts", items: 3_000, run: |n| fail(n, false, poisoned_parts) },
    Dimension { name: "failures/poisoned_parts_held", items: 3_000, run: |n| fail(n, true, poisoned_parts) },
    Dimension { name: "failures/failing_parts", items: 3_000, run: |n| fail(n, false, failing_parts) },
    Dimension { name: "failures/reported", items: 3_000, run: reported },
    Dimension { name: "failures/cancelled", items: 10_000, run: cancelled },
];

/// Runs a program that fails. If it `is_held`, its first task fails only once all have been submitted.
fn fail(items: usize, is_held: bool, submit: fn(&OwnedFlow, &Event, usize)) {
    let (flow, (gate, trigger)) = (runtime().flow(), Event::new());
    if is_held {
        submit(&flow, &gate, items);
        trigger.complete();
    } else {
        trigger.complete();
        submit(&flow, &gate, items);
    }
    assert!(flow.wait().unwrap_err().to_string().contains("as planned"));
}

fn planned<V>(_views: V) -> Result<(), tasklane::BoxError> {
    Err("as planned".into())
}

fn failing_tasks(flow: &OwnedFlow, gate: &Event, tasks: usize) {
    for datum in counters(flow, tasks) {
        flow.task(datum.write()).after_event(gate).try_run(|datum| planned(datum));
    }
}

fn skipped_chain(flow: &OwnedFlow, gate: &Event, tasks: usize) {
    let data = counters(flow, tasks);
    flow.task(data[0].write()).after_event(gate).try_run(|datum| planned(datum));
    data.windows(2).for_each(|pair| _ = flow.task((pair[0].read(), pair[1].write())).run(|_| unreachable!()));
}

fn skipped_followers(flow: &OwnedFlow, gate: &Event, tasks: usize) {
    let first = flow.task(()).after_event(gate).try_run(planned);
    (0..tasks).fold(first, |last, _| flow.task(()).after(last).run(|()| unreachable!()));
}

/// After one failure on the whole, a task on each part of two splits is skipped.
fn poisoned_parts(flow: &OwnedFlow, gate: &Event, parts: usize) {
    let (whole, odd) = (flow.own_slice(vec![0_u64; 2 * parts]), Vec::from_iter((0..parts).map(|part| 2 * part + 1)));
    flow.task(whole.update()).after_event(gate).try_run(|whole| planned(whole));
    for split in [Split::Every(2), Split::At(&odd)] {
        flow.chunks(whole, split).unwrap().iter().for_each(|part| _ = flow.task(part.update()).run(|_| unreachable!()));
    }
}

/// A task fails on each part, and as many readers of the whole are skipped.
fn failing_parts(flow: &OwnedFlow, gate: &Event, parts: usize) {
    let whole = flow.own_slice(vec![0_u64; parts]);
    for part in flow.chunks(whole, Split::Every(1)).unwrap() {
        flow.task(part.update()).after_event(gate).try_run(|part| planned(part));
    }
    (0..parts).for_each(|_| _ = flow.task(whole.read()).run(|_| unreachable!()));
}

/// A wait reports each failure, in a flow with as many data.
fn reported(failures: usize) {
    let flow = runtime().flow();
    for datum in counters(&flow, failures) {
        flow.task(datum.write()).try_run(|datum| planned(datum));
        assert!(flow.wait().is_err());
    }
}

fn cancelled(tasks: usize) {
    let (flow, (gate, _trigger)) = (runtime().flow(), Event::new());
    let datum = flow.own(0);
    (0..tasks).for_each(|_| _ = flow.task(datum.commute()).after_event(&gate).run(|_| unreachable!()));
    flow.cancel();
    assert_eq!(flow.wait().unwrap_err().kind(), ErrorKind::Cancelled);
}
