//! The runtimes and flows that the dimensions run on.

use std::{
    env, fs, process,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use tasklane::{Builder, Event, Flow, Handle, Runtime, TaskBuilder, access::Access};

pub type OwnedFlow = Flow<'static, 'static>;

/// Idle workers don't poll, since that would count as processor time.
pub fn builder() -> Builder {
    Runtime::builder().workers(2).devices("none").spin(Duration::ZERO)
}

pub fn runtime() -> Runtime {
    builder().build().unwrap()
}

pub fn counters(flow: &OwnedFlow, count: usize) -> Vec<Handle<'static, u64>> {
    (0..count).map(|_| flow.own(0)).collect()
}

/// Keeps a core busy.
pub fn work_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// A flow whose tasks may all be held behind one event.
pub struct Program {
    pub flow: OwnedFlow,
    gate: Option<Event>,
}

impl Program {
    /// Starts a task, which waits for the event if there is one.
    #[track_caller]
    pub fn task<A: Access<'static>>(&self, accesses: A) -> TaskBuilder<'_, 'static, A> {
        match &self.gate {
            Some(gate) => self.flow.task(accesses).after_event(gate),
            None => self.flow.task(accesses),
        }
    }
}

/// Submits the tasks for this many items.
pub type Submit = fn(&Program, usize);

/// Runs a program whose tasks start as soon as they can.
pub fn run(items: usize, submit: Submit) {
    run_on(&runtime(), items, submit);
}

pub fn run_on(runtime: &Runtime, items: usize, submit: Submit) {
    let program = Program { flow: runtime.flow(), gate: None };
    submit(&program, items);
    program.flow.wait().unwrap();
}

/// Runs a program whose tasks start only once all have been submitted, far past the window.
pub fn run_held(items: usize, submit: Submit) {
    run_held_on(&runtime(), items, submit);
}

pub fn run_held_on(runtime: &Runtime, items: usize, submit: Submit) {
    let (gate, trigger) = Event::new();
    let program = Program { flow: runtime.flow(), gate: Some(gate) };
    submit(&program, items);
    trigger.complete();
    program.flow.wait().unwrap();
}

/// Runs a program with a trace, and writes that to a file.
pub fn run_traced(items: usize, submit: Submit) {
    // A process empties a file only the first time that it traces to it.
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let file = env::temp_dir().join(format!("tasklane-growth-{}-{}.json", process::id(), FILES.fetch_add(1, Relaxed)));
    // The memory is faulted in beforehand, which would hide the cost of the items if there were much more.
    let runtime = builder().trace(&file).trace_memory((1 << 20) + 1024 * items).build().unwrap();
    run_on(&runtime, items, submit);
    runtime.end_trace().unwrap();
    fs::remove_file(file).unwrap();
}
