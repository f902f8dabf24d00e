//! Tasks that hold each other up across contexts.

use tasklane::{Context, Deletion, Error, ErrorKind, Event};

use crate::{Tally, context, eventually, expect, runtime, worker};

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
