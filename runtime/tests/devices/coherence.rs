//! Where data are, and how many copies it takes.

use tasklane::{ErrorKind, MatrixMut, Reduction, Split};

use crate::{
    FIRST, SECOND, builder, copies,
    harness::{BRIEFLY, Tally, eventually, expect},
    lone, raise, raise_by, raising,
    rig::{
        Rig, launch,
        mock::{Mock, Step},
        on_every_driver,
    },
    status,
};

on_every_driver!(
    a_chain_on_one_datum_makes_one_copy_in_and_one_out,
    a_write_copies_nothing_in_and_an_owned_datum_nothing_out,
    a_read_leaves_the_copy_valid_and_a_write_on_the_host_does_not,
    tiles_and_the_whole_agree_and_the_gaps_are_untouched,
    a_kept_datum_stays_between_flows_and_outlives_the_runtime,
    empty_data_work,
    reductions_and_commuting_work_on_devices,
    a_released_datum_leaves_the_device,
    data_are_home_after_an_error_and_after_a_leaked_guard,
);

fn a_chain_on_one_datum_makes_one_copy_in_and_one_out<D: Rig>() {
    let ((runtime, _), mut values) = (lone::<D>(), [7_u64; 1000]);
    runtime
        .scope(|flow| [flow.data(&mut values[..]); 100].into_iter().for_each(|values| raise::<D>(flow, values)))
        .unwrap();
    let device = status(&runtime);
    assert_eq!((values, copies(&runtime)), ([107; 1000], (1, 1)));
    assert_eq!((device.uploads.bytes, device.downloads.bytes, device.memory_used), (8000, 8000, 0));
    assert!(device.uploads.latency.is_some() && device.peer_copies.latency.is_none());
}

fn a_write_copies_nothing_in_and_an_owned_datum_nothing_out<D: Rig>() {
    let ((runtime, _), mut sums) = (lone::<D>(), [0_u64; 3]);
    let outcome = runtime.scope(|flow| {
        let (terms, sums) = (flow.declare_slice(3, |_| 0_u64), flow.data(&mut sums[..]));
        for (datum, first) in [(terms, 10_u64), (sums, 1)] {
            flow.task(datum.write())
                .on::<D>(move |queue, out| launch(queue, "count", 3, &[&out, &3_u64, &first]))
                .submit();
        }
        let task = flow.task((sums.update(), terms.read()));
        task.on::<D>(|queue, (sums, terms)| launch(queue, "add", 3, &[&sums, &3_u64, &terms])).submit();
    });
    assert_eq!((outcome.ok(), sums, copies(&runtime)), (Some(()), [11, 13, 15], (0, 1)));
}

fn a_read_leaves_the_copy_valid_and_a_write_on_the_host_does_not<D: Rig>() {
    let (runtime, _) = lone::<D>();
    let flow = runtime.flow();
    let value = flow.own(1_u64);
    raise::<D>(&flow, value);
    flow.task(value.read()).run(|value| assert_eq!(*value, 2));
    raise::<D>(&flow, value);
    assert_eq!((*flow.read(value).unwrap(), copies(&runtime)), (3, (1, 2)));
    *flow.update(value).unwrap() = 10;
    raise::<D>(&flow, value);
    flow.task(value.write()).run(|value| *value = 20);
    raise::<D>(&flow, value);
    assert_eq!((*flow.read(value).unwrap(), copies(&runtime)), (21, (3, 3)));
    flow.wait().unwrap();
}

