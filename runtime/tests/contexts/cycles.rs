//! Tasks that hold each other up across contexts, flows and initialisers.

use std::sync::{Arc, mpsc};

use tasklane::{Context, Deletion, Error, ErrorKind, Event, Flow, Runtime};

use crate::{BRIEFLY, FOR_EVER, Tally, context, eventually, expect, runtime, worker};

#[test]
fn a_task_that_waits_for_a_context_whose_tasks_follow_it_gets_an_error() {
    type Wait = fn(&Context) -> Result<(), Error>;
    let waits: [Wait; 3] = [
        |other| other.wait(),
        |other| other.delete(Deletion::Drain, &other.runtime().default_context()),
        |other| {
            let mut outcome = Ok(());
            other.runtime().scope(|inner| _ = inner.task(()).run(|()| outcome = other.wait()))?;
            outcome
        },
    ];
    for wait in waits {
        let (runtime, (event, trigger)) = (runtime(2), Event::new());
        let other = context(&runtime, "other", &[1]);
        let outcome = runtime.scope(|flow| {
            let x = flow.own(0);
            let waiter = flow.task(x.write()).after_event(&event);
            waiter.run(|_| _ = expect(wait(&other), ErrorKind::Deadlock, &["\"other\"", "depend on it"]));
            flow.task(x.update()).run(|_| ());
            flow.task(x.read()).context(&other).run(|_| ());
            trigger.complete();
        });
        outcome.unwrap();
    }
}

#[test]
fn so_does_one_whose_lock_a_task_of_that_context_comes_to_want() {
    let (runtime, (event, trigger), [begun, failed]) = (runtime(2), Event::new(), [(); 2].map(|()| Tally::default()));
    let other = context(&runtime, "other", &[1]);
    let outcome = runtime.scope(|flow| {
        let x = flow.own(0);
        flow.task(()).context(&other).after_event(&event).run(|()| ());
        flow.task(x.commute()).run(|_| {
            begun.add();
            expect(other.wait(), ErrorKind::Deadlock, &["depend on it"]);
            failed.add();
        });
        begun.reach(1);
        flow.task(x.commute()).context(&other).run(|_| ());
        failed.reach(1);
        trigger.complete();
    });
    outcome.unwrap();
}

#[test]
fn of_two_tasks_that_wait_for_each_others_contexts_one_gets_an_error() {
    let (runtime, meeting, failures) = (runtime(2), Tally::default(), Tally::default());
    let contexts = [context(&runtime, "left", &[0]), context(&runtime, "right", &[1])];
    let wait = |other: &Context| {
        meeting.meet(2);
        if other.wait().is_err_and(|error| error.kind() == ErrorKind::Deadlock) {
            failures.add();
        }
    };
    let outcome = runtime.scope(|flow| {
        flow.task(()).context(&contexts[0]).run(|()| wait(&contexts[1]));
        flow.task(()).context(&contexts[1]).run(|()| wait(&contexts[0]));
    });
    outcome.unwrap();
    assert_eq!(failures.get(), 1);
}

#[test]
fn a_commuting_task_in_an_emptied_context_gives_up_its_turn() {
    let runtime = runtime(2);
    let [left, right] = [context(&runtime, "left", &[0]), context(&runtime, "right", &[1])];
    let [steps, first_may_end, blocker_may_end] = [(); 3].map(|()| Tally::default());
    let outcome = runtime.scope(|flow| {
        let x = flow.own(Vec::new());
        flow.task(x.commute()).context(&left).run(|x| (steps.add(), first_may_end.reach(1), x.push("first")).2);
        steps.reach(1);
        // It queues for the lock, and is granted that while its worker is busy.
        flow.task(x.commute()).context(&right).run(|x| x.push("stranded"));
        flow.task(()).context(&right).priority(-1).run(|()| (steps.add(), blocker_may_end.reach(1)).1);
        steps.reach(2);
        first_may_end.add();
        eventually(|| right.counters().unwrap().ready == 1);
        right.remove(worker(1)).unwrap();
        blocker_may_end.add();
        flow.task(x.commute()).context(&left).run(|x| {
            x.push("last");
            right.add(worker(1)).unwrap();
        });
        flow.wait_timeout(crate::FOR_EVER).unwrap();
        assert_eq!(*flow.read(x).unwrap(), ["first", "last", "stranded"]);
    });
    outcome.unwrap();
}

/// Runtimes of these sizes, with helping on and off.
fn helping_or_not(sizes: &[usize]) -> impl Iterator<Item = Runtime> {
    let build = |workers, helping| Runtime::builder().workers(workers).helping(helping).build().unwrap();
    sizes.iter().flat_map(move |&workers| [true, false].map(|helping| build(workers, helping)))
}

