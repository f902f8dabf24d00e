//! Flows inside tasks, and the lives of flows and runtimes.

use std::{
    num::ParseIntError,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use tasklane::{Error, ErrorKind, Event, Flow, PerWorker, Runtime};

use crate::{FOR_EVER, Tally, expect, runtime, runtimes};

fn fibonacci(runtime: &Runtime, n: u64) -> Result<u64, Error> {
    if n < 2 {
        return Ok(n);
    }
    let mut terms = [n - 1, n - 2];
    runtime.scope(|flow| {
        for term in &mut terms {
            flow.task(flow.data(term).update())
                .try_run(|term| Ok(fibonacci(runtime, *term).map(|value| *term = value)?));
        }
    })?;
    Ok(terms.iter().sum())
}

#[test]
fn flows_nest_on_any_number_of_workers() {
    for runtime in runtimes() {
        assert_eq!(fibonacci(&runtime, 18).unwrap(), 2584);
    }
}

#[test]
fn flows_nest_without_helping_and_across_runtimes() {
    let aloof = Runtime::builder().workers(1).helping(false).build().unwrap();
    assert_eq!(fibonacci(&aloof, 7).unwrap(), 13);

    let (outer, inner) = (runtime(1), runtime(1));
    let there_and_back = || inner.scope(|flow| flow.task(()).run(|()| assert_eq!(fibonacci(&outer, 7).unwrap(), 13)));
    outer.scope(|flow| flow.task(()).try_run(|()| Ok(there_and_back().map(drop)?))).unwrap();
}

#[test]
fn a_task_that_waits_lets_others_have_its_only_worker() {
    let (runtime, (event, trigger), waiting) = (runtime(1), Event::new(), Tally::default());
    let outcome = runtime.scope(|flow| {
        flow.task(()).try_run(|()| {
            Ok(runtime.scope(|inner| {
                inner.task(()).after_event(&event).run(|()| ());
                waiting.add();
            })?)
        });
        waiting.reach(1);
        flow.task(()).run(|()| trigger.complete());
    });
    outcome.unwrap();
}

#[test]
fn an_inner_failure_comes_out_with_both_names_and_the_users_error() {
    let runtime = runtime(2);
    let inner = || runtime.scope(|flow| flow.task(()).name("inner").try_run(|()| Ok("x".parse::<u8>().map(drop)?)));
    let outcome = runtime.scope(|flow| flow.task(()).name("outer").try_run(|()| Ok(inner().map(drop)?)));
    assert!(expect(outcome, ErrorKind::Failed, &["\"outer\"", "\"inner\""]).downcast_ref::<ParseIntError>().is_some());
}

#[test]
fn worker_state_is_never_shared_with_a_nested_task() {
    let runtime = runtime(1);
    let mut depths = PerWorker::new(&runtime, |_| 0);
    let inner = || runtime.scope(|flow| flow.task(()).run(|()| depths.with(|depth| *depth += 10))).unwrap();
    let outcome = runtime.scope(|flow| {
        flow.task(()).run(|()| {
            depths.with(|depth| {
                inner();
                *depth += 1;
            });
        })
    });
    outcome.unwrap();
    let mut depths: Vec<_> = depths.drain().map(|(worker, depth)| (worker.index(), depth)).collect();
    depths.sort_unstable();
    assert_eq!(depths, [(0, 1), (0, 10)]);
}

#[test]
fn an_owned_flow_moves_between_threads_and_outlives_its_runtime_handle() {
    let flow = runtime(2).flow();
    let x = flow.own(1);
    flow.task(x.update()).run(|x| *x += 1);
    let elsewhere = thread::spawn(move || {
        flow.task(x.update()).run(|x| *x *= 10);
        flow
    });
    assert_eq!(*elsewhere.join().unwrap().read(x).unwrap(), 20);
}

#[test]
fn dropping_an_owned_flow_runs_its_tasks() {
    let (flow, ran) = (runtime(2).flow(), Arc::new(Tally::default()));
    for ran in vec![ran.clone(); 100] {
        flow.task(()).run(move |()| ran.add());
    }
    drop(flow);
    assert_eq!(ran.get(), 100);
}

/// Runs `action` in a task that has the only reference to its own flow, and through that to the runtime.
fn inside_own_flow<R: Send + 'static>(workers: usize, action: fn(Flow<'static, 'static>) -> R) -> R {
    let (flow, (start, trigger), (sender, receiver)) = (runtime(workers).flow(), Event::new(), mpsc::channel());
    let slot = Arc::new(Mutex::new(None));
    let theirs = slot.clone();
    flow.task(())
        .after_event(&start)
        .run(move |()| sender.send(action(theirs.lock().unwrap().take().unwrap())).unwrap());
    *slot.lock().unwrap() = Some(flow);
    trigger.complete();
    receiver.recv_timeout(FOR_EVER).unwrap()
}

#[test]
fn a_task_that_drops_the_last_reference_to_its_runtime_does_not_hang() {
    for workers in [1, 2, 8] {
        let freed = inside_own_flow(workers, |flow| {
            let (sender, freed) = mpsc::channel::<()>();
            flow.own(sender);
            freed
        });
        assert_eq!(freed.recv_timeout(FOR_EVER), Err(mpsc::RecvTimeoutError::Disconnected));
    }
}

#[test]
fn a_task_that_waits_for_its_own_flow_gets_an_error() {
    expect(inside_own_flow(2, |flow| flow.wait()), ErrorKind::Deadlock, &["its own flow"]);
}
