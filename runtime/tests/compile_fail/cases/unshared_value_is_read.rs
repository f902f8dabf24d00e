use std::cell::Cell;

fn main() {
    let flow = tasklane::Runtime::new().unwrap().flow();
    let count = flow.own(tasklane::Unshared::new(Cell::new(1_u32)));
    flow.task(count.read()).run(|count| count.set(2));
    flow.task(count.read()).run(|count| count.0.set(2));
    flow.task(count.read()).run(|count| drop(tasklane::Unshared::clone(count)));
}