#[test]
fn an_initialiser_that_waits_for_a_context_whose_task_needs_its_datum_gets_an_error() {
    for runtime in helping_or_not(&[1, 2]) {
        let (other, steps) = (runtime.context("other").all_workers().build().unwrap(), Tally::default());
        let outcome = runtime.try_scope(|flow| {
            let x = flow.declare(|| (steps.meet(2), other.wait()).1);
            flow.task(x.read()).run(|_| ());
            steps.reach(1);
            flow.task(x.read()).context(&other).run(|_| ());
            steps.add();
            flow.wait()?;
            flow.take(x)
        });
        expect(outcome.unwrap(), ErrorKind::Deadlock, &["initialiser", "cycles.rs:", "\"other\""]);
    }
}

#[test]
fn a_task_of_an_owned_flow_gets_an_error_if_it_waits_for_the_context_of_a_task_that_waits_for_that_flow() {
    for runtime in helping_or_not(&[1, 2]) {
        let (other, (sender, outcome)) = (runtime.context("other").all_workers().build().unwrap(), mpsc::channel());
        let outer = |()| {
            let (owned, other) = (runtime.default_context().flow().unwrap(), other.clone());
            owned.task(()).run(move |()| sender.send(other.wait()).unwrap());
            owned.wait().unwrap();
        };
        other.scope(|flow| _ = flow.task(()).run(outer)).unwrap();
        expect(outcome.recv().unwrap(), ErrorKind::Deadlock, &["\"other\""]);
    }
}

#[test]
fn so_does_a_task_that_is_nested_in_it_on_another_thread() {
    let (runtime, (sender, outcome)) = (runtime(2), mpsc::channel());
    let other = runtime.context("other").all_workers().build().unwrap();
    let outer = |()| {
        let (owned, other) = (runtime.default_context().flow().unwrap(), other.clone());
        // The tie makes the waiting task run this one on its own thread.
        owned.task(()).worker(tasklane::current_worker().unwrap()).run(move |()| {
            let nested = other.runtime().scope(|inner| {
                inner.set_helping(false);
                inner.task(()).run(|()| sender.send(other.wait()).unwrap());
            });
            nested.unwrap();
        });
        owned.wait().unwrap();
    };
    other.scope(|flow| _ = flow.task(()).run(outer)).unwrap();
    expect(outcome.recv().unwrap(), ErrorKind::Deadlock, &["\"other\""]);
}

/// Gives a task of each of two flows the other flow, and returns what `use_other` makes of that in each.
fn swap_flows<R: Send + 'static>(runtime: &Runtime, use_other: fn(Flow<'static, 'static>) -> R) -> [R; 2] {
    let (flows, (sender, outcomes), (start, trigger)) =
        ([runtime.flow(), runtime.flow()], mpsc::channel(), Event::new());
    let [to_first, to_second] = flows.each_ref().map(|flow| {
        let (sender, (inbox, other)) = (sender.clone(), mpsc::channel());
        flow.task(()).after_event(&start).run(move |()| sender.send(use_other(other.recv().unwrap())).unwrap());
        inbox
    });
    let [first, second] = flows;
    to_first.send(second).unwrap();
    to_second.send(first).unwrap();
    trigger.complete();
    [(); 2].map(|()| outcomes.recv_timeout(FOR_EVER).unwrap())
}

#[test]
fn tasks_that_wait_for_each_others_flows_get_an_error_and_can_drop_them() {
    for runtime in helping_or_not(&[1, 2]) {
        let outcomes = swap_flows(&runtime, |other| other.wait());
        assert!(
            outcomes.iter().flat_map(|outcome| outcome.as_ref().err()).any(|error| error.kind() == ErrorKind::Deadlock)
        );
        swap_flows(&runtime, drop);
    }
}

#[test]
fn a_long_chain_of_waits_that_is_no_cycle_gets_no_error() {
    for runtime in helping_or_not(&[1, 2]) {
        let (other, (event, trigger)) = (runtime.context("other").all_workers().build().unwrap(), Event::new());
        let (last, first, begun) = (other.flow().unwrap(), runtime.flow(), Arc::new(Tally::default()));
        last.task(()).after_event(&event).run(|()| ());
        let (owned, begins) = (runtime.flow(), begun.clone());
        let x = owned.declare(move || (begins.add(), other.wait().unwrap()).1);
        first.task(()).run(move |()| {
            (0..2).for_each(|_| _ = owned.task(x.read()).run(|_| ()));
            owned.wait().unwrap();
        });
        begun.reach(1);
        // Each wait looks for a cycle several times meanwhile.
        expect(first.wait_timeout(4 * BRIEFLY), ErrorKind::TimedOut, &[]);
        trigger.complete();
        first.wait().unwrap();
    }
}
