//! What goes with a seat, and how a worker that has several contexts divides its time among them.

use std::{mem, ptr, sync::Arc, time::Duration};

use tasklane_core::WorkerId;

use super::{Scheduler, domain::Domain, queues::Deque};
use crate::{
    platform::{Instant, now},
    task::retired::Retired,
    trace::log::Log,
};

/// How far ahead of another a context gets before the worker turns away. It keeps tiny tasks in runs.
const SLICE: Duration = Duration::from_micros(10);
/// How many of its other contexts a worker looks into between two tasks, while none has had work.
const PROBES: usize = 4;

#[repr(align(128))]
pub(crate) struct Desk {
    pub(super) worker: WorkerId,
    /// The context that it is serving.
    pub(super) post: Post,
    pub(super) retired: Retired,
    pub(super) log: Option<Box<Log>>,
    /// Tasks run since the holder last looked beyond its newest work.
    pub(super) streak: u32,
    /// Whether it has finished a task since it last told the context's waiters.
    pub(super) has_news: bool,
    /// Whether a tied task goes before the next untied one of its priority. They take turns.
    pub(super) favours_ties: bool,
    /// Whether the watcher knows that a guest has it.
    pub(super) lent: bool,
    /// The other workers, nearest first.
    pub(super) victims: Box<[WorkerId]>,
    /// The other listed contexts, as of the registry's `epoch`. It was a member of the first `rivals`.
    others: Vec<Post>,
    rivals: usize,
    epoch: u64,
    /// The rival to look into next.
    cursor: usize,
    /// While contexts compete for it: when its time was last charged.
    charged: Option<Instant>,
    /// What a context that has had no work is deemed to have used, so that it can't save up.
    floor: Duration,
}

/// A worker's place in one context.
pub(super) struct Post {
    pub(super) domain: Arc<Domain>,
    pub(super) deque: Deque,
    /// The worker's time that the context has had while others wanted it.
    used: Duration,
}

impl Post {
    fn new(domain: &Arc<Domain>, worker: WorkerId) -> Self {
        Self { domain: domain.clone(), deque: Deque::new(worker), used: Duration::ZERO }
    }

    fn has_work(&self, worker: WorkerId) -> bool {
        self.domain.members.contains(worker) && self.domain.offers(worker)
    }
}

impl Desk {
    pub(super) fn new(
        worker: WorkerId,
        victims: Box<[WorkerId]>,
        default: &Arc<Domain>,
        log: Option<Box<Log>>,
    ) -> Self {
        let (retired, others, floor) = Default::default();
        Self {
            worker,
            post: Post::new(default, worker),
            retired,
            log,
            streak: 0,
            has_news: false,
            favours_ties: true,
            lent: false,
            victims,
            others,
            rivals: 0,
            epoch: 0,
            cursor: 0,
            charged: None,
            floor,
        }
    }

    /// Whether it is a member of the context that it is serving.
    #[inline]
    pub(super) fn is_member(&self) -> bool {
        self.post.domain.members.contains(self.worker)
    }

    #[inline]
    pub(super) fn has_rivals(&self) -> bool {
        self.rivals > 0
    }

    /// Its contexts, and perhaps one that it has just left.
    pub(super) fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.others[..self.rivals].iter().chain([&self.post]).map(|post| &*post.domain)
    }

    fn sort_rivals(&mut self) {
        self.rivals = 0;
        for index in 0..self.others.len() {
            if self.others[index].domain.members.contains(self.worker) {
                self.others.swap(index, self.rivals);
                self.rivals += 1;
            }
        }
    }

    /// The other context with work that has had the least of this worker's time.
    fn neediest(&mut self, probes: usize) -> Option<usize> {
        let (start, probes) = (self.cursor, probes.min(self.rivals));
        self.cursor = if probes < self.rivals { (start + probes) % self.rivals } else { 0 };
        let indices =
            (start..start + probes).map(|index| if index < self.rivals { index } else { index % self.rivals });
        indices.filter(|&index| self.others[index].has_work(self.worker)).min_by_key(|&index| self.others[index].used)
    }

    /// The context that is due this worker's next task, if that isn't the present one.
    pub(super) fn due(&mut self) -> Option<usize> {
        let Some(index) = self.neediest(if self.charged.is_some() { usize::MAX } else { PROBES }) else {
            self.charged = None;
            return None;
        };
        let (now, rival) = (now(), &mut self.others[index]);
        rival.used = rival.used.max(self.floor);
        // What came before the first sight of a rival wasn't timed, and counts as one slice.
        self.post.used += self.charged.replace(now).map_or(SLICE, |charged| now - charged);
        (rival.used + SLICE <= self.post.used).then_some(index)
    }

    /// Another context with work, for a worker that has run out.
    pub(super) fn alternative(&mut self) -> Option<usize> {
        if let Some(charged) = self.charged.take() {
            self.post.used += now() - charged;
        }
        self.neediest(usize::MAX)
    }

    pub(super) fn stop_charging(&mut self) {
        self.charged = None;
    }
}

