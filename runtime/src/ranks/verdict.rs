//! How the ranks come to one outcome. Rank 0 is the *chair*.
//!
//! At a wait each rank finishes its own tasks and sends the chair a report. The chair checks that each pair of ranks has had
//! the same dealings, and sends all the earliest failure. An abort also goes by way of the chair, so it can't overtake that.
//!
//! Ranks whose programs differ may never get to a wait. So a chair that has been stuck for a while asks the others, and each
//! answers when it is stuck too. If two rounds of answers are the same, and all that was sent has been received, then there
//! was a moment between them at which no rank could move and no message was on its way.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tasklane_comm::{Comm, Rank};

use super::{
    link::{Link, LinkGuard, diverged},
    wire::{Entry, kind},
};
use crate::{
    base::{Error, ErrorKind, Instant, now},
    schedule::TaskGroup,
};

const CHAIR: Rank = Rank(0);
/// How long the chair is stuck before it asks, and between rounds.
const PATIENCE: Duration = Duration::from_millis(100);
/// How many ranks an error lists.
const LISTED: usize = 8;

/// An error, as it goes to another rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fault {
    kind: usize,
    rank: Option<usize>,
    task: Option<String>,
    text: String,
    counts: [u64; 2],
}

impl Fault {
    pub(super) fn of(error: &Error) -> Self {
        Self {
            kind: ErrorKind::ALL.iter().position(|&kind| kind == error.kind()).unwrap_or(0),
            rank: error.rank().map(|rank| rank.0),
            task: error.task_name().map(String::from),
            text: error.account(),
            counts: [error.other_failures(), error.skipped()],
        }
    }

    fn into_error(self) -> Error {
        let Self { kind, rank, task, text, counts: [others, skipped] } = self;
        let error =
            Error::new(ErrorKind::ALL.get(kind).copied().unwrap_or(ErrorKind::Failed), text).of_remote_task(task);
        rank.map(Rank).into_iter().fold(error.with_counts(others, skipped), Error::on_rank)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is only numbers and text")
    }

    pub(super) fn decode(bytes: &[u8]) -> Error {
        serde_json::from_slice(bytes).map_or_else(Error::other, Self::into_error)
    }
}

/// All that a rank has had to do with one other.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Dealings {
    pub(super) peer: usize,
    pub(super) count: u64,
    pub(super) digest: u64,
    /// The source line of the last.
    pub(super) last: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(super) is_last: bool,
    /// The earliest, with its place in the program.
    pub(super) failure: Option<(u64, Fault)>,
    pub(super) failures: u64,
    pub(super) skipped: u64,
    /// How many data have been registered, and a digest of their shapes and owners.
    pub(super) data: [u64; 2],
    /// By peer, and only those that there are.
    pub(super) dealings: Vec<Dealings>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Answer {
    counts: [u64; 2],
    /// Changes when the rank submits or finishes a task.
    mark: [u64; 2],
    /// Some of its tasks await an event.
    is_gated: bool,
    awaited: String,
}

#[derive(Clone, Serialize, Deserialize)]
enum ControlMessage {
    Abort(Fault),
    Report(Report),
    Verdict {
        is_last: bool,
        fault: Option<Fault>,
    },
    Question,
    /// Nothing can move until an event, so a submitter that is waiting for room may go on: it could be the one to bring that about.
    Grace,
    Answer(Answer),
}

impl ControlMessage {
    fn is_counted(&self) -> bool {
        !matches!(self, Self::Question | Self::Answer(_))
    }
}

pub(crate) struct Council {
    /// Whether it was the last, and what it says.
    verdict: Option<(bool, Option<Fault>)>,
    is_asked: bool,
    has_grace: bool,
    /// The rest is the chair's.
    reports: Vec<Option<Report>>,
    /// The answers so far, while a round is open.
    round: Option<Vec<Option<Answer>>>,
    last_round: Vec<Answer>,
    last_asked: Instant,
}

impl Council {
    pub(super) fn new(comm: &Comm) -> Self {
        let reports = vec![None; if comm.rank() == CHAIR { comm.size() } else { 0 }];
        Self {
            verdict: None,
            is_asked: false,
            has_grace: false,
            reports,
            round: None,
            last_round: Vec::new(),
            last_asked: now(),
        }
    }
}

