fn main() {
    let flow = tasklane::Runtime::new().unwrap().flow();
    let _ = flow.task(flow.own(0));
}
