//! The counter and the barrier on real threads, under both ways of waiting.
#![cfg(not(loom))]

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use tasklane_core::{Barrier, BarrierCounter, CountError, DefaultWait, Spin, Wait};

#[test]
fn underflow_and_overflow_are_errors_that_change_nothing() {
    let counter: BarrierCounter = BarrierCounter::new(2);
    assert_eq!(counter.subtract(3), Err(CountError::Underflow { count: 2, amount: 3 }));
    assert_eq!(counter.add(usize::MAX), Err(CountError::Overflow { count: 2, amount: usize::MAX }));
    assert_eq!(counter.subtract(2), Ok(0));
    assert_eq!(counter.decrement(), Err(CountError::Underflow { count: 0, amount: 1 }));
    assert_eq!(counter.increment(), Ok(1));
}

fn waiters_return_at_their_own_levels<W: Wait + Sync>() {
    let counter = &BarrierCounter::<W>::new(100);
    thread::scope(|scope| {
        let waiters = [90, 50, 1, 0].map(|level| {
            let waiter = scope.spawn(move || {
                counter.wait_until_below(level);
                counter.count()
            });
            (level.max(1), waiter)
        });
        for (level, waiter) in waiters {
            while counter.count() >= level {
                counter.decrement().unwrap();
            }
            assert_eq!(waiter.join().unwrap(), level - 1);
        }
    });
}

#[test]
fn each_waiter_returns_at_its_own_level() {
    waiters_return_at_their_own_levels::<Spin>();
    waiters_return_at_their_own_levels::<DefaultWait>();
}

#[cfg(feature = "std")]
#[test]
fn a_timed_wait_says_whether_the_count_fell() {
    use std::time::Duration;

    let counter: BarrierCounter = BarrierCounter::new(1);
    assert!(!counter.wait_until_below_timeout(1, Duration::from_millis(5)));
    thread::scope(|scope| {
        scope.spawn(|| counter.decrement());
        assert!(counter.wait_until_below_timeout(1, Duration::MAX));
    });
}

fn rounds_stay_apart<W: Wait + Sync>() {
    let (barrier, arrivals, leaders) = (Barrier::<W>::new(4), AtomicUsize::new(0), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for round in 1..=200 {
                    arrivals.fetch_add(1, Relaxed);
                    leaders.fetch_add(barrier.wait().into(), Relaxed);
                    assert!((4 * round..4 * round + 4).contains(&arrivals.load(Relaxed)));
                }
            });
        }
    });
    assert_eq!(leaders.into_inner(), 200);
}

#[test]
fn a_barrier_keeps_rounds_apart_and_gives_each_one_leader() {
    rounds_stay_apart::<Spin>();
    rounds_stay_apart::<DefaultWait>();
}

#[test]
fn a_barrier_of_one_or_none_never_waits() {
    for parties in [0, 1] {
        let barrier: Barrier = Barrier::new(parties);
        assert!(barrier.wait() && barrier.wait());
    }
}
