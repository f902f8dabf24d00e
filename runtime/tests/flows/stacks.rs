//! The stack that a body gets, and deep recursions.

use std::{
    hint::black_box,
    num::ParseIntError,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use tasklane::{BoxError, Error, ErrorKind, Runtime};

use crate::{expect, runtime};

#[inline(never)]
fn use_stack<const BYTES: usize>() {
    let mut block = [0_u8; BYTES];
    black_box(&mut block);
}

fn on_small_thread<R: Send>(code: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| {
        thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, code).unwrap().join().unwrap()
    })
}

fn nest(runtime: &Runtime, depth: usize, each: &(dyn Fn(usize) -> Result<(), BoxError> + Sync)) -> Result<(), Error> {
    runtime.scope(|flow| {
        flow.task(()).name("deep").try_run(move |()| {
            each(depth)?;
            if depth > 1 { Ok(nest(runtime, depth - 1, each)?) } else { Ok(()) }
        });
    })
}

#[test]
fn a_body_has_the_whole_stack_size_on_a_submitters_thread_and_on_a_workers() {
    for helping in [true, false] {
        let runtime = Runtime::builder().workers(1).stack_size(4 << 20).helping(helping).build().unwrap();
        let helped = AtomicUsize::new(0);
        on_small_thread(|| {
            let submitter = thread::current().id();
            let body = |()| {
                use_stack::<{ 4 << 20 }>();
                helped.fetch_add(usize::from(thread::current().id() == submitter), Relaxed);
            };
            crate::eventually(|| {
                runtime.scope(|flow| (0..50).for_each(|_| _ = flow.task(()).run(body))).unwrap();
                (helped.load(Relaxed) > 0) == helping
            });
        });
    }
}

#[test]
fn a_nested_body_has_half_the_stack_size_at_any_depth() {
    for workers in [1, 3] {
        let runtime = Runtime::builder().workers(workers).stack_size(128 << 10).build().unwrap();
        let each = |_| -> Result<(), BoxError> {
            use_stack::<{ 64 << 10 }>();
            Ok(())
        };
        on_small_thread(|| nest(&runtime, 5000, &each)).unwrap();
    }
}

#[test]
#[cfg_attr(tsan, ignore = "the sanitizer's own stack holds 65,536 frames")]
fn an_endless_recursion_ends_with_an_error_that_states_the_limit() {
    let (runtime, levels) = (runtime(1), AtomicUsize::new(0));
    let outcome = nest(&runtime, usize::MAX, &|_| Ok(_ = levels.fetch_add(1, Relaxed)));
    let error = expect(outcome, ErrorKind::Failed, &["nested 131072 deep at most", "so did 131041 tasks below it"]);
    assert!(levels.into_inner() == 131_073 && error.to_string().len() < 4000);
}

#[test]
fn the_users_error_and_a_canceller_come_out_of_a_deep_recursion() {
    let (runtime, canceller) = (runtime(2), Arc::new(Mutex::new(None)));
    let each = |depth| {
        if depth == 1 {
            *canceller.lock().unwrap() = Some(runtime.scope(|flow| flow.canceller())?);
            "x".parse::<u8>()?;
        }
        Ok(())
    };
    on_small_thread(|| {
        assert!(nest(&runtime, 5000, &each).unwrap_err().downcast_ref::<ParseIntError>().is_some());
        assert!(canceller.lock().unwrap().take().is_some());
    });
}

#[test]
fn an_initialiser_that_a_guard_runs_has_the_stack_of_a_body() {
    let runtime = Runtime::builder().workers(1).stack_size(4 << 20).build().unwrap();
    on_small_thread(|| {
        let flow = runtime.flow();
        flow.read(flow.declare(use_stack::<{ 4 << 20 }>)).unwrap();
        flow.take(flow.declare(use_stack::<{ 4 << 20 }>)).unwrap();
    });
}
