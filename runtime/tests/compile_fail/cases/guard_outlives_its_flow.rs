fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let flow = runtime.flow();
    let held = flow.read(flow.own(1)).unwrap();
    drop(flow);
    assert_eq!(*held, 1);
}
