fn main() {
    let runtime = tasklane::Runtime::new().unwrap();
    runtime.flow().own(std::cell::Cell::new(1));
}
