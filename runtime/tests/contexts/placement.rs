//! Which context a task lands in, and on which worker.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tasklane::{ErrorKind, current_context};

use crate::*;

fn current() -> String {
    current_context().unwrap().name().into()
}

#[test]
fn dependencies_hold_across_contexts() {
    let runtime = runtime(4);
    let contexts = [context(&runtime, "0", &[0]), context(&runtime, "1", &[1]), context(&runtime, "2", &[2])];
    let flow = contexts[0].flow().unwrap();
    let count = flow.own(0);
    for number in 0..3000 {
        flow.task(count.update()).context(&contexts[number % 3]).run(move |count| {
            assert_eq!((*count, here(), current()), (number, number % 3, (number % 3).to_string()));
            *count += 1;
        });
    }
    assert_eq!(*flow.read(count).unwrap(), 3000);
}

#[test]
fn a_library_lands_in_its_callers_context() {
    let (runtime, other) = (runtime(2), runtime(1));
    let (a, b) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[1]));
    let library = |runtime: &Runtime| {
        let mut name = String::new();
        runtime.scope(|flow| flow.task(flow.data(&mut name).write()).run(|name| *name = current())).unwrap();
        name
    };
    assert_eq!((library(&runtime), current_context()), ("default".into(), None));
    let outcome = a.scope(|flow| {
        assert_eq!([library(&runtime), b.enter(|| library(&runtime)).unwrap(), library(&other)], ["a", "b", "default"]);
        flow.task(()).context(&b).run(|()| {
            assert_eq!([library(&runtime), a.enter(|| library(&runtime)).unwrap(), library(&runtime)], ["b", "a", "b"]);
            assert_eq!(here(), 1);
        });
        // What the submitter has entered is nothing to a task that it happens to run.
        (0..100).for_each(|_| _ = flow.task(()).run(|()| assert_eq!(library(&runtime), "a")));
        b.enter(|| flow.wait()).unwrap().unwrap();
    });
    outcome.unwrap();
}

#[test]
fn a_tied_task_runs_on_its_worker_even_after_a_wait() {
    for runtime in runtimes() {
        let (count, runtime) = (runtime.workers(), &runtime);
        let outcome = runtime.scope(|flow| {
            for number in 0..3000 {
                flow.task(()).worker(worker((number % count) as u16)).run(move |()| {
                    assert_eq!(here(), number % count);
                    if number % 100 < 3 {
                        let last = worker(count as u16 - 1);
                        runtime.scope(|nested| nested.task(()).worker(last).run(|()| ())).unwrap();
                        assert_eq!(here(), number % count);
                    }
                });
            }
        });
        outcome.unwrap();
    }
}

#[test]
fn a_tie_needs_a_member_and_then_waits_for_it_to_return() {
    let runtime = runtime(2);
    let context = context(&runtime, "c", &[0]);
    let flow = context.flow().unwrap();
    flow.task(()).worker(worker(1)).run(|()| unreachable!());
    expect(flow.wait(), ErrorKind::InvalidArgument, &["tied to worker 1", "\"c\"", "add it first"]);

    let pause = runtime.pause();
    flow.task(()).worker(worker(0)).run(|()| assert_eq!(here(), 0));
    assert!(context.add(worker(1)).unwrap() && context.remove(worker(0)).unwrap());
    pause.resume();
    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["worker 0 has left"]);
    context.add(worker(0)).unwrap();
    flow.wait().unwrap();
}

#[test]
fn waiting_for_a_context_covers_every_flow_and_no_other_context() {
    let (runtime, ran, go) = (runtime(3), AtomicUsize::new(0), Tally::default());
    let (a, b) = (context(&runtime, "a", &[0, 1]), context(&runtime, "b", &[2]));
    let outcome = a.scope(|first| {
        b.scope(|second| {
            second.task(()).run(|()| go.reach(1));
            for round in 1..=200 {
                first.task(()).run(|()| _ = ran.fetch_add(1, SeqCst));
                second.task(()).context(&a).run(|()| _ = ran.fetch_add(1, SeqCst));
                a.wait().unwrap();
                assert_eq!(ran.load(SeqCst), 2 * round);
            }
            go.add();
        })
    });
    outcome.unwrap().unwrap();
}

#[test]
fn a_task_can_wait_for_another_context_on_a_shared_worker_but_not_for_its_own() {
    let runtime = runtime(1);
    let (a, b) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[0]));
    let own = |()| _ = expect(a.wait(), ErrorKind::Deadlock, &["its own context \"a\""]);
    let outcome = a.scope(|flow| {
        flow.task(()).run(own);
        flow.task(()).try_run(|()| Ok(b.scope(|nested| _ = nested.task(()).run(own))?));
        flow.task(()).try_run(|()| {
            let other = b.flow()?;
            other.task(()).run(|()| ());
            Ok(b.wait()?)
        });
    });
    outcome.unwrap();

    let (flow, _pause) = (a.flow().unwrap(), runtime.pause());
    flow.task(()).run(|()| ());
    expect(a.wait(), ErrorKind::Deadlock, &["resume it first"]);
}
