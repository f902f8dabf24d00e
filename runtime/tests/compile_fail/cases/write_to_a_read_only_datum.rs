fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let x = 1;
    runtime.scope(|flow| flow.task(flow.data_ref(&x).update()).run(|x| *x = 2)).unwrap();
}
