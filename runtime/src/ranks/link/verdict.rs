//! How the ranks agree on the outcome of a wait.
//!
//! Each rank finishes its own tasks and sends a report to the coordinator. The coordinator checks that each pair of
//! ranks agrees on the data that they have shared. It then sends every rank the *verdict*, which is the earliest
//! failure, if there is one.

use tasklane_comm::{Comm, Rank};

use super::{LISTED_RANKS, Link, LinkGuard, control::ControlMessage};
use crate::{
    base::Error,
    ranks::{
        remote_error::{RemoteError, diverged},
        report::{COORDINATOR, Report, find_divergence},
    },
    schedule::TaskGroup,
};

pub(super) struct VerdictState {
    /// The verdict that the submitter has yet to take: whether it is on the flow's end, and the failure.
    received: Option<(bool, Option<RemoteError>)>,
    /// The reports so far, by rank. It is empty except on the coordinator.
    reports: Vec<Option<Report>>,
    /// How many reports there are, and how many of those are from the flow's end.
    report_count: usize,
    last_count: usize,
}

impl VerdictState {
    pub(super) fn new(comm: &Comm) -> Self {
        let reports = vec![None; if comm.rank() == COORDINATOR { comm.size() } else { 0 }];
        Self { received: None, reports, report_count: 0, last_count: 0 }
    }

    /// Whether a verdict has come that the submitter has yet to take.
    pub(super) fn has_arrived(&self) -> bool {
        self.received.is_some()
    }
}

impl Link {
    pub(in crate::ranks) fn report(&self, group: &TaskGroup, report: Report) {
        self.lock(group).send_control(COORDINATOR, ControlMessage::Report(report));
    }

    /// Takes the verdict on this rank's report, if it has come. An abort ends the wait with an error, except at the
    /// flow's end, where the verdict still comes unless the link has closed.
    pub(in crate::ranks) fn take_verdict(
        &self,
        group: &TaskGroup,
        is_last: bool,
    ) -> Option<Result<Option<Error>, Error>> {
        let state = &mut *self.lock(group).state;
        match state.verdict.received.take().filter(|&(on_last, _)| on_last == is_last) {
            Some((_, fault)) => Some(Ok(fault.map(RemoteError::into_error))),
            None => state.abort.clone().filter(|_| !is_last || state.is_closed).map(Err),
        }
    }

    /// Says why there is no verdict, as the end of a sentence. Only the coordinator knows whose reports are missing.
    pub(in crate::ranks) fn describe_missing_reports(&self, group: &TaskGroup) -> String {
        let guard = self.lock(group);
        let missing = (0..).map(Rank).zip(&guard.state.verdict.reports).filter(|(_, report)| report.is_none());
        let names = Vec::from_iter(missing.take(LISTED_RANKS).map(|(rank, _)| rank.to_string())).join(", ");
        let names = if names.is_empty() {
            format!("{COORDINATOR} can say which")
        } else {
            format!("it is waiting for {names}")
        };
        format!("with this rank's tasks finished, but not those of all the others; {names}")
    }
}

impl LinkGuard<'_> {
    pub(super) fn receive_verdict(&mut self, is_last: bool, fault: Option<RemoteError>) {
        self.state.verdict.received = Some((is_last, fault));
    }

    pub(super) fn receive_report(&mut self, from: Rank, report: Report) {
        let VerdictState { reports, report_count, last_count, .. } = &mut self.state.verdict;
        *last_count += usize::from(report.is_last);
        match reports[from.0].replace(report) {
            Some(earlier) => *last_count -= usize::from(earlier.is_last),
            None => *report_count += 1,
        }
        if *report_count == reports.len() {
            self.decide_verdict();
        }
    }

    /// Runs on the coordinator, once it has a report from every rank.
    fn decide_verdict(&mut self) {
        let is_last = self.state.verdict.last_count == self.state.comm.size();
        // After an abort only the flow's end has a verdict, and each rank that was in a wait reports again.
        let must_wait = |guard: &Self| guard.state.abort.is_some() && !is_last;
        if must_wait(self) {
            return;
        }
        let reports: Vec<_> = self.state.verdict.reports.iter().flatten().cloned().collect();
        if self.state.abort.is_none()
            && let Some(difference) = find_divergence(&reports)
        {
            self.abort(diverged(difference));
        }
        if must_wait(self) {
            return;
        }
        let (failures, skipped) =
            reports.iter().fold((0, 0), |sums, report| (sums.0 + report.failures, sums.1 + report.skipped));
        let first = reports.into_iter().filter_map(|report| report.failure).min_by_key(|&(place, _)| place);
        let first = first.map(|(_, fault)| fault.with_counts(failures.saturating_sub(1), skipped));
        let fault = first.or_else(|| self.state.abort.as_ref().map(RemoteError::of));
        self.state.verdict.reports.fill(None);
        (self.state.verdict.report_count, self.state.verdict.last_count) = (0, 0);
        self.broadcast_control(&ControlMessage::Verdict { is_last, fault });
    }
}
