//! Deciding which workers to move.

use std::{cmp::Reverse, time::Duration};

use super::review::{Load, Review};
use crate::schedule::Context;

/// Decides where workers should go. A closure that takes a `&mut Review<'_>` is one.
///
/// ```
/// use tasklane::hypervisor::{Hypervisor, Limits, Review};
///
/// # let runtime = tasklane::Runtime::new()?;
/// let (rich, poor) = (runtime.default_context(), runtime.context("poor").build()?);
/// let charity = |review: &mut Review<'_>| {
///     let [from, to] = [0, 1].map(|index| review.loads()[index].clone());
///     if let Some(worker) = review.spare_worker(&from.context, &to.context).filter(|_| to.ready > 0) {
///         review.move_worker(worker, &from.context, &to.context, "it asked");
///     }
/// };
/// let _hypervisor =
///     Hypervisor::builder(charity).manage(&rich, Limits::default()).manage(&poor, Limits::default()).start()?;
/// poor.scope(|flow| flow.task(()).run(|()| println!("thank you")))?;
/// # Ok::<(), tasklane::Error>(())
/// ```
pub trait Strategy: Send + 'static {
    /// Called while there are events, or tasks waiting for workers: once a period, or every eighth while all the
    /// workers are busy. Without events the gaps double. It is also called whenever a marked task ends.
    ///
    /// It must not wait for tasks.
    fn review(&mut self, review: &mut Review<'_>);
}

