fn peek<'s, A: tasklane::access::Access<'s>>(access: &mut A) {
    access.visit(&mut |_, _, _| ());
}

fn main() {}
