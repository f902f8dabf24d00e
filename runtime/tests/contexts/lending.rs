//! Lending workers to foreign code.

use std::{
    panic,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use tasklane::ErrorKind;

use crate::*;

#[test]
fn lent_workers_run_no_task_of_any_context_while_the_others_carry_on() {
    let (runtime, out, over, ran) = (runtime(3), AtomicBool::new(false), AtomicBool::new(false), AtomicUsize::new(0));
    let lender = context(&runtime, "lender", &[0, 2]);
    let body = |()| {
        thread::yield_now();
        assert!(here() == 1 || !out.load(SeqCst));
        ran.fetch_add(1, SeqCst);
    };
    thread::scope(|threads| {
        threads.spawn(|| {
            let flood = runtime.scope(|flow| {
                while !over.load(SeqCst) {
                    flow.task(()).run(body);
                }
            });
            flood.unwrap();
        });
        for _ in 0..20 {
            let outcome = lender.lend(|loan| {
                assert_eq!((loan.workers(), loan.cpus()), (&[worker(0), worker(2)][..], &[][..]));
                out.store(true, SeqCst);
                let before = ran.load(SeqCst);
                eventually(|| ran.load(SeqCst) > before + 20);
                out.store(false, SeqCst);
            });
            outcome.unwrap();
        }
        over.store(true, SeqCst);
    });
}

#[test]
fn tasks_can_lend_their_own_context_one_after_another() {
    for runtime in runtimes() {
        let (context, out) = (runtime.default_context(), AtomicBool::new(false));
        let foreign = |_: &_| {
            assert!(!out.swap(true, SeqCst));
            thread::yield_now();
            out.store(false, SeqCst);
        };
        runtime.scope(|flow| (0..20).for_each(|_| _ = flow.task(()).try_run(|()| Ok(context.lend(foreign)?)))).unwrap();
    }
}

#[test]
fn waiting_for_lent_workers_is_an_error_and_a_panic_gives_them_back() {
    let runtime = runtime(2);
    let (context, flow) = (runtime.default_context(), runtime.flow());
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        context.lend(|_| {
            (0..3000).for_each(|_| _ = flow.task(()).run(|()| ()));
            expect(flow.wait(), ErrorKind::Deadlock, &["lent"]);
            expect(context.wait(), ErrorKind::Deadlock, &["lent"]);
            expect(runtime.scope(|flow| flow.task(()).run(|()| unreachable!())), ErrorKind::Deadlock, &["lent"]);
            expect(context.lend(|_| ()), ErrorKind::Deadlock, &["inside lend()"]);
            panic::panic_any(7);
        })
    }));
    assert!(outcome.unwrap_err().is::<i32>());
    flow.wait().unwrap();
    assert_eq!(gather(&context), [0, 1]);
    expect(crate::context(&runtime, "empty", &[]).lend(|_| ()), ErrorKind::InvalidArgument, &["no workers"]);
}

#[test]
fn a_loan_is_nothing_to_the_tasks_of_other_workers() {
    let runtime = runtime(2);
    let (a, b, flow) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[1]), runtime.flow());
    let outcome = a.lend(|_| {
        flow.task(()).worker(worker(0)).run(|()| ());
        expect(runtime.default_context().wait(), ErrorKind::Deadlock, &["lent"]);
        b.scope(|flow| (0..50).for_each(|_| _ = flow.task(()).try_run(|()| Ok(b.lend(|_| ())?))))
    });
    outcome.unwrap().unwrap();
}
