//! The same programs on more than 64 workers, where a set of workers no longer fits in one word.

use tasklane::{Builder, Runtime, WorkerId, policy::Builtin};

use crate::{
    check,
    rig::{Rig, mock::Mock},
    seeds,
};

/// Runs a few programs, of which every other one has failures. So many threads are slow on a small machine.
fn check_some(runtime: &Runtime, case: u64) {
    let count = (seeds() / 10).max(2);
    (0..count).for_each(|index| drop(check(runtime, case * count + index, index % 2 == 1)));
}

#[test]
fn random_programs_give_the_sequential_result_on_65_and_130_workers() {
    for (case, (workers, window, helping)) in (0..).zip([(65, 1024, true), (65, 3, true), (130, 16, false)]) {
        let builder = Runtime::builder().workers(workers).window(window).helping(helping);
        check_some(&builder.devices("none").build().unwrap(), case);
    }
}

/// A runtime prefers its first workers, so only a context without them is sure to use the later ones.
#[test]
fn random_programs_give_the_sequential_result_in_contexts_of_workers_past_the_64th() {
    let runtime = Runtime::builder().workers(130).devices("none").build().unwrap();
    let policies = [Builtin::WorkStealing, Builtin::Central, Builtin::Priority, Builtin::Shuffle { seed: 5 }];
    let mut cases = 0..;
    for members in [vec![64], vec![63, 64, 127, 128], Vec::from_iter(65..130)] {
        for (policy, case) in policies.into_iter().zip(&mut cases) {
            let workers = members.iter().copied().map(WorkerId::new);
            let context = runtime.context("random").workers(workers.clone()).policy(policy).build().unwrap();
            context.enter(|| check_some(&runtime, case)).unwrap();
            let counters = context.counters().unwrap();
            let by_members: u64 = workers.map(|worker| context.finished_by(worker).unwrap()).sum();
            assert!(counters.submitted > 0 && counters.ready == 0, "{counters:?}");
            assert_eq!([counters.finished, by_members], [counters.submitted; 2], "{policy:?} on {members:?}");
        }
    }
}

#[test]
fn random_programs_give_the_sequential_result_on_65_cores_and_two_devices() {
    for (case, policy) in (0..).zip([Builtin::Shuffle { seed: 3 }, Builtin::EarliestFinish]) {
        let builder = Runtime::builder().workers(65).policy(policy);
        let runtime = Mock::pair().into_iter().fold(builder, Builder::device).build().unwrap();
        check_some(&runtime, case);
        let on_devices: u64 =
            [65, 66].map(|number| runtime.default_context().finished_by(WorkerId::new(number)).unwrap()).iter().sum();
        assert!(on_devices > 0, "{policy:?}");
    }
}