impl Scheduler {
    /// Brings a desk up to date with the contexts that exist, and with its memberships.
    #[inline]
    pub(super) fn refresh(&self, desk: &mut Desk) {
        if desk.epoch != self.registry.epoch() {
            self.reload(desk);
        }
    }

    #[cold]
    fn reload(&self, desk: &mut Desk) {
        desk.epoch = self.registry.epoch();
        let mut known: Vec<_> = mem::take(&mut desk.others);
        for domain in self.registry.listed().iter().filter(|domain| !Arc::ptr_eq(domain, &desk.post.domain)) {
            let index = known.iter().position(|post| Arc::ptr_eq(&post.domain, domain));
            desk.others.push(index.map_or_else(|| Post::new(domain, desk.worker), |index| known.swap_remove(index)));
        }
        desk.sort_rivals();
    }

    /// Turns a desk to a context, which is listed.
    #[inline]
    pub(super) fn visit(&self, desk: &mut Desk, domain: &Domain) {
        if !ptr::eq(&*desk.post.domain, domain) {
            self.seek(desk, domain);
        }
    }

    #[inline(never)]
    fn seek(&self, desk: &mut Desk, domain: &Domain) {
        let find = |desk: &Desk| desk.others.iter().position(|post| ptr::eq(&*post.domain, domain));
        let index = find(desk).or_else(|| {
            self.reload(desk);
            find(desk)
        });
        self.turn(desk, index.expect("a context with a task or a flow is listed"));
    }

    /// Turns a desk to one of its other contexts.
    pub(super) fn turn(&self, desk: &mut Desk, index: usize) {
        self.leave_post(desk);
        mem::swap(&mut desk.post, &mut desk.others[index]);
        desk.floor = desk.floor.max(desk.post.used);
        desk.post.used = desk.floor;
        if index >= desk.rivals || !desk.others[index].domain.members.contains(desk.worker) {
            desk.sort_rivals();
        }
    }

    pub(super) fn leave_post(&self, desk: &mut Desk) {
        self.flush(desk);
        desk.post.domain.queues.close(&mut desk.post.deque);
    }

    /// Tells the flow and the context of the tasks that this worker has finished. It must do so before it idles, turns to
    /// another context or leaves its seat.
    pub(super) fn flush(&self, desk: &mut Desk) {
        desk.retired.flush();
        if mem::take(&mut desk.has_news) {
            self.stir(&desk.post.domain);
        }
    }

    /// Whether a guest is keeping its seat from a task or a context that needs it.
    #[inline]
    pub(super) fn is_contested(&self, desk: &mut Desk) -> bool {
        self.refresh(desk);
        self.pool.is_claimed_by_task(desk.worker) || desk.has_rivals() && self.has_needy_rival(desk)
    }

    /// The context to which a task that is helping a nested flow should leave its seat. That takes another thread.
    #[inline]
    pub(super) fn rival_of_task(&self, desk: &mut Desk) -> Option<usize> {
        self.refresh(desk);
        desk.has_rivals().then(|| desk.due())?.filter(|_| !self.is_short_of_spares())
    }

    fn has_needy_rival(&self, desk: &mut Desk) -> bool {
        desk.neediest(PROBES).is_some_and(|index| {
            let rival = &desk.others[index].domain;
            !rival.queues.any_work() || self.pool.spare(&rival.members).next().is_none()
        })
    }
}