impl Link {
    pub(super) fn report(&self, flow: &TaskGroup, report: Report) {
        self.lock(flow).tell(CHAIR, ControlMessage::Report(report));
    }

    /// The verdict on the last report, if it is in. An abort stands for any but that on the flow's end.
    pub(super) fn verdict(&self, flow: &TaskGroup, is_last: bool) -> Option<Result<Option<Error>, Error>> {
        let state = &mut *self.lock(flow).state;
        match state.council.verdict.take().filter(|&(on_last, _)| on_last == is_last) {
            Some((_, fault)) => Some(Ok(fault.map(Fault::into_error))),
            None => state.abort.clone().filter(|_| !is_last || state.is_dead).map(Err),
        }
    }

    /// Whether the submitter has been told, since it last asked, that it may go past its bound.
    pub(super) fn take_grace(&self, flow: &TaskGroup) -> bool {
        std::mem::take(&mut self.lock(flow).state.council.has_grace)
    }

    /// What this rank is waiting for from another, as the end of a sentence.
    pub(super) fn awaited(&self, flow: &TaskGroup) -> Option<String> {
        self.lock(flow).awaited()
    }

    /// Why there is no verdict, as the end of a sentence. Only the chair knows whose reports are missing.
    pub(super) fn absentees(&self, flow: &TaskGroup) -> String {
        let guard = self.lock(flow);
        let missing = (0..).map(Rank).zip(&guard.state.council.reports).filter(|(_, report)| report.is_none());
        let names = Vec::from_iter(missing.take(LISTED).map(|(rank, _)| rank.to_string())).join(", ");
        let names =
            if names.is_empty() { format!("{CHAIR} can say which") } else { format!("it is waiting for {names}") };
        format!("with this rank's tasks finished, but not those of all the others; {names}")
    }

    /// For a submitter that has been in a wait with no time limit since `start`. `mark` is none unless all its tasks are
    /// waiting for other ranks or for events, and comes with whether any does the latter.
    pub(super) fn watch(&self, flow: &TaskGroup, start: Instant, mark: impl FnOnce() -> Option<([u64; 2], bool)>) {
        let mut guard = self.lock(flow);
        let (is_chair, council) = (guard.state.comm.rank() == CHAIR, &guard.state.council);
        let would_ask = is_chair && council.round.is_none() && now() - start.max(council.last_asked) >= PATIENCE;
        if !(would_ask || council.is_asked)
            || council.verdict.is_some()
            || guard.state.abort.is_some()
            || !guard.is_at_rest()
        {
            return;
        }
        let Some((mark, is_gated)) = mark() else { return };
        let awaited = guard.awaited().unwrap_or("has finished its tasks, and is in a wait or at the flow's end".into());
        let answer = Answer { counts: guard.state.counts, mark, is_gated, awaited };
        if would_ask {
            guard.state.council.round = Some(vec![None; guard.state.comm.size()]);
            guard.tell_all(&ControlMessage::Question);
        }
        guard.state.council.is_asked = false;
        guard.tell(CHAIR, ControlMessage::Answer(answer));
    }
}

