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

#[test]
fn a_flow_whose_own_context_is_empty_still_merges_releases_and_reports_mistakes() {
    let runtime = runtime(2);
    let (home, away) = (context(&runtime, "home", &[]), context(&runtime, "away", &[1]));
    let (flow, sum) = (home.flow().unwrap(), tasklane::Reduction::new(|| 0, |total, part| *total += part));
    let total = flow.own(0);
    (0..10).for_each(|_| _ = flow.task(total.reduce(&sum)).context(&away).run(|total| *total += 1));
    assert_eq!(*flow.read(total).unwrap(), 10);
    flow.task((total.read(), total.write())).context(&away).run(|_| unreachable!());
    flow.release(total).unwrap();
    expect(flow.wait(), ErrorKind::Aliased, &[]);
    assert_eq!(runtime.contexts().len(), 3);
}

#[test]
fn tied_and_untied_tasks_take_turns() {
    for policy in ["work-stealing", "central", "priority"] {
        let (runtime, order) = (runtime(1), Mutex::new(Vec::new()));
        let outcome = runtime.context("c").all_workers().policy_named(policy).build().unwrap().scope(|flow| {
            let (_pause, order) = (runtime.pause(), &order);
            for is_tied in [true, false].into_iter().flat_map(|is_tied| [is_tied; 50]) {
                let task = if is_tied { flow.task(()).worker(worker(0)) } else { flow.task(()) };
                task.run(move |()| order.lock().unwrap().push(is_tied));
            }
        });
        outcome.unwrap();
        assert_eq!(BTreeSet::from_iter(&order.into_inner().unwrap()[..4]).len(), 2);
    }
}

#[test]
fn a_commuter_that_has_no_worker_does_not_take_the_turn_from_one_that_has() {
    let (runtime, holding, go) = (runtime(3), Tally::default(), Tally::default());
    let [a, b, c] = [0, 1, 2].map(|number| context(&runtime, "c", &[number]));
    let outcome = a.scope(|flow| {
        let x = flow.own(());
        flow.task(x.commute()).run(|()| {
            holding.add();
            go.reach(1);
        });
        holding.reach(1);
        for context in [&b, &c] {
            flow.task(x.commute()).context(context).run(|()| ());
            // It has been set aside once its worker has taken it and gone idle.
            let idle = || context.counters().unwrap().idle;
            eventually(|| context.counters().unwrap().ready == 0 && idle() < idle());
        }
        b.remove(worker(1)).unwrap();
        go.add();
        c.wait_timeout(FOR_EVER).unwrap();
        b.add(worker(1)).unwrap();
    });
    outcome.unwrap();
}

#[test]
fn recursion_between_two_contexts_needs_few_threads() {
    fn descend(contexts: [&Context; 2], depth: u32, threads: &Mutex<std::collections::HashSet<std::thread::ThreadId>>) {
        threads.lock().unwrap().insert(std::thread::current().id());
        let child = |()| descend([contexts[1], contexts[0]], depth - 1, threads);
        contexts[0].scope(|flow| (0..depth.min(1) * 2).for_each(|_| _ = flow.task(()).run(child))).unwrap();
    }
    let (runtime, threads) = (runtime(2), Mutex::default());
    descend([&context(&runtime, "a", &[0]), &context(&runtime, "b", &[1])], 11, &threads);
    let threads = threads.into_inner().unwrap().len();
    assert!(threads < 500, "{threads} threads for 2,047 inner nodes");
}
