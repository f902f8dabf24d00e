//! Errors, panics and cancelling.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use tasklane::{Error, ErrorKind, Event, Reduction, Runtime};

use crate::{Tally, Witness, expect, runtime, runtimes};

#[test]
fn a_failure_skips_its_dependants_spares_the_rest_and_says_where_it_was() {
    for runtime in runtimes() {
        let flow = runtime.flow();
        let [input, broken, derived, apart] = [0; 4].map(|value| flow.own(value));
        let line = line!() + 1;
        let load = flow.task((input.read(), broken.write())).name("load");
        let load = load.try_run(|_| Err(io::Error::other("disk on fire").into()));
        flow.task((broken.read(), derived.write())).run(|_| unreachable!());
        flow.task(derived.read()).run(|_| unreachable!());
        flow.task(()).after(load).run(|()| unreachable!());
        flow.task((input.update(), apart.write())).run(|(input, apart)| (*input, *apart) = (1, 2));

        expect(flow.read(derived), ErrorKind::Failed, &["task \"load\""]);
        assert_eq!(*flow.read(apart).unwrap(), 2);
        let error = flow.wait().unwrap_err();
        let message = format!("task \"load\" ({}:{line}) failed: disk on fire (3 tasks skipped)", file!());
        assert_eq!((error.to_string(), error.location().unwrap().line()), (message, line));
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::Other);

        flow.task(broken.write()).after(load).run(|broken| *broken = 3);
        assert_eq!(*flow.read(broken).unwrap(), 3);
    }
}

#[test]
fn the_failure_submitted_first_is_reported_even_if_it_comes_last() {
    let flow = runtime(2).flow();
    let (second_failed, trigger) = Event::new();
    flow.task(()).name("first").after_event(&second_failed).run(|()| panic!("boom {}", 1));
    flow.task(()).name("second").try_run(|()| {
        trigger.complete();
        Err("later".into())
    });
    let error = expect(flow.wait(), ErrorKind::Panicked, &["\"first\"", "panicked: boom 1", "1 task failed too"]);
    assert_eq!(error.other_failures(), 1);
}

#[test]
fn a_task_failure_outranks_the_error_that_the_program_returned_later() {
    let runtime = runtime(2);
    expect(runtime.try_scope(|_| Err::<(), _>(Error::other("mine"))), ErrorKind::Failed, &["mine"]);
    let outcome = runtime.try_scope(|flow| {
        flow.task(()).run(|()| panic!("theirs"));
        Err::<(), _>(Error::other("mine"))
    });
    expect(outcome, ErrorKind::Panicked, &["theirs"]);
}

#[test]
fn panics_in_destructors_and_merges_are_failures() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("bomb");
        }
    }

    let flow = runtime(2).flow();
    flow.task(()).run(|()| std::panic::panic_any(Bomb));
    expect(flow.wait(), ErrorKind::Panicked, &["not text"]);
    flow.release(flow.own(Bomb)).unwrap();
    expect(flow.wait(), ErrorKind::Panicked, &["\"release\"", "bomb"]);

    let (bomb, failed) = (Bomb, flow.task(()).try_run(|()| Err("first".into())));
    flow.task(()).after(failed).run(|()| drop(bomb));
    expect(flow.wait(), ErrorKind::Failed, &["first"]);

    let x = flow.own(0);
    for reduction in [Reduction::new(|| 0, |_, _| panic!("merge")), Reduction::ordered(|| 0, |_, _| panic!("merge"))] {
        flow.task(x.reduce(&reduction)).run(|_| ());
        flow.task(x.read()).run(|_| unreachable!());
        expect(flow.wait(), ErrorKind::Panicked, &["task \"merge\"", "1 task skipped"]);
    }
}

#[test]
fn a_panic_in_the_submitter_waits_for_running_tasks_and_drops_the_rest() {
    let (runtime, started, unwinding, mut x) = (runtime(2), Tally::default(), Tally::default(), 0);
    struct Signal<'a>(&'a Tally);
    impl Drop for Signal<'_> {
        fn drop(&mut self) {
            self.0.add();
        }
    }

    let (never, _trigger) = Event::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        runtime.scope(|flow| {
            let (x, _signal) = (flow.data(&mut x), Signal(&unwinding));
            flow.task(x.write()).run(|x| {
                started.add();
                unwinding.reach(1);
                *x = 1;
            });
            flow.task(x.write()).after_event(&never).run(|x| *x = 2);
            started.reach(1);
            panic!("submitter");
        })
    }));
    assert_eq!((outcome.unwrap_err().downcast_ref(), x), (Some(&"submitter"), 1));
}

#[test]
fn cancelling_drops_what_has_not_started_and_leaves_other_flows_alone() {
    let runtime = runtime(2);
    let (flow, other, (event, trigger)) = (runtime.flow(), runtime.flow(), Event::new());
    let (x, y) = (flow.own(0), other.own(0));
    flow.task(x.write()).after_event(&event).run(|_| unreachable!());
    other.task(y.write()).after_event(&event).run(|y| *y = 1);

    let canceller = flow.canceller();
    thread::spawn(move || canceller.cancel());
    expect(flow.read(x), ErrorKind::Cancelled, &[]);
    flow.task(()).run(|()| unreachable!());
    assert_eq!(expect(flow.wait(), ErrorKind::Cancelled, &[]).skipped(), 2);

    trigger.complete();
    flow.task(x.write()).run(|x| *x = 2);
    assert_eq!((*flow.read(x).unwrap(), *other.read(y).unwrap()), (2, 1));
}

