//! What a runtime costs besides time: memory over a long run, and processor time when idle.

use std::{
    mem, thread,
    time::{Duration, Instant},
};

use clap::Parser;
use tasklane::{Error, Runtime};

/// Runs tasks that each update one of 16 counters and read a datum that is never written, and then idles for two
/// seconds with the flow open. Prints the cost of a task, the process's peak memory and the idle load as JSON.
#[derive(Parser)]
struct Options {
    /// Tasks to run.
    tasks: u64,
}

const IDLE: Duration = Duration::from_secs(2);

fn usage() -> libc::rusage {
    // SAFETY: the structure is plain numbers, and the call only fills it in.
    unsafe {
        let mut usage = mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage
    }
}

fn processor_seconds() -> f64 {
    let usage = usage();
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

fn main() -> Result<(), Error> {
    let Options { tasks } = Options::parse();
    let flow = Runtime::new()?.flow();
    let (step, counters) = (flow.own(1_u64), [0_u64; 16].map(|counter| flow.own(counter)));

    let start = Instant::now();
    for (_, counter) in (0..tasks).zip(counters.iter().cycle()) {
        flow.task((counter.update(), step.read())).run(|(counter, step)| *counter += step);
    }
    flow.wait()?;
    let nanos = start.elapsed().as_secs_f64() * 1e9 / tasks as f64;
    assert_eq!(counters.iter().map(|&counter| Ok(*flow.read(counter)?)).sum::<Result<u64, Error>>()?, tasks);

    let before = processor_seconds();
    thread::sleep(IDLE);
    let idle = 100.0 * (processor_seconds() - before) / IDLE.as_secs_f64();
    let peak = usage().ru_maxrss as f64 / 1024.0;
    println!(r#"{{"ns_a_task": {nanos:.1}, "peak_mib": {peak:.1}, "idle_percent_of_a_core": {idle:.3}}}"#);
    Ok(())
}
