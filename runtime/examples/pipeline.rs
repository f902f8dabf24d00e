//! A stream of blocks through three stages: a source and a sink that each keep their order, and a parallel stage
//! between them. Blocks are made late and freed early, and a budget bounds how many are alive.

use tasklane::{Error, Runtime};

const BLOCKS: usize = 2000;
const BLOCK: usize = 1024;

/// The first stage, which stands for reading a file.
fn produce(state: &mut u64, block: &mut [u64]) {
    block.fill_with(|| {
        *state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        *state >> 32
    });
}

/// The last stage. Its result depends on the order in which blocks come.
fn consume(digest: &mut u64, block: &[u64]) {
    *digest = block.iter().fold(*digest, |digest, value| digest.rotate_left(5).wrapping_add(*value));
}

fn stream(runtime: &Runtime) -> Result<u64, Error> {
    let flow = runtime.flow();
    flow.set_budget(64 * size_of::<[u64; BLOCK]>())?;
    let (state, digest) = (flow.own(1), flow.own(0));
    for _ in 0..BLOCKS {
        let block = flow.declare_slice(BLOCK, |_| 0);
        flow.task((state.update(), block.write())).name("produce").run(|(state, block)| produce(state, block));
        flow.task(block.update()).name("sort").run(|block| block.sort_unstable());
        flow.task((digest.update(), block.read())).name("consume").run(|(digest, block)| consume(digest, block));
        flow.release(block)?;
    }
    flow.wait()?;
    flow.take(digest)
}

fn main() -> Result<(), Error> {
    println!("the digest of {BLOCKS} sorted blocks is {:016x}", stream(&Runtime::new()?)?);
    Ok(())
}

#[test]
fn the_digest_is_that_of_the_plain_loop() {
    let (mut state, mut digest, mut block) = (1, 0, [0; BLOCK]);
    for _ in 0..BLOCKS {
        produce(&mut state, &mut block);
        block.sort_unstable();
        consume(&mut digest, &block);
    }
    assert_eq!(stream(&Runtime::builder().workers(4).build().unwrap()).unwrap(), digest);
}