impl LinkGuard<'_> {
    fn tell(&mut self, to: Rank, note: ControlMessage) {
        if to == self.state.comm.rank() {
            return self.heed(to, note);
        } else if self.state.is_dead {
            return;
        }
        let text = serde_json::to_vec(&note).expect("it is only numbers and text");
        self.append(to, Entry { kind: kind::NOTE, len: text.len() as u64, ..Entry::default() }).extend(text);
        self.state.counts[0] -= u64::from(!note.is_counted());
    }

    fn tell_all(&mut self, note: &ControlMessage) {
        self.state.comm.ranks().for_each(|to| self.tell(to, note.clone()));
    }

    pub(super) fn spread_abort(&mut self, fault: Fault) {
        match self.state.comm.rank() {
            CHAIR => self.tell_all(&ControlMessage::Abort(fault)),
            _ => self.tell(CHAIR, ControlMessage::Abort(fault)),
        }
    }

    pub(super) fn hear(&mut self, from: Rank, text: &[u8]) {
        match serde_json::from_slice::<ControlMessage>(text) {
            Ok(note) => {
                self.state.counts[1] -= u64::from(!note.is_counted());
                self.heed(from, note);
            }
            Err(_) => self.abort(diverged(format!("{from} was built with another release of tasklane"))),
        }
    }

    fn heed(&mut self, from: Rank, note: ControlMessage) {
        if !matches!(note, ControlMessage::Report(_) | ControlMessage::Answer(_)) {
            self.flow.parker().unpark();
        }
        let council = &mut self.state.council;
        match note {
            ControlMessage::Abort(fault) => self.abort(fault.into_error()),
            ControlMessage::Verdict { is_last, fault } => council.verdict = Some((is_last, fault)),
            ControlMessage::Grace => council.has_grace = true,
            ControlMessage::Question => council.is_asked = true,
            ControlMessage::Report(report) => {
                council.reports[from.0] = Some(report);
                if council.reports.iter().all(Option::is_some) {
                    self.judge();
                }
            }
            ControlMessage::Answer(answer) => {
                council.round.iter_mut().for_each(|round| round[from.0] = Some(answer.clone()));
                if let Some(round) = council.round.take_if(|round| round.iter().all(Option::is_some)) {
                    self.weigh(round.into_iter().flatten().collect());
                }
            }
        }
    }

    fn judge(&mut self) {
        let reports: Vec<_> = self.state.council.reports.iter().flatten().cloned().collect();
        if self.state.abort.is_none()
            && let Some(difference) = difference(&reports)
        {
            self.abort(diverged(difference));
        }
        let is_last = reports.iter().all(|report| report.is_last);
        if self.state.abort.is_some() && !is_last {
            return;
        }
        let (failures, skipped) =
            reports.iter().fold((0, 0), |sums, report| (sums.0 + report.failures, sums.1 + report.skipped));
        let first = reports.into_iter().filter_map(|report| report.failure).min_by_key(|&(place, _)| place);
        let first = first.map(|(_, fault)| Fault { counts: [failures.saturating_sub(1), skipped], ..fault });
        let fault = first.or_else(|| self.state.abort.as_ref().map(Fault::of));
        self.state.council.reports.fill(None);
        self.tell_all(&ControlMessage::Verdict { is_last, fault });
    }

    fn weigh(&mut self, answers: Vec<Answer>) {
        let [sent, received] = [0, 1].map(|way| answers.iter().map(|answer| answer.counts[way]).sum::<u64>());
        let council = &mut self.state.council;
        let is_stuck = sent == received && answers == council.last_round;
        if is_stuck && !answers.iter().any(|answer| answer.is_gated) {
            let mut waits: Vec<_> = answers.iter().enumerate().collect();
            waits.sort_by_key(|(_, answer)| !answer.awaited.starts_with("awaits"));
            let waits: Vec<_> =
                waits.iter().take(LISTED).map(|&(rank, answer)| format!("{} {}", Rank(rank), answer.awaited)).collect();
            return self.abort(diverged(format!("none can go on, since {}", waits.join(", and "))));
        }
        (council.last_round, council.last_asked) = (answers, now());
        if is_stuck {
            self.tell_all(&ControlMessage::Grace);
        }
    }
}

/// Where the reports show that the ranks have not run one program.
fn difference(reports: &[Report]) -> Option<String> {
    let (first, nothing) = (reports.first()?, Dealings { last: "none".into(), ..Dealings::default() });
    for (rank, report) in (0..).map(Rank).zip(reports) {
        if report.data != first.data {
            let (theirs, ours) = (report.data[0], first.data[0]);
            return Some(format!(
                "{rank} has registered {theirs} data and {CHAIR} {ours}, or with other shapes or owners"
            ));
        }
        for ours in &report.dealings {
            let all = &reports.get(ours.peer)?.dealings;
            let theirs = all.binary_search_by_key(&rank.0, |theirs| theirs.peer).map_or(&nothing, |at| &all[at]);
            if (ours.count, ours.digest) != (theirs.count, theirs.digest) {
                let side = |rank, side: &Dealings| format!("{} on {rank} (the last: {})", side.count, side.last);
                let (here, there) = (side(rank, ours), side(Rank(ours.peer), theirs));
                return Some(format!(
                    "the uses that two ranks make of each other's data aren't the same: {here}, and {there}"
                ));
            }
        }
        if report.is_last != first.is_last {
            let (ends, waits) = if report.is_last { (rank, CHAIR) } else { (CHAIR, rank) };
            return Some(format!("{waits} is in a wait while {ends} is at the flow's end"));
        }
    }
    None
}
