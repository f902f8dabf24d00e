//! A rank's part in a trace's collective call. The first five algorithms are `SimGrid`'s, so that the times agree.

use core::iter::{empty, once, successors};
use std::boxed::Box;

use super::action::{Collective, Kind};

#[derive(Clone, Copy)]
pub(super) enum Step {
    Send(usize, u64),
    Receive(usize),
    /// Waits for all that has been started.
    Wait,
    Compute(f64),
}

pub(super) type Steps<'a> = Box<dyn Iterator<Item = Step> + 'a>;

fn send(to: usize, bytes: u64) -> [Step; 2] {
    [Step::Send(to, bytes), Step::Wait]
}

fn receive(from: usize) -> [Step; 2] {
    [Step::Receive(from), Step::Wait]
}

fn exchange(to: usize, bytes: u64, from: usize) -> [Step; 3] {
    [Step::Send(to, bytes), Step::Receive(from), Step::Wait]
}

/// 1, 2, 4, … below `end`.
fn powers_below(end: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..successors(Some(1), |power| Some(2 * power)).take_while(|&power| power < end).count()).map(|level| 1 << level)
}

pub(super) fn steps(call: &Collective, me: usize, size: usize) -> Steps<'_> {
    let part = |rank: usize| *call.parts.get(rank).unwrap_or(&call.parts[0]);
    let (bytes, root, cube) = (part(me), call.root, 1 << size.ilog2());
    let (ahead, behind) = (move |step| (me + step) % size, move |step| (me + size - step) % size);
    let others = (0..size).filter(move |&rank| rank != me);

    // In a binomial tree.
    let place = behind(root);
    let reach = if place == 0 { size } else { 1 << place.trailing_zeros() };
    let (parent, children) = ((place > 0).then(|| behind(reach)), powers_below(reach.min(size - place)).map(ahead));

    let steps: Steps<'_> = match call.kind {
        Kind::Barrier if me >= cube => Box::new(exchange(me - cube, 0, me - cube).into_iter()),
        Kind::Barrier => {
            let guest = (me + cube..size).take(1);
            let rounds = powers_below(cube).flat_map(move |bit| exchange(me ^ bit, 0, me ^ bit));
            Box::new(guest.clone().flat_map(receive).chain(rounds).chain(guest.flat_map(|guest| send(guest, 0))))
        }
        Kind::Broadcast => Box::new(
            parent.into_iter().flat_map(receive).chain(children.rev().flat_map(move |child| send(child, bytes))),
        ),
        Kind::Reduce if bytes == 0 => Box::new(empty()),
        Kind::Reduce => {
            Box::new(children.flat_map(receive).chain(parent.into_iter().flat_map(move |up| send(up, bytes))))
        }
        Kind::AllReduce if me < 2 * (size - cube) && me.is_multiple_of(2) => {
            Box::new(send(me + 1, bytes).into_iter().chain(receive(me + 1)))
        }
        Kind::AllReduce => {
            let pairs = size - cube;
            let (guest, corner) = if me < 2 * pairs { (Some(me - 1), me / 2) } else { (None, me - pairs) };
            let peers = powers_below(cube)
                .map(move |bit| corner ^ bit)
                .map(move |at| if at < pairs { 2 * at + 1 } else { at + pairs });
            let rounds = peers.flat_map(move |peer| exchange(peer, bytes, peer));
            Box::new(
                guest
                    .into_iter()
                    .flat_map(receive)
                    .chain(rounds)
                    .chain(guest.into_iter().flat_map(move |to| send(to, bytes))),
            )
        }
        Kind::AllToAll => Box::new((1..size).flat_map(move |step| {
            let (to, from) = if size == cube { (me ^ step, me ^ step) } else { (ahead(step), behind(step)) };
            exchange(to, part(to), from)
        })),
        Kind::AllGather => {
            Box::new((0..size - 1).flat_map(move |step| exchange(ahead(1), part(behind(step)), behind(1))))
        }
        Kind::Gather if me == root => Box::new(others.map(Step::Receive).chain(once(Step::Wait))),
        Kind::Gather => Box::new(send(root, bytes).into_iter()),
        Kind::Scatter if me == root => Box::new(others.map(move |to| Step::Send(to, part(to))).chain(once(Step::Wait))),
        Kind::Scatter => Box::new(receive(root).into_iter()),
        Kind::Scan => Box::new(powers_below(size).flat_map(move |step| {
            let upward = (me + step < size).then_some(Step::Send(me + step, bytes));
            upward.into_iter().chain(me.checked_sub(step).map(Step::Receive)).chain(once(Step::Wait))
        })),
    };
    Box::new(steps.chain((call.flops > 0.0).then_some(Step::Compute(call.flops))))
}
