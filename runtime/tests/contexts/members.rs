//! Creating contexts, resizing them and asking about them.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use tasklane::{Deletion, ErrorKind, Event};

use crate::*;

#[test]
fn a_context_runs_its_tasks_on_all_its_workers_and_no_others() {
    let runtime = runtime(8);
    let (odd, high) = (context(&runtime, "odd", &[7, 1, 3, 5, 1]), context(&runtime, "high", &[4, 5, 6, 7]));
    assert_eq!((gather(&odd), gather(&high)), (vec![1, 3, 5, 7], vec![4, 5, 6, 7]));
    assert_eq!(odd.shared_workers(&high).unwrap(), [worker(5), worker(7)]);
    assert_eq!(gather(&runtime.default_context()), Vec::from_iter(0..8));
    odd.scope(|flow| (0..5000).for_each(|_| _ = flow.task(()).run(|()| assert_eq!(here() % 2, 1)))).unwrap();
}

#[test]
fn many_contexts_live_at_once_and_any_number_over_time() {
    let runtime = runtime(2);
    let default = runtime.default_context();
    for _ in 0..2 {
        let mut all = vec![default.clone()];
        all.extend((1..1024).map(|number| context(&runtime, &number.to_string(), &[number % 2])));
        expect(runtime.context("one too many").build(), ErrorKind::OutOfResources, &["1024"]);
        assert_eq!(runtime.contexts(), all);
        assert!((1..100).all(|number| gather(&all[number]) == [number % 2]));
        all[1..].iter().for_each(|context| context.delete(Deletion::Drain, &default).unwrap());
    }
    assert_eq!(runtime.contexts(), [default]);
}

#[test]
fn mistakes_get_a_clear_result_and_change_nothing() {
    let (runtime, foreign) = (runtime(4), runtime(4).default_context());
    let (a, b) = (context(&runtime, "a", &[0, 1]), context(&runtime, "b", &[2]));
    for unknown in [worker(4), worker(u16::MAX)] {
        let words = [&*format!("no {unknown}"), "0 to 3"];
        expect(a.add(unknown), ErrorKind::InvalidArgument, &words);
        expect(a.remove(unknown), ErrorKind::InvalidArgument, &words);
        expect(a.move_worker(unknown, &b), ErrorKind::InvalidArgument, &words);
        expect(runtime.context("c").workers([worker(0), unknown]).build(), ErrorKind::InvalidArgument, &words);
        expect(
            a.scope(|flow| flow.task(()).worker(unknown).run(|()| unreachable!())),
            ErrorKind::InvalidArgument,
            &words,
        );
    }
    assert!(!a.add(worker(1)).unwrap() && !a.remove(worker(3)).unwrap());
    assert!(!a.move_worker(worker(3), &b).unwrap() && !a.move_worker(worker(0), &a).unwrap());
    expect(a.delete(Deletion::Drain, &a), ErrorKind::InvalidArgument, &["\"a\"", "its own inheritor"]);
    expect(runtime.default_context().delete(Deletion::Cancel, &a), ErrorKind::InvalidArgument, &["the default"]);
    expect(runtime.context("c").policy_named("lifo").build(), ErrorKind::InvalidArgument, &["\"lifo\"", "central"]);
    expect(a.move_worker(worker(0), &foreign), ErrorKind::StaleHandle, &["another runtime"]);
    expect(a.delete(Deletion::Drain, &foreign), ErrorKind::StaleHandle, &["another runtime"]);
    expect(a.scope(|flow| flow.task(()).context(&foreign).run(|()| ())), ErrorKind::StaleHandle, &["another runtime"]);
    assert_eq!((gather(&a), gather(&b), runtime.contexts().len()), (vec![0, 1], vec![2], 3));
}

#[test]
fn a_removal_does_not_wait_and_the_workers_queue_goes_to_the_others() {
    let runtime = runtime(2);
    let (context, busy, removed) = (context(&runtime, "c", &[0]), Tally::default(), Tally::default());
    let outcome = context.scope(|flow| {
        flow.set_helping(false);
        // The nested flow's tasks are on worker 0's own deque.
        flow.task(()).try_run(|()| {
            Ok(runtime.scope(|nested| {
                (0..100).for_each(|_| _ = nested.task(()).run(|()| assert_eq!(here(), 1)));
                busy.add();
                removed.reach(1);
            })?)
        });
        busy.reach(1);
        assert!(context.remove(worker(0)).unwrap() && context.add(worker(1)).unwrap());
        removed.add();
    });
    outcome.unwrap();
}

