//! A program as a flow.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tasklane::{Matrix, Reduction, Runtime, Split, each};

use crate::{
    Outcome,
    program::{Mode, Program, Step},
    work::{change, digest},
};

const EXCLUSIVE: &[Mode] = &[Mode::Write, Mode::Update, Mode::Commute];
const REDUCING: &[Mode] = &[Mode::Reduce, Mode::ReduceInOrder];

pub fn run(runtime: &Runtime, program: &Program, roots: Vec<&mut Matrix<u64>>) -> Outcome {
    let mut outcome = Outcome::default();
    let ran: Vec<_> = (0..program.tasks).map(|_| AtomicBool::new(false)).collect();
    let result = runtime.try_scope(|flow| {
        let add = |total: &mut u64, part: u64| *total = total.wrapping_add(part);
        let (sum, ordered_sum) = (Reduction::new(|| 0, add), Reduction::ordered(|| 0, add));
        let mut handles: Vec<_> = roots.into_iter().map(|root| flow.data(root)).collect();
        let mut ids = Vec::new();
        for step in &program.steps {
            match step {
                Step::Split { part, rows, columns } => {
                    handles.extend(flow.tiles(handles[*part], Split::At(rows), Split::At(columns))?.iter());
                }
                Step::Peek(part) => outcome.peeks.push(flow.read(handles[*part]).ok().map(|datum| digest(0, &datum))),
                Step::Poke(part) => {
                    drop(flow.update(handles[*part]).map(|mut datum| change(&mut datum, Mode::Update, 7)));
                }
                Step::Wait => flow.wait()?,
                Step::Task(task) => {
                    let reads = each(task.parts(&[Mode::Read]).map(|(part, _)| handles[part].read()));
                    let writes = task.parts(EXCLUSIVE).map(|(part, mode)| match mode {
                        Mode::Write => handles[part].write(),
                        Mode::Update => handles[part].update(),
                        _ => handles[part].commute(),
                    });
                    let reduction = |mode| if mode == Mode::Reduce { &sum } else { &ordered_sum };
                    let sums = each(task.parts(REDUCING).map(|(part, mode)| handles[part].reduce(reduction(mode))));
                    let scratch = each(task.parts(&[Mode::Scratch]).map(|(part, _)| handles[part].scratch()));
                    let builder = flow.task((reads, writes.collect::<Vec<_>>(), sums, scratch));
                    let builder = task.after.iter().fold(builder, |builder, &earlier| builder.after(ids[earlier]));
                    let ran = &ran[task.number];

                    let builder = builder.name(task.number.to_string()).priority(task.priority);
                    ids.push(builder.try_run(move |(reads, writes, sums, scratch)| {
                        assert!(!ran.swap(true, Relaxed));
                        if task.fails {
                            return Err("as planned".into());
                        } else if let Some(nested) = &task.nested {
                            assert_eq!(run(runtime, nested, writes.into_iter().collect()).failures, 0);
                            return Ok(());
                        }
                        let hash = reads.into_iter().fold(task.number as u64, digest);
                        let modes =
                            task.parts(EXCLUSIVE).chain(task.parts(REDUCING)).chain(task.parts(&[Mode::Scratch]));
                        for (datum, (part, mode)) in writes.into_iter().chain(sums).chain(scratch).zip(modes) {
                            let part = &program.parts[part];
                            assert_eq!((datum.rows(), datum.columns()), (part.rows.len(), part.columns.len()));
                            change(datum, mode, hash);
                        }
                        Ok(())
                    }));
                }
            }
        }
        Ok(())
    });
    outcome.ran = ran.into_iter().map(AtomicBool::into_inner).collect();
    if let Err(error) = result {
        assert!(error.to_string().contains("as planned"), "{error}");
        outcome.first_failure = error.task_name().map(String::from);
        (outcome.failures, outcome.skipped) = (error.other_failures() + 1, error.skipped());
    }
    outcome
}
