//! Which task has each datum that tasks commute on, and who gets it next.
//!
//! 1. A task takes all its data or none, so one that can't run stands in nobody's way. It waits at one busy datum, and
//!    is tried again when that is given up. Waiters for the very same data form a *cohort*, and one try serves for all.
//! 2. A waiter whose data are all free is *woken*: it is queued without them, and asks again when a worker takes it. So
//!    only running tasks keep data busy, and few tries fail. Its datum wakes no other waiter until it has asked.
//! 3. Rule 2 needs the woken task to run whenever another waiter could. Where that isn't sure, the data are *handed
//!    over* instead, and the task is queued with them.
//! 4. A waiter that has lost [`PATIENCE`] times *reserves* its data: it takes those that are free, and is next in line for
//!    the others. So no task starves, and none is tried more often than that. A task joins all its lines in one step, so
//!    every line has the same order, and no cycle can form.

use std::{collections::VecDeque, mem};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A reservation leaves data idle, so it should be rare. With this many losses, random pairs of 16 data keep 7.3 of 8 workers
/// busy, where they would keep 7.6 with no limit.
const PATIENCE: u32 = 64;

/// When this many cohorts in a row have lost at one datum, hardly any can run, and trying them again is mostly in vain.
/// Each further one then counts several losses at once.
const LONG_SCAN: usize = 64;
const LOSSES_IN_LONG_SCAN: u32 = 8;

/// An empty table keeps its memory only if that has room for no more entries than this.
const KEPT_CAPACITY: usize = 256;

/// The keys of the data on which a task commutes. They all differ, and are in rising order.
pub(super) type Commuted = SmallVec<[usize; 2]>;

/// What the table must know about a task.
pub(super) trait Contender {
    /// Tells it from every other task of the table.
    fn id(&self) -> u64;

    /// Whether no worker would come for it now.
    fn is_obstructed(&self) -> bool;

    /// Whether it is for other workers than the flow's usual tasks are.
    fn runs_elsewhere(&self) -> bool;

    /// Whether a worker that takes it may keep it for later, without asking for its locks.
    fn may_be_set_aside(&self) -> bool;
}

/// A task that waits no longer, and that the caller must queue.
pub(super) enum Resumed<T> {
    /// It has all its data.
    Locked(T),
    /// It has none, and must ask again.
    Unlocked(T),
}

pub(super) type ResumedTasks<T> = SmallVec<[Resumed<T>; 2]>;

/// The tasks that are waiting for one set of data. It is listed at one of those, and is never empty.
struct Cohort<T> {
    tasks: VecDeque<T>,
    /// How often the first task has found one of the data busy.
    losses: u32,
}

struct Lock {
    /// The task that has the datum. That may be one which has reserved it, and still lacks others.
    holder: Option<u64>,
    /// Most data are wanted by no other task, and a task may have thousands. So this is made only when it is needed.
    queues: Option<Box<LockQueues>>,
}

struct LockQueues {
    /// The tasks that have reserved the datum, and get it before any waiter.
    line: VecDeque<u64>,
    /// The cohorts that are waiting here, by their data.
    waiters: VecDeque<Commuted>,
    /// Whether a task that was woken here has yet to ask again.
    has_woken: bool,
}

impl Lock {
    fn queues(&mut self) -> &mut LockQueues {
        let empty = || Box::new(LockQueues { line: VecDeque::new(), waiters: VecDeque::new(), has_woken: false });
        self.queues.get_or_insert_with(empty)
    }
}

struct DataReservation<T> {
    task: T,
    data: Commuted,
    /// How many of its data others still have.
    missing: usize,
}

struct Woken {
    /// Where it was waiting.
    datum: usize,
    losses: u32,
}

pub(super) struct LockTable<T> {
    /// By datum, for those that a task has or wants.
    locks: FxHashMap<usize, Lock>,
    cohorts: FxHashMap<Commuted, Cohort<T>>,
    /// These two are by task.
    woken: FxHashMap<u64, Woken>,
    reservations: FxHashMap<u64, DataReservation<T>>,
    /// Whether a task that runs elsewhere has waited since the table was last empty (rule 3).
    hands_over: bool,
}

