//! One word holds the round in its high bits and the arrivals in its low bits. The last to arrive starts the next
//! round in the same compare-and-swap, so a thread is counted in exactly one round however many threads there are.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::{
    DefaultWait, Wait,
    sync::{AtomicUsize, constructor, unused},
};

/// The low bits, which count arrivals. A waiter would miss its release only by sleeping through exactly as many
/// rounds as the high bits hold, and rounds pass without it only if there are more threads than parties.
const ARRIVALS: usize = u16::MAX as usize;

/// A meeting point for a fixed number of threads, usable round after round.
///
/// ```
/// use tasklane_core::Barrier;
///
/// static PHASE: Barrier = Barrier::new(2);
///
/// let other = std::thread::spawn(|| PHASE.wait());
/// let last = PHASE.wait();
/// assert_ne!(last, other.join().unwrap());
/// ```
#[derive(Debug)]
pub struct Barrier<W = DefaultWait> {
    state: AtomicUsize,
    parties: u16,
    waiters: W,
}

impl<W: Wait> Barrier<W> {
    constructor! {
        /// A barrier that opens each time `parties` threads have arrived. With 0 or 1, nobody waits.
        pub const fn new(parties: u16) -> Self {
            Self { state: AtomicUsize::new(0), parties, waiters: unused!(W) }
        }
    }

    /// Waits for the rest of this round, and sees all that they did before arriving. Returns true to the last one.
    pub fn wait(&self) -> bool {
        let completes = |state: usize| (state & ARRIVALS) + 1 >= usize::from(self.parties);
        let arrive = |state: usize| Some(if completes(state) { state | ARRIVALS } else { state }.wrapping_add(1));
        let (Ok(before) | Err(before)) = self.state.fetch_update(AcqRel, Relaxed, arrive);
        if completes(before) {
            self.waiters.wake(0);
        } else {
            self.waiters.wait(1, || (self.state.load(Acquire) ^ before) > ARRIVALS);
        }
        completes(before)
    }
}
