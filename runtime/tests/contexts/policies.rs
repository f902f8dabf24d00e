//! The order that each policy gives, and what a faulty one can't break.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, atomic::AtomicUsize},
};

use tasklane::{
    Deletion, ErrorKind,
    collections::WorkerCollection,
    policy::{Builtin, IntoPolicy, List, Policy, ReadyTask, Set, Tree, Workers},
};

use crate::*;

/// The order in which one worker runs tasks with these priorities, which two flows submit in turn.
fn order(policy: impl IntoPolicy, priorities: &[i32]) -> Vec<usize> {
    let (runtime, order) = (runtime(1), Arc::new(Mutex::new(Vec::new())));
    let context = runtime.context("c").policy(policy).build().unwrap();
    let flows = [(); 2].map(|()| context.flow().unwrap());
    for (number, &priority) in priorities.iter().enumerate() {
        let order = order.clone();
        flows[number % 2].task(()).priority(priority).run(move |()| order.lock().unwrap().push(number));
    }
    context.add(worker(0)).unwrap();
    flows.iter().for_each(|flow| flow.wait().unwrap());
    order.lock().unwrap().clone()
}

#[test]
fn central_is_first_come_and_priority_is_strict_across_flows() {
    let priorities = [0, 0, 5, -1, 0, 5, 9, 0];
    assert_eq!(order(Builtin::Central, &priorities), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(order(Builtin::Priority, &priorities), [6, 2, 5, 0, 1, 4, 7, 3]);
}

#[test]
fn a_successor_does_not_jump_a_central_queue() {
    let (runtime, order) =
        (Runtime::builder().workers(1).policy(Builtin::Central).build().unwrap(), Mutex::new(Vec::new()));
    let outcome = runtime.scope(|flow| {
        let (_pause, order, x) = (runtime.pause(), &order, flow.own(()));
        (0..2).for_each(|number| _ = flow.task(x.update()).run(move |()| order.lock().unwrap().push(number)));
        flow.task(()).run(|()| order.lock().unwrap().push(2));
    });
    outcome.unwrap();
    assert_eq!(order.into_inner().unwrap(), [0, 2, 1]);
}

#[test]
fn a_shuffle_repeats_for_a_seed_and_differs_between_seeds() {
    let [first, again, other] = [1, 1, 2].map(|seed| order(Builtin::Shuffle { seed }, &[0; 40]));
    assert!(first == again && first != other && !first.is_sorted());
}

#[test]
fn a_shuffle_exposes_an_access_that_was_left_out() {
    let is_wrong = |seed| {
        let (runtime, forgotten) =
            (Runtime::builder().workers(1).policy(Builtin::Shuffle { seed }).build().unwrap(), Mutex::new(0));
        let outcome = runtime.scope(|flow| {
            flow.task(()).run(|()| *forgotten.lock().unwrap() = 1);
            flow.task(()).run(|()| *forgotten.lock().unwrap() *= 2);
        });
        outcome.unwrap();
        forgotten.into_inner().unwrap() != 2
    };
    assert!((0..1000).any(is_wrong));
}

#[test]
fn every_builtin_parses_from_its_own_name() {
    for policy in [Builtin::WorkStealing, Builtin::Central, Builtin::Priority, Builtin::Shuffle { seed: u64::MAX }] {
        assert_eq!(policy.to_string().parse::<Builtin>().unwrap(), policy);
    }
    assert!(["", "shuffle:", "shuffle:-1", "central:1"].iter().all(|name| name.parse::<Builtin>().is_err()));
}

/// First come, first served, for the tasks that a filter lets in. It writes down who joins and leaves.
struct Filtered<W, F> {
    queue: Arc<Mutex<VecDeque<ReadyTask>>>,
    filter: F,
    diary: Arc<Mutex<Vec<String>>>,
    workers: std::marker::PhantomData<W>,
}

fn filtered<W, F: FnMut(ReadyTask) -> Option<ReadyTask>>(filter: F) -> Filtered<W, F> {
    Filtered { queue: Arc::default(), filter, diary: Arc::default(), workers: std::marker::PhantomData }
}

impl<W: Workers, F: FnMut(ReadyTask) -> Option<ReadyTask> + Send + 'static> Policy for Filtered<W, F> {
    type Workers = W;

    fn push(&mut self, task: ReadyTask, _workers: &W) {
        let kept = (self.filter)(task);
        self.queue.lock().unwrap().extend(kept);
    }

    fn pop(&mut self, worker: WorkerId, workers: &W) -> Option<ReadyTask> {
        assert!(WorkerCollection::contains(workers, worker));
        self.queue.lock().unwrap().pop_front()
    }

    fn joined(&mut self, worker: WorkerId, workers: &W) {
        self.diary.lock().unwrap().push(format!("+{} of {}", worker.index(), workers.len()));
    }

    fn left(&mut self, worker: WorkerId, workers: &W) {
        self.diary.lock().unwrap().push(format!("-{} of {}", worker.index(), workers.len()));
    }
}

