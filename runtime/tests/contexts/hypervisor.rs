//! Observers, and the hypervisor's strategies and rules.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use tasklane::{
    Deletion, ErrorKind, Observer, TaskInfo,
    hypervisor::{Hypervisor, Idle, Limits, OnMark, Rate, Review, Strategy},
};

use crate::*;

fn start(strategy: impl Strategy, contexts: &[&Context]) -> Hypervisor {
    let builder = Hypervisor::builder(strategy);
    contexts.iter().fold(builder, |builder, context| builder.manage(context, Limits::default())).start().unwrap()
}

/// Keeps a backlog of short tasks in a context while `meanwhile` runs.
fn flooded<R>(context: &Context, meanwhile: impl FnOnce() -> R) -> R {
    struct Raise<'a>(&'a AtomicBool);
    impl Drop for Raise<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let over = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            let flow = context.flow().unwrap();
            while !over.load(SeqCst) {
                flow.task(()).flops(1000).run(|()| thread::sleep(Duration::from_micros(200)));
            }
            flow.cancel();
        });
        let _raise = Raise(&over);
        eventually(|| context.counters().unwrap().ready > 100);
        meanwhile()
    })
}

#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

impl Observer for Recorder {
    fn pushed(&self, task: &TaskInfo) {
        self.0.lock().unwrap().push(format!("pushed {}", task.name().unwrap()));
    }

    fn popped(&self, worker: WorkerId, task: &TaskInfo) {
        self.0.lock().unwrap().push(format!("{worker} popped {}", task.name().unwrap()));
    }

    fn finished(&self, worker: WorkerId, task: &TaskInfo) {
        self.0.lock().unwrap().push(format!("{worker} finished {} flops, mark {:?}", task.flops(), task.mark()));
        panic!("an observer's panic is contained");
    }

    fn idle(&self, worker: WorkerId) {
        self.0.lock().unwrap().push(format!("{worker} idle"));
    }
}

#[test]
fn an_observer_hears_each_event_in_order_until_it_is_detached() {
    let (runtime, recorder) = (runtime(2), Arc::new(Recorder::default()));
    let context = context(&runtime, "c", &[]);
    let (observation, flow) = (context.observe(recorder.clone()).unwrap(), context.flow().unwrap());
    let x = flow.own(0);
    flow.task(x.write()).name("a").flops(3).run(|_| ());
    flow.task(x.read()).name("b").mark(9).run(|_| ());
    context.add(worker(1)).unwrap();
    eventually(|| recorder.0.lock().unwrap().len() == 7);
    drop(observation);
    flow.task(()).name("unheard").run(|()| ());
    flow.wait().unwrap();
    let expected = [
        "pushed a",
        "worker 1 popped a",
        "worker 1 finished 3 flops, mark None",
        "pushed b",
        "worker 1 popped b",
        "worker 1 finished 0 flops, mark Some(9)",
        "worker 1 idle",
    ];
    assert_eq!(*recorder.0.lock().unwrap(), expected);
}

#[test]
fn idle_workers_follow_the_backlog_there_and_back_and_the_log_says_why() {
    let runtime = runtime(4);
    let (a, b) = (context(&runtime, "a", &[0, 1]), context(&runtime, "b", &[2, 3]));
    let hypervisor = start(Idle::default(), &[&a, &b]);
    flooded(&a, || eventually(|| members(&a).len() == 4));
    let log = hypervisor.log();
    assert!(
        log.len() == 2 && log.iter().all(|entry| entry.to_string().contains("from \"b\" to \"a\": idle for")),
        "{log:?}"
    );
    flooded(&b, || eventually(|| members(&b).len() == 4));

    // The context that was left with nothing gets one back.
    hypervisor.stop().unwrap();
    assert_eq!((gather(&a).len(), gather(&b).len()), (1, 3));
}

#[test]
fn a_context_with_no_workers_gets_one_although_none_is_idle() {
    let runtime = runtime(2);
    let (busy, starved) = (context(&runtime, "busy", &[0, 1]), context(&runtime, "starved", &[]));
    let _hypervisor = start(Idle::default(), &[&busy, &starved]);
    flooded(&busy, || starved.scope(|flow| flow.task(()).run(|()| ())).unwrap());
}

