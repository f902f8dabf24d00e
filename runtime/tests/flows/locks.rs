//! Tasks that hold a lock while they wait for a nested flow.

use std::{
    sync::{Mutex, OnceLock, mpsc},
    thread,
};

use tasklane::{
    Builder, Context, Event, Flow, Runtime, WorkerId, current_worker,
    policy::{self, Builtin, Policy, ReadyTask},
};

use crate::{BRIEFLY, FOR_EVER, Tally, runtime};

/// Fails instead of hanging.
fn ends(program: impl FnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        program();
        sender.send(())
    });
    receiver.recv_timeout(FOR_EVER).unwrap();
}

/// Gives its newest task, and only to the last worker.
struct Partial(Vec<ReadyTask>);

impl Policy for Partial {
    type Workers = policy::Set;

    fn push(&mut self, task: ReadyTask, _: &policy::Set) {
        self.0.push(task);
    }

    fn pop(&mut self, worker: WorkerId, workers: &policy::Set) -> Option<ReadyTask> {
        self.0.pop_if(|_| workers.iter().last() == Some(worker) || worker.index().is_multiple_of(2))
    }
}

/// A context under each policy, for each of several runtimes.
fn contexts() -> impl Iterator<Item = Context> {
    let builders: [fn(Builder) -> Builder; 4] =
        [|usual| usual, |usual| usual.helping(false), |usual| usual.watchdog(FOR_EVER), |usual| usual.window(4)];
    let runtimes =
        builders.into_iter().flat_map(|change| [1, 2, 4].map(|workers| change(Runtime::builder().workers(workers))));
    runtimes.flat_map(|builder| {
        let runtime = builder.build().unwrap();
        let context = || runtime.context("tried").all_workers();
        let builtins = [Builtin::WorkStealing, Builtin::Central, Builtin::Priority, Builtin::Shuffle { seed: 1 }];
        let builders =
            builtins.into_iter().map(|policy| context().policy(policy)).chain([context().policy(Partial(Vec::new()))]);
        Vec::from_iter(builders.map(|builder| builder.build().unwrap()))
    })
}

/// Adds up 1 to 8 with tasks that run side by side, commute, follow each other and nest, and waits in every way.
fn add_up<'s>(flow: &Flow<'s, '_>, depth: u32) -> u32 {
    let (sum, other) = (flow.own(0), flow.own(()));
    for term in 1..=8 {
        let (part, runtime) = (flow.own(0), flow.runtime().clone());
        flow.task(part.write()).priority(term as i32 % 3 - 1).run(move |part| {
            thread::yield_now();
            if depth > 0 && term == 5 {
                assert_eq!(runtime.scope(|inner| add_up(inner, depth - 1)).unwrap(), 36);
            }
            *part = term;
        });
        flow.task(other.commute()).run(|_| thread::yield_now());
        flow.task((sum.commute(), other.commute(), part.read())).run(|(sum, _, part)| *sum += part);
    }
    let total = *flow.read(sum).unwrap();
    flow.task(()).run(|()| ());
    flow.wait_timeout(FOR_EVER).unwrap();
    total
}

#[test]
fn the_first_task_that_needs_a_table_can_fill_it_in_parallel() {
    ends(|| {
        for context in contexts() {
            let (table, fill) = (OnceLock::new(), || context.runtime().scope(|inner| add_up(inner, 2)).unwrap());
            let user = |()| assert_eq!(*table.get_or_init(fill), 36);
            context.scope(|flow| (0..20).for_each(|_| _ = flow.task(()).run(user))).unwrap();
        }
    });
}

#[test]
fn a_task_can_wait_for_a_scope_or_an_owned_flow_under_a_mutex() {
    ends(|| {
        for context in contexts() {
            let (total, runtime) = (&Mutex::new(0), context.runtime());
            let user = |step: u32| {
                let mut total = total.lock().unwrap();
                *total += match step % 4 {
                    0 => runtime.scope(|inner| add_up(inner, 1)).unwrap(),
                    1 => add_up(&runtime.flow(), 1),
                    _ => 0,
                };
            };
            context.scope(|flow| (0..12).for_each(|step| _ = flow.task(()).run(move |()| user(step)))).unwrap();
            assert_eq!(*total.lock().unwrap(), 6 * 36);
        }
    });
}

#[test]
fn a_reserved_seat_runs_the_tasks_of_deeper_flows() {
    let (runtime, [begun, meeting]) = (runtime(2), [(); 2].map(|()| Tally::default()));
    // The other worker takes this, and needs the reserved seat for one of its two tasks.
    let middle = |()| {
        begun.add();
        runtime.scope(|inner| (0..2).for_each(|_| _ = inner.task(()).run(|()| meeting.meet(2)))).unwrap();
    };
    let outer = |()| runtime.scope(|flow| (flow.task(()).run(middle), begun.reach(1)).1).unwrap();
    runtime.scope(|flow| _ = flow.task(()).run(outer)).unwrap();
    assert_eq!(meeting.get(), 2);
}

