//! The promises of contexts, policies and the hypervisor, one test each.
#![cfg(not(loom))]

mod cycles;
mod deletion;
#[path = "../harness/mod.rs"]
mod harness;
mod hypervisor;
mod lending;
mod members;
mod placement;
mod policies;
mod stress;

use std::{collections::BTreeSet, sync::Mutex};

use harness::*;
use tasklane::{Context, Runtime, WorkerId, current_worker};

fn worker(number: u16) -> WorkerId {
    WorkerId::new(number)
}

fn context(runtime: &Runtime, name: &str, workers: &[u16]) -> Context {
    runtime.context(name).workers(workers.iter().copied().map(worker)).build().unwrap()
}

fn members(context: &Context) -> Vec<usize> {
    context.workers().unwrap().into_iter().map(WorkerId::index).collect()
}

/// The worker that is running the calling task.
fn here() -> usize {
    current_worker().unwrap().index()
}

/// The workers on which a context runs as many tasks as it has workers, which all wait for each other.
fn gather(context: &Context) -> Vec<usize> {
    let (count, meeting, seen) = (members(context).len(), Tally::default(), Mutex::new(BTreeSet::new()));
    let attend = |()| {
        seen.lock().unwrap().insert(here());
        meeting.meet(count);
    };
    context.scope(|flow| (0..count).for_each(|_| _ = flow.task(()).run(attend))).unwrap();
    assert_eq!(meeting.get(), count);
    seen.into_inner().unwrap().into_iter().collect()
}