impl<T> Default for LockTable<T> {
    fn default() -> Self {
        let (locks, cohorts, woken, reservations) = Default::default();
        Self { locks, cohorts, woken, reservations, hands_over: false }
    }
}

impl<T: Contender> LockTable<T> {
    /// Gives the task back if it now has all its data, and otherwise keeps it. Other tasks may then be resumed.
    pub(super) fn lock(&mut self, task: T, data: Commuted, resumed: &mut ResumedTasks<T>) -> Option<T> {
        let woken = if self.woken.is_empty() { None } else { self.woken.remove(&task.id()) };
        if let Some(Woken { datum, .. }) = woken {
            self.lock_of(datum).queues().has_woken = false;
        }
        let Some(busy) = self.find_busy(&data) else {
            self.take(task.id(), &data);
            return Some(task);
        };
        let starts_handing_over = !self.hands_over && task.runs_elsewhere();
        let cohort = self.cohorts.entry(data.clone()).or_insert(Cohort { tasks: VecDeque::new(), losses: 0 });
        let is_listed = !cohort.tasks.is_empty();
        if let Some(Woken { losses, .. }) = woken {
            cohort.tasks.push_front(task);
            cohort.losses += losses + 1;
        } else {
            cohort.tasks.push_back(task);
        }
        if !is_listed {
            self.lock_of(busy).queues().waiters.push_back(data);
        }
        if let Some(Woken { datum, .. }) = woken {
            self.serve(datum, resumed);
        }
        if starts_handing_over {
            // The task may have joined a cohort that is waiting behind a woken task.
            self.hands_over = true;
            let data = Vec::from_iter(self.woken.values().map(|woken| woken.datum));
            data.into_iter().for_each(|datum| self.serve(datum, resumed));
        }
        None
    }

    /// Gives up all the data of a task that has them.
    pub(super) fn unlock(&mut self, mut freed: Commuted, resumed: &mut ResumedTasks<T>) {
        let mut index = 0;
        while let Some(&datum) = freed.get(index) {
            index += 1;
            match self.pass_down_line(datum) {
                Some(DataReservation { task, data, .. }) if task.is_obstructed() => {
                    freed.extend(data);
                    resumed.push(Resumed::Unlocked(task));
                }
                Some(DataReservation { task, .. }) => resumed.push(Resumed::Locked(task)),
                None => {}
            }
        }
        freed.into_iter().for_each(|datum| self.serve(datum, resumed));
        let is_large = self.locks.capacity().max(self.cohorts.capacity()) > KEPT_CAPACITY;
        if self.locks.is_empty() && (self.hands_over || is_large) {
            *self = Self::default();
        }
    }

    /// Makes the tasks that have reserved data give those up, and ask again.
    pub(super) fn cancel_reservations(&mut self, resumed: &mut ResumedTasks<T>) {
        let mut freed = Vec::new();
        for (id, DataReservation { task, data, .. }) in mem::take(&mut self.reservations) {
            for datum in data {
                let lock = self.lock_of(datum);
                if let Some(queues) = &mut lock.queues {
                    queues.line.clear();
                }
                freed.extend(lock.holder.take_if(|&mut holder| holder == id).map(|_| datum));
            }
            resumed.push(Resumed::Unlocked(task));
        }
        freed.into_iter().for_each(|datum| self.serve(datum, resumed));
    }

    /// The tasks that want any of the data that this one has. Those with a reservation aren't among them.
    pub(super) fn waiters_for(&self, holder: u64) -> impl Iterator<Item = &T> {
        let is_held = move |datum: &usize| self.locks.get(datum).is_some_and(|lock| lock.holder == Some(holder));
        self.cohorts.iter().filter(move |(data, _)| data.iter().any(is_held)).flat_map(|(_, cohort)| &cohort.tasks)
    }

    fn lock_of(&mut self, datum: usize) -> &mut Lock {
        self.locks.entry(datum).or_insert(Lock { holder: None, queues: None })
    }

