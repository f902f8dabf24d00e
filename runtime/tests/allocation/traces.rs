//! Recording a trace, and writing it.

use std::{env, fs, path::PathBuf, process};

use crate::{
    assert_no_memory, builder,
    refusal::{alone, has_refused, refuse, refusing_all},
};

fn path(name: &str) -> PathBuf {
    env::temp_dir().join(format!("tasklane-allocation-{}-{name}.json", process::id()))
}

/// Counts the tasks in a trace, and removes its file.
fn count_tasks(path: PathBuf) -> usize {
    let text = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    serde_json::from_str::<serde::de::IgnoredAny>(&text).unwrap();
    text.matches(r#""cat":"task""#).count()
}

#[test]
fn a_trace_that_finds_no_memory_can_be_written_later() {
    const TASKS: usize = 30_000;
    let _alone = alone();
    let runtime = builder().trace(path("later")).build().unwrap();
    let flow = runtime.flow();
    let count = flow.own(0);
    (0..TASKS).for_each(|_| _ = flow.task(count.update()).run(|count| *count += 1));
    flow.wait().unwrap();

    assert_no_memory(&refusing_all(|| runtime.end_trace()).unwrap_err(), "write the trace");
    for nth in [1, 2, 3, 4, 10, 30, 50] {
        refuse(nth);
        assert_no_memory(&runtime.end_trace().unwrap_err(), "write the trace");
        assert!(has_refused());
    }
    runtime.end_trace().unwrap();
    assert_eq!(count_tasks(path("later")), TASKS);
}

#[test]
fn a_recording_that_finds_no_memory_stops_and_the_run_goes_on() {
    const FLOWS: usize = 20_000;
    let _alone = alone();
    let runtime = builder().trace(path("stops")).build().unwrap();
    runtime.scope(|flow| _ = flow.task(()).run(|()| ())).unwrap();
    // The opening of each flow is a note, and the list of those becomes large.
    refusing_all(|| (0..FLOWS).for_each(|_| runtime.scope(|_| ()).unwrap()));
    runtime.scope(|flow| _ = flow.task(()).run(|()| ())).unwrap();
    runtime.end_trace().unwrap();
    assert_eq!(count_tasks(path("stops")), 1);
}