/// Queues a whole chain behind its first task, on 64 KiB stacks, and returns how many of its tasks ran.
fn run_long_chain(first: impl FnOnce(tasklane::Canceller) -> Result<(), Error> + Send) -> (usize, Result<(), Error>) {
    const STACK: usize = 64 << 10;
    let (mut ran, dropped) = (0, AtomicUsize::new(0));
    let runtime = Runtime::builder().workers(2).stack_size(STACK).window(2 * CHAIN).build().unwrap();
    let chain = || {
        runtime.scope(|flow| {
            let (ran, canceller, (start, trigger)) = (flow.data(&mut ran), flow.canceller(), Event::new());
            flow.task(ran.update()).after_event(&start).try_run(|_| Ok(first(canceller)?));
            for _ in 0..CHAIN {
                let witness = Witness(&dropped);
                flow.task(ran.update()).run(|ran| {
                    *ran += 1;
                    drop(witness);
                });
            }
            trigger.complete();
        })
    };
    let outcome =
        thread::scope(|threads| thread::Builder::new().stack_size(STACK).spawn_scoped(threads, chain).unwrap().join());
    assert_eq!(dropped.into_inner(), CHAIN);
    (ran, outcome.unwrap())
}

const CHAIN: usize = 1_000_000;

#[test]
fn a_million_task_chain_finishes_on_a_small_stack() {
    assert!(matches!(run_long_chain(|_| Ok(())), (CHAIN, Ok(()))));
}

#[test]
fn a_million_task_chain_fails_on_a_small_stack() {
    let (ran, outcome) = run_long_chain(|_| Err(Error::other("first")));
    assert_eq!((ran, expect(outcome, ErrorKind::Failed, &["first"]).skipped()), (0, CHAIN as u64));
}

#[test]
fn a_million_task_chain_cancels_on_a_small_stack() {
    let (ran, outcome) = run_long_chain(|canceller| {
        canceller.cancel();
        Ok(())
    });
    assert_eq!((ran, expect(outcome, ErrorKind::Cancelled, &[]).skipped()), (0, CHAIN as u64));
}

#[test]
fn every_closure_and_owned_datum_is_dropped_exactly_once() {
    for (runtime, ending) in runtimes().iter().flat_map(|runtime| (0..3).map(move |ending| (runtime, ending))) {
        let drops: Vec<_> = (0..3000).map(|_| AtomicUsize::new(0)).collect();
        let outcome = runtime.try_scope(|flow| {
            for (round, drops) in drops.chunks(6).enumerate() {
                let [owned, element, declared, small, big, refused] = [0, 1, 2, 3, 4, 5].map(|at| Witness(&drops[at]));
                let (owned, slice, declared) =
                    (flow.own(owned), flow.own_slice(vec![element]), flow.declare(|| declared));
                let big = (big, [0_u8; 999]);
                flow.task((owned.update(), declared.read())).try_run(move |_| {
                    let _small = &small;
                    if ending == 1 { Err("no".into()) } else { Ok(()) }
                });
                flow.task((owned.read(), slice.commute())).run(|_| drop(big));
                if ending == 0 {
                    drop(refused);
                } else {
                    flow.task((slice.read(), slice.write())).run(|_| drop(refused));
                }
                if round % 2 == 0 {
                    flow.release(owned).and(flow.release(slice)).and(flow.release(declared))?;
                }
                if ending == 2 && round == 250 {
                    flow.cancel();
                }
            }
            Ok(())
        });
        assert_eq!(outcome.is_ok(), ending == 0);
        assert!(drops.iter().all(|drops| drops.load(Relaxed) == 1));
    }
}

#[test]
fn what_a_failed_member_of_an_ordered_reduction_skips_does_not_depend_on_the_window() {
    for window in [3, 1024] {
        let flow = tasklane::Runtime::builder().workers(2).window(window).build().unwrap().flow();
        let (total, sum) = (flow.own(0), tasklane::Reduction::ordered(|| 0, |total, part| *total += part));
        for member in 0..100 {
            flow.task(total.reduce(&sum)).try_run(move |_| if member == 0 { Err("first".into()) } else { Ok(()) });
        }
        flow.task(total.read()).run(|_| unreachable!());
        assert_eq!(expect(flow.wait(), ErrorKind::Failed, &["first"]).skipped(), 1);
    }
}

#[test]
fn a_datum_whose_writer_came_after_a_failure_does_not_blame_another() {
    let flow = runtime(1).flow();
    let x = flow.own(0);
    flow.task(()).try_run(|()| Err("unrelated".into()));
    let cause = flow.task(()).try_run(|()| Err("related".into()));
    flow.task(x.write()).name("writer").after(cause).run(|_| unreachable!());
    expect(flow.read(x), ErrorKind::Skipped, &["\"writer\"", "comes after"]);
    expect(flow.wait(), ErrorKind::Failed, &["unrelated"]);
}
