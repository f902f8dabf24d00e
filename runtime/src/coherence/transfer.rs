//! One copy between two memories, and waiting for it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{directory::Site, node::Block};
use crate::{
    Error,
    platform::{Instant, Mutex, now},
    schedule::bell::Bell,
};

/// The blocks are shared, so that they are neither evicted nor reused meanwhile.
pub(super) enum Route {
    Upload(Arc<Block>),
    Download(Arc<Block>),
    Peer { from: Arc<Block>, to: Arc<Block> },
}

pub(crate) struct Transfer(Mutex<State>);

struct State {
    /// Until a courier takes it.
    order: Option<(Site, Route)>,
    is_urgent: bool,
    outcome: Option<Result<(), Error>>,
    bells: SmallVec<[Arc<Bell<()>>; 1]>,
}

impl Transfer {
    pub(super) fn new(site: Site, route: Route) -> Arc<Self> {
        let state = State { order: Some((site, route)), is_urgent: false, outcome: None, bells: SmallVec::new() };
        Arc::new(Self(Mutex::new(state)))
    }

    pub(super) fn take_order(&self) -> Option<(Site, Route)> {
        self.0.lock().order.take()
    }

    pub(super) fn is_over(&self) -> bool {
        self.0.lock().outcome.is_some()
    }

    pub(super) fn complete(&self, outcome: Result<(), Error>) {
        let mut state = self.0.lock();
        state.outcome = Some(outcome);
        state.bells.drain(..).for_each(|bell| bell.ring());
    }

    /// Its outcome. If there is none yet, the bell will ring, and it goes ahead of those that nobody is waiting for.
    fn poll(self: &Arc<Self>, bell: &Arc<Bell<()>>) -> Option<Result<(), Error>> {
        let mut state = self.0.lock();
        if state.outcome.is_none() && !state.bells.iter().any(|other| Arc::ptr_eq(other, bell)) {
            state.bells.push(bell.clone());
        }
        if !std::mem::replace(&mut state.is_urgent, true) {
            state.order.iter().for_each(|(_, route)| route.courier().hurry(self.clone()));
        }
        state.outcome.clone()
    }
}

/// The transfers that must be over before an access can take its next step.
#[derive(Default)]
#[must_use]
pub(crate) struct Waits(SmallVec<[(Arc<Transfer>, Stake); 2]>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stake {
    /// The access fails with the transfer.
    Needed,
    InTheWay,
}

impl Waits {
    pub(super) fn push(&mut self, transfer: Arc<Transfer>, stake: Stake) {
        self.0.push((transfer, stake));
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether they are all over. If not, the bell will ring.
    pub(crate) fn are_over(&mut self, bell: &Arc<Bell<()>>) -> Result<bool, Error> {
        if self.is_empty() {
            return Ok(true);
        }
        let mut outcome = Ok(());
        self.0.retain(|(transfer, stake)| match transfer.poll(bell) {
            Some(Err(error)) if *stake == Stake::Needed => {
                outcome = Err(error);
                false
            }
            over => over.is_none(),
        });
        outcome.map(|()| self.is_empty())
    }

    /// Sleeps until they are over, or returns false at the deadline.
    pub(super) fn block(mut self, deadline: Option<Instant>) -> Result<bool, Error> {
        let bell = Arc::new(Bell::new());
        while !self.are_over(&bell)? {
            if deadline.is_some_and(|deadline| now() >= deadline) {
                return Ok(false);
            }
            bell.sleep(deadline);
        }
        Ok(true)
    }
}
