//! Splits into many parts.

use tasklane::{
    Split,
    comm::{Local, Rank},
};

use crate::{
    assert_no_memory, builder,
    refusal::{LARGE, alone, has_refused, refuse, refusing_all},
};

/// So many that even a list of the parts' bounds is a large block.
const PARTS: usize = LARGE / 8;

#[test]
fn a_split_that_finds_no_memory_leaves_the_datum_as_it_was() {
    let _alone = alone();
    let outcome = Local::new(1).run(|comm| {
        Ok(builder().build_on(comm)?.scope_on(comm, |flow| {
            let slice = flow.declare_slice_on(Rank(0), PARTS, |_| 0_u8)?;
            let chunks = (1..).find_map(|nth| {
                refuse(nth);
                let chunks = flow.chunks(slice, Split::Every(1));
                assert_eq!(has_refused(), chunks.is_err());
                chunks.inspect_err(|error| assert_no_memory(error, &format!("into {PARTS} parts"))).ok()
            });
            flow.task(chunks.unwrap()[7].update()).run(|chunk| chunk[0] = 1);
            Ok(flow.read(slice)?.iter().position(|&element| element == 1))
        })?)
    });
    assert_eq!(outcome.unwrap(), [Some(7)]);
}

#[test]
fn a_release_that_finds_no_memory_keeps_the_datum() {
    let _alone = alone();
    let flow = builder().build().unwrap().flow();
    let slice = flow.own_slice(vec![3_u8; PARTS]);
    let chunks = flow.chunks(slice, Split::Every(1)).unwrap();
    assert_no_memory(&refusing_all(|| flow.release(slice)).unwrap_err(), "release");
    assert_eq!(*flow.read(chunks[5]).unwrap(), [3]);
    flow.release(slice).unwrap();
    flow.wait().unwrap();
}

#[test]
fn ranges_and_declared_tiles_are_refused_too() {
    let _alone = alone();
    assert_no_memory(&refusing_all(|| Split::Every(1).ranges(PARTS)).unwrap_err(), "split");
    let (flow, cuts) = (builder().build().unwrap().flow(), (Split::Every(1), Split::Every(1)));
    let tiles = refusing_all(|| flow.declare_tiles_on(|_, _| Rank(0), (300, 300), cuts, |_, _| 0_u8));
    assert_no_memory(&tiles.unwrap_err(), "into 90000 parts");
}