#[test]
fn a_task_can_move_its_own_worker_and_its_successor_does_not_follow_it() {
    let runtime = runtime(2);
    let (a, b) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[1]));
    let outcome = a.scope(|flow| {
        let chain = flow.own(());
        for round in 0..2000 {
            let (a, b) = (&a, &b);
            flow.task(chain.update()).run(move |()| {
                assert_eq!(here(), usize::from(round % 2));
                assert!(
                    a.move_worker(worker(round % 2), b).unwrap() && b.move_worker(worker(1 - round % 2), a).unwrap()
                );
            });
        }
    });
    outcome.unwrap();
}

#[test]
fn a_context_with_no_workers_holds_its_tasks_and_the_bound_gives_way() {
    for is_home in [true, false] {
        let (runtime, ran) = (runtime(2), AtomicUsize::new(0));
        let empty = context(&runtime, "empty", &[]);
        let outcome = if is_home { empty.clone() } else { runtime.default_context() }.scope(|flow| {
            (0..5000).for_each(|_| _ = flow.task(()).context(&empty).run(|()| _ = ran.fetch_add(1, SeqCst)));
            expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["\"empty\"", "has no workers"]);
            expect(empty.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["5000 tasks", "has no workers"]);
            assert_eq!((ran.load(SeqCst), empty.counters().unwrap().ready), (0, 5000));
            empty.add(worker(1)).unwrap();
        });
        outcome.unwrap();
        assert_eq!(ran.into_inner(), 5000);
    }
}

#[test]
fn losing_the_last_worker_frees_a_submitter_at_its_bound() {
    let runtime = Runtime::builder().workers(1).window(4).helping(false).build().unwrap();
    let context = runtime.default_context();
    let outcome = context.scope(|flow| {
        flow.task(()).run(|()| {
            eventually(|| context.counters().unwrap().submitted == 4);
            context.remove(worker(0)).unwrap();
        });
        (0..100).for_each(|_| _ = flow.task(()).run(|()| ()));
        context.add(worker(0)).unwrap();
    });
    outcome.unwrap();
}

#[test]
fn the_bound_gives_way_to_tasks_in_another_context_that_has_no_workers() {
    let runtime = Runtime::builder().workers(2).window(4).helping(false).build().unwrap();
    let empty = context(&runtime, "empty", &[]);
    let outcome = runtime.scope(|flow| {
        let x = flow.own(0);
        // This runs until the window is full, so the others become ready only after the submitter has reached the bound.
        flow.task(x.update()).run(|_| eventually(|| empty.counters().unwrap().submitted >= 3));
        (0..100).for_each(|_| _ = flow.task(x.commute()).context(&empty).run(|x| *x += 1));
        empty.add(worker(1)).unwrap();
        *flow.read(x).unwrap()
    });
    assert_eq!(outcome.unwrap(), 100);
}

#[test]
fn a_cancelled_flow_ends_although_its_context_has_no_workers() {
    let (runtime, drops) = (runtime(1), AtomicUsize::new(0));
    let empty = context(&runtime, "empty", &[]);
    let outcome = empty.scope(|flow| {
        let x = flow.own(0);
        for witness in (0..3000).map(|_| Witness(&drops)) {
            flow.task(x.commute()).run(move |_| unreachable!("{:?}", { witness }.0));
        }
        flow.cancel();
    });
    assert_eq!((expect(outcome, ErrorKind::Cancelled, &[]).skipped(), drops.into_inner()), (3000, 3000));
    empty.wait().unwrap();
}

