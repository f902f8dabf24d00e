//! The same programs under every policy.

use fastrand::Rng;
use tasklane::{
    Runtime, WorkerId,
    collections::WorkerCollection,
    policy::{Builtin, List, Policy, ReadyTask},
};

use crate::{check, seeds};

/// Deals each task to one worker, which alone may run it.
struct Dealer(Rng, Vec<(WorkerId, ReadyTask)>);

impl Policy for Dealer {
    type Workers = List;

    fn push(&mut self, task: ReadyTask, workers: &List) {
        self.1.push((workers.as_slice()[self.0.usize(..workers.len())], task));
    }

    fn pop(&mut self, worker: WorkerId, _workers: &List) -> Option<ReadyTask> {
        let index = self.1.iter().position(|&(owner, _)| owner == worker)?;
        Some(self.1.remove(index).1)
    }
}

#[test]
fn random_programs_give_the_sequential_result_under_every_policy() {
    for (workers, window) in [(1, 1024), (2, 1024), (2, 3), (8, 1024), (8, 16)] {
        let runtime = Runtime::builder().workers(workers).window(window).devices("none").build().unwrap();
        let context = || runtime.context("random").all_workers();
        let builtins = [Builtin::WorkStealing, Builtin::Central, Builtin::Priority, Builtin::Shuffle { seed: 5 }];
        let own = context().policy(Dealer(Rng::with_seed(1), Vec::new()));
        for context in builtins.map(|policy| context().policy(policy)).into_iter().chain([own]) {
            let context = context.build().unwrap();
            context.enter(|| (0..seeds() / 2).for_each(|seed| drop(check(&runtime, seed, seed % 3 == 0)))).unwrap();
            let counters = context.counters().unwrap();
            assert!(counters.submitted > 0 && counters.finished == counters.submitted && counters.ready == 0);
        }
        assert_eq!(runtime.default_context().counters().unwrap().submitted, 0);
    }
}
