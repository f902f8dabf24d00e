//! The loop of a pool thread, and the steps that it shares with a waiter.

use std::sync::Arc;

use super::{
    Scheduler, Seat,
    bell::Bell,
    patience::{self, Patience, Stint},
    queues::{Desk, Filter},
    running,
};
use crate::task::block::Ready;

/// How many tasks a worker runs from its newest work before it serves older work once, so that nothing starves.
pub(super) const STREAK: u32 = 64;

impl Scheduler {
    /// Runs tasks, starting as a searcher, until there are none or the seat is wanted.
    pub(super) fn work(&self, mut seat: Seat, thread: &Arc<Bell<Seat>>) {
        let mut filter = Filter { flow: None, wanted: |_: &Ready| true };
        let mut search = Some(Patience::default());
        let mut next = None;
        let mut stint = Stint::default();
        loop {
            if seat.streak >= STREAK {
                seat.streak = 0;
                let older = self.queues.draw(&mut seat, &mut filter, 0).or_else(|| self.queues.oldest(&seat));
                self.prefer(&mut seat, older, &mut next);
            }
            next = next.or_else(|| self.queues.newest(&mut seat));
            if next.is_none() && stint.end_was_brisk() && self.lending.has_guests() {
                seat.retired.flush();
                patience::let_submitter_lead(self.settings.spin);
            }
            let task = self.find(&mut seat, next.take(), &mut filter);
            // After the task is found, so that one submitted during a pause can't slip through.
            if self.pool.wants_seat_back() {
                task.into_iter().for_each(|task| self.queues.push(&mut seat.deque, task));
                break;
            }
            if let Some(task) = task {
                if search.take().is_some() {
                    self.pool.stop_searching();
                    self.look_back();
                }
                stint.count_task();
                (seat, next) = self.run(seat, task);
            } else {
                seat.retired.flush();
                let patience = search.get_or_insert_with(|| {
                    self.pool.start_searching();
                    Patience::default()
                });
                if !patience.pause(self.settings.spin) {
                    break;
                }
            }
        }
        self.tidy(&mut seat);
        self.pool.vacate(seat, thread);
        if search.is_some() {
            self.pool.stop_searching();
        }
        self.look_back();
    }

    /// Makes `better`, if there is one, the next task, and queues the one that it displaces.
    #[inline]
    pub(super) fn prefer(&self, seat: &mut Seat, better: Option<Ready>, next: &mut Option<Ready>) {
        if let Some(better) = better {
            next.replace(better).into_iter().for_each(|displaced| self.queues.push(&mut seat.deque, displaced));
            self.announce();
        }
    }

    /// The best task for this seat: an urgent one, then the one handed on, its own, the backlog's, a stolen one, and last
    /// one of negative priority.
    #[inline]
    pub(super) fn find(
        &self,
        seat: &mut Seat,
        mut next: Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) -> Option<Ready> {
        let above = next.as_ref().map_or(0, Ready::priority).saturating_add(1);
        let urgent = self.queues.draw(seat, filter, above);
        self.prefer(seat, urgent, &mut next);
        next.or_else(|| self.queues.newest(seat)).or_else(|| {
            let task = self.queues.draw(seat, filter, 0).or_else(|| self.queues.steal(seat));
            let task = task.or_else(|| self.queues.draw(seat, filter, i32::MIN))?;
            // A batch is in no queue while it moves, so a searcher may have missed it.
            self.look_back();
            Some(task)
        })
    }

    /// Runs a task, and hands on the earliest of the successors that it made ready. The seat that comes back is another
    /// if the task gave this one up to wait.
    #[inline]
    pub(super) fn run(&self, mut seat: Seat, task: Ready) -> (Seat, Option<Ready>) {
        let Some(task) = task.take_turn() else { return (seat, None) };
        seat.retired.turn_to(&task);
        let (done, seat) = running::execute(task, Some(seat));
        let mut seat = seat.expect("a wait inside a task ends with a seat");
        seat.streak += 1;

        let (Desk { retired, deque, .. }, mut next, mut queued) = (&mut *seat, None, false);
        done.finish(retired, |task| {
            let displaced = if task.priority() == 0 { next.replace(task) } else { Some(task) };
            if let Some(task) = displaced {
                self.queues.push(deque, task);
                queued = true;
            }
        });
        if queued {
            self.announce();
        }
        (seat, next)
    }
}
