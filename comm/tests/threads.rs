//! What happens when the system refuses a rank its thread. The test runs itself again, in a process that has a limit.
#![cfg(all(target_os = "linux", feature = "std", not(any(loom, tsan))))]

use std::{
    env,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tasklane_comm::ErrorKind;

const NAME: &str = "a_job_that_is_refused_a_thread_runs_no_rank_and_names_the_setting";

#[test]
fn a_job_that_is_refused_a_thread_runs_no_rank_and_names_the_setting() {
    if env::var_os("IS_LIMITED").is_none() {
        // The stacks of 1,024 ranks take 8 GiB, and the limit is 1 GiB.
        let mut child = Command::new("sh");
        child.args(["-c", r#"ulimit -v 1048576 && exec "$@""#, "sh"]).arg(env::current_exe().unwrap()).arg(NAME);
        let output = child.env("IS_LIMITED", "1").env("TASKLANE_RANKS", "1024").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        return;
    }
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let outcome = tasklane_comm::run(move |_| {
        counted.fetch_add(1, Relaxed);
        Ok(())
    });
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::System && error.to_string().contains("TASKLANE_RANKS"), "{error:?}");
    // Each thread had a share of the function, so none is left.
    assert_eq!((calls.load(Relaxed), Arc::strong_count(&calls)), (0, 1));
}
