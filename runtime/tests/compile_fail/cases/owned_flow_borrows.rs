fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let (flow, mut x) = (runtime.flow(), 1);
    flow.data(&mut x);
}
