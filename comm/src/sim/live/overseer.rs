//! The thread that started a simulation. It alone knows the real time, by which it tells when the run is stuck.

use core::time::Duration;
use std::{format, string::String, sync::mpsc::Receiver, time::Instant, vec::Vec};

use super::{
    actor::processor_time,
    kernel::{Kernel, Phase, Record, Role, State},
};
use crate::{Error, error::error, sim::report::listing};

const TICK: Duration = Duration::from_millis(20);
/// How long an actor stays the holder if its rank has threads of its own, since it may be waiting for one.
const LEASE: Duration = Duration::from_millis(2);
/// Any other is dismissed once the whole process has been idle for this long.
const BLOCKED: Duration = Duration::from_secs(1);
/// How long a thread that the simulation doesn't know has to show itself, before a standstill is a deadlock.
const STANDSTILL: Duration = Duration::from_millis(250);
/// The same for one that is away, and again counted while the process is idle.
const ABSENCE: Duration = Duration::from_secs(20);
/// How long the ranks get to notice a failure and return.
const GRACE: Duration = Duration::from_secs(2);

/// Starts the actors, and collects what each of the ranks sends, until all have or the run has failed.
pub(super) fn oversee<T>(kernel: &Kernel, ranks: usize, results: &Receiver<T>) -> Vec<T> {
    kernel.lock().holder = None;
    let (mut collected, mut tick, mut failed) = (Vec::new(), TICK, None);
    let (mut turns, mut used) = (0, processor_time(libc::CLOCK_PROCESS_CPUTIME_ID));
    let [mut last_tick, mut last_look, mut last_turn, mut last_busy] = [Instant::now(); 4];
    while collected.len() < ranks {
        if let Ok(result) = results.recv_timeout(tick) {
            collected.push(result);
            last_turn = Instant::now();
            continue;
        }
        let (now, mut state) = (Instant::now(), kernel.lock());
        if now - core::mem::replace(&mut last_tick, now) >= BLOCKED {
            // The process has been stopped, as by a debugger.
            last_turn = now;
        }
        if now - last_look >= 5 * TICK {
            let before = core::mem::replace(&mut used, processor_time(libc::CLOCK_PROCESS_CPUTIME_ID));
            last_busy = if used.saturating_sub(before) > (now - last_look) / 10 { now } else { last_busy };
            last_look = now;
        }
        if core::mem::replace(&mut turns, state.turns) != state.turns {
            last_turn = now;
        }
        let (still, idle) = (now - last_turn, now - last_turn.max(last_busy));
        let has_guests = state.holder.is_some_and(|holder| state.ranks[state.actors[&holder].rank].has_guests);
        tick = if has_guests || state.away > 0 { LEASE } else { TICK };

        if state.failure.is_some() && now - *failed.get_or_insert(now) >= GRACE {
            state.is_halted = true;
            break;
        } else if state.holder.is_some() {
            if has_guests && still >= LEASE || idle >= BLOCKED {
                state.dismiss_holder();
            }
        } else if state.has_hope() {
            state.may_leap = still >= TICK;
        } else if state.failure.is_none() && if state.away > 0 { idle >= ABSENCE } else { still >= STANDSTILL } {
            let deadlock = describe(&state);
            state.fail(deadlock);
        }
    }
    collected
}

fn describe(state: &State) -> Error {
    let mut actors: Vec<_> = state.actors.iter().collect();
    actors.sort_by_key(|&(id, record)| (state.ranks[record.rank].has_returned, record.rank, id));
    let sentence = |(_, record): (_, &Record)| -> Option<String> {
        let rank = &state.ranks[record.rank];
        let who = if record.role == Role::Main { rank.name.clone() } else { format!("a thread of {}", rank.name) };
        let place = record.place.map(|at| format!("{}:{}: ", at.file(), at.line())).unwrap_or_default();
        match record.phase {
            _ if record.role == Role::Main && rank.has_returned => Some(format!("{who} has finished")),
            Phase::Away => Some(format!("{who} is blocked outside the simulation, as on a lock or a channel")),
            _ => (!record.awaited.is_empty()).then(|| format!("{place}{who} waits for {}", record.awaited)),
        }
    };
    let (waits, leftovers) = (listing(actors.into_iter().filter_map(sentence)), listing(state.leftovers(false)));
    error!(Deadlock, "deadlock after {:.9} s of simulated time:{waits}{leftovers}", state.moved_at)
}