#[test]
fn a_shared_worker_alternates_between_its_contexts() {
    let (runtime, order) = (runtime(1), Mutex::new(Vec::new()));
    let contexts = ["a", "b", "c"].map(|name| context(&runtime, name, &[0]));
    let outcome = runtime.scope(|flow| {
        let (_pause, order) = (runtime.pause(), &order);
        for (index, context) in contexts.iter().enumerate() {
            // A chain would be handed from task to task for ever, if nothing stepped in.
            let chain = flow.own(());
            for _ in 0..300 {
                flow.task(chain.update()).context(context).run(move |()| {
                    thread::sleep(Duration::from_micros(50));
                    order.lock().unwrap().push(index);
                });
            }
        }
    });
    outcome.unwrap();
    // Shares are by time, which a busy machine distorts, so only this much is sure: all begin before any is far along.
    assert_eq!(BTreeSet::from_iter(&order.into_inner().unwrap()[..10]).len(), 3);
}

#[test]
fn a_submitter_that_never_pauses_does_not_keep_a_shared_worker_from_another_context() {
    let (runtime, busy, served) = (runtime(1), Tally::default(), AtomicBool::new(false));
    let (flood, other) = (context(&runtime, "flood", &[0]), context(&runtime, "other", &[0]));
    thread::scope(|threads| {
        threads.spawn(|| {
            let (flow, start) = (flood.flow().unwrap(), Instant::now());
            for round in (0..).take_while(|_| !served.load(SeqCst)) {
                flow.task(()).run(|()| ());
                assert!(start.elapsed() < FOR_EVER);
                (round == 5000).then(|| busy.add());
            }
        });
        busy.reach(1);
        let outcome = other.scope(|flow| {
            flow.task(()).run(|()| served.store(true, SeqCst));
            eventually(|| served.load(SeqCst));
        });
        outcome.unwrap();
    });
}

#[test]
fn the_counters_count_tasks_and_the_flops_of_those_that_succeed() {
    let (runtime, (event, trigger)) = (runtime(2), Event::new());
    let context = context(&runtime, "counted", &[1]);
    let counts = || context.counters().map(|all| (all.submitted, all.ready, all.finished, all.flops)).unwrap();
    let (flow, pause) = (context.flow().unwrap(), runtime.pause());
    let x = flow.own(0);
    (0..10).for_each(|_| _ = flow.task(x.commute()).flops(7).run(|_| ()));
    flow.task(x.update()).flops(1000).after_event(&event).try_run(|_| Err("as planned".into()));
    flow.task(x.read()).flops(1000).run(|_| ());
    assert_eq!(counts(), (12, 10, 0, 0));
    pause.resume();
    eventually(|| counts() == (12, 0, 10, 70));
    trigger.complete();
    context.wait().unwrap();
    assert_eq!((counts(), runtime.default_context().counters().unwrap().submitted), ((12, 0, 12, 70), 0));
}

#[test]
fn idle_time_grows_only_while_a_member_has_nothing_to_do() {
    let runtime = runtime(2);
    let context = context(&runtime, "timed", &[]);
    let grows = || {
        let before = context.counters().unwrap().idle;
        thread::sleep(BRIEFLY);
        context.counters().unwrap().idle - before
    };
    assert_eq!((grows(), context.counters().unwrap().idle), (Duration::ZERO, Duration::ZERO));
    context.add(worker(1)).unwrap();
    assert!(grows() >= BRIEFLY);
    context.scope(|flow| flow.task(()).run(|()| assert_eq!(grows(), Duration::ZERO))).unwrap();
    context.remove(worker(1)).unwrap();
    assert!(grows().is_zero() && context.counters().unwrap().idle >= BRIEFLY);
}

#[test]
fn a_nested_flow_does_not_keep_a_shared_worker_from_another_context() {
    let (runtime, nested, served) = (runtime(1), Tally::default(), AtomicBool::new(false));
    let (library, other, start) =
        (context(&runtime, "library", &[0]), context(&runtime, "other", &[0]), Instant::now());
    let outcome = library.scope(|flow| {
        flow.task(()).try_run(|()| {
            Ok(runtime.scope(|inner| {
                nested.add();
                while !served.load(SeqCst) {
                    inner.task(()).run(|()| assert!(start.elapsed() < FOR_EVER));
                }
            })?)
        });
        nested.reach(1);
        other.scope(|flow| flow.task(()).run(|()| served.store(true, SeqCst))).unwrap();
    });
    outcome.unwrap();
}
