//! Why workers weren't running tasks. At each moment, each idle worker is put down to the first of these that has a task to spare.
//!
//! | A task | Cause |
//! |---|---|
//! | of its runtime is ready, and a copy to or from a device is under way | transfers |
//! | of its runtime is ready | small tasks up to `OVERHEAD` for each task of the run, and then imbalance |
//! | of its runtime would be ready, had it been submitted or its event come | small tasks likewise, and then too little parallelism |
//! | of its runtime would be ready, had its data come from another rank | transfers |
//! | of another runtime is ready | imbalance |
//! | is still running, that ran while all the workers were busy (this one serves any number) | imbalance |
//! | none | too little parallelism |

use super::trace::{Category, Trace};

/// In microseconds: the most that the runtime is blamed for, for each task. It is several times what one costs.
const OVERHEAD: f64 = 10.0;

#[derive(Clone, Copy)]
pub enum Cause {
    SmallTasks,
    Parallelism,
    Imbalance,
    Transfers,
}

impl Cause {
    pub fn name(self) -> &'static str {
        ["tasks too small", "too little parallelism", "imbalance", "transfers"][self as usize]
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::SmallTasks => "Give each task more to do: 10 µs or more costs little to schedule.",
            Self::Parallelism => {
                "Split the data more finely, wait less often, or move the submitter's own work into tasks."
            }
            Self::Imbalance => {
                "Split the longest tasks or give them priority, and spread the work over contexts and ranks more evenly."
            }
            Self::Transfers => "Keep data where they are used, or use larger tiles, which compute more for each byte.",
        }
    }
}

/// What is counted for each runtime.
#[derive(Clone, Copy)]
enum Count {
    Workers,
    Busy,
    Ready,
    Unsubmitted,
    Undelivered,
    Copying,
}

type Counts = [i64; 6];

/// A runtime's idle workers by the first four rows of the table, then the rest of them, and its tasks to spare.
fn shares(counts: Counts) -> [i64; 6] {
    let [workers, busy, ready, unsubmitted, undelivered, copying] = counts.map(|count| count.max(0));
    let mut idle = (workers - busy).max(0);
    let spare = (ready - idle).max(0);
    let [ready, unsubmitted, undelivered] = [ready, unsubmitted, undelivered].map(|tasks| {
        let blamed = tasks.min(idle);
        idle -= blamed;
        blamed
    });
    let (copied, queued) = if copying > 0 { (ready, 0) } else { (0, ready) };
    [copied, queued, unsubmitted, undelivered, idle, spare]
}

/// When a count changes, in which runtime, by how much, and when the change that it undoes was.
type Change = (f64, usize, Count, i64, f64);

fn changes(trace: &Trace) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut during = |start: f64, end: f64, part, count, by: i64| {
        changes.extend(
            [(start, part, count, by, start), (end, part, count, -by, start)].into_iter().filter(|_| start < end),
        );
    };
    // When each step would have been over, had transfers taken no time.
    let mut ideal = vec![0.0; trace.steps.len()];
    for &index in &trace.order {
        let step = &trace.steps[index];
        let latest = |time: &dyn Fn(usize) -> f64| {
            step.after.iter().map(|&before| time(before)).fold(0.0, f64::max).min(step.start)
        };
        let (sent, ready, part) =
            (latest(&|before| ideal[before]), latest(&|before| trace.steps[before].end), trace.lanes[step.lane].part);
        let is_passive =
            step.class == Category::Transfer || step.class == Category::Order && trace.kinds[step.kind].name == "join";
        ideal[index] =
            if is_passive { sent } else { step.end - (ready - sent) * f64::from(step.class == Category::Order) };
        if step.is_work() {
            during(sent, ready, part, Count::Undelivered, 1);
            during(ready, step.submitted, part, Count::Unsubmitted, 1);
            during(ready.max(step.submitted), step.start, part, Count::Ready, 1);
        }
        during(step.start, step.end, part, Count::Busy, 1);
    }
    for lane in trace.workers() {
        during(trace.parts[lane.part].start, trace.parts[lane.part].end, lane.part, Count::Workers, 1);
    }
    trace.copies.iter().for_each(|copy| during(copy.start, copy.end, trace.lanes[copy.lane].part, Count::Copying, 1));
    changes.sort_by(|one, other| one.0.total_cmp(&other.0));
    changes
}

/// In microseconds of a worker.
pub fn of(trace: &Trace, tasks: usize) -> [(Cause, f64); 4] {
    let mut parts = vec![Counts::default(); trace.parts.len()];
    let (mut workers, mut totals) = (0, [0; 6]);
    let add = |totals: &mut [i64; 6], counts, sign: i64| {
        totals.iter_mut().zip(shares(counts)).for_each(|(total, share)| *total += sign * share);
    };

    let (mut now, mut running, mut stragglers, mut last_full) = (0.0, 0, 0, -1.0);
    let [mut transfers, mut queued, mut unsubmitted, mut imbalance, mut parallelism] = [0.0; 5];
    for (time, part, count, by, since) in changes(trace) {
        let length = time.min(trace.length) - now;
        if length > 0.0 {
            let (idle, spare) = (totals[4], totals[5]);
            let uneven = if stragglers > 0 { idle } else { idle.min(spare) };
            transfers += length * (totals[0] + totals[3]) as f64;
            (queued, unsubmitted) = (queued + length * totals[1] as f64, unsubmitted + length * totals[2] as f64);
            (imbalance, parallelism) =
                (imbalance + length * uneven as f64, parallelism + length * (idle - uneven) as f64);
            (stragglers, last_full) = if running >= workers { (running, now) } else { (stragglers, last_full) };
            now += length;
        }
        add(&mut totals, parts[part], -1);
        parts[part][count as usize] += by;
        add(&mut totals, parts[part], 1);
        match count {
            Count::Workers => workers += by,
            Count::Busy => (running, stragglers) = (running + by, stragglers - i64::from(by < 0 && since <= last_full)),
            _ => {}
        }
    }

    transfers +=
        trace.steps.iter().filter(|step| step.class == Category::Transfer).map(|step| step.length()).sum::<f64>();
    let blamed = (OVERHEAD * tasks as f64 / (queued + unsubmitted)).min(1.0);
    [
        (Cause::SmallTasks, blamed * (queued + unsubmitted)),
        (Cause::Parallelism, parallelism + (1.0 - blamed) * unsubmitted),
        (Cause::Imbalance, imbalance + (1.0 - blamed) * queued),
        (Cause::Transfers, transfers),
    ]
}
