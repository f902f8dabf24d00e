fn offer<D: tasklane::devices::Driver>(runtime: &tasklane::Runtime) {
    let stash = std::sync::Mutex::new(None);
    _ = runtime.scope(|flow| flow.task(flow.own(1).read()).on::<D>(|_, x| Ok(*stash.lock().unwrap() = Some(x))).submit());
}

fn main() {}
