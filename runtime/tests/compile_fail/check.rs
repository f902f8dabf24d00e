//! Programs that would race or dangle don't compile. `TRYBUILD=overwrite` renews the expected messages.

#[test]
fn unsound_programs_do_not_compile() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
