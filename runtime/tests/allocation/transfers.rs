//! Data that go from one rank of a flow to another.

use tasklane::{
    Error, Flow,
    comm::{Comm, Local, Rank},
};

use crate::{
    assert_no_memory, builder,
    refusal::{LARGE, alone, has_refused, refuse},
};

/// A flow's program. It calls its second argument where the refusals may begin.
type Program = fn(&Flow<'_, '_>, &dyn Fn() -> Result<(), Error>) -> Result<(), Error>;

/// Runs a program on two ranks again and again, and refuses another of its large blocks each time. Returns the errors,
/// which both ranks must have had.
fn errors_of(program: Program) -> Vec<Error> {
    let mut errors = Vec::new();
    for nth in 1.. {
        let on_rank = move |comm: &Comm| {
            let begin = || {
                if comm.rank() == Rank(0) {
                    refuse(nth);
                }
                Ok(comm.barrier()?)
            };
            let outcome = builder().build_on(comm)?.scope_on(comm, |flow| program(flow, &begin));
            // The communicator still works.
            comm.barrier()?;
            Ok(outcome)
        };
        let outcomes = Local::new(2).run(on_rank).unwrap();
        if !has_refused() {
            outcomes.into_iter().for_each(Result::unwrap);
            break;
        }
        errors.extend(outcomes.into_iter().map(Result::unwrap_err));
    }
    errors.iter().for_each(|error| assert_no_memory(error, ""));
    errors
}

#[track_caller]
fn assert_some_are_for(errors: &[Error], rank: usize, purpose: &str) {
    let matches = |error: &Error| error.rank() == Some(Rank(rank)) && error.to_string().contains(purpose);
    assert!(errors.iter().any(matches), "{errors:?}");
}

#[test]
fn a_tile_that_cannot_be_staged_fails_on_every_rank_and_can_be_sent_again() {
    let _alone = alone();
    let errors = errors_of(|flow, begin| {
        let matrix = flow.declare_matrix_on(Rank(0), (1025, LARGE / 1024), |_, _| 1_u8)?;
        let (tile, sum) = (flow.tile(matrix, 1.., ..)?, flow.declare_on(Rank(1), || 0_u8)?);
        flow.task(matrix.update()).run(|_| ());
        flow.wait()?;
        begin()?;
        let add = || flow.task((sum.update(), tile.read())).run(|(sum, tile)| *sum += tile[(1023, 1023)]);
        add();
        let outcome = flow.wait();
        if outcome.is_err() {
            add();
        }
        assert_eq!(*flow.read(sum)?, 1);
        outcome
    });
    assert_some_are_for(&errors, 0, "1048576 bytes to stage");
    // Here the copy is refused, so the message that was offered is discarded.
    assert_some_are_for(&errors, 1, "1024 × 1024 elements");
}

#[test]
fn a_datum_with_gaps_that_cannot_be_received_fails_on_every_rank() {
    let _alone = alone();
    let errors = errors_of(|flow, begin| {
        let matrix = flow.declare_matrix_on(Rank(0), (1025, LARGE / 1024), |_, _| 1_u8)?;
        let tile = flow.tile(matrix, 1.., ..)?;
        flow.task(matrix.update()).run(|_| ());
        flow.wait()?;
        begin()?;
        flow.task(tile.write()).on_rank(Rank(1)).run(|tile| tile[(0, 0)] = 2);
        Ok(())
    });
    assert_some_are_for(&errors, 0, "to stage");
}

#[test]
fn a_packed_value_that_finds_no_memory_fails_on_every_rank() {
    let _alone = alone();
    let errors = errors_of(|flow, begin| {
        let numbers = flow.declare_packed_on(Rank(0), || vec![7_u32; LARGE / 4])?;
        let text = flow.declare_packed_on(Rank(0), || "x".repeat(LARGE))?;
        let (before, after) = (flow.declare_on(Rank(0), || 1)?, flow.declare_on(Rank(0), || 2)?);
        flow.task((numbers.update(), text.update())).run(|_| ());
        flow.wait()?;
        begin()?;
        flow.task((before.read(), numbers.read(), text.read(), after.read())).on_rank(Rank(1)).run(
            |(before, numbers, text, after)| {
                assert_eq!((*before, *after, numbers.len(), text.len()), (1, 2, LARGE / 4, LARGE));
                assert!(numbers.iter().all(|&number| number == 7) && text.bytes().all(|byte| byte == b'x'));
            },
        );
        Ok(())
    });
    assert_some_are_for(&errors, 0, "to pack a value");
    assert_some_are_for(&errors, 1, "to receive a packed value from rank 0");
    assert_some_are_for(&errors, 1, "to unpack a value");
    // Those are the only large blocks, for each of two values, and each error is had by two ranks.
    assert_eq!(errors.len(), 3 * 2 * 2);
}
