//! Taking a datum out of its flow.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tasklane::{ErrorKind, Event, MatrixBuf, Split};

use crate::{Witness, expect, runtime, runtimes};

#[test]
fn a_datum_comes_out_after_its_tasks_in_the_memory_that_it_went_in_with() {
    for runtime in runtimes() {
        let (flow, elements, matrix) = (runtime.flow(), vec![1; 100], MatrixBuf::from_fn(3, 2, |_, _| 0).unwrap());
        let addresses = (elements.as_ptr(), matrix.as_ptr());
        let (slice, matrix) = (flow.own_slice(elements), flow.own_matrix(matrix));
        let chunks = flow.chunks(slice, Split::Every(7)).unwrap();
        chunks.iter().for_each(|chunk| _ = flow.task(chunk.commute()).run(|chunk| chunk.fill(2)));
        flow.task(matrix.update()).run(|matrix| matrix[(2, 1)] = 5);

        let (elements, taken) = (flow.take_slice(slice).unwrap(), flow.take_matrix(matrix).unwrap());
        assert_eq!((elements.as_ptr(), taken.as_ptr()), addresses);
        assert_eq!((elements, taken[(2, 1)]), (vec![2; 100], 5));
        expect(flow.read(chunks[0]), ErrorKind::StaleHandle, &["released"]);
        expect(flow.take_matrix(matrix), ErrorKind::StaleHandle, &["released"]);
        assert_eq!(flow.take(flow.declare(|| String::from("never used"))).unwrap(), "never used");
        flow.wait().unwrap();
    }
}

#[test]
fn a_value_that_was_taken_outlives_its_flow_and_is_dropped_once() {
    let drops = AtomicUsize::new(0);
    let witness = runtime(2).try_scope(|flow| flow.take(flow.declare(|| Witness(&drops)))).unwrap();
    assert_eq!(drops.load(Relaxed), 0);
    drop(witness);
    assert_eq!(drops.load(Relaxed), 1);
}

#[test]
fn taking_waits_for_no_other_task() {
    let (flow, (event, trigger)) = (runtime(2).flow(), Event::new());
    let (wanted, other) = (flow.own(1), flow.own(1));
    flow.task(other.update()).after_event(&event).run(|other| *other += 1);
    flow.task(wanted.update()).run(|wanted| *wanted += 2);
    assert_eq!(flow.take(wanted).unwrap(), 3);
    trigger.complete();
    assert_eq!(flow.take(other).unwrap(), 2);
}

#[test]
fn what_cannot_be_taken_stays_in_the_flow() {
    let (runtime, mut lent) = (runtime(2), 1);
    let kept = runtime.keep(2);
    let outcome = runtime.try_scope(|flow| {
        for borrowed in [flow.data(&mut lent), flow.borrow(&kept)?] {
            expect(flow.take(borrowed), ErrorKind::InvalidArgument, &["can't take", "is borrowed"]);
            flow.task(borrowed.update()).run(|borrowed| *borrowed += 10);
        }
        let slice = flow.own_slice(vec![1, 2, 3]);
        expect(flow.take_slice(flow.chunk(slice, 1..)?), ErrorKind::InvalidArgument, &["take the whole datum"]);
        let guard = flow.read(flow.chunk(slice, 1..1)?)?;
        expect(flow.take_slice(slice), ErrorKind::InUse, &["guard"]);
        drop(guard);

        flow.task(slice.update()).try_run(|_| Err("as planned".into()));
        expect(flow.take_slice(slice), ErrorKind::Failed, &["as planned"]);
        flow.wait().unwrap_err();
        flow.take_slice(slice)
    });
    assert_eq!((outcome.unwrap(), lent, *kept.read().unwrap()), (vec![1, 2, 3], 11, 12));
}
