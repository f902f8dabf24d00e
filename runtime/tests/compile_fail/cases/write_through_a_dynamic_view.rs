fn main() {
    let flow = tasklane::Runtime::new().unwrap().flow();
    flow.task(flow.own(1_u32).access(tasklane::access::AccessMode::Read)).run(|x| *x = 2);
}