impl<F: FnMut(&mut Review<'_>) + Send + 'static> Strategy for F {
    fn review(&mut self, review: &mut Review<'_>) {
        self(review);
    }
}

/// Moves a worker that has nothing to do to the context with the longest backlog for each of its workers.
///
/// A context that has ready tasks and no workers needn't wait for one to be idle: it takes one from the context that
/// has most, if that has several. Cores and devices are counted apart, and each goes only where there are tasks for it.
#[derive(Clone, Debug)]
pub struct Idle {
    patience: Duration,
}

impl Idle {
    /// Moves a worker once it has been idle for this long. The default is 500 µs.
    pub fn after(patience: Duration) -> Self {
        Self { patience }
    }
}

impl Default for Idle {
    fn default() -> Self {
        Self::after(Duration::from_micros(500))
    }
}

impl Strategy for Idle {
    fn review(&mut self, review: &mut Review<'_>) {
        let mut needs: Vec<_> = review.loads().iter().map(|load| (load.context.clone(), load.ready)).collect();
        loop {
            let size = |context: &Context| {
                review.loads().iter().find(|load| load.context == *context).map(|load| load.workers.len())
            };
            needs.retain(|&(_, backlog)| backlog > 0);
            needs.sort_by_cached_key(|(context, backlog)| {
                backlog.checked_div(size(context).unwrap_or(0) as u64).unwrap_or(u64::MAX)
            });
            let Some((to, backlog)) = needs.last_mut() else { return };
            let helped = self.give_idle_worker(review, to, *backlog) || give_to_starved(review, to, *backlog);
            *backlog = if helped { *backlog - 1 } else { 0 };
        }
    }
}

impl Idle {
    fn give_idle_worker(&self, review: &mut Review<'_>, to: &Context, backlog: u64) -> bool {
        // A context whose own workers of one sort aren't all busy has no use for more.
        let is_wanted = |worker| to.state().members_like(worker).iter().all(|peer| review.idle_for(peer).is_none());
        let candidates =
            review.loads().iter().filter(|load| load.ready == 0 || load.workers.len() > 1).filter_map(|load| {
                let worker = review.spare_among(&load.context, to, is_wanted)?;
                Some((review.idle_for(worker).filter(|&idle| idle >= self.patience)?, worker, load.context.clone()))
            });
        candidates.max_by_key(|&(idle, ..)| idle).is_some_and(|(idle, worker, from)| {
            review.move_worker(worker, &from, to, format!("idle for {idle:.1?}, beside a backlog of {backlog}"))
        })
    }
}

fn give_to_starved(review: &mut Review<'_>, to: &Context, backlog: u64) -> bool {
    let candidates = review.loads().iter().filter_map(|load| {
        let size = |context: &Context, worker| context.state().members_like(worker).iter().count();
        let worker =
            review.spare_among(&load.context, to, |worker| size(to, worker) == 0 && size(&load.context, worker) > 1)?;
        Some((size(&load.context, worker), worker, load.context.clone()))
    });
    candidates.min_by_key(|&(size, ..)| Reverse(size)).is_some_and(|(_, worker, from)| {
        review.move_worker(worker, &from, to, format!("no workers for a backlog of {backlog}"))
    })
}

/// Makes contexts finish together, from the flops that were [declared](super::Hypervisor::declare) for each and the
/// rate at which it is seen to do its tasks' [flops](crate::TaskBuilder::flops).
///
/// It moves a worker to the context that would finish last, if that brings the later of the two ends forward by a tenth
/// or more. It also does all that [`Idle`] does, which covers contexts that have finished or declared nothing.
#[derive(Clone, Debug, Default)]
pub struct Rate {
    idle: Idle,
}

impl Rate {
    /// Without a margin, noise in the rates would send a worker back and forth.
    const WORTHWHILE: f64 = 0.9;

    /// Returns whether it moved a worker.
    fn balance(review: &mut Review<'_>) -> bool {
        // Each context with the seconds that one worker would need for what is left.
        let work =
            |load: &Load| Some(load.remaining_flops as f64 / load.flops_per_second?).filter(|&seconds| seconds > 0.0);
        let known = || review.loads().iter().filter_map(|load| Some((load, work(load)?)));
        let end = |(load, work): (&Load, f64), change: f64| work / (load.workers.len() as f64 + change);

        let Some(late) =
            known().filter(|(load, _)| load.ready > 0).max_by(|&a, &b| end(a, 0.0).total_cmp(&end(b, 0.0)))
        else {
            return false;
        };
        let candidates =
            known().filter_map(|early| Some((early, review.spare_worker(&early.0.context, &late.0.context)?)));
        let Some((early, worker)) = candidates.min_by(|a, b| end(a.0, -1.0).total_cmp(&end(b.0, -1.0))) else {
            return false;
        };
        if end(early, -1.0).max(end(late, 1.0)) >= Self::WORTHWHILE * end(late, 0.0) {
            return false;
        }
        let reason = format!("they would have finished in {:.3} s and {:.3} s", end(early, 0.0), end(late, 0.0));
        let (from, to) = (early.0.context.clone(), late.0.context.clone());
        review.move_worker(worker, &from, &to, reason)
    }
}

impl Strategy for Rate {
    fn review(&mut self, review: &mut Review<'_>) {
        self.idle.review(review);
        while Self::balance(review) {}
    }
}

/// Resizes where the application says: when a task with a given [mark](crate::TaskBuilder::mark) ends, and before its
/// successors start. The task must be in one of the hypervisor's contexts.
///
/// ```
/// use tasklane::hypervisor::{Hypervisor, Limits, OnMark};
///
/// # let runtime = tasklane::Runtime::builder().workers(4).build()?;
/// let (mesh, solve) = (runtime.context("mesh").all_workers().build()?, runtime.context("solve").build()?);
/// let _hypervisor = Hypervisor::builder(OnMark::default().moving(1, 3, &mesh, &solve))
///     .manage(&mesh, Limits::default())
///     .manage(&solve, Limits::default())
///     .start()?;
/// mesh.scope(|flow| flow.task(()).mark(1).run(|()| println!("meshed")))?;
/// assert_eq!(solve.workers()?.len(), 3);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a strategy does nothing until it is given to a hypervisor"]
pub struct OnMark {
    rules: Vec<(u32, usize, Context, Context)>,
}

impl OnMark {
    /// Each time that a task with this `mark` ends, moves this many `workers`, or as many as the limits allow.
    pub fn moving(mut self, mark: u32, workers: usize, from: &Context, to: &Context) -> Self {
        self.rules.push((mark, workers, from.clone(), to.clone()));
        self
    }
}

impl Strategy for OnMark {
    fn review(&mut self, review: &mut Review<'_>) {
        let ended = review.mark();
        for (mark, workers, from, to) in self.rules.iter().filter(|(mark, ..)| Some(*mark) == ended) {
            let reason = format!("a task with mark {mark} ended");
            let mut move_one =
                || review.spare_worker(from, to).is_some_and(|worker| review.move_worker(worker, from, to, &reason));
            _ = (0..*workers).all(|_| move_one());
        }
    }
}
