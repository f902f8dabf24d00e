//! A progress bar, when standard error is a terminal.

use std::{
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use tasklane::Flow;

/// Shows the first rank's tasks finish, out of `total`, while `work` submits them and waits.
pub fn showing<R>(flow: &Flow<'_, '_>, total: u64, work: impl FnOnce() -> R) -> R {
    let bar = if flow.rank().0 == 0 { ProgressBar::new(total) } else { ProgressBar::hidden() };
    if bar.is_hidden() {
        return work();
    }
    bar.set_style(
        ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} tasks").expect("it is well formed"),
    );
    let (monitor, (working, ended)) = (flow.monitor(), mpsc::channel::<()>());
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(100)) == Err(Timeout) {
                bar.set_position(monitor.finished());
            }
            bar.finish_and_clear();
        });
        let _working = working;
        work()
    })
}
