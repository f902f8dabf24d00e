//! Events, time limits and pauses.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use tasklane::{ErrorKind, Event, Runtime};

use crate::{BRIEFLY, FOR_EVER, Tally, expect, runtime, runtimes};

#[test]
fn a_task_waits_for_all_its_events_which_any_thread_completes() {
    let flow = runtime(1).flow();
    let ((first, early), (second, late), x) = (Event::new(), Event::new(), flow.own(0));
    early.complete();
    flow.task(x.write()).name("gated").after_event(&first).after_event(&second).run(|x| *x = 1);
    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["1 task unfinished", "\"gated\"", "an event"]);
    thread::spawn(|| late.complete());
    assert_eq!(*flow.read(x).unwrap(), 1);
}

#[test]
fn dropping_a_trigger_fails_the_tasks_that_wait_for_it() {
    let flow = runtime(2).flow();
    let ((event, trigger), x) = (Event::new(), flow.own(0));
    flow.task(x.write()).name("before").after_event(&event).run(|_| unreachable!());
    flow.task(x.read()).run(|_| unreachable!());
    drop(trigger);
    flow.task(()).after_event(&event).run(|()| unreachable!());
    expect(flow.wait(), ErrorKind::EventDropped, &["\"before\"", "complete()", "1 task failed too, 1 skipped"]);
}

#[test]
fn the_bound_gives_way_when_the_submitter_holds_the_trigger() {
    for runtime in runtimes() {
        let flow = runtime.flow();
        let ((event, trigger), x) = (Event::new(), flow.own(0));
        flow.task(x.update()).after_event(&event).run(|_| ());
        for _ in 0..20_000 {
            flow.task(x.update()).run(|x| *x += 1);
        }
        trigger.complete();
        flow.wait().unwrap();
        flow.task(x.update()).run(|x| *x += 1);
        assert_eq!(*flow.read(x).unwrap(), 20_001);
    }
}

#[test]
fn a_timed_wait_says_what_it_was_waiting_for_and_loses_nothing() {
    let (started, go) = (Tally::default(), Tally::default());
    let outcome = runtime(2).try_scope(|flow| {
        let (x, y) = (flow.own(0), flow.own(0));
        flow.task(x.write()).name("slow").run(|x| {
            started.add();
            go.reach(1);
            *x = 1;
        });
        flow.task(x.update()).run(|x| *x += 1);
        flow.task(y.write()).run(|y| *y = 5);
        started.reach(1);
        assert_eq!(*flow.read_timeout(y, FOR_EVER)?, 5);
        expect(flow.wait_timeout(Duration::ZERO), ErrorKind::TimedOut, &["2 tasks unfinished", "\"slow\"", "running"]);
        expect(flow.read_timeout(x, BRIEFLY), ErrorKind::TimedOut, &["after 5ms", "\"slow\""]);
        expect(flow.update_timeout(x, BRIEFLY), ErrorKind::TimedOut, &["\"slow\""]);
        flow.task(x.update()).run(|x| *x *= 10);
        go.add();
        flow.wait_timeout(Duration::MAX)?;
        Ok(*flow.read(x)?)
    });
    assert_eq!(outcome.unwrap(), 20);
}

#[test]
fn submitting_past_the_bound_to_a_paused_runtime_does_not_hang() {
    for runtime in runtimes() {
        let ran = AtomicUsize::new(0);
        let outcome = runtime.scope(|flow| {
            let (outer, inner) = (runtime.pause(), runtime.pause());
            for _ in 0..20_000 {
                flow.task(()).run(|()| _ = ran.fetch_add(1, SeqCst));
            }
            inner.resume();
            expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["20000 tasks", "paused"]);
            assert_eq!(ran.load(SeqCst), 0);
            outer.resume();
        });
        outcome.unwrap();
        assert_eq!(ran.into_inner(), 20_000);
    }
}

#[test]
fn a_pause_frees_a_submitter_that_is_blocked_at_the_bound() {
    let runtime = Runtime::builder().workers(1).window(4).helping(false).build().unwrap();
    let (started, submitted) = (Tally::default(), Tally::default());
    thread::scope(|threads| {
        threads.spawn(|| {
            let outcome = runtime.scope(|flow| {
                flow.task(()).run(|()| {
                    started.add();
                    submitted.reach(1);
                });
                started.reach(1);
                (0..100).for_each(|_| _ = flow.task(()).run(|()| ()));
                submitted.add();
            });
            outcome.unwrap();
        });
        started.reach(1);
        let _pause = runtime.pause();
        submitted.reach(1);
    });
}

#[test]
fn waiting_on_the_thread_that_paused_is_an_error() {
    for runtime in runtimes() {
        let (flow, pause) = (runtime.flow(), runtime.pause());
        let x = flow.own(0);
        flow.wait().unwrap();
        flow.task(x.write()).run(|x| *x = 1);
        expect(flow.wait(), ErrorKind::Deadlock, &["resume it first"]);
        expect(flow.read(x), ErrorKind::Deadlock, &["resume it first"]);
        expect(runtime.scope(|flow| flow.task(()).run(|()| unreachable!())), ErrorKind::Deadlock, &["paused"]);
        pause.resume();
        assert_eq!(*flow.read(x).unwrap(), 1);
    }
}

#[test]
fn a_wait_outlasts_a_pause_by_another_thread() {
    let (runtime, submitted) = (runtime(2), Tally::default());
    let pause = runtime.pause();
    thread::scope(|threads| {
        let waiter = threads.spawn(|| {
            let flow = runtime.flow();
            let x = flow.own(0);
            flow.task(x.write()).run(|x| *x = 1);
            submitted.add();
            *flow.read(x).unwrap()
        });
        submitted.reach(1);
        pause.resume();
        assert_eq!(waiter.join().unwrap(), 1);
    });
}

#[test]
fn a_cancelled_flow_ends_while_the_runtime_is_paused() {
    let runtime = runtime(2);
    let (flow, _pause) = (runtime.flow(), runtime.pause());
    let x = flow.own(0);
    (0..3000).for_each(|_| _ = flow.task(x.commute()).run(|_| unreachable!()));
    flow.cancel();
    assert_eq!(expect(flow.wait(), ErrorKind::Cancelled, &[]).skipped(), 3000);
}
