//! Where one rank's receives meet the sends to it, by MPI's rules.

use std::{collections::VecDeque, vec::Vec};

use rustc_hash::FxHashSet;

use crate::{Envelope, backend::Pattern};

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
    pub(super) sends: VecDeque<(Envelope, S)>,
    pub(super) receives: VecDeque<(Pattern, R)>,
}

impl<S, R> Default for Mailbox<S, R> {
    fn default() -> Self {
        Self { sends: VecDeque::new(), receives: VecDeque::new() }
    }
}

impl<S, R> Mailbox<S, R> {
    /// Takes the oldest receive that accepts the message.
    pub(super) fn take_receive(&mut self, envelope: &Envelope) -> Option<R> {
        let index = self.receives.iter().position(|(pattern, _)| pattern.accepts(envelope))?;
        self.receives.remove(index).map(|(_, receive)| receive)
    }

    /// The place of a send that a receive may match: the oldest that it accepts, of any one sender.
    pub(super) fn find_send(&self, pattern: Pattern, dice: &mut Dice) -> Option<usize> {
        let mut accepted = self.sends.iter().enumerate().filter(|(_, (envelope, _))| pattern.accepts(envelope));
        if pattern.from.is_some() || dice.0.is_none() {
            return accepted.next().map(|(index, _)| index);
        }
        let mut senders = FxHashSet::default();
        let firsts: Vec<_> = accepted.filter(|(_, (envelope, _))| senders.insert(envelope.from)).collect();
        firsts.get(dice.choose(firsts.len())).map(|&(index, _)| index)
    }
}
