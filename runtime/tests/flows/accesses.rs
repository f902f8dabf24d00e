//! What may run together, and what is refused.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tasklane::{ErrorKind, Event, MatrixBuf, Reduction, Split, each};

use crate::{Tally, expect, runtime, runtimes};

#[test]
fn one_datum_read_twice_by_a_task_works() {
    let flow = runtime(2).flow();
    let (x, y) = (flow.own_slice(vec![3, 4]), flow.own(0));
    let half = flow.chunks(x, Split::Parts(2)).unwrap()[1];
    flow.task((x.read(), x.read(), half.read(), y.write())).run(|(a, b, c, y)| *y = a[0] * b[1] + c[0]);
    assert_eq!(*flow.read(y).unwrap(), 16);
}

#[test]
fn arrangements_nest_and_keep_their_order() {
    let flow = runtime(2).flow();
    let ([a, b, c], many) = ([1, 2, 3].map(|x| flow.own(x)), (0..100).map(|x| flow.own(x)).collect::<Vec<_>>());
    let accesses =
        (([a.read(), b.read()], Some(c.update())), false.then(|| a.read()), each(many.iter().map(|x| x.update())));
    flow.task(accesses).run(|(([a, b], c), none, mut many)| {
        assert!(none.is_none() && many.iter().map(|x| **x).eq(0..100));
        *c.unwrap() = 10 * a + b;
        *many[99] = -1;
    });
    assert_eq!((*flow.read(c).unwrap(), *flow.read(many[99]).unwrap()), (12, -1));
}

#[test]
fn a_write_that_aliases_another_access_is_an_error() {
    let flow = runtime(2).flow();
    let (x, sum) = (flow.own(0), Reduction::new(|| 0, |total, part| *total += part));
    flow.name(x, "x").unwrap();
    let refused = |modes: &[&str]| {
        let error = expect(flow.wait(), ErrorKind::Aliased, &["\"x\"", "accesses.rs", "pass it once"]);
        assert!(modes.iter().all(|mode| error.to_string().contains(mode)), "{error}");
    };
    flow.task((x.read(), x.update())).run(|_| unreachable!());
    refused(&["read()", "update()"]);
    flow.task((x.write(), x.write())).run(|_| unreachable!());
    refused(&["write()"]);
    flow.task((x.commute(), x.commute())).run(|_| unreachable!());
    refused(&["commute()"]);
    flow.task((x.reduce(&sum), x.read())).run(|_| unreachable!());
    refused(&["reduce()", "read()"]);
    flow.task((each([x; 20].map(|x| x.read())), x.write())).run(|_| unreachable!());
    refused(&["read()", "write()"]);
}

#[test]
fn a_tile_that_is_written_aliases_its_parent_and_parts_of_other_splits() {
    let flow = runtime(2).flow();
    let a = flow.own_matrix(MatrixBuf::from_fn(4, 4, |_, _| 0).unwrap());
    flow.name(a, "A").unwrap();
    let tiles = flow.tiles(a, Split::Every(2), Split::Every(2)).unwrap();
    let rows = flow.tiles(a, Split::Every(1), Split::Parts(1)).unwrap();

    flow.task((a.read(), tiles[(1, 0)].update())).name("mix").run(|_| unreachable!());
    expect(flow.wait(), ErrorKind::Aliased, &["task \"mix\"", "\"A\" with read()", "\"A[1,0]\" with update()"]);
    flow.task((tiles[(1, 0)].read(), a.commute())).run(|_| unreachable!());
    expect(flow.wait(), ErrorKind::Aliased, &["overlap"]);
    flow.task((rows[(2, 0)].write(), tiles[(1, 1)].write())).run(|_| unreachable!());
    expect(flow.wait(), ErrorKind::Aliased, &["\"A[2,0]\"", "\"A[1,1]\""]);

    flow.task((rows[(0, 0)].write(), tiles[(1, 1)].write())).run(|(row, tile)| (row[(0, 3)], tile[(1, 1)]) = (1, 2));
    assert_eq!(flow.read(a).unwrap().column(3), [1, 0, 0, 2]);
}

#[test]
fn a_refused_task_skips_those_that_needed_it() {
    let flow = runtime(2).flow();
    let (x, y) = (flow.own(0), flow.own(0));
    flow.task((x.read(), x.write())).run(|_| unreachable!());
    flow.task(x.read()).run(|_| unreachable!());
    flow.task(y.write()).run(|y| *y = 1);
    assert_eq!(expect(flow.wait(), ErrorKind::Aliased, &[]).skipped(), 1);
    assert_eq!(*flow.read(y).unwrap(), 1);
}

