//! One of two processes that meet at a barrier. `.ci/compat` builds it against the release and against today's source.
//!
//! `PROGRAM make OTHER` makes the barrier and starts `OTHER join ADDRESS`. A lost wake-up hangs both, so run it with a time
//! limit.

use std::{
    env,
    error::Error,
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use tasklane_shm::{Address, Barrier, Segment};

const ROUNDS: u32 = 200;
/// In layout 1, this bit of the third word says that a party may be asleep.
const ASLEEP: u32 = 1 << 16;

/// The parties take turns to come last, and the last waits until the other has gone to sleep. So each must wake the other.
fn meet(barrier: &Barrier, address: &Address, party: u32) -> Result<(), Box<dyn Error>> {
    // SAFETY: both processes reach the segment only through 32-bit atomics.
    let view = unsafe { Segment::open(address) }?;
    // SAFETY: it holds a barrier, which has at least three such words.
    let [_, _, state] = unsafe { view.as_ptr().cast::<[AtomicU32; 3]>().as_ref() };
    for round in 0..ROUNDS {
        let is_last = round % 2 == party;
        while is_last && state.load(Relaxed) & ASLEEP == 0 {
            thread::yield_now();
        }
        assert_eq!(barrier.wait(), is_last, "party {party} in round {round}");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    match &Vec::from_iter(env::args())[..] {
        [_, role, other] if role == "make" => {
            let barrier = Barrier::new(Segment::new(Barrier::BYTES)?, 2)?;
            let address = barrier.address().ok_or("the default kind of segment has an address")?;
            let mut child = Command::new(other).args(["join", &address.to_string()]).spawn()?;
            meet(&barrier, address, 0)?;
            assert!(child.wait()?.success(), "{other} failed");
            println!("met {other} {ROUNDS} times");
            Ok(())
        }
        [_, role, address] if role == "join" => {
            let address = address.parse()?;
            // SAFETY: both processes reach the segment only through 32-bit atomics.
            let segment = unsafe { Segment::open(&address) }?;
            meet(&Barrier::attach(segment)?, &address, 1)
        }
        _ => Err("give `make OTHER_PROGRAM` or `join ADDRESS`".into()),
    }
}