fn tiles_and_the_whole_agree_and_the_gaps_are_untouched<D: Rig>() {
    let (runtime, mut storage) = (builder(&D::pair()).build().unwrap(), [0_u64; 15]);
    let mut matrix = MatrixMut::new(&mut storage, 4, 3, 5).unwrap();
    let outcome = runtime.try_scope(|flow| {
        let whole = flow.data(&mut *matrix);
        raising::<D, _>(flow.task(whole.update()).worker(FIRST)).submit();
        let tiles = flow.tiles(whole, Split::Every(2), Split::At(&[1]))?;
        let rows = flow.tiles(whole, Split::Every(3), Split::Parts(1))?;
        let task = flow.task(tiles[(1, 1)].write()).worker(SECOND);
        task.on::<D>(|queue, tile| launch(queue, "label", [2, 2], &[&tile, &2_u64, &2_u64])).submit();
        flow.task(tiles[(0, 0)].update()).run(|tile| tile[(1, 0)] = 50);
        raising::<D, _>(flow.task(rows[(0, 0)].update()).worker(FIRST)).submit();
        raising::<D, _>(flow.task(whole.update()).worker(SECOND)).submit();
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(storage, [3, 52, 3, 2, 0, 3, 3, 2, 101, 0, 3, 3, 3, 102, 0]);
}

fn a_kept_datum_stays_between_flows_and_outlives_the_runtime<D: Rig>() {
    let ((runtime, _), (other, _)) = (lone::<D>(), lone::<D>());
    let kept = runtime.keep_slice(vec![0_u64; 4]);
    let raise_on =
        |runtime: &tasklane::Runtime| runtime.scope(|flow| raise::<D>(flow, flow.borrow(&kept).unwrap())).unwrap();
    (0..5).for_each(|_| raise_on(&runtime));
    assert_eq!(copies(&runtime), (1, 0));
    runtime
        .scope(|flow| flow.task(flow.borrow_ref(&kept).unwrap().read()).run(|kept| assert_eq!(kept, [5; 4])))
        .unwrap();
    raise_on(&runtime);
    assert_eq!((kept.read().unwrap()[0], copies(&runtime)), (6, (1, 2)));
    kept.update().unwrap()[0] = 10;
    [&runtime, &other, &runtime].into_iter().for_each(raise_on);
    drop((runtime, other));
    assert_eq!(*kept.read().unwrap(), [13, 9, 9, 9]);
}

fn empty_data_work<D: Rig>() {
    let ((runtime, _), sum) = (lone::<D>(), Reduction::new(|| 0_u64, |total, part| *total += part));
    let outcome = runtime.try_scope(|flow| {
        let (empty, unit) = (flow.own_slice(Vec::<u64>::new()), flow.own_slice(vec![(); 5]));
        let parts = flow.chunks(flow.own_slice(vec![1_u64]), Split::Parts(3))?;
        raise::<D>(flow, empty);
        flow.task(()).on::<D>(|_, ()| Ok(())).submit();
        let task = flow.task((parts[1].update(), parts[2].reduce(&sum), empty.scratch(), unit.read()));
        task.on::<D>(|queue, (part, total, scratch, unit)| {
            assert!(part.is_empty() && total.is_empty() && scratch.is_empty() && unit.len() == 5);
            raise_by(queue, part, 1)
        })
        .submit();
        Ok(())
    });
    assert_eq!((outcome.ok(), copies(&runtime), status(&runtime).memory_peak), (Some(()), (0, 0), 0));
}

fn reductions_and_commuting_work_on_devices<D: Rig>() {
    let runtime = builder(&D::pair()).build().unwrap();
    let sum = Reduction::new(|| 0_u64, |total, part| *total += part);
    // Its identity isn't zeros, and its order shows.
    let digits = Reduction::ordered(|| 1_u64, |number, digit| *number = 10 * *number + digit);
    let (mut totals, mut number, mut count) = ([5_u64; 2], 0, 0_u64);
    let outcome = runtime.scope(|flow| {
        let (totals, number, count) = (flow.data(&mut totals[..]), flow.data(&mut number), flow.data(&mut count));
        raise::<D>(flow, totals);
        for step in 0..300 {
            let worker = tasklane::WorkerId::new(step as u16 % 3);
            let task =
                flow.task(totals.reduce(&sum)).worker(worker).cpu(move |part| part.iter_mut().for_each(|x| *x += step));
            task.on::<D>(move |queue, part| raise_by(queue, part, step)).submit();
            raising::<D, _>(flow.task(count.commute()).worker(worker)).cpu(|count| *count += 1).submit();
            if step < 8 {
                let task = flow.task(number.reduce(&digits)).worker(worker).cpu(move |digit| *digit += step);
                task.on::<D>(move |queue, digit| raise_by(queue, digit, step)).submit();
            }
        }
        raise::<D>(flow, totals);
    });
    assert_eq!((outcome.ok(), totals, number, count), (Some(()), [44_857; 2], 12_345_678, 300));
}

fn a_released_datum_leaves_the_device<D: Rig>() {
    let ((runtime, _), mut borrowed) = (lone::<D>(), 1_u64);
    let outcome = runtime.try_scope(|flow| {
        for datum in [flow.data(&mut borrowed), flow.own(2)] {
            raise::<D>(flow, datum);
            flow.release(datum)?;
        }
        flow.wait().map(|()| (copies(&runtime), status(&runtime).memory_used))
    });
    assert_eq!((outcome.unwrap(), borrowed), (((2, 1), 0), 2));
}

fn data_are_home_after_an_error_and_after_a_leaked_guard<D: Rig>() {
    let ((runtime, _), mut values) = (lone::<D>(), [0_u64; 2]);
    let outcome = runtime.try_scope(|flow| {
        let halves = flow.chunks(flow.data(&mut values[..]), Split::Parts(2))?;
        halves.iter().for_each(|&half| raise::<D>(flow, half));
        std::mem::forget(flow.read(halves[0])?);
        flow.task(()).try_run(|()| Err("as planned".into()));
        Ok(())
    });
    assert_eq!((outcome.is_err(), values, status(&runtime).memory_used), (true, [1, 1], 0));

    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        runtime.scope(|flow| {
            raise::<D>(flow, flow.data(&mut values[..]));
            flow.wait().unwrap();
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert_eq!((outcome.is_err(), values), (true, [2, 2]));
}

#[test]
fn linked_devices_copy_straight_across() {
    // Only the second can copy from the other.
    let (runtime, mut value) = (builder(&Mock::pair()).build().unwrap(), 0_u64);
    let outcome = runtime.scope(|flow| {
        let value = flow.data(&mut value);
        [FIRST, SECOND, FIRST].map(|worker| raising::<Mock, _>(flow.task(value.update()).worker(worker)).submit())
    });
    let traffic =
        runtime.devices().into_iter().map(|it| [it.uploads, it.downloads, it.peer_copies].map(|link| link.copies));
    assert_eq!((outcome.is_ok(), value, traffic.collect()), (true, 3, vec![[2, 1, 0], [0, 1, 1]]));
}

#[test]
fn an_unordered_reduction_keeps_its_accumulator_on_the_device() {
    let ((runtime, _), mut total) = (lone::<Mock>(), 0_u64);
    let sum = Reduction::new(|| 0, |total, part| *total += part);
    let outcome = runtime.scope(|flow| {
        let total = flow.data(&mut total);
        for _ in 0..200 {
            flow.task(total.reduce(&sum)).on::<Mock>(|queue, part| raise_by(queue, part, 1)).submit();
        }
    });
    assert!(outcome.is_ok() && total == 200 && copies(&runtime) <= (4, 4), "{:?}", copies(&runtime));
}

#[test]
fn an_eviction_that_a_write_overtakes_never_lands_on_the_newer_values() {
    let (devices, mut values, gate) = (Mock::pair(), [0_u64; 64], Tally::default());
    let runtime = builder(&devices).device_memory(512).build().unwrap();
    let outcome = runtime.try_scope(|flow| {
        let whole = flow.data(&mut values[..]);
        raising::<Mock, _>(flow.task(flow.chunks(whole, Split::Parts(2))?[0].update()).worker(SECOND)).submit();
        flow.wait()?;
        devices[1].driver().hold(Step::Download);
        let task = flow.task(whole.write()).worker(FIRST);
        task.on::<Mock>(|queue, whole| {
            gate.meet(2);
            launch(queue, "count", 64, &[&whole, &64_u64, &1000_u64])
        })
        .submit();
        gate.reach(1);
        raising::<Mock, _>(flow.task(flow.own_slice(vec![0_u64; 64]).update()).worker(SECOND)).submit();
        eventually(|| devices[1].driver().is_holding());
        gate.add();
        eventually(|| flow.context().finished_by(FIRST).unwrap() == 1);
        expect(flow.read_timeout(whole, 10 * BRIEFLY), ErrorKind::TimedOut, &[]);
        devices[1].driver().release(Step::Download);
        Ok(())
    });
    assert!(outcome.is_ok() && values.into_iter().eq(1000..1064));
}
