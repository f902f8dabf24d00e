//! The messages by which ranks agree on a verdict, an abort or a deadlock. All go to or from the coordinator.

use serde::{Deserialize, Serialize};
use tasklane_comm::Rank;

use super::{
    LinkGuard,
    deadlock::Answer,
    entry::{Entry, kind},
};
use crate::ranks::{
    remote_error::{RemoteError, diverged},
    report::Report,
};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum ControlMessage {
    Abort(RemoteError),
    Report(Report),
    Verdict {
        is_last: bool,
        fault: Option<RemoteError>,
    },
    /// Asks a rank to answer once it is stuck.
    Question,
    /// Nothing can move until an event happens. A submitter that is waiting for room in its window may go on, since it
    /// could be the one to trigger that event. Its name in messages is the one that released ranks use.
    #[serde(rename = "Grace")]
    ExceedWindow,
    Answer(Answer),
}

impl ControlMessage {
    /// Whether it counts as traffic when the ranks look for a deadlock. The messages of that search must not.
    fn is_counted(&self) -> bool {
        !matches!(self, Self::Question | Self::Answer(_))
    }
}

impl LinkGuard<'_> {
    /// Queues a message for another rank, or handles it at once if it is for this one.
    pub(super) fn send_control(&mut self, to: Rank, message: ControlMessage) {
        if to == self.state.comm.rank() {
            return self.handle_control(to, message);
        } else if self.state.is_closed {
            return;
        }
        let text = serde_json::to_vec(&message).expect("it is only numbers and text");
        self.append(to, Entry { kind: kind::CONTROL, len: text.len() as u64, ..Entry::default() }).extend(text);
        self.state.counts[0] -= u64::from(!message.is_counted());
    }

    pub(super) fn broadcast_control(&mut self, message: &ControlMessage) {
        self.state.comm.ranks().for_each(|to| self.send_control(to, message.clone()));
    }

    pub(super) fn receive_control(&mut self, from: Rank, text: &[u8]) {
        match serde_json::from_slice::<ControlMessage>(text) {
            Ok(message) => {
                self.state.counts[1] -= u64::from(!message.is_counted());
                self.handle_control(from, message);
            }
            Err(_) => self.abort(diverged(format!("{from} was built with another release of tasklane"))),
        }
    }

    fn handle_control(&mut self, from: Rank, message: ControlMessage) {
        if !matches!(message, ControlMessage::Report(_) | ControlMessage::Answer(_)) {
            self.group.parker().unpark();
        }
        match message {
            ControlMessage::Abort(fault) => self.abort(fault.into_error()),
            ControlMessage::Report(report) => self.receive_report(from, report),
            ControlMessage::Verdict { is_last, fault } => self.receive_verdict(is_last, fault),
            ControlMessage::Question => self.receive_question(),
            ControlMessage::Answer(answer) => self.receive_answer(from, answer),
            ControlMessage::ExceedWindow => self.allow_exceeding_window(),
        }
    }
}
