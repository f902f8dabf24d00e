//! Data that are `Send` but not `Sync`.

use std::{
    cell::{Cell, RefCell},
    io::{Read, Write},
    sync::{atomic::AtomicUsize, mpsc},
};

use tasklane::{Reduction, Split, Unshared, access::AccessMode};

use crate::{Witness, runtime, runtimes};

#[test]
fn an_owned_reader_and_writer_are_used_in_the_order_of_the_program() {
    for runtime in runtimes() {
        let mut written = Vec::new();
        let outcome = runtime.scope(|flow| {
            let input = flow.own(Unshared::new(Box::new(&b"abc"[..]) as Box<dyn Read + Send>));
            let output = flow.own(Unshared::new(Box::new(&mut written) as Box<dyn Write + Send>));
            for index in 0..3 {
                let byte = flow.own([0]);
                flow.task((input.update(), byte.write())).try_run(|(input, byte)| Ok(input.read_exact(byte)?));
                flow.task((byte.read(), output.update()))
                    .try_run(move |(&[byte], output)| Ok(write!(output, "{index}{}", char::from(byte))?));
            }
        });
        outcome.unwrap();
        assert_eq!(written, b"0a1b2c");
    }
}

#[test]
fn a_declared_value_is_reached_by_every_exclusive_access_and_by_a_guard() {
    for runtime in runtimes() {
        let (flow, (sender, receiver)) = (runtime.flow(), mpsc::channel());
        let receiver = flow.declare(|| Unshared::new(receiver));
        (0..103).try_for_each(|number| sender.send(number)).unwrap();
        for _ in 0..100 {
            flow.task(receiver.commute()).run(|receiver| assert!(receiver.get_mut().recv().unwrap() < 100));
        }
        flow.task(receiver.update()).run(|receiver| assert_eq!(receiver.get_mut().recv(), Ok(100)));
        flow.task(receiver.access(AccessMode::Update))
            .run(|mut receiver| assert_eq!(receiver.get_mut().unwrap().get_mut().recv(), Ok(101)));
        assert_eq!(flow.update(receiver).unwrap().get_mut().recv(), Ok(102));
        flow.wait().unwrap();
    }
}

#[test]
fn borrowed_values_and_slices_are_changed_where_they_lie() {
    let (mut words, mut counts) = (RefCell::new(Vec::new()), [0, 1, 2, 3].map(Cell::new));
    let outcome = runtime(2).try_scope(|flow| {
        let words = flow.data(Unshared::from_mut(&mut words));
        for chunk in flow.chunks(flow.data(Unshared::from_mut_slice(&mut counts)), Split::Every(2))? {
            flow.task(chunk.update()).run(|chunk| chunk[1].get_mut().set(9));
            flow.task(words.update()).run(|words| words.get_mut().borrow_mut().push("word"));
        }
        Ok(())
    });
    outcome.unwrap();
    assert_eq!((words.into_inner(), counts.map(Cell::into_inner)), (vec!["word"; 2], [0, 9, 2, 9]));
}

#[test]
fn accumulators_and_scratch_buffers_may_be_unshared() {
    let flow = runtime(2).flow();
    let add = |total: &mut Unshared<Cell<u32>>, part: Unshared<Cell<u32>>| {
        *total.get_mut().get_mut() += part.into_inner().get();
    };
    let (total, sum) = (flow.own(Unshared::default()), Reduction::new(Unshared::default, add));
    for term in 1..=10 {
        flow.task((total.reduce(&sum), total.scratch())).run(move |(total, buffer)| {
            buffer.get_mut().set(term);
            total.get_mut().update(|total| total + buffer.get_mut().get());
        });
    }
    assert_eq!(flow.update(total).unwrap().get_mut().get(), 55);
}

#[test]
fn a_read_shows_nothing_and_the_value_is_dropped_once() {
    let drops = AtomicUsize::new(0);
    let outcome = runtime(2).scope(|flow| {
        let value = flow.own(Unshared::new(Cell::new(Witness(&drops))));
        flow.task(value.read()).run(|value| assert_eq!(format!("{value:?}"), "Unshared(..)"));
    });
    outcome.unwrap();
    assert_eq!(drops.into_inner(), 1);
}
