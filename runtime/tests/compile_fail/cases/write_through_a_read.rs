fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let flow = runtime.flow();
    flow.task(flow.own(1).read()).run(|x| *x = 2);
}
