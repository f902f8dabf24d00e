fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let mut x = 1;
    let _ = runtime.scope(|flow| {
        flow.data(&mut x);
        x = 2;
    });
}
