fn main() {
    let value = tasklane::Unshared::new(std::rc::Rc::new(1_u32));
    tasklane::Runtime::new().unwrap().flow().own(value);
}
