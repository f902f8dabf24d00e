//! A trace's clock. It is read twice for every task, so it counts the processor's cycles where it can, which is three
//! times quicker than asking for the time.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use tasklane_comm::Comm;

use crate::base::{
    cpu,
    error::Error,
    simulation,
    thread::{Instant, now},
};

/// Times in the file count from this long before its creation, so that those of a rank which began earlier aren't
/// negative.
const LEAD: i64 = 3_600_000_000_000;

pub(crate) struct Clock {
    /// The cycle count at `start`, if ticks are cycles. Otherwise they are nanoseconds.
    cycles: Option<u64>,
    start: Instant,
    /// `start` in nanoseconds since 1970, or since a simulation's beginning.
    zero: i64,
    is_simulated: bool,
}

impl Clock {
    pub(crate) fn new() -> Self {
        // Linux keeps time by the counter only if it has found it steady, and the same on every core.
        let source = || fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
        let simulated = simulation::time();
        let counts_cycles = cfg!(all(target_arch = "x86_64", not(miri)))
            && simulated.is_none()
            && source().is_ok_and(|name| name == "tsc\n");
        let zero = simulated.unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO));
        Self {
            cycles: counts_cycles.then(cpu::cycles),
            start: now(),
            zero: zero.as_nanos() as i64,
            is_simulated: simulated.is_some(),
        }
    }

    #[inline(always)]
    pub(crate) fn ticks(&self) -> u64 {
        self.cycles.map_or_else(|| self.nanos(), |start| cpu::cycles().saturating_sub(start))
    }

    #[inline(never)]
    fn nanos(&self) -> u64 {
        (now() - self.start).as_nanos() as u64
    }

    /// The nanoseconds in a tick.
    pub(crate) fn scale(&self) -> f64 {
        self.cycles.map_or(1.0, |_| self.nanos() as f64 / self.ticks().max(1) as f64)
    }

    pub(crate) fn zero(&self) -> i64 {
        self.zero
    }

    /// The present, on the same scale as `zero`.
    pub(super) fn wall(&self) -> i64 {
        self.zero + self.nanos() as i64
    }

    /// What a new file's times are to count from.
    pub(crate) fn origin(&self) -> i64 {
        if self.is_simulated { 0 } else { self.zero - LEAD }
    }
}

/// Returns what must be added to this rank's clock for it to agree with the first rank's, or 0 if they may agree
/// already. Every rank must call this. The first rank reads its clock between two collective calls, which each rank
/// times.
pub(crate) fn offset(comm: &Comm, read: impl Fn() -> i64) -> Result<i64, Error> {
    let (mut least, mut most) = (i64::MIN, i64::MAX);
    for _ in 0..8 {
        let before = read();
        comm.barrier()?;
        let mut theirs = [read()];
        comm.all_reduce(&mut theirs, |first, _| first)?;
        (least, most) = (least.max(theirs[0] - read()), most.min(theirs[0] - before));
    }
    Ok(if (least..=most).contains(&0) { 0 } else { least.midpoint(most) })
}

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn a_clock_that_is_ahead_is_set_back_and_one_that_agrees_is_left() {
        const HOUR: i64 = 3_600_000_000_000;
        let offsets = tasklane_comm::Local::new(3).run(|comm| {
            let skew = if comm.rank().0 == 2 { HOUR } else { 0 };
            Ok(super::offset(comm, || comm.now().as_nanos() as i64 + skew)?)
        });
        let offsets = offsets.unwrap();
        assert!(offsets[..2] == [0, 0] && (offsets[2] + HOUR).abs() < HOUR / 100, "{offsets:?}");
    }
}
