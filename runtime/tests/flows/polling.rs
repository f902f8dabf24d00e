//! A submitter that asks for a datum again and again, or with a time limit.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use tasklane::{ErrorKind, Event, Runtime};

use crate::{BRIEFLY, FOR_EVER, Tally, eventually, expect, runtime};

#[test]
fn a_submitter_that_only_polls_keeps_no_task_from_starting() {
    let (ran, start) = (AtomicBool::new(false), Instant::now());
    let outcome = runtime(1).try_scope(|flow| {
        let x = flow.own(0);
        (0..5000).for_each(|_| _ = flow.task(x.update()).run(|x| *x += 1));
        flow.task(()).run(|()| ran.store(true, SeqCst));
        while !ran.load(SeqCst) {
            assert!(*flow.read(x)? == 5000 && start.elapsed() < FOR_EVER);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn timed_reads_that_fail_take_no_room_in_the_window() {
    let (runtime, go) = (Runtime::builder().workers(2).window(8).helping(false).build().unwrap(), Tally::default());
    let outcome = runtime.scope(|flow| {
        let x = flow.own(0);
        flow.task(x.update()).run(|_| go.reach(1));
        for _ in 0..100 {
            expect(flow.read_timeout(x, Duration::ZERO), ErrorKind::TimedOut, &[]);
            expect(flow.update_timeout(x, Duration::ZERO), ErrorKind::TimedOut, &[]);
        }
        flow.task(x.update()).run(|_| ());
        go.add();
    });
    outcome.unwrap();
}

#[test]
fn a_timed_read_does_not_outwait_its_limit_for_an_initialiser() {
    let go = Tally::default();
    let outcome = runtime(1).try_scope(|flow| {
        let slow = flow.declare(|| {
            go.reach(1);
            5
        });
        (0..3).for_each(|_| {
            drop(expect(flow.read_timeout(slow, BRIEFLY), ErrorKind::TimedOut, &["1 task", "initialiser"]));
        });
        go.add();
        Ok(*flow.read_timeout(slow, FOR_EVER)?)
    });
    assert_eq!(outcome.unwrap(), 5);
}

#[test]
fn waiting_on_the_pausing_thread_for_a_task_that_waits_in_turn_is_an_error() {
    for is_scope in [true, false] {
        let (runtime, (event, trigger)) = (runtime(2), Event::new());
        let outcome = runtime.scope(|flow| {
            let x = flow.own(0);
            flow.task(x.write()).try_run(|_| {
                let owned = runtime.flow();
                Ok(match is_scope {
                    true => runtime.scope(|inner| _ = inner.task(()).after_event(&event).run(|()| ())),
                    false => {
                        owned.task(()).after_event(&event).run(|()| ());
                        owned.wait()
                    }
                }?)
            });
            eventually(|| runtime.default_context().counters().unwrap().submitted == 2);
            let _pause = runtime.pause();
            trigger.complete();
            expect(flow.read(x), ErrorKind::Deadlock, &["resume it first"]);
            expect(flow.wait(), ErrorKind::Deadlock, &["resume it first"]);
        });
        outcome.unwrap();
    }
}
