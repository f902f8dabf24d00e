//! Finding that no rank can go on.
//!
//! Ranks whose programs differ may never get to a wait. So a coordinator that has been stuck for a while asks the
//! others, and each answers when it is stuck too. Suppose that two rounds of answers are the same, and all that was
//! sent has been received. Then there was a moment between the rounds at which no rank could move and no message was on
//! its way.

use std::{collections::BTreeMap, mem, time::Duration};

use serde::{Deserialize, Serialize};
use tasklane_comm::Rank;

use super::{LISTED_RANKS, Link, LinkGuard, control::ControlMessage};
use crate::{
    base::{Instant, now},
    ranks::{remote_error::diverged, report::COORDINATOR},
    schedule::TaskGroup,
};

/// How long the coordinator is stuck before it asks, and how long it waits between rounds.
const QUESTION_DELAY: Duration = Duration::from_millis(100);

/// The state of a rank that is stuck.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Answer {
    /// How many entries it has sent, and how many it has received.
    counts: [u64; 2],
    /// It changes when the rank submits or finishes a task.
    mark: [u64; 2],
    /// Some of its tasks await an event.
    #[serde(rename = "is_gated")]
    awaits_events: bool,
    /// What it is waiting for, as the end of a sentence.
    awaited: String,
}

pub(super) struct DeadlockSearch {
    /// The coordinator is waiting for this rank's answer.
    is_asked: bool,
    may_exceed_window: bool,
    /// The answers so far, while a round is open. Only the coordinator uses this field and those below.
    round: Option<BTreeMap<Rank, Answer>>,
    last_round: Vec<Answer>,
    last_asked: Instant,
}

impl DeadlockSearch {
    pub(super) fn new() -> Self {
        Self { is_asked: false, may_exceed_window: false, round: None, last_round: Vec::new(), last_asked: now() }
    }
}

impl Link {
    /// Whether the coordinator has said, since the last call, that the submitter may go past its window and its budget.
    pub(in crate::ranks) fn may_exceed_window(&self, group: &TaskGroup) -> bool {
        mem::take(&mut self.lock(group).state.deadlock.may_exceed_window)
    }

    /// Opens a round or answers one, if that is due and this rank is stuck. The submitter calls it in a wait that has
    /// no time limit, and that began at `start`.
    ///
    /// `mark` returns `None` unless every task is waiting for another rank or for an event. Otherwise it returns the
    /// answer's mark, and whether any task is waiting for an event.
    pub(in crate::ranks) fn detect_deadlock(
        &self,
        group: &TaskGroup,
        start: Instant,
        mark: impl FnOnce() -> Option<([u64; 2], bool)>,
    ) {
        let mut guard = self.lock(group);
        let (is_coordinator, search) = (guard.state.comm.rank() == COORDINATOR, &guard.state.deadlock);
        let would_ask =
            is_coordinator && search.round.is_none() && now() - start.max(search.last_asked) >= QUESTION_DELAY;
        if !(would_ask || search.is_asked)
            || guard.state.verdict.has_arrived()
            || guard.state.abort.is_some()
            || !guard.is_idle()
        {
            return;
        }
        let Some((mark, awaits_events)) = mark() else { return };
        let awaited =
            guard.describe_awaited().unwrap_or("has finished its tasks, and is in a wait or at the flow's end".into());
        let answer = Answer { counts: guard.state.counts, mark, awaits_events, awaited };
        if would_ask {
            guard.state.deadlock.round = Some(BTreeMap::new());
            guard.broadcast_control(&ControlMessage::Question);
        }
        guard.state.deadlock.is_asked = false;
        guard.send_control(COORDINATOR, ControlMessage::Answer(answer));
    }
}

impl LinkGuard<'_> {
    pub(super) fn receive_question(&mut self) {
        self.state.deadlock.is_asked = true;
    }

    pub(super) fn allow_exceeding_window(&mut self) {
        self.state.deadlock.may_exceed_window = true;
    }

    pub(super) fn receive_answer(&mut self, from: Rank, answer: Answer) {
        let (ranks, open) = (self.state.comm.size(), &mut self.state.deadlock.round);
        if let Some(round) = open {
            round.insert(from, answer);
        }
        if let Some(round) = open.take_if(|round| round.len() == ranks) {
            self.finish_round(round.into_values().collect());
        }
    }

    /// Aborts the flow if the ranks are stuck for good. If an event could free them, it lets their submitters go on.
    fn finish_round(&mut self, answers: Vec<Answer>) {
        let [sent, received] = [0, 1].map(|way| answers.iter().map(|answer| answer.counts[way]).sum::<u64>());
        let search = &mut self.state.deadlock;
        let is_stuck = sent == received && answers == search.last_round;
        if is_stuck && !answers.iter().any(|answer| answer.awaits_events) {
            let mut waits: Vec<_> = answers.iter().enumerate().collect();
            waits.sort_by_key(|(_, answer)| !answer.awaited.starts_with("awaits"));
            let waits: Vec<_> = waits
                .iter()
                .take(LISTED_RANKS)
                .map(|&(rank, answer)| format!("{} {}", Rank(rank), answer.awaited))
                .collect();
            return self.abort(diverged(format!("none can go on, since {}", waits.join(", and "))));
        }
        (search.last_round, search.last_asked) = (answers, now());
        if is_stuck {
            self.broadcast_control(&ControlMessage::ExceedWindow);
        }
    }
}