    fn find_busy(&self, data: &[usize]) -> Option<usize> {
        #[cfg(all(test, not(loom)))]
        tests::TRIES.set(tests::TRIES.get() + 1);
        data.iter().copied().find(|datum| self.locks.get(datum).is_some_and(|lock| lock.holder.is_some()))
    }

    /// The data must all be free.
    fn take(&mut self, task: u64, data: &[usize]) {
        self.locks.reserve(data.len());
        data.iter().for_each(|&datum| self.lock_of(datum).holder = Some(task));
    }

    /// Takes the first task, and its losses, out of a cohort that isn't listed. Any others then wait at `datum`.
    fn take_first(&mut self, data: &Commuted, datum: usize) -> (T, u32) {
        let cohort = self.cohorts.get_mut(data).expect("only a cohort's data are listed");
        let first = (cohort.tasks.pop_front().expect("a cohort is never empty"), mem::take(&mut cohort.losses));
        if cohort.tasks.is_empty() {
            self.cohorts.remove(data);
        } else {
            self.lock_of(datum).queues().waiters.push_back(data.clone());
        }
        first
    }

    /// Counts losses for a cohort that isn't listed, and makes it wait at one of its data that is busy.
    fn lose(&mut self, data: Commuted, busy: usize, losses: u32) {
        let cohort = self.cohorts.get_mut(&data).expect("only a cohort's data are listed");
        cohort.losses += losses;
        if cohort.losses < PATIENCE {
            self.lock_of(busy).queues().waiters.push_back(data);
        } else {
            let (task, _) = self.take_first(&data, busy);
            self.reserve(task, data);
        }
    }

    /// At least one of the data must be busy.
    fn reserve(&mut self, task: T, data: Commuted) {
        let (id, mut missing) = (task.id(), 0);
        for &datum in &data {
            let lock = self.lock_of(datum);
            if *lock.holder.get_or_insert(id) != id {
                lock.queues().line.push_back(id);
                missing += 1;
            }
        }
        self.reservations.insert(id, DataReservation { task, data, missing });
    }

    /// Takes a datum from its holder, and gives it to the first task in its line. Returns that task if it lacks no other.
    fn pass_down_line(&mut self, datum: usize) -> Option<DataReservation<T>> {
        let lock = self.lock_of(datum);
        lock.holder = lock.queues.as_mut().and_then(|queues| queues.line.pop_front());
        let next = lock.holder?;
        let reservation = self.reservations.get_mut(&next).expect("a task is in a line only with a reservation");
        reservation.missing -= 1;
        if reservation.missing > 0 {
            return None;
        }
        self.reservations.remove(&next)
    }

    /// Tries the waiters of a datum that may be free, until one can run.
    fn serve(&mut self, datum: usize, resumed: &mut ResumedTasks<T>) {
        let Some(lock) = self.locks.get_mut(&datum) else { return };
        if lock.holder.is_some() {
            // Another task has overtaken the waiters. That must count against one, or it could go on for ever.
            if let Some(data) = lock.queues.as_mut().and_then(|queues| queues.waiters.pop_front()) {
                self.lose(data, datum, 1);
            }
            return;
        }
        let mut losers = 0;
        while let Some(data) = self.next_cohort(datum) {
            if let Some(busy) = self.find_busy(&data) {
                self.lose(data, busy, if losers < LONG_SCAN { 1 } else { LOSSES_IN_LONG_SCAN });
                losers += 1;
                continue;
            }
            let (task, losses) = self.take_first(&data, datum);
            if task.is_obstructed() {
                resumed.push(Resumed::Unlocked(task));
            } else if self.hands_over || task.may_be_set_aside() || losses >= PATIENCE {
                self.take(task.id(), &data);
                resumed.push(Resumed::Locked(task));
            } else {
                self.lock_of(datum).queues().has_woken = true;
                self.woken.insert(task.id(), Woken { datum, losses });
                resumed.push(Resumed::Unlocked(task));
            }
        }
    }

