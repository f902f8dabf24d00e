//! Initialisers that wait, and may thereby wait for themselves.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread,
};

use tasklane::{Error, ErrorKind, Event, Flow, Handle, Runtime};

use crate::{BRIEFLY, FOR_EVER, Tally, expect, runtime, runtimes};

type OwnedFlow = Flow<'static, 'static>;
/// A datum that holds the outcome of its initialiser's wait.
type Probe = Handle<'static, Result<(), Error>>;

thread_local!(static FLOW: RefCell<Option<Rc<OwnedFlow>>> = const { RefCell::new(None) });

/// Runs a program whose initialisers can reach its flow, and fails if it hangs.
fn with_reachable_flow(runtime: Runtime, program: fn(&OwnedFlow)) {
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || {
        let flow = Rc::new(runtime.flow());
        FLOW.set(Some(flow.clone()));
        program(&flow);
        drop((FLOW.take(), flow));
        sender.send(())
    });
    ended.recv_timeout(FOR_EVER).unwrap();
}

/// Declares a datum whose initialiser is given the flow and that very datum.
#[track_caller]
fn declare(
    flow: &OwnedFlow,
    initialiser: impl FnOnce(&OwnedFlow, Probe) -> Result<(), Error> + Send + 'static,
) -> Probe {
    let (sender, own) = mpsc::channel();
    let datum = flow.declare(move || initialiser(&FLOW.with_borrow(Clone::clone).unwrap(), own.recv().unwrap()));
    sender.send(datum).unwrap();
    datum
}

#[track_caller]
fn expect_deadlock(flow: &OwnedFlow, datum: Probe) -> Error {
    let words = ["the datum declared at", "initialisers.rs:", "compute the value in a task"];
    expect(flow.read(datum).unwrap().clone(), ErrorKind::Deadlock, &words)
}

#[test]
fn an_initialiser_that_reads_its_own_datum_gets_an_error_that_names_it() {
    with_reachable_flow(runtime(2), |flow| {
        let (datum, line) = (declare(flow, |flow, own| flow.read(own).map(drop)), line!());
        assert!(expect_deadlock(flow, datum).to_string().contains(&format!("initialisers.rs:{line},")));
    });
}

#[test]
fn initialisers_that_read_each_other_on_one_thread_get_an_error() {
    with_reachable_flow(runtime(2), |flow| {
        let first = declare(flow, |flow, first| {
            let second = declare(flow, move |flow, _| flow.read(first).map(drop));
            flow.read(second)?.clone()
        });
        expect_deadlock(flow, first);
    });
}

#[test]
fn an_initialiser_that_waits_for_a_task_that_needs_its_datum_gets_an_error_and_the_task_still_runs() {
    for runtime in runtimes() {
        with_reachable_flow(runtime, |flow| {
            for waits_for_all in [false, true] {
                let copy = flow.own(false);
                let datum = declare(flow, move |flow, own| {
                    flow.task((own.read(), copy.write())).run(|(own, copy)| *copy = own.is_err());
                    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &[]);
                    if waits_for_all { flow.wait() } else { flow.read(copy).map(drop) }
                });
                expect_deadlock(flow, datum);
                assert!(*flow.read(copy).unwrap());
                flow.wait().unwrap();
            }
        });
    }
}

#[test]
fn an_initialiser_may_wait_for_what_does_not_need_its_datum_and_goes_past_a_window_that_does() {
    with_reachable_flow(Runtime::builder().workers(2).window(4).build().unwrap(), |flow| {
        let count = flow.own(0);
        let datum = declare(flow, move |flow, own| {
            let other = flow.declare(|| 1);
            for _ in 0..20 {
                flow.task((own.read(), count.update())).run(|(_, count)| *count += 1);
                flow.task(other.update()).run(|other| *other += 1);
            }
            assert_eq!(*flow.read(other)?, 21);
            flow.runtime().scope(|nested| (0..20).for_each(|_| _ = nested.task(()).run(|()| ())))
        });
        flow.read(datum).unwrap().clone().unwrap();
        assert_eq!(*flow.read(count).unwrap(), 20);
    });
}

/// A flow that any thread can reach, with one datum.
struct SharedFlow {
    flow: Mutex<OwnedFlow>,
    datum: OnceLock<Probe>,
}

