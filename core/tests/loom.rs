//! Every interleaving of the counter and the barrier. Run with `RUSTFLAGS="--cfg loom"`.
#![cfg(loom)]

use loom::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};
use tasklane_core::{Barrier, BarrierCounter, Sleep};

#[test]
fn a_sleeper_wakes_and_sees_the_work_behind_every_decrement() {
    loom::model(|| {
        let shared = Arc::new((BarrierCounter::<Sleep>::new(2), [AtomicUsize::new(0), AtomicUsize::new(0)]));
        for index in 0..2 {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.1[index].store(1, Relaxed);
                shared.0.decrement().unwrap();
            });
        }
        shared.0.wait_until_empty();
        assert_eq!(shared.1[0].load(Relaxed) + shared.1[1].load(Relaxed), 2);
    });
}

#[test]
fn waking_one_level_does_not_lose_a_lower_one() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let counter = Arc::new(BarrierCounter::<Sleep>::new(2));
        let waiters = [1, 2].map(|level| {
            let counter = counter.clone();
            thread::spawn(move || {
                counter.wait_until_below(level);
                assert!(counter.count() < level);
            })
        });
        counter.decrement().unwrap();
        counter.decrement().unwrap();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn of_two_racing_decrements_of_one_only_one_succeeds() {
    loom::model(|| {
        let counter = Arc::new(BarrierCounter::<Sleep>::new(1));
        let theirs = counter.clone();
        let other = thread::spawn(move || theirs.decrement().is_ok());
        assert_ne!(counter.decrement().is_ok(), other.join().unwrap());
        assert_eq!(counter.count(), 0);
    });
}

#[test]
fn a_barrier_publishes_each_round() {
    loom::model(|| {
        let shared = Arc::new((Barrier::<Sleep>::new(2), [AtomicUsize::new(0), AtomicUsize::new(0)]));
        let party = |shared: &(Barrier<Sleep>, [AtomicUsize; 2]), me: usize| {
            for round in 1..=2 {
                shared.1[me].store(round, Relaxed);
                shared.0.wait();
                assert!(shared.1[1 - me].load(Relaxed) >= round);
            }
        };
        let theirs = shared.clone();
        let other = thread::spawn(move || party(&theirs, 1));
        party(&shared, 0);
        other.join().unwrap();
    });
}
