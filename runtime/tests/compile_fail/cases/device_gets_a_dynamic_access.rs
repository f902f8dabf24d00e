fn offer<D: tasklane::devices::Driver>(flow: &tasklane::Flow<'static, 'static>, mode: tasklane::access::AccessMode) {
    flow.task(flow.own(1_u32).access(mode)).on::<D>(|_, _| Ok(())).submit();
}

fn main() {}
