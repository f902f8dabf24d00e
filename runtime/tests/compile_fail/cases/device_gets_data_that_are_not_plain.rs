fn offer<D: tasklane::devices::Driver>(flow: &tasklane::Flow<'static, 'static>) {
    flow.task(flow.own(String::new()).read()).on::<D>(|_, _| Ok(())).submit();
}

fn main() {}
