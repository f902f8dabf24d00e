//! Every interleaving of the worker set. Run with `RUSTFLAGS="--cfg loom"`.
#![cfg(loom)]

use loom::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};
use tasklane_collections::{WorkerId, WorkerSet};

#[test]
fn iteration_racing_with_changes_yields_steady_members_once_and_publishes_new_ones() {
    loom::model(|| {
        let [leaving, steady, joining] = [0, 1, 32].map(WorkerId::new);
        let shared = Arc::new((WorkerSet::<2>::new(), AtomicBool::new(false)));
        shared.0.insert(leaving).unwrap();
        shared.0.insert(steady).unwrap();
        let theirs = shared.clone();
        let changer = thread::spawn(move || {
            theirs.0.remove(leaving);
            theirs.1.store(true, Relaxed);
            theirs.0.insert(joining).unwrap();
        });
        let seen: Vec<_> = shared.0.iter().collect();
        assert!(seen.contains(&steady) && seen.is_sorted_by(|a, b| a < b));
        assert!(!seen.contains(&joining) || shared.1.load(Relaxed));
        changer.join().unwrap();
        assert!(shared.0.iter().eq([steady, joining]));
    });
}

#[test]
fn racing_changes_to_one_word_have_one_winner_and_lose_nothing() {
    loom::model(|| {
        let set = Arc::new(WorkerSet::<1>::new());
        set.insert(WorkerId::new(0)).unwrap();
        let change = |set: &WorkerSet<1>, own| {
            set.insert(WorkerId::new(own)).unwrap();
            set.remove(WorkerId::new(0))
        };
        let theirs = set.clone();
        let other = thread::spawn(move || change(&theirs, 1));
        assert_ne!(change(&set, 2), other.join().unwrap());
        assert!(set.iter().eq([1, 2].map(WorkerId::new)));
    });
}
