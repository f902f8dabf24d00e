//! Where one rank's receives meet the sends to it, by MPI's rules.

use std::{iter, vec::Vec};

use crate::{
    Envelope, Rank,
    backend::Pattern,
    matching::{MatchQueue, Serial},
};

/// A wildcard's choice among up to this many senders is fair. Among more it is only random, since a fair one would have
/// to list them all.
const FAIR_SENDERS: usize = 32;

/// Settles what MPI leaves open. With the seed 0, the earliest always wins.
pub(super) struct Dice(Option<fastrand::Rng>);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self((seed != 0).then(|| fastrand::Rng::with_seed(seed)))
    }

    /// One of `count` choices, which are in the order of their coming.
    pub(super) fn choose(&mut self, count: usize) -> usize {
        self.0.as_mut().filter(|_| count > 1).map_or(0, |rng| rng.usize(..count))
    }

    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        self.0.iter_mut().for_each(|rng| rng.shuffle(items));
    }
}

/// No send here matches a receive here.
pub(super) struct Mailbox<S, R> {
    pub(super) sends: MatchQueue<Envelope, S>,
    pub(super) receives: MatchQueue<Pattern, R>,
}

impl<S, R> Default for Mailbox<S, R> {
    fn default() -> Self {
        Self { sends: MatchQueue::default(), receives: MatchQueue::default() }
    }
}

impl<S, R> Mailbox<S, R> {
    /// Takes the oldest receive that accepts the message.
    pub(super) fn take_receive(&mut self, envelope: &Envelope) -> Option<R> {
        self.receives.take(*envelope).map(|(_, receive)| receive)
    }

    /// A send that a receive may match: the oldest that it accepts, of any one sender.
    pub(super) fn find_send(&mut self, pattern: Pattern, dice: &mut Dice) -> Option<(Serial, Envelope)> {
        let from = if pattern.from.is_none() && dice.0.is_some() {
            Some(self.choose_sender(pattern.tag, dice)?)
        } else {
            pattern.from
        };
        self.sends.find(Pattern { from, ..pattern }).map(|(serial, envelope, _)| (serial, envelope))
    }

    /// One of the ranks that have sent a message with this tag, or with any if there is none.
    fn choose_sender(&mut self, tag: Option<u32>, dice: &mut Dice) -> Option<Rank> {
        let mut first_sender_from = |lowest: usize| {
            let ((found, sender), oldest) = self.sends.first_from((tag, Some(Rank(lowest))))?;
            (found == tag).then_some((oldest, sender?))
        };
        let senders = iter::successors(first_sender_from(0), |&(_, sender)| first_sender_from(sender.0 + 1));
        let mut senders = Vec::from_iter(senders.take(FAIR_SENDERS + 1));
        if let Some(&(_, beyond)) = senders.get(FAIR_SENDERS) {
            // Takes the first sender from a random rank on. The range is doubled until it has all the senders.
            let mut end = beyond.0;
            while first_sender_from(end).is_some() {
                end *= 2;
            }
            return Some(first_sender_from(dice.choose(end)).unwrap_or(senders[0]).1);
        }
        senders.sort_unstable();
        senders.get(dice.choose(senders.len())).map(|&(_, sender)| sender)
    }
}
