fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    runtime.scope(|flow| flow.task(()).run(|()| flow.cancel())).unwrap();
}
