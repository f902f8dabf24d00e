//! Where a ready task goes, and who is woken for it.

use std::ptr;

use super::{Scheduler, desk::Post, domain::Domain, place};
use crate::{policy::Builtin, task::ready::Ready};

impl Scheduler {
    /// Queues a task that has just become ready, from any thread. A thread with a seat passes its `post`.
    #[inline(never)]
    pub(super) fn enqueue(&self, post: Option<&mut Post>, task: Ready) {
        task.note_ready();
        if task.roams() && !task.is_offer() {
            place::prefetch(place::sites(&task), None);
        }
        self.requeue(post, task);
    }

    /// Queues a task that has been queued before.
    #[inline(never)]
    pub(super) fn requeue(&self, post: Option<&mut Post>, task: Ready) {
        let Some(task) = (if task.is_offer() { self.place(task) } else { Some(task) }) else { return };
        // A context that is being drained may have only devices, and can't be given a core.
        let needs_no_member = task.is_chore() || task.is_hopeless();
        let is_homeless = (needs_no_member || task.domain().is_closed()) && task.domain().members.is_empty();
        let task = if is_homeless && !needs_no_member { task.evict() } else { task };
        let domain = &*if is_homeless { self.house().clone() } else { task.share_domain() };
        if let Some(worker) = task.tie().filter(|&worker| self.device_index(worker).is_none()) {
            domain.queues.push_tied(worker, task);
            self.look_back_in([domain]);
        } else if let Some(host) = domain.host.as_ref().filter(|_| task.obeys_policy()) {
            host.push(task).into_iter().for_each(|refused| domain.queues.backlog.push(refused));
            self.look_back_in([domain]);
        } else {
            let steals = domain.order == Builtin::WorkStealing && task.priority() == 0 && !task.is_offer();
            match post.filter(|post| steals && ptr::eq(&*post.domain, domain)) {
                Some(post) => domain.queues.push(&mut post.deque, task),
                None => domain.queues.backlog.push(task),
            }
            self.announce(domain);
        }
    }

    /// [`enqueue`](Self::enqueue) without a seat.
    pub(crate) fn post(&self, task: Ready) {
        self.enqueue(None, task);
    }

    /// [`requeue`](Self::requeue) without a seat.
    pub(crate) fn repost(&self, task: Ready) {
        self.requeue(None, task);
    }

    /// Must follow every push of a task that any member may take, so that one will find it.
    #[inline]
    pub(super) fn announce(&self, domain: &Domain) {
        if self.pool.has_free_seat() {
            self.wake(domain, |_| true);
        }
    }

    /// Must follow giving up a seat or a search, in case an announcement counted on this thread.
    pub(super) fn look_back(&self) {
        if self.pool.has_free_seat() {
            self.wake_for_work(self.registry.listed().iter().map(|domain| &**domain));
        }
    }

    /// [`look_back`](Self::look_back), where only these contexts can be concerned.
    #[inline]
    pub(super) fn look_back_in<'a>(&self, domains: impl IntoIterator<Item = &'a Domain>) {
        if self.pool.has_free_seat() {
            self.wake_for_work(domains);
        }
    }

    pub(super) fn wake_for_work<'a>(&self, domains: impl IntoIterator<Item = &'a Domain>) {
        for domain in domains {
            // Ties and a user's policy make it a question for each worker.
            if domain.queues.all_tied().next().is_some() || domain.host.is_some() {
                self.wake(domain, |worker| domain.offers(worker));
            } else if domain.queues.any_work() {
                self.wake(domain, |_| true);
            }
        }
    }

    #[inline(never)]
    fn wake(&self, domain: &Domain, suitable: impl Fn(tasklane_core::WorkerId) -> bool) {
        if self.pool.needs_waking(&domain.members, &suitable).is_some()
            && let Some(unstaffed) = self.pool.wake(&domain.members, suitable)
        {
            self.spawn_spare(unstaffed);
        }
    }
}