    /// Takes the first cohort that waits at a datum, if it is time to try that. Forgets a lock that no task has or wants.
    fn next_cohort(&mut self, datum: usize) -> Option<Commuted> {
        let lock = self.locks.get_mut(&datum)?;
        let has_woken = lock.queues.as_ref().is_some_and(|queues| queues.has_woken);
        if lock.holder.is_some() || has_woken && !self.hands_over {
            return None;
        }
        let first = lock.queues.as_mut().and_then(|queues| queues.waiters.pop_front());
        if first.is_none() && !has_woken {
            self.locks.remove(&datum);
        }
        first
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::Cell;

    use rustc_hash::FxHashSet;

    use super::*;

    thread_local! {
        /// How often the table has looked for a busy datum.
        pub(super) static TRIES: Cell<usize> = const { Cell::new(0) };
    }

    struct Task {
        id: u64,
        data: Commuted,
        runs_elsewhere: bool,
    }

    impl Contender for Task {
        fn id(&self) -> u64 {
            self.id
        }

        fn is_obstructed(&self) -> bool {
            false
        }

        fn runs_elsewhere(&self) -> bool {
            self.runs_elsewhere
        }

        fn may_be_set_aside(&self) -> bool {
            false
        }
    }

    /// Workers that take tasks from one queue. It checks that no two running tasks share a datum.
    #[derive(Default)]
    struct Machine {
        table: LockTable<Task>,
        queue: VecDeque<Resumed<Task>>,
        running: Vec<Task>,
        in_use: FxHashSet<usize>,
        submitted: u64,
        runs_elsewhere: bool,
    }

    impl Machine {
        fn submit(&mut self, data: impl IntoIterator<Item = usize>) {
            let mut data = Commuted::from_iter(data);
            data.sort_unstable();
            let task = Task { id: self.submitted, data, runs_elsewhere: self.runs_elsewhere };
            self.queue.push_back(Resumed::Unlocked(task));
            self.submitted += 1;
        }

        fn start_tasks(&mut self, workers: usize) {
            while self.running.len() < workers
                && let Some(next) = self.queue.pop_front()
            {
                let mut resumed = ResumedTasks::new();
                let task = match next {
                    Resumed::Locked(task) => Some(task),
                    Resumed::Unlocked(task) => {
                        let data = task.data.clone();
                        self.table.lock(task, data, &mut resumed)
                    }
                };
                assert!(task.iter().flat_map(|task| &task.data).all(|&datum| self.in_use.insert(datum)));
                self.running.extend(task);
                self.queue.extend(resumed);
            }
        }

        fn finish(&mut self, index: usize) -> u64 {
            let (task, mut resumed) = (self.running.remove(index), ResumedTasks::new());
            task.data.iter().for_each(|datum| _ = self.in_use.remove(datum));
            self.table.unlock(task.data, &mut resumed);
            self.queue.extend(resumed);
            task.id
        }

        /// Runs every task, each for a random time. Returns how many were running on average.
        fn run_all(&mut self, workers: usize) -> f64 {
            let (mut rng, mut finished, mut time) = (fastrand::Rng::with_seed(1), 0, 0.0);
            self.start_tasks(workers);
            while !self.running.is_empty() {
                time += 1.0 / self.running.len() as f64;
                self.finish(rng.usize(..self.running.len()));
                finished += 1;
                self.start_tasks(workers);
            }
            assert!(finished == self.submitted && self.table.locks.is_empty() && self.table.woken.is_empty());
            finished as f64 / time
        }
    }

    fn random_subset(task: usize, len: usize, of: usize) -> Vec<usize> {
        fastrand::Rng::with_seed(task as u64).choose_multiple(0..of, len)
    }

    #[test]
    fn every_task_of_any_pattern_runs_after_a_bounded_number_of_tries() {
        const TASKS: usize = 3000;
        let patterns: [fn(usize) -> Vec<usize>; 7] = [
            |task| vec![task % 3, (task + 1) % 3],
            |task| vec![task % 3, (task + 1) % 3, 3 + task],
            |task| if task % 2 == 0 { vec![0, 1 + task % 100] } else { vec![1 + (task - 1) % 100] },
            |task| random_subset(task, 2, 50),
            |task| random_subset(task, 3, 8),
            |task| random_subset(task, 10, 40),
            |task| if task % 500 == 9 { Vec::from_iter(0..1000) } else { vec![task % 1000] },
        ];
        for (pattern, runs_elsewhere) in patterns.into_iter().flat_map(|pattern| [(pattern, false), (pattern, true)]) {
            let mut machine = Machine { runs_elsewhere, ..Machine::default() };
            (0..TASKS).for_each(|task| machine.submit(pattern(task)));
            TRIES.set(0);
            machine.run_all(4);
            assert!(TRIES.get() <= TASKS * (PATIENCE as usize + 3), "{} tries", TRIES.get());
        }
    }

    #[test]
    fn random_pairs_keep_the_workers_busy() {
        for (data, workers) in [(4, 2), (8, 2), (8, 4), (16, 4), (100, 16)] {
            let mut machine = Machine::default();
            (0..5000).for_each(|task| machine.submit(random_subset(task, 2, data)));
            let busy = machine.run_all(workers);
            assert!(busy > 0.85 * workers as f64, "{busy} of {workers} workers were busy");
        }
    }

    #[test]
    fn tasks_that_wait_for_a_slow_one_leave_their_other_data_free() {
        let mut machine = Machine::default();
        machine.submit([0]);
        (0..1000).for_each(|task| machine.submit(if task % 2 == 0 { vec![1, 0] } else { vec![1] }));
        for _ in 0..500 {
            machine.start_tasks(3);
            machine.finish(1);
        }
    }

    /// Keeps data 0 and 1 busy in turn, so that task 2, which needs both, never finds them free. Stops when that has a
    /// reservation.
    fn overtake_until_reserved() -> Machine {
        let mut machine = Machine::default();
        [vec![0], vec![1], vec![0, 1]].into_iter().for_each(|data| machine.submit(data));
        machine.start_tasks(3);
        while machine.table.reservations.is_empty() {
            assert!(machine.submitted < 4 * u64::from(PATIENCE));
            machine.submit(machine.running[0].data.clone());
            machine.finish(0);
            machine.start_tasks(3);
        }
        machine
    }

    #[test]
    fn a_task_is_not_overtaken_for_ever() {
        let mut machine = overtake_until_reserved();
        machine.finish(0);
        machine.start_tasks(3);
        assert_eq!(machine.finish(0), 2);
    }

    #[test]
    fn cancelling_a_reservation_lets_others_have_its_data() {
        let (mut machine, mut resumed) = (overtake_until_reserved(), ResumedTasks::new());
        assert_eq!(machine.running.len(), 1);
        machine.table.cancel_reservations(&mut resumed);
        machine.queue.extend(resumed);
        machine.start_tasks(3);
        assert_eq!(machine.running.len(), 2);
    }

    #[test]
    fn a_task_that_runs_elsewhere_is_not_left_in_a_cohort_behind_a_woken_one() {
        let mut machine = Machine::default();
        [vec![0], vec![0], vec![0, 1], vec![1]].into_iter().for_each(|data| machine.submit(data));
        machine.start_tasks(4);
        machine.finish(0);
        machine.queue.clear();
        machine.runs_elsewhere = true;
        machine.submit([0, 1]);
        let order = [(); 3].map(|()| {
            machine.start_tasks(4);
            machine.finish(0)
        });
        assert_eq!(order, [3, 2, 4]);
    }

    #[test]
    fn a_woken_task_that_never_runs_holds_up_none_that_runs_elsewhere() {
        let mut machine = Machine::default();
        (0..3).for_each(|_| machine.submit([0]));
        machine.start_tasks(2);
        machine.finish(0);
        machine.queue.clear();
        machine.runs_elsewhere = true;
        (0..2).for_each(|_| machine.submit([0]));
        let order = [(); 3].map(|()| {
            machine.start_tasks(2);
            machine.finish(0)
        });
        assert_eq!(order, [3, 2, 4]);
    }
}
