//! Threads submit while others create, resize and delete contexts. `SEEDS=1000` looks harder.
//!
//! A logical clock brackets every change, so each membership is known to lie within an interval. A task is claimed after
//! it is submitted and before its body starts, and that span must meet a membership of its worker.

use std::{
    collections::HashMap,
    env,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    thread,
};

use fastrand::Rng;
use tasklane::{
    Deletion, ErrorKind, current_context,
    policy::{Builtin, Policy, ReadyTask, Set},
};

use crate::*;

const WORKERS: u16 = 8;
const CELLS: usize = 6;

struct Stack(Vec<ReadyTask>);

impl Policy for Stack {
    type Workers = Set;

    fn push(&mut self, task: ReadyTask, _workers: &Set) {
        self.0.push(task);
    }

    fn pop(&mut self, _worker: WorkerId, _workers: &Set) -> Option<ReadyTask> {
        self.0.pop()
    }
}

struct Deaf;

impl tasklane::Observer for Deaf {}

/// The times before a worker joined and after it left.
type Span = (u64, u64);

#[derive(Default)]
struct World {
    clock: AtomicU64,
    /// The contexts that submitters pick from, which may have just been deleted.
    contexts: Mutex<Vec<Context>>,
    memberships: Mutex<HashMap<(Context, usize), Vec<Span>>>,
    runs: Mutex<Vec<(Context, usize, u64, u64)>>,
    over: AtomicBool,
}

impl World {
    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    fn joins(&self, context: &Context, worker: WorkerId) {
        let mut memberships = self.memberships.lock().unwrap();
        let spans = memberships.entry((context.clone(), worker.index())).or_default();
        if spans.last().is_none_or(|&(_, end)| end != u64::MAX) {
            spans.push((self.tick(), u64::MAX));
        }
    }

    fn left(&self, context: &Context, worker: WorkerId) {
        let mut memberships = self.memberships.lock().unwrap();
        memberships.get_mut(&(context.clone(), worker.index())).unwrap().last_mut().unwrap().1 = self.tick();
    }

    fn create(&self, runtime: &Runtime, rng: &mut Rng) -> Context {
        let builder = runtime.context("stressed");
        let builtins = [
            Builtin::WorkStealing,
            Builtin::WorkStealing,
            Builtin::Central,
            Builtin::Priority,
            Builtin::Shuffle { seed: 1 },
        ];
        let builder = match builtins.get(rng.usize(..6)) {
            Some(&builtin) => builder.policy(builtin),
            None => builder.policy(Stack(Vec::new())),
        };
        let workers = Vec::from_iter((0..WORKERS).filter(|_| rng.u8(..4) == 0).map(worker));
        let context = builder.workers(workers.clone()).build().unwrap();
        workers.into_iter().for_each(|worker| self.joins(&context, worker));
        self.contexts.lock().unwrap().push(context.clone());
        context
    }

    /// Each such thread changes only its own contexts, so that the record of each is in order.
    fn churn(&self, runtime: &Runtime, mut rng: Rng) {
        let mut own = Vec::from_iter((0..3).map(|_| self.create(runtime, &mut rng)));
        let mut observation = None;
        while !self.over.load(SeqCst) {
            observation.take_if(|_| rng.u8(..20) == 0);
            rng.shuffle(&mut own);
            let (a, b, worker) = (&own[0], &own[1], worker(rng.u16(..WORKERS)));
            match rng.u8(..100) {
                0..35 => {
                    self.joins(a, worker);
                    a.add(worker).unwrap();
                }
                35..70 => _ = a.remove(worker).unwrap().then(|| self.left(a, worker)),
                70..97 if a.workers().unwrap().contains(&worker) => {
                    self.joins(b, worker);
                    assert!(a.move_worker(worker, b).unwrap());
                    self.left(a, worker);
                }
                97.. => {
                    let (workers, deletion) =
                        (a.workers().unwrap(), if rng.bool() { Deletion::Drain } else { Deletion::Cancel });
                    let all = (0..WORKERS).map(crate::worker);
                    // A drain may wait for tasks in any context, and this thread is the one to staff its own.
                    for (other, worker) in
                        own[1..].iter().flat_map(|other| all.clone().map(move |worker| (other, worker)))
                    {
                        if deletion == Deletion::Drain {
                            self.joins(other, worker);
                            other.add(worker).unwrap();
                        }
                    }
                    workers.iter().for_each(|&worker| self.joins(b, worker));
                    match a.delete(deletion, b) {
                        Ok(()) => workers.iter().for_each(|&worker| self.left(a, worker)),
                        Err(error) => {
                            assert!(error.kind() == ErrorKind::Deadlock && workers.is_empty(), "{error}");
                            continue;
                        }
                    }
                    self.contexts.lock().unwrap().retain(|other| other != a);
                    own[0] = self.create(runtime, &mut rng);
                }
                _ if rng.u8(..8) == 0 => drop(a.lend(|_| thread::yield_now())),
                _ => observation = Some(a.observe(Deaf).unwrap()),
            }
        }
    }