fn faulty(runtime: &Runtime, fault: fn(ReadyTask)) -> Context {
    let filter = move |task: ReadyTask| {
        if task.info().name() == Some("victim") {
            None.or({
                fault(task);
                None
            })
        } else {
            Some(task)
        }
    };
    runtime.context("faulty").all_workers().policy(filtered::<Set, _>(filter)).build().unwrap()
}

#[test]
fn a_policy_hears_who_joins_and_leaves_with_any_collection_and_is_dropped_with_its_context() {
    fn check<W: Workers>() {
        let (runtime, policy) = (runtime(4), filtered::<W, _>(Some));
        let diary = policy.diary.clone();
        let context = runtime.context("c").workers([worker(2), worker(0)]).policy(policy).build().unwrap();
        assert!(
            context.add(worker(3)).unwrap() && !context.add(worker(3)).unwrap() && context.remove(worker(2)).unwrap()
        );
        assert_eq!(*diary.lock().unwrap(), ["+2 of 1", "+0 of 2", "+3 of 3", "-2 of 2"]);
        assert_eq!(gather(&context), [0, 3]);
        context.delete(Deletion::Drain, &runtime.default_context()).unwrap();
        assert_eq!(Arc::strong_count(&diary), 1);
    }
    check::<Set>();
    check::<List>();
    check::<Tree>();
}

#[test]
fn a_dropped_token_or_a_panic_fails_the_task_and_the_context_goes_on() {
    for fault in [drop, |_task| panic!("in a policy")] as [fn(ReadyTask); 2] {
        let runtime = runtime(2);
        let context = faulty(&runtime, fault);
        let outcome = context.scope(|flow| {
            let x = flow.own(0);
            flow.task(x.write()).name("victim").run(|_| unreachable!());
            flow.task(x.read()).run(|_| unreachable!());
        });
        assert_eq!(expect(outcome, ErrorKind::FaultyPolicy, &["\"victim\"", "\"faulty\""]).skipped(), 1);
        assert_eq!(gather(&context), [0, 1]);
    }
}

#[test]
fn a_forgotten_token_is_named_by_a_timed_wait_and_rescued_by_cancelling() {
    for deletes in [false, true] {
        let (runtime, drops) = (runtime(2), AtomicUsize::new(0));
        let context = faulty(&runtime, mem::forget);
        let outcome = context.scope(|flow| {
            for witness in (0..3000).map(|_| Witness(&drops)) {
                flow.task(()).name("victim").run(move |()| unreachable!("{:?}", { witness }.0));
            }
            eventually(|| flow.wait_timeout(BRIEFLY).unwrap_err().to_string().contains("policy is holding"));
            if deletes { context.delete(Deletion::Cancel, &runtime.default_context()).unwrap() } else { flow.cancel() }
        });
        expect(outcome, ErrorKind::Cancelled, &[]);
        assert_eq!(drops.into_inner(), 3000);
    }
}

#[test]
fn a_token_that_is_smuggled_into_another_context_fails_its_task() {
    let (runtime, receiver) = (runtime(2), filtered::<Set, _>(Some));
    let theirs = receiver.queue.clone();
    let smuggled = theirs.clone();
    let smuggler = filtered::<Set, _>(move |task| {
        smuggled.lock().unwrap().push_back(task);
        None
    });
    let from = runtime.context("from").workers([worker(0)]).policy(smuggler).build().unwrap();
    let to = runtime.context("to").workers([worker(1)]).policy(receiver).build().unwrap();
    let flow = from.flow().unwrap();
    flow.task(()).run(|()| unreachable!());
    eventually(|| theirs.lock().unwrap().len() == 1);
    assert_eq!(gather(&to), [1]);
    expect(flow.wait(), ErrorKind::FaultyPolicy, &["\"from\""]);
}

#[test]
fn a_policy_may_resize_its_own_context() {
    let runtime = runtime(2);
    let own = Arc::new(Mutex::new(None::<Context>));
    let theirs = own.clone();
    let policy = filtered::<Set, _>(move |task| {
        theirs.lock().unwrap().take().inspect(|context| assert!(context.add(worker(1)).unwrap()));
        Some(task)
    });
    let context = runtime.context("c").workers([worker(0)]).policy(policy).build().unwrap();
    *own.lock().unwrap() = Some(context.clone());
    assert_eq!((gather(&context), gather(&context)), (vec![0], vec![0, 1]));
}

#[test]
fn deep_recursion_under_a_breadth_first_policy_needs_few_threads() {
    fn descend(runtime: &Runtime, depth: u32, threads: &Mutex<std::collections::HashSet<std::thread::ThreadId>>) {
        threads.lock().unwrap().insert(std::thread::current().id());
        let children = if depth == 0 { 0 } else { 2 };
        let child = |()| descend(runtime, depth - 1, threads);
        runtime.scope(|flow| (0..children).for_each(|_| _ = flow.task(()).run(child))).unwrap();
    }
    let runtime = runtime(2);
    let context = || runtime.context("c").all_workers();
    for context in [context().policy(filtered::<Set, _>(Some)), context().policy(Builtin::Central)] {
        let threads = Mutex::default();
        context.build().unwrap().enter(|| descend(&runtime, 12, &threads)).unwrap();
        assert!(threads.into_inner().unwrap().len() < 500, "of 4,095 inner nodes");
    }
}