#[test]
fn a_submission_that_conflicts_with_a_held_datum_is_an_error() {
    let flow = runtime(2).flow();
    let x = flow.own_slice(vec![1, 2]);
    let halves = flow.chunks(x, Split::Parts(2)).unwrap();

    let held = flow.read(halves[0]).unwrap();
    flow.task((x.read(), halves[0].read())).run(|(x, half)| assert_eq!(x[0], half[0]));
    flow.task(halves[1].update()).run(|half| half[0] += 1);
    flow.wait().unwrap();
    flow.task(x.update()).run(|_| unreachable!());
    expect(flow.wait(), ErrorKind::InUse, &["update()", "Flow::read", "drop the guard"]);
    expect(flow.update(x), ErrorKind::InUse, &["Flow::read"]);
    expect(flow.release(x), ErrorKind::InUse, &["guard"]);
    assert_eq!(*held, [1]);
    drop(held);

    let mut held = flow.update(x).unwrap();
    flow.task(halves[1].read()).run(|_| unreachable!());
    expect(flow.wait(), ErrorKind::InUse, &["Flow::update"]);
    held[0] = 9;
    drop(held);
    assert_eq!(*flow.read(x).unwrap(), [9, 3]);
}

#[test]
fn a_forgotten_guard_keeps_tasks_away_for_good() {
    let mut x = 1;
    let outcome = runtime(2).scope(|flow| {
        let x = flow.data(&mut x);
        std::mem::forget(flow.update(x).unwrap());
        flow.task(x.read()).run(|_| unreachable!());
    });
    expect(outcome, ErrorKind::InUse, &[]);
}

#[test]
fn readers_reducers_and_disjoint_parts_run_together() {
    let meetings = [(); 3].map(|()| Tally::default());
    let outcome = runtime(2).try_scope(|flow| {
        let (x, sum) = (flow.own_slice(vec![0; 4]), Reduction::new(|| 0, |total, part| *total += part));
        let (halves, quarters) = (flow.chunks(x, Split::Parts(2))?, flow.chunks(x, Split::Parts(4))?);
        for part in [halves[0], quarters[3]] {
            flow.task(part.update()).run(|_| meetings[0].meet(2));
        }
        for part in [x, halves[1]] {
            flow.task(part.read()).run(|_| meetings[1].meet(2));
        }
        for _ in 0..2 {
            flow.task(x.reduce(&sum)).run(|_| meetings[2].meet(2));
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_later_commute_runs_while_an_earlier_one_is_blocked() {
    for runtime in runtimes() {
        let flow = runtime.flow();
        let (order, (later_ran, trigger)) = (flow.own(Vec::new()), Event::new());
        flow.task(order.commute()).after_event(&later_ran).run(|order| order.push("earlier"));
        flow.task(order.commute()).run(|order| {
            order.push("later");
            trigger.complete();
        });
        assert_eq!(*flow.read(order).unwrap(), ["later", "earlier"]);
    }
}

#[test]
fn commutes_on_two_data_in_opposite_orders_do_not_deadlock() {
    for runtime in runtimes() {
        let flow = runtime.flow();
        let data = [0; 3].map(|count| flow.own(count));
        for round in 0..6000 {
            let (a, b) = (data[round % 3], data[(round + 1 + round / 3 % 2) % 3]);
            flow.task((a.commute(), b.commute())).run(|(a, b)| (*a, *b) = (*a + 1, *b + 1));
        }
        assert_eq!(data.map(|count| *flow.read(count).unwrap()), [4000; 3]);
    }
}

#[test]
fn an_ordered_reduction_gives_the_same_bits_on_any_number_of_workers() {
    let terms = || (1..5000).map(|n| f64::from(n).sin() * 10_f64.powi(n % 30));
    let expected = terms().fold(0.5, |total, term| total + term);
    assert_ne!(expected, terms().rev().fold(0.5, |total, term| total + term), "the order must matter");
    for runtime in runtimes() {
        let flow = runtime.flow();
        let (total, sum) = (flow.own(0.5), Reduction::ordered(|| 0.0, |total, part| *total += part));
        for (index, term) in terms().enumerate() {
            flow.task(total.reduce(&sum)).priority(index as i32 % 3).run(move |total| *total += term);
        }
        assert_eq!(flow.read(total).unwrap().to_bits(), expected.to_bits());
    }
}

#[test]
fn a_reduction_makes_one_accumulator_for_each_worker() {
    let made = AtomicUsize::new(0);
    let mut histogram = [1; 4];
    let outcome = runtime(2).scope(|flow| {
        let zero = || {
            made.fetch_add(1, Relaxed);
            0
        };
        let sum = Reduction::new(zero, |total, part| *total += part);
        let histogram = flow.data(&mut histogram[..]);
        for n in 0..4000 {
            flow.task(histogram.reduce(&sum)).run(move |histogram| histogram[n % 4] += 1);
        }
    });
    outcome.unwrap();
    assert_eq!(histogram, [1001; 4]);
    assert!(made.into_inner() <= 2 * 4);
}

#[test]
fn scratch_is_private_and_leaves_its_datum_unmade() {
    let meeting = Tally::default();
    let outcome = runtime(2).scope(|flow| {
        let (workspace, meeting) = (flow.declare_slice(3, |_| -> u8 { unreachable!() }), &meeting);
        for mark in [1, 2] {
            flow.task(workspace.scratch()).run(move |buffer| {
                buffer.fill(mark);
                meeting.meet(2);
                assert_eq!(buffer, [mark; 3]);
            });
        }
    });
    outcome.unwrap();
}