    /// Returns how many tasks ran and how many didn't.
    fn submit(&self, runtime: &Runtime, rng: &mut Rng) -> (u64, u64) {
        let step = |cell: u64, input: u64, number: usize| {
            (cell ^ input.rotate_left(7)).wrapping_mul(31).wrapping_add(number as u64)
        };
        let pick =
            |rng: &mut Rng| rng.choice(self.contexts.lock().unwrap().clone()).unwrap_or(runtime.default_context());
        let program = Vec::from_iter((0..rng.usize(1..150)).map(|_| (rng.usize(..CELLS), rng.usize(1..CELLS))));
        let (ran, drops) = (Vec::from_iter(program.iter().map(|_| AtomicBool::new(false))), AtomicUsize::new(0));
        let (mut cells, mut is_open) = ([1; CELLS], false);

        let outcome = pick(rng).scope(|flow| {
            is_open = true;
            let cells = cells.each_mut().map(|cell| flow.data(cell));
            for (number, &(output, offset)) in program.iter().enumerate() {
                let task = flow.task((cells[output].update(), cells[(output + offset) % CELLS].read()));
                let context = if rng.u8(..4) == 0 { pick(rng) } else { flow.context() };
                let (task, ran, witness) =
                    (task.context(&context).priority(rng.i32(-8..8) / 7), &ran[number], Witness(&drops));
                let tie = rng.choice(context.workers().unwrap_or_default()).filter(|_| rng.u8(..40) == 0);
                let task = tie.into_iter().fold(task, |task, worker| task.worker(worker));
                let (nests, submitted) = (rng.u8(..30) == 0, self.tick());
                task.run(move |(cell, input)| {
                    assert!(!ran.swap(true, SeqCst) && current_context().as_ref() == Some(&context));
                    assert!(tie.is_none_or(|tie| tie.index() == here()));
                    self.runs.lock().unwrap().push((context, here(), submitted, self.tick()));
                    if nests && let Err(error) = runtime.scope(|nested| nested.task(()).run(|()| ())) {
                        assert_eq!(error.kind(), ErrorKind::Cancelled);
                    }
                    *cell = step(*cell, *input, number);
                    drop(witness);
                });
            }
        });

        let (mut expected, mut runs) = ([1; CELLS], 0);
        for (number, &(output, offset)) in program.iter().enumerate().filter(|&(number, _)| ran[number].load(SeqCst)) {
            expected[output] = step(expected[output], expected[(output + offset) % CELLS], number);
            runs += 1;
        }
        let lost = outcome.err().filter(|_| is_open).map_or(0, |error| {
            assert!(
                matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::StaleHandle | ErrorKind::InvalidArgument),
                "{error}"
            );
            1 + error.other_failures() + error.skipped()
        });
        let accepted = if is_open { program.len() } else { 0 };
        assert_eq!((cells, runs + lost, drops.into_inner()), (expected, accepted as u64, accepted));
        (runs, lost)
    }
}

#[test]
fn every_task_runs_once_on_a_worker_of_its_context_or_is_reported_while_contexts_come_and_go() {
    let (mut runs, mut lost) = (0, 0);
    for seed in 0..env::var("SEEDS").map_or(6, |seeds| seeds.parse().unwrap()) {
        let runtime = Runtime::builder().workers(WORKERS.into()).window([8, 1024][seed as usize % 2]).build().unwrap();
        let (world, runtime, mut rng) = (&World::default(), &runtime, Rng::with_seed(seed));
        (0..WORKERS).for_each(|number| world.joins(&runtime.default_context(), worker(number)));
        thread::scope(|threads| {
            for rng in [rng.fork(), rng.fork()] {
                threads.spawn(move || world.churn(runtime, rng));
            }
            eventually(|| world.contexts.lock().unwrap().len() > 3);
            let submitters = [(); 4].map(|()| {
                let mut rng = rng.fork();
                threads.spawn(move || [(); 25].map(|()| world.submit(runtime, &mut rng)))
            });
            let outcomes = submitters.map(|submitter| submitter.join());
            world.over.store(true, SeqCst);
            for (ran, didnt) in outcomes.into_iter().flat_map(Result::unwrap) {
                (runs, lost) = (runs + ran, lost + didnt);
            }
        });

        let memberships = world.memberships.lock().unwrap();
        for (context, worker, submitted, started) in world.runs.lock().unwrap().drain(..) {
            let spans = &memberships[&(context, worker)];
            assert!(spans.iter().any(|&(joined, left)| joined < started && submitted < left), "seed {seed}");
        }
    }
    assert!(runs > 0 && lost > 0, "{runs} ran and {lost} didn't");
}
