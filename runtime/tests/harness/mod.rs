//! What the tests share.

use std::{
    sync::{
        Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use tasklane::{Error, ErrorKind, Runtime};

/// Long enough for any machine, so that reaching it means a hang.
pub const FOR_EVER: Duration = Duration::from_secs(120);
/// A time limit that a test expects to reach.
pub const BRIEFLY: Duration = Duration::from_millis(5);

pub fn runtime(workers: usize) -> Runtime {
    Runtime::builder().workers(workers).build().unwrap()
}

pub fn runtimes() -> [Runtime; 3] {
    [1, 2, 8].map(runtime)
}

/// Checks that this is an error of this kind, whose message has these words.
#[track_caller]
pub fn expect<T>(outcome: Result<T, Error>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("expected {kind:?}") };
    assert!(error.kind() == kind && words.iter().all(|words| error.to_string().contains(words)), "{error:?}");
    error
}

/// A count that threads can wait on, which fails the test instead of hanging it.
#[derive(Default)]
pub struct Tally(Mutex<usize>, Condvar);

impl Tally {
    pub fn add(&self) {
        *self.0.lock().unwrap() += 1;
        self.1.notify_all();
    }

    pub fn get(&self) -> usize {
        *self.0.lock().unwrap()
    }

    #[track_caller]
    pub fn reach(&self, count: usize) {
        let timed_out = self.1.wait_timeout_while(self.0.lock().unwrap(), FOR_EVER, |seen| *seen < count).unwrap().1;
        assert!(!timed_out.timed_out(), "the tally stayed below {count}");
    }

    #[track_caller]
    pub fn meet(&self, parties: usize) {
        self.add();
        self.reach(parties);
    }
}

/// Counts its drops.
pub struct Witness<'a>(pub &'a AtomicUsize);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Waits for something that the runtime does in its own time, and gives no signal of.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < FOR_EVER, "it never came about");
        thread::sleep(Duration::from_micros(200));
    }
}
