//! The chain of dependent tasks that took longest. No number of workers, and no network, makes the run shorter.

use super::trace::Trace;

pub struct CriticalPath {
    /// Its work, in order.
    pub steps: Vec<usize>,
    pub length: f64,
}

impl CriticalPath {
    pub fn of(trace: &Trace) -> Self {
        let mut lengths = vec![0.0_f64; trace.steps.len()];
        let longest = |lengths: &[f64], steps: &[usize]| {
            steps.iter().copied().max_by(|&one, &other| lengths[one].total_cmp(&lengths[other]))
        };
        for &index in &trace.order {
            let step = &trace.steps[index];
            let own = if step.is_work() { step.length() } else { 0.0 };
            lengths[index] = own + longest(&lengths, &step.after).map_or(0.0, |before| lengths[before]);
        }
        let last = longest(&lengths, &trace.order);
        let back = std::iter::successors(last, |&step| longest(&lengths, &trace.steps[step].after));
        let mut steps = Vec::from_iter(back.filter(|&step| trace.steps[step].is_work()));
        steps.reverse();
        Self { steps, length: last.map_or(0.0, |last| lengths[last]) }
    }
}
