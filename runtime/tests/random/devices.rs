//! The same programs, with their tasks spread over the CPU and two devices.

use fastrand::Rng;
use tasklane::{MatrixBuf, Runtime, policy::Builtin};

use crate::{
    check_with, parallel,
    program::{Mode, Program, Recipe, Step},
    rig::{Rig, mock::Mock, on_every_driver},
    seeds, sequential,
};

on_every_driver!(random_programs_give_the_sequential_result_on_the_cpu_and_two_devices);

/// The small cap holds the largest task's buffers, and little more.
const ROOMY: usize = 1 << 20;
const TIGHT: usize = 12 << 10;

/// Runtimes with two cores and two devices, each with its cap on a device's memory.
fn runtimes<D: Rig>() -> impl Iterator<Item = (Runtime, usize)> {
    let (devices, shuffle) = (D::pair(), Builtin::Shuffle { seed: 3 });
    let cases = [
        (shuffle, 1024, ROOMY),
        (shuffle, 16, TIGHT),
        (Builtin::EarliestFinish, 1024, TIGHT),
        (Builtin::Central, 3, ROOMY),
    ];
    cases.into_iter().map(move |(policy, window, cap)| {
        let builder = Runtime::builder().workers(2).policy(policy).window(window).device_memory(cap);
        (devices.iter().cloned().fold(builder, |builder, device| builder.device(device)).build().unwrap(), cap)
    })
}

fn random_programs_give_the_sequential_result_on_the_cpu_and_two_devices<D: Rig>() {
    for (case, (runtime, cap)) in (0..).zip(runtimes::<D>()) {
        (0..seeds() / 3).for_each(|seed| drop(check_with::<D>(&runtime, 4 * seed + case, seed % 3 == 0)));
        for device in runtime.devices() {
            assert!(runtime.default_context().finished_by(device.worker).unwrap() > 0 && device.downloads.copies > 0);
            assert!(device.memory_used == 0 && device.memory_peak <= cap, "{device:?}");
        }
    }
}

/// Cancels part of the way through. A guard gives the sequential value before that and none after it, and the data come
/// home as the tasks that did run have left them. Returns how many tasks ran, and how many were dropped.
fn check_cancelled(runtime: &Runtime, seed: u64) -> [usize; 2] {
    let mut rng = Rng::with_seed(seed);
    let shapes: Vec<_> = (0..rng.usize(2..8)).map(|_| (rng.usize(1..9), rng.usize(1..5))).collect();
    let mut program = Program::generate(&mut rng, &shapes, Recipe { steps: 60, depth: 0, failures: false });
    // A guard just before the cancellation sees to it that some tasks are over, while others are under way.
    let cancel_at = rng.usize(program.steps.len() / 2..program.steps.len());
    program.steps.insert(cancel_at - 1, Step::Peek(rng.usize(..shapes.len())));
    program.steps.extend((0..shapes.len()).flat_map(|root| [Step::Peek(root), Step::Poke(root)]));
    let fill = |&(rows, columns): &(usize, usize)| MatrixBuf::from_fn(rows, columns, |_, _| rng.u64(..)).unwrap();
    let mut expected: Vec<_> = shapes.iter().map(fill).collect();
    let mut actual = expected.clone();

    let (meaning, _) = sequential::run(&program, &mut expected.clone());
    let roots = actual.iter_mut().map(|root| &mut **root).collect();
    let outcome = parallel::run_on::<Mock>(runtime, None, Some(cancel_at), &program, roots);
    let early = program.steps[..cancel_at].iter().filter(|step| matches!(step, Step::Peek(_))).count();
    assert_eq!(outcome.peeks[..early], meaning.peeks[..early], "seed {seed} on {runtime:?}");
    assert!(outcome.peeks[early..].iter().all(Option::is_none), "seed {seed} on {runtime:?}");

    program.steps.truncate(cancel_at);
    program.steps.retain(|step| !matches!(step, Step::Task(task) if !outcome.ran[task.number]));
    sequential::run(&program, &mut expected);
    for part in maybe_unmerged(&program).into_iter().map(|part| &program.parts[part]) {
        for column in part.columns.clone() {
            actual[part.root].column_mut(column)[part.rows.clone()].fill(0);
            expected[part.root].column_mut(column)[part.rows.clone()].fill(0);
        }
    }
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert_eq!(actual.into_vec(), expected.into_vec(), "seed {seed} on {runtime:?}");
    }
    let ran = outcome.ran.iter().filter(|&&ran| ran).count();
    [ran, outcome.ran.len() - ran]
}

/// The parts whose reductions cancelling may have left unmerged, in a program of only the steps that were carried out. A
/// later step that uses such a part in another way shows that the merge was over.
fn maybe_unmerged(program: &Program) -> Vec<usize> {
    let mut open = Vec::new();
    for step in &program.steps {
        let accesses = match step {
            Step::Task(task) => task.accesses.clone(),
            &Step::Peek(part) | &Step::Poke(part) => vec![(part, Mode::Read)],
            Step::Split { .. } | Step::Wait => Vec::new(),
        };
        for (part, mode) in accesses.into_iter().filter(|&(_, mode)| mode != Mode::Scratch) {
            open.retain(|&reduced| !program.overlap(reduced, part));
            open.extend(matches!(mode, Mode::Reduce | Mode::ReduceInOrder).then_some(part));
        }
    }
    open
}

#[test]
fn a_cancelled_program_shows_no_wrong_value_and_loses_no_result_of_a_task_that_ran() {
    for (case, (runtime, _)) in (0..).zip(runtimes::<Mock>()) {
        let counts: Vec<_> = (0..seeds()).map(|seed| check_cancelled(&runtime, 4 * seed + case)).collect();
        assert!(counts.iter().any(|&[ran, dropped]| ran > 0 && dropped > 0));
        assert!(runtime.devices().iter().all(|device| device.memory_used == 0));
    }
}
