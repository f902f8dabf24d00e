fn main() {
    let flow = tasklane::Runtime::new().unwrap().flow();
    let count = flow.own(tasklane::Unshared::new(std::cell::Cell::new(1_u32)));
    flow.task(count.read()).run(|count| count.get_mut().set(2));
    flow.read(count).unwrap().get_mut().set(2);
}
