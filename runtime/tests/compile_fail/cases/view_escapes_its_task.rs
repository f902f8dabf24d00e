fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let (mut x, stash) = (1, std::sync::Mutex::new(None));
    runtime.scope(|flow| flow.task(flow.data(&mut x).read()).run(|x| *stash.lock().unwrap() = Some(x))).unwrap();
}
