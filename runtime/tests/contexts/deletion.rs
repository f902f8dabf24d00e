//! Deleting contexts.

use std::{
    fs,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use tasklane::{Deletion, ErrorKind, Event};

use crate::*;

#[test]
fn draining_runs_every_task_with_what_it_nests_and_then_gives_the_workers_away() {
    let (runtime, ran) = (runtime(3), AtomicUsize::new(0));
    let (doomed, heir) = (context(&runtime, "doomed", &[0, 1]), context(&runtime, "heir", &[1, 2]));
    let outcome = doomed.scope(|flow| {
        flow.set_helping(false);
        for _ in 0..200 {
            flow.task(()).try_run(|()| {
                eventually(|| doomed.workers().is_err());
                Ok(doomed.scope(|nested| _ = nested.task(()).run(|()| _ = ran.fetch_add(1 - here() / 2, SeqCst)))?)
            });
        }
        doomed.delete(Deletion::Drain, &heir).unwrap();
        assert_eq!(ran.load(SeqCst), 200);
    });
    outcome.unwrap();
    assert_eq!(gather(&heir), [0, 1, 2]);
}

#[test]
fn cancelling_fails_the_tasks_that_have_not_started_wherever_they_wait() {
    let (runtime, drops, (event, _trigger)) = (runtime(2), AtomicUsize::new(0), Event::new());
    let (doomed, heir) = (context(&runtime, "doomed", &[0]), context(&runtime, "heir", &[]));
    let (started, go, mut finished) = (Tally::default(), Tally::default(), false);
    let outcome = runtime.scope(|flow| {
        let (x, finished) = (flow.own(0), flow.data(&mut finished));
        flow.task(finished.write()).context(&doomed).run(|finished| {
            started.add();
            go.reach(1);
            *finished = true;
        });
        started.reach(1);
        let body = |witness| {
            move |()| {
                unreachable!("{:?}", {
                    let Witness(drops) = &{ witness };
                    drops.load(SeqCst)
                })
            }
        };
        flow.task(()).name("queued").context(&doomed).run(body(Witness(&drops)));
        flow.task(()).context(&doomed).worker(worker(0)).run(body(Witness(&drops)));
        flow.task(()).context(&doomed).after_event(&event).run(body(Witness(&drops)));
        flow.task((finished.read(), x.write())).context(&doomed).run(|_| unreachable!());
        flow.task(x.read()).run(|_| unreachable!());
        doomed.delete(Deletion::Cancel, &heir).unwrap();
        assert_eq!(members(&heir), [0]);
        go.add();
    });
    let error = expect(outcome, ErrorKind::Cancelled, &["\"queued\"", "context \"doomed\" was deleted"]);
    assert_eq!((error.other_failures(), error.skipped(), drops.into_inner(), finished), (3, 1, 3, true));
}

#[test]
fn a_stale_handle_is_an_error_and_never_names_a_newer_context() {
    let runtime = runtime(2);
    let (old, default) = (context(&runtime, "name", &[0]), runtime.default_context());
    let (flow, mut late) = (old.flow().unwrap(), None);
    let x = flow.own(1);
    flow.task(x.commute()).run(|x| *x += 1);
    old.enter(|| {
        old.delete(Deletion::Drain, &default).unwrap();
        // The flow's own chores still run, although its context has gone.
        assert_eq!(*flow.read(x).unwrap(), 2);
        drop(flow);
        late = Some(runtime.flow());
    })
    .unwrap();
    let new = context(&runtime, "name", &[1]);

    let stale = |outcome: Result<(), _>| drop(expect(outcome, ErrorKind::StaleHandle, &["\"name\"", "deleted"]));
    stale(old.add(worker(1)).map(drop));
    stale(old.remove(worker(1)).map(drop));
    stale(new.move_worker(worker(1), &old).map(drop));
    stale(old.workers().map(drop));
    stale(new.shared_workers(&old).map(drop));
    stale(old.counters().map(drop));
    stale(old.wait());
    stale(old.scope(|_| ()));
    stale(old.lend(|_| ()));
    stale(old.delete(Deletion::Cancel, &default));
    stale(new.delete(Deletion::Cancel, &old));
    stale(runtime.scope(|flow| _ = flow.task(()).context(&old).run(|()| unreachable!())));
    let late = late.unwrap();
    late.task(()).run(|()| unreachable!());
    stale(late.wait());
    assert!(old != new && gather(&new) == [1] && runtime.contexts() == [default, new]);
}

#[test]
fn a_drain_that_could_never_end_is_an_error_that_changes_nothing() {
    let runtime = runtime(1);
    let (context, default) = (context(&runtime, "c", &[]), runtime.default_context());
    let drain = |words| drop(expect(context.delete(Deletion::Drain, &default), ErrorKind::Deadlock, &[words]));
    let outcome = context.scope(|flow| {
        flow.task(()).run(|()| drain("its own context"));
        drain("no workers");
        let _pause = runtime.pause();
        context.add(worker(0)).unwrap();
        drain("resume it first");
    });
    outcome.unwrap();
    // Cancelling waits for nothing, so a task can do that to its own context.
    context.scope(|flow| flow.task(()).try_run(|()| Ok(context.delete(Deletion::Cancel, &default)?))).unwrap();
}

#[test]
fn draining_cancels_a_task_whose_worker_has_left() {
    let runtime = runtime(2);
    let context = context(&runtime, "c", &[0, 1]);
    let (flow, pause) = (context.flow().unwrap(), runtime.pause());
    flow.task(()).name("stranded").worker(worker(1)).run(|()| unreachable!());
    flow.task(()).worker(worker(0)).run(|()| ());
    context.remove(worker(1)).unwrap();
    pause.resume();
    context.delete(Deletion::Drain, &runtime.default_context()).unwrap();
    assert_eq!(expect(flow.wait(), ErrorKind::Cancelled, &["\"stranded\""]).other_failures(), 0);
}

/// Whether the thread with this folder in `/proc` is blocked, as opposed to running or waiting for a core.
fn is_blocked(thread: &Path) -> bool {
    fs::read_to_string(thread.join("status")).unwrap().contains("State:\tS")
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads the state of a thread from /proc")]
fn a_task_that_was_waiting_when_its_context_was_cancelled_goes_on_as_one_of_its_workers() {
    let (runtime, (event, trigger)) = (runtime(3), Event::new());
    let (doomed, other) = (context(&runtime, "doomed", &[2]), context(&runtime, "other", &[1]));
    let (only_1, only_2) = (context(&runtime, "only 1", &[1]), context(&runtime, "only 2", &[2]));
    let (task_thread, resumed_on) = (OnceLock::new(), OnceLock::new());
    let outcome = doomed.scope(|flow| {
        flow.task(()).run(|()| {
            task_thread.set(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
            other.scope(|nested| nested.task(()).after_event(&event).run(|()| ())).unwrap();
            resumed_on.set(here()).unwrap();
        });
        eventually(|| other.counters().unwrap().submitted == 1);
        doomed.delete(Deletion::Cancel, &other).unwrap();
        // The task's wait ends while its own worker is lent out and the others are free.
        let loan = only_2.lend(|_| {
            trigger.complete();
            other.wait_timeout(FOR_EVER).unwrap();
            // Worker 1 has run the nested task, and can't be lent until it has woken the waiting task's thread.
            thread::scope(|threads| threads.spawn(|| only_1.lend(|_| ())).join()).unwrap().unwrap();
            // When that thread blocks again, it has either taken another worker or chosen to wait for its own.
            eventually(|| is_blocked(task_thread.get().unwrap()));
            assert_eq!(resumed_on.get(), None);
        });
        loan.unwrap();
    });
    outcome.unwrap();
    assert_eq!(resumed_on.get(), Some(&2));
}