impl SharedFlow {
    fn new(runtime: &Runtime) -> Arc<Self> {
        Arc::new(Self { flow: Mutex::new(runtime.flow()), datum: OnceLock::new() })
    }

    /// Has a task on a worker make the datum, and send what it holds. A guard must wait for that task if it `writes`.
    fn make(
        &self,
        writes: bool,
        sender: mpsc::Sender<Result<(), Error>>,
        initialiser: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) {
        let (flow, (start, trigger)) = (self.flow.lock().unwrap(), Event::new());
        let datum = *self.datum.get_or_init(|| flow.declare(initialiser));
        let task = flow.task((writes.then(|| datum.update()), (!writes).then(|| datum.read()))).after_event(&start);
        task.run(move |(written, read)| sender.send(written.as_deref().or(read).unwrap().clone()).unwrap());
        drop(flow);
        trigger.complete();
    }

    fn read(&self) -> Result<(), Error> {
        self.flow.lock().unwrap().read(*self.datum.get().unwrap())?.clone()
    }
}

#[test]
fn initialisers_that_read_each_other_on_two_threads_get_an_error() {
    for writes in [[false, false], [false, true], [true, true]] {
        let (runtime, (sender, outcomes), begun) = (runtime(2), mpsc::channel(), Arc::new(Tally::default()));
        let flows = [(); 2].map(|()| SharedFlow::new(&runtime));
        for index in 0..2 {
            let (other, begun) = (flows[1 - index].clone(), begun.clone());
            flows[index].make(writes[index], sender.clone(), move || {
                begun.meet(2);
                other.read()
            });
        }
        for _ in 0..2 {
            expect(outcomes.recv_timeout(FOR_EVER).unwrap(), ErrorKind::Deadlock, &["declared at", "initialisers.rs"]);
        }
    }
}

#[test]
fn a_task_of_an_initialisers_own_flow_that_reads_the_datum_gets_an_error() {
    for (helping, is_nested) in [(false, false), (false, true), (true, false), (true, true)] {
        let runtime = Runtime::builder().workers(2).helping(helping).build().unwrap();
        let (outer, (sender, outcome)) = (SharedFlow::new(&runtime), mpsc::channel());
        let reached = outer.clone();
        outer.make(false, sender, move || {
            let (sender, read) = mpsc::channel();
            let body = move |()| sender.send(reached.read()).unwrap();
            if is_nested {
                _ = runtime.scope(|flow| flow.task(()).run(body));
            } else {
                runtime.flow().task(()).run(body);
            }
            read.recv().unwrap()
        });
        expect(outcome.recv_timeout(FOR_EVER).unwrap(), ErrorKind::Deadlock, &["declared at", "initialisers.rs"]);
    }
}

#[test]
fn the_only_worker_is_given_up_to_an_initialiser_that_the_submitter_runs() {
    with_reachable_flow(runtime(1), |flow| {
        let (runtime, [first_begun, second_begun]) =
            (flow.runtime().clone(), [(); 2].map(|()| Arc::new(Tally::default())));
        let (begins_first, begins_second) = (first_begun.clone(), second_begun.clone());
        // The task has started by the time that it finds the second datum being made.
        let first = flow.declare(move || (begins_first.add(), second_begun.reach(1)).1);
        let second = flow.declare(move || {
            begins_second.add();
            runtime.scope(|inner| _ = inner.task(()).run(|()| ()))
        });
        flow.task((first.read(), second.read())).run(|_| ());
        first_begun.reach(1);
        flow.read(second).unwrap().clone().unwrap();
        flow.wait().unwrap();
    });
}

#[test]
fn a_task_on_an_initialisers_own_seat_gives_that_back_while_it_waits_for_the_datum() {
    let (runtime, (sender, outcome)) = (runtime(1), mpsc::channel());
    let (outer, (flows, inner), begun) = (SharedFlow::new(&runtime), mpsc::channel(), Arc::new(Tally::default()));
    let (reached, begins) = (outer.clone(), begun.clone());
    outer.make(false, sender, move || {
        let flow = runtime.flow();
        flow.task(()).try_run(move |()| {
            begins.add();
            Ok(reached.read()?)
        });
        while begun.get() == 0 {
            expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &[]);
        }
        flows.send(flow).unwrap();
        Ok(())
    });
    outcome.recv_timeout(FOR_EVER).unwrap().unwrap();
    inner.recv().unwrap().wait_timeout(FOR_EVER).unwrap();
}
