//! Tasks that commute, and that all become ready together.

use std::{ops::Range, time::Duration};

use tasklane::{Handle, WorkerId, each};

use crate::{
    Dimension,
    setup::{Program, Submit, builder, counters, run_held_on, work_for},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "commutes/one_datum", items: 6_000, run: |n| contend(n, one_datum) },
    Dimension { name: "commutes/two_of_three", items: 6_000, run: |n| contend(n, two_of_three) },
    Dimension { name: "commutes/two_of_three_and_own", items: 6_000, run: |n| contend(n, two_of_three_and_own) },
    Dimension { name: "commutes/hub_and_spokes", items: 6_000, run: |n| contend(n, hub_and_spokes) },
    Dimension { name: "commutes/random_pairs", items: 6_000, run: |n| contend(n, random_pairs) },
    Dimension { name: "commutes/random_triples", items: 6_000, run: |n| contend(n, random_triples) },
    Dimension { name: "commutes/tied_pairs", items: 6_000, run: |n| contend(n, tied_pairs) },
    Dimension { name: "commutes/one_with_all", items: 6_000, run: |n| contend(n, one_with_all) },
    Dimension { name: "commutes/few_with_all", items: 6_000, run: |n| contend(n, few_with_all) },
];

/// Long enough that tasks meet each other's locks.
const BODY: Duration = Duration::from_micros(1);

fn contend(tasks: usize, submit: Submit) {
    run_held_on(&builder().workers(4).build().unwrap(), tasks, submit);
}

fn commute_on(program: &Program, data: impl IntoIterator<Item = Handle<'static, u64>>) {
    program.task(each(data.into_iter().map(|datum| datum.commute()))).run(|_| work_for(BODY));
}

/// Different numbers from a range, which isn't empty.
fn distinct<const N: usize>(rng: &mut fastrand::Rng, range: Range<usize>) -> [usize; N] {
    loop {
        let numbers = [(); N].map(|()| rng.usize(range.clone()));
        if (1..N).all(|index| !numbers[..index].contains(&numbers[index])) {
            return numbers;
        }
    }
}

fn one_datum(program: &Program, tasks: usize) {
    let datum = program.flow.own(0);
    (0..tasks).for_each(|_| commute_on(program, [datum]));
}

pub fn two_of_three(program: &Program, tasks: usize) {
    let data = counters(&program.flow, 3);
    (0..tasks).for_each(|task| commute_on(program, [data[task % 3], data[(task + 1) % 3]]));
}

/// No two tasks have the same set of data.
fn two_of_three_and_own(program: &Program, tasks: usize) {
    let data = counters(&program.flow, 3);
    (0..tasks).for_each(|task| commute_on(program, [program.flow.own(0), data[task % 3], data[(task + 1) % 3]]));
}

fn hub_and_spokes(program: &Program, tasks: usize) {
    let hub = program.flow.own(0);
    for spoke in counters(&program.flow, tasks / 2) {
        commute_on(program, [spoke]);
        commute_on(program, [spoke, hub]);
    }
}

fn random_pairs(program: &Program, tasks: usize) {
    let (data, mut rng) = (counters(&program.flow, 100), fastrand::Rng::with_seed(1));
    (0..tasks).for_each(|_| commute_on(program, distinct::<2>(&mut rng, 0..data.len()).map(|index| data[index])));
}

fn random_triples(program: &Program, tasks: usize) {
    let (data, mut rng) = (counters(&program.flow, 8), fastrand::Rng::with_seed(1));
    (0..tasks).for_each(|_| commute_on(program, distinct::<3>(&mut rng, 0..data.len()).map(|index| data[index])));
}

fn tied_pairs(program: &Program, tasks: usize) {
    let (data, mut rng) = (counters(&program.flow, 10), fastrand::Rng::with_seed(1));
    for _ in 0..tasks {
        let pair = distinct::<2>(&mut rng, 0..data.len()).map(|index| data[index].commute());
        program.task(pair).worker(WorkerId::new(rng.u16(..4))).run(|_| work_for(BODY));
    }
}

/// One task commutes on all the data, amid a task for each.
pub fn one_with_all(program: &Program, data: usize) {
    let data = counters(&program.flow, data);
    let (earlier, later) = data.split_at(data.len() / 10);
    earlier.iter().for_each(|&datum| commute_on(program, [datum]));
    commute_on(program, data.iter().copied());
    later.iter().for_each(|&datum| commute_on(program, [datum]));
}

/// A few tasks commute on all the data, each starting at another.
fn few_with_all(program: &Program, data: usize) {
    let mut data = counters(&program.flow, data);
    for _ in 0..8 {
        commute_on(program, data.iter().copied());
        data.rotate_left(5);
    }
}
