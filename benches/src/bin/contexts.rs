//! What contexts and the hypervisor achieve on two workers. It takes no arguments, and its last line is JSON.

use std::{
    hint::black_box,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use tasklane::{
    Context, Error, Runtime, WorkerId,
    hypervisor::{Hypervisor, Idle, Limits},
};
use tasklane_benches::graph::mix;

const TASK: Duration = Duration::from_micros(50);
/// The tasks of each context, in each of the two phases.
const PHASES: [[u64; 2]; 2] = [[9000, 1000], [1000, 9000]];
/// Each time is the median of this many, taken in turn with the others.
const RUNS: usize = 5;
const MOVES: u32 = 200_000;
/// Delays in each run.
const SAMPLES: usize = 1000;
/// Between two samples. It is long enough for the worker to fall asleep.
const GAP: Duration = Duration::from_micros(300);

#[inline(never)]
fn work(rounds: u64) {
    black_box((0..rounds).fold(black_box(1), |hash, _| mix(hash)));
}

fn time(action: impl FnOnce() -> Result<(), Error>) -> Result<f64, Error> {
    let start = Instant::now();
    action().map(|()| start.elapsed().as_secs_f64())
}

fn plain_loop(tasks: u64, rounds: u64) -> Result<f64, Error> {
    time(|| {
        let _: () = (0..tasks).for_each(|_| work(rounds));
        Ok(())
    })
}

fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

/// A new runtime's two workers, each in a context of its own.
fn split() -> Result<[Context; 2], Error> {
    let runtime = Runtime::builder().workers(2).build()?;
    let context = |name, worker| runtime.context(name).workers([WorkerId::new(worker)]).build();
    Ok([context("first", 0)?, context("second", 1)?])
}

/// Each context has a thread that submits its tasks, and a phase ends when both are done.
fn phases(contexts: &[Context; 2], rounds: u64) -> Result<(), Error> {
    let run = |context: &Context, tasks| {
        context.scope(|flow| (0..tasks).for_each(|_| _ = flow.task(()).run(move |()| work(rounds))))
    };
    PHASES.into_iter().try_for_each(|[first, second]| {
        thread::scope(|threads| {
            let other = threads.spawn(|| run(&contexts[1], second));
            run(&contexts[0], first).and(other.join().expect("nothing there panics"))
        })
    })
}

fn with_hypervisor(rounds: u64) -> Result<f64, Error> {
    let contexts = split()?;
    let builder = Hypervisor::builder(Idle::default());
    let hypervisor =
        contexts.iter().fold(builder, |builder, context| builder.manage(context, Limits::default())).start()?;
    let seconds = time(|| phases(&contexts, rounds))?;
    hypervisor.log().iter().for_each(|entry| println!("{entry}"));
    hypervisor.stop().map(|()| seconds)
}

fn move_nanos() -> Result<f64, Error> {
    let (contexts, worker) = (split()?, WorkerId::new(0));
    let shift = |number: u32| {
        let from = number as usize % 2;
        contexts[from].move_worker(worker, &contexts[1 - from]).map(|moved| assert!(moved))
    };
    Ok(time(|| (0..MOVES).try_for_each(shift))? * 1e9 / f64::from(MOVES))
}

/// From just before each submission to the start of its body, in microseconds. The submitter then blocks outside the
/// runtime, so it is the context's worker that runs the task.
fn delays(context: &Context) -> Result<Vec<f64>, Error> {
    let (sender, receiver) = mpsc::channel();
    context.scope(|flow| {
        let sample = |_| {
            thread::sleep(GAP);
            let (sender, start) = (&sender, Instant::now());
            flow.task(()).try_run(move |()| Ok(sender.send(start.elapsed())?));
            receiver.recv().expect("the sender is alive").as_secs_f64() * 1e6
        };
        (0..SAMPLES).map(sample).collect()
    })
}

fn delays_beside(context: &Context, flooded: &Context, rounds: u64) -> Result<Vec<f64>, Error> {
    let over = AtomicBool::new(false);
    thread::scope(|threads| {
        let flood = threads.spawn(|| {
            flooded.scope(|flow| {
                while !over.load(Relaxed) {
                    flow.task(()).run(move |()| work(rounds));
                }
            })
        });
        let delays = delays(context);
        over.store(true, Relaxed);
        flood.join().expect("nothing there panics").and(delays)
    })
}

fn main() -> Result<(), Error> {
    const TRIAL: u64 = 20_000;
    let rounds = (TRIAL as f64 * TASK.as_secs_f64() / (plain_loop(2000, TRIAL)? / 2000.0)) as u64;
    let [mut ideal, mut fixed, mut managed, mut moves, mut alone, mut beside] = [const { Vec::new() }; 6];
    for _ in 0..RUNS {
        ideal.push(plain_loop(PHASES.as_flattened().iter().sum(), rounds)? / 2.0);
        let contexts = split()?;
        fixed.push(time(|| phases(&contexts, rounds))?);
        managed.push(with_hypervisor(rounds)?);
        moves.push(move_nanos()?);
        alone.extend(delays(&contexts[0])?);
        beside.extend(delays_beside(&contexts[0], &contexts[1], rounds)?);
    }
    let [ideal, fixed, managed, moves] = [ideal, fixed, managed, moves].map(|values| percentile(values, 50));
    let [alone, beside] = [alone, beside].map(|values| percentile(values, 99));
    println!(
        "{{\"static_seconds\": {fixed:.6}, \"hypervisor_seconds\": {managed:.6}, \"ideal_seconds\": {ideal:.6}, \
         \"move_ns\": {moves:.1}, \"alone_p99_us\": {alone:.1}, \"beside_p99_us\": {beside:.1}}}"
    );
    Ok(())
}