#[test]
fn no_strategy_can_break_a_limit_or_take_a_worker_from_its_tied_tasks() {
    let (runtime, (event, trigger)) = (runtime(8), tasklane::Event::new());
    let [a, b, c] =
        [("a", &[0, 1, 2][..]), ("b", &[3, 4, 5]), ("c", &[6])].map(|(name, workers)| context(&runtime, name, workers));
    let (flow, sink) = (b.flow().unwrap(), context(&runtime, "sink", &[]));
    flow.task(()).worker(worker(4)).after_event(&event).run(|()| ());
    let (reviewed, targets) = (Arc::new(Tally::default()), [c.clone(), sink.clone()]);
    let theirs = reviewed.clone();
    let greedy = move |review: &mut Review<'_>| {
        for (to, from) in targets.iter().flat_map(|to| [(to, 0), (to, 1)]) {
            let from = review.loads()[from].context.clone();
            (0..10).for_each(|number| _ = review.move_worker(worker(number), &from, to, "greed"));
        }
        theirs.add();
    };
    let _hypervisor = Hypervisor::builder(greedy)
        .manage(&a, Limits::default().min(2))
        .manage(&b, Limits::default().fixed([worker(5)]))
        .manage(&c, Limits::default().max(2))
        .manage(&sink, Limits::default())
        .start()
        .unwrap();
    reviewed.reach(1);
    assert_eq!([&a, &b, &c, &sink].map(members), [vec![1, 2], vec![4, 5], vec![0, 6], vec![3]]);
    trigger.complete();
}

#[test]
fn a_worker_that_is_sent_back_and_forth_stays_longer_each_time() {
    let runtime = runtime(3);
    let (a, b) = (context(&runtime, "a", &[0, 2]), context(&runtime, "b", &[1]));
    let contexts = [a.clone(), b.clone()];
    let fickle = move |review: &mut Review<'_>| {
        let [a, b] = &contexts;
        _ = review.move_worker(worker(2), a, b, "whim") || review.move_worker(worker(2), b, a, "whim");
    };
    let hypervisor = start(fickle, &[&a, &b]);
    let gaps = || Vec::from_iter(hypervisor.log().array_windows().map(|[first, second]| second.at - first.at));
    flooded(&a, || eventually(|| gaps().iter().filter(|&&gap| gap >= Duration::from_millis(128)).count() >= 2));
    assert!(gaps().iter().all(|&gap| gap >= Duration::from_millis(2)), "{:?}", gaps());
}

#[test]
fn rate_shares_the_workers_so_that_contexts_finish_together() {
    let runtime = runtime(8);
    let (long, short) = (context(&runtime, "long", &[0, 1, 2, 3]), context(&runtime, "short", &[4, 5, 6, 7]));
    let hypervisor = start(Rate::default(), &[&long, &short]);
    flooded(&long, || {
        flooded(&short, || {
            for (much, little) in [(&long, &short), (&short, &long)] {
                hypervisor.declare(much, 100 << 40).unwrap();
                hypervisor.declare(little, 1 << 40).unwrap();
                eventually(|| members(much).len() == 7 && members(little).len() == 1);
            }
        });
    });
    assert!(hypervisor.log().iter().any(|entry| entry.reason.contains("would have finished")));
}

#[test]
fn a_marked_task_resizes_before_its_successors_start() {
    let runtime = runtime(4);
    let (a, b) = (context(&runtime, "a", &[0, 1, 2, 3]), context(&runtime, "b", &[]));
    let strategy = OnMark::default().moving(1, 9, &a, &b).moving(2, 2, &b, &a);
    let builder = Hypervisor::builder(strategy).manage(&a, Limits::default().min(1)).manage(&b, Limits::default());
    let hypervisor = builder.start().unwrap();
    let outcome = a.scope(|flow| {
        let (phase, a) = (flow.own(()), &a);
        for (mark, before) in [(7, 4), (1, 4), (2, 1), (7, 3)] {
            flow.task(phase.update()).mark(mark).run(move |()| assert_eq!(members(a).len(), before));
        }
    });
    outcome.unwrap();
    assert_eq!(
        Vec::from_iter(hypervisor.log().iter().map(|entry| entry.reason.contains("mark 1"))),
        [true, true, true, false, false]
    );
}