#[test]
fn with_helping_off_another_thread_runs_the_nested_tasks_as_the_same_worker() {
    let runtime = Runtime::builder().workers(1).helping(false).build().unwrap();
    let outer = |()| {
        let (thread, worker) = (thread::current().id(), current_worker());
        let inner = move |()| assert!(thread::current().id() != thread && current_worker() == worker);
        runtime.scope(|flow| _ = flow.task(()).run(inner)).unwrap();
    };
    runtime.scope(|flow| _ = flow.task(()).run(outer)).unwrap();
}

#[test]
fn waiting_tasks_give_up_their_seats_to_tasks_that_are_tied_to_each_others_workers() {
    ends(|| {
        for depth in 0..3 {
            let (runtime, meeting) = (&runtime(2), &Tally::default());
            fn nest(runtime: &Runtime, depth: u32, worker: WorkerId) {
                let outcome = runtime.scope(|flow| match depth {
                    0 => flow.task(()).worker(worker).run(|()| ()),
                    _ => flow.task(()).run(|()| nest(runtime, depth - 1, worker)),
                });
                outcome.unwrap();
            }
            let outcome = runtime.scope(|flow| {
                for [own, other] in [[0, 1], [1, 0]].map(|pair| pair.map(WorkerId::new)) {
                    flow.task(()).worker(own).run(move |()| (meeting.meet(2), nest(runtime, depth, other)).1);
                }
            });
            outcome.unwrap();
        }
    });
}

#[test]
fn a_seat_is_given_up_when_a_deeper_flow_on_another_worker_awaits_an_event() {
    let (runtime, (event, trigger)) = (runtime(2), Event::new());
    let [begun, meeting] = [(); 2].map(|()| Tally::default());
    let middle = |()| runtime.scope(|inner| (inner.task(()).after_event(&event).run(|()| ()), begun.add()).1).unwrap();
    let outcome = runtime.scope(|flow| {
        flow.task(()).run(|()| runtime.scope(|flow| (flow.task(()).run(middle), begun.reach(1)).1).unwrap());
        begun.reach(1);
        // These two need both seats.
        flow.task(()).run(|()| meeting.meet(2));
        flow.task(()).run(|()| (meeting.meet(2), trigger.complete()).1);
    });
    outcome.unwrap();
}

#[test]
fn the_watchdog_leaves_the_submitter_its_tasks() {
    let runtime = Runtime::builder().workers(1).watchdog(FOR_EVER).build().unwrap();
    let outer = |()| {
        let thread = thread::current().id();
        runtime.scope(|flow| _ = flow.task(()).run(move |()| assert_eq!(thread::current().id(), thread))).unwrap();
    };
    runtime.scope(|flow| _ = flow.task(()).run(outer)).unwrap();
}

#[test]
fn a_task_keeps_its_seat_while_another_worker_makes_the_datum_that_it_reads() {
    ends(|| {
        for helping in [true, false] {
            let runtime = Runtime::builder().workers(2).helping(helping).build().unwrap();
            let (lock, [making, reading], (intrusion, intruded)) =
                (Mutex::new(()), [(); 2].map(|()| Tally::default()), mpsc::channel());
            let initialiser = || {
                making.add();
                reading.reach(2);
                // Its own seat is enough for this.
                runtime.scope(|inner| _ = inner.task(()).run(|()| ())).unwrap();
            };
            let holder = |()| {
                let _guard = lock.lock().unwrap();
                let outcome = runtime.try_scope(|flow| {
                    // Both seats are taken, so no other task can start unless the reader gives its own up.
                    let x = flow.declare(move || (initialiser(), intruded.recv_timeout(20 * BRIEFLY).is_ok()).1);
                    flow.task(x.read()).run(|_| ());
                    making.reach(1);
                    reading.meet(2);
                    Ok(*flow.read(x)?)
                });
                assert!(!outcome.unwrap());
            };
            let outcome = runtime.scope(|flow| {
                flow.set_helping(false);
                flow.task(()).run(holder);
                making.reach(1);
                (0..4).for_each(|_| _ = flow.task(()).run(|()| drop((intrusion.send(()), lock.lock()))));
                reading.add();
            });
            outcome.unwrap();
        }
    });
}

#[test]
fn it_gives_its_seat_up_to_an_initialiser_that_needs_it() {
    ends(|| {
        for awaits_event in [true, false] {
            let (runtime, making, meeting) = (runtime(2), Tally::default(), Tally::default());
            let (other, (event, trigger)) = (runtime.context("other").all_workers().build().unwrap(), Event::new());
            let initialiser = || {
                making.meet(2);
                if awaits_event {
                    runtime.scope(|inner| _ = inner.task(()).after_event(&event).run(|()| ())).unwrap();
                } else {
                    other.wait().unwrap();
                }
            };
            let reader = |()| {
                let outcome = runtime.try_scope(|flow| {
                    let x = flow.declare(initialiser);
                    flow.task(x.read()).run(|_| ());
                    making.reach(1);
                    flow.read(x).map(drop)
                });
                outcome.unwrap();
            };
            let outcome = runtime.scope(|flow| {
                flow.task(()).run(reader);
                making.reach(1);
                // These two need both seats.
                flow.task(()).context(&other).run(|()| meeting.meet(2));
                flow.task(()).context(&other).run(|()| (meeting.meet(2), trigger.complete()).1);
                making.add();
            });
            outcome.unwrap();
        }
    });
}
