fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let mut x = 1;
    let _handle = runtime.scope(|flow| flow.data(&mut x));
}