#[test]
fn a_hypervisor_sleeps_when_nothing_happens_and_outlives_a_deleted_context() {
    let (runtime, reviews) = (runtime(2), Arc::new(AtomicUsize::new(0)));
    let (a, b, theirs) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[1]), reviews.clone());
    let hypervisor =
        start(move |review: &mut Review<'_>| _ = theirs.fetch_add(review.loads().len(), SeqCst), &[&a, &b]);
    eventually(|| reviews.load(SeqCst) == 2);
    thread::sleep(4 * BRIEFLY);
    assert_eq!(reviews.load(SeqCst), 2);
    b.delete(Deletion::Drain, &a).unwrap();
    hypervisor.declare(&a, 1).unwrap();
    eventually(|| reviews.load(SeqCst) >= 3);
    hypervisor.stop().unwrap();
}

#[test]
fn a_hypervisors_mistakes_are_errors() {
    let (runtime, foreign) = (runtime(3), runtime(1).default_context());
    let (a, b) = (context(&runtime, "a", &[0, 1]), context(&runtime, "b", &[2]));
    let (builder, any) = (|| Hypervisor::builder(Idle::default()), Limits::default);
    expect(builder().start(), ErrorKind::InvalidArgument, &["no contexts"]);
    expect(builder().manage(&a, any()).period(Duration::ZERO).start(), ErrorKind::InvalidArgument, &["period"]);
    expect(builder().manage(&a, any()).manage(&a, any()).start(), ErrorKind::InUse, &["\"a\"", "managed already"]);
    expect(builder().manage(&a, any()).manage(&foreign, any()).start(), ErrorKind::StaleHandle, &["another runtime"]);
    for limits in [any().min(2).max(1), any().min(3), any().max(1), any().fixed([worker(2)])] {
        expect(builder().manage(&a, limits).start(), ErrorKind::InvalidArgument, &["\"a\""]);
    }

    let called = Arc::new(Tally::default());
    let theirs = called.clone();
    let strategy = move |_: &mut Review<'_>| {
        theirs.add();
        panic!("no idea");
    };
    let hypervisor = start(strategy, &[&a]);
    expect(hypervisor.declare(&b, 1), ErrorKind::InvalidArgument, &["\"b\"", "manage()"]);
    called.reach(1);
    assert_eq!(gather(&a), [0, 1]);
    expect(hypervisor.stop(), ErrorKind::Panicked, &["strategy panicked: no idea"]);
    drop(start(Idle::default(), &[&a]));
}

#[test]
fn an_emptied_context_gets_its_worker_back_when_the_one_that_took_it_is_deleted() {
    let runtime = runtime(2);
    let (a, b) = (context(&runtime, "a", &[0]), context(&runtime, "b", &[1]));
    let hypervisor = start(Idle::default(), &[&a, &b]);
    flooded(&b, || eventually(|| members(&a).is_empty()));
    b.delete(Deletion::Drain, &runtime.default_context()).unwrap();
    a.scope(|flow| flow.task(()).run(|()| assert_eq!(here(), 0))).unwrap();
    assert_eq!(hypervisor.log().last().unwrap().reason, "given back");
}

#[test]
fn reviews_die_down_while_a_task_waits_and_nothing_else_happens() {
    const PERIOD: Duration = Duration::from_micros(500);
    let (runtime, reviews) = (runtime(1), Arc::new(Tally::default()));
    let (empty, theirs) = (context(&runtime, "empty", &[]), reviews.clone());
    let strategy = move |review: &mut Review<'_>| {
        if review.loads()[0].ready == 1 {
            theirs.add();
        }
    };
    let _hypervisor = Hypervisor::builder(strategy).period(PERIOD).manage(&empty, Limits::default()).start().unwrap();
    let flow = empty.flow().unwrap();
    flow.task(()).run(|()| ());
    // Reviews must go on while the task waits, but the gap between them doubles. A slow machine only lengthens it.
    let (start, before) = (Instant::now(), reviews.get());
    reviews.reach(before + 11);
    let took = start.elapsed();
    flow.cancel();
    assert!(took >= 256 * PERIOD, "11 reviews took only {took:?}");
}

#[test]
fn a_strategy_may_drop_its_own_hypervisor() {
    let (runtime, own) = (runtime(1), Arc::new(Mutex::new(None)));
    let theirs = own.clone();
    let strategy = move |review: &mut Review<'_>| drop(review.mark().and_then(|_| theirs.lock().unwrap().take()));
    *own.lock().unwrap() = Some(start(strategy, &[&runtime.default_context()]));
    runtime.scope(|flow| flow.task(()).mark(1).run(|()| ())).unwrap();
    assert_eq!(Arc::strong_count(&own), 1);
}
