fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let flow = runtime.flow();
    let [a, b] = [1, 2].map(|order| flow.declare_matrix(order, order, |_, _| 0));
    flow.task((a.update(), b.update())).run(|(a, b)| std::mem::swap(a, b));
}
