fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    let _ = runtime.scope(|flow| {
        let local = 1;
        flow.task(()).run(|()| assert_eq!(local, 1));
    });
}
