//! The order in which a context's ready tasks run, and on which of its workers.
//!
//! Give [`ContextBuilder::policy`](crate::ContextBuilder::policy) a [`Builtin`] or a [`Policy`] of your own. None of them
//! can change a program's result, since they see only tasks that are ready.

pub(crate) mod host;
mod token;

use std::{fmt, str::FromStr};

use host::Host;
use tasklane_collections::{TopologyTree, WorkerCollection, WorkerList, WorkerSet};
pub use token::ReadyTask;

use crate::{Error, ErrorKind, WorkerId, schedule::topology::Topology, settings::MAX_WORKERS};

/// A policy that comes with the runtime. It parses from the name that it prints.
///
/// Between the cores and the devices, `shuffle` chooses at random, and those that have no models take the shortest queue.
///
/// ```
/// use tasklane::policy::Builtin;
///
/// assert_eq!("shuffle:7".parse::<Builtin>()?, Builtin::Shuffle { seed: 7 });
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Builtin {
    /// `earliest-finish`: a task with [several bodies](crate::Bodies) goes to the cores or the device that would finish it
    /// first, counting its copies and the queued work of at least its priority. Otherwise it is `work-stealing`.
    #[default]
    EarliestFinish,
    /// `work-stealing`: a task stays with the worker that made it ready, and an idle worker steals from the nearest.
    /// Priorities are followed closely, but not strictly. It is by far the cheapest.
    WorkStealing,
    /// `central`: one queue, in the order in which tasks became ready. Priorities are ignored.
    Central,
    /// `priority`: one queue, with the highest priority first, and otherwise as `central`.
    Priority,
    /// `shuffle` or `shuffle:SEED`: a random order, to expose accesses that a program forgot to declare.
    Shuffle {
        /// With the order of submission, it decides which of two ready tasks goes first.
        seed: u64,
    },
}

impl Builtin {
    pub(crate) fn steals(self) -> bool {
        matches!(self, Self::EarliestFinish | Self::WorkStealing)
    }
}

impl fmt::Display for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EarliestFinish => f.write_str("earliest-finish"),
            Self::WorkStealing => f.write_str("work-stealing"),
            Self::Central => f.write_str("central"),
            Self::Priority => f.write_str("priority"),
            Self::Shuffle { seed } => write!(f, "shuffle:{seed}"),
        }
    }
}

impl FromStr for Builtin {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = match name.trim().to_ascii_lowercase().as_str() {
            "earliest-finish" => Some(Self::EarliestFinish),
            "work-stealing" => Some(Self::WorkStealing),
            "central" => Some(Self::Central),
            "priority" => Some(Self::Priority),
            "shuffle" => Some(Self::Shuffle { seed: 0 }),
            other => other.strip_prefix("shuffle:").and_then(|seed| Some(Self::Shuffle { seed: seed.parse().ok()? })),
        };
        known.ok_or_else(|| {
            let cure =
                "give earliest-finish, work-stealing, central, priority, shuffle, or shuffle:SEED with a whole number";
            Error::new(ErrorKind::InvalidArgument, format!("there is no policy {name:?}; {cure}"))
        })
    }
}

/// A policy of your own. The runtime calls it from one thread at a time, so it needs no locks.
///
/// It sees the context's CPU workers, and gets the ready tasks that are for them and aren't tied to one. Those that go to
/// devices are chosen by [earliest finish](Builtin::EarliestFinish). Once a worker has been given none, that worker asks again
/// only after a push, a change of members, or a pop that gave a task.
///
/// A mistake here can't break memory safety. A token that is dropped fails its task, and a panic fails all the tasks
/// that the policy holds. One that is never given back leaves its task waiting until the flow is cancelled. The methods
/// should be quick, and must not wait for tasks. A policy that holds a [`Context`](crate::Context) keeps the runtime
/// alive until its own context is deleted.
///
/// ```
/// use tasklane::{WorkerId, policy::{self, Policy, ReadyTask}};
///
/// struct NewestFirst(Vec<ReadyTask>);
///
/// impl Policy for NewestFirst {
///     type Workers = policy::Set;
///
///     fn push(&mut self, task: ReadyTask, _workers: &policy::Set) {
///         self.0.push(task);
///     }
///
///     fn pop(&mut self, _worker: WorkerId, _workers: &policy::Set) -> Option<ReadyTask> {
///         self.0.pop()
///     }
/// }
///
/// # let runtime = tasklane::Runtime::new()?;
/// let context = runtime.context("stack").all_workers().policy(NewestFirst(Vec::new())).build()?;
/// context.scope(|flow| flow.task(()).run(|()| println!("popped")))?;
/// # Ok::<(), tasklane::Error>(())
/// ```
#[expect(unused_variables, reason = "the names document the methods that do nothing by default")]
pub trait Policy: Send + 'static {
    /// How it would like to see its context's workers: as a [`Set`], a [`List`] or a [`Tree`].
    type Workers: Workers;

    /// Takes a task that is ready. The context may have no workers just now.
    fn push(&mut self, task: ReadyTask, workers: &Self::Workers);

    /// Gives a member its next task, if there is one for it.
    fn pop(&mut self, worker: WorkerId, workers: &Self::Workers) -> Option<ReadyTask>;

    /// A worker has joined, and is now among the `workers`. Those that the context starts with join too.
    fn joined(&mut self, worker: WorkerId, workers: &Self::Workers) {}

    /// A worker has left. It won't ask again, so tasks that were set aside for it must go to others.
    fn left(&mut self, worker: WorkerId, workers: &Self::Workers) {}
}

/// A context's workers, by number.
pub type Set = WorkerSet;
/// A context's workers, in the order in which they joined.
pub type List = WorkerList<MAX_WORKERS>;
/// A context's workers in the machine's topology, so that [`iter_from`](WorkerCollection::iter_from) goes nearest first.
pub type Tree = TopologyTree<MAX_WORKERS, { 3 * MAX_WORKERS }>;

/// A [`Set`], a [`List`] or a [`Tree`].
pub trait Workers: sealed::Workers {}

impl<W: sealed::Workers> Workers for W {}

/// A [`Builtin`], or any [`Policy`].
pub trait IntoPolicy: sealed::IntoPolicy {}

impl<P: sealed::IntoPolicy> IntoPolicy for P {}

pub(crate) use sealed::Choice;

#[expect(missing_debug_implementations, reason = "users never see one")]
mod sealed {
    use super::*;

    pub enum Choice {
        Builtin(Builtin),
        Own(MakeHost),
    }

    pub type MakeHost = Box<dyn FnOnce(&Topology) -> Host + Send>;

    pub trait IntoPolicy {
        fn __choose(self) -> Choice;
    }

    impl IntoPolicy for Builtin {
        fn __choose(self) -> Choice {
            Choice::Builtin(self)
        }
    }

    impl<P: Policy> IntoPolicy for P {
        fn __choose(self) -> Choice {
            Choice::Own(Box::new(|machine| Host::new(self, machine)))
        }
    }

    /// Each has room for every worker, so an insertion can't fail.
    pub trait Workers: WorkerCollection + Default + Send + 'static {
        fn __empty(_machine: &Topology) -> Self {
            Self::default()
        }

        fn __add(&mut self, worker: WorkerId, _machine: &Topology) {
            _ = self.insert(worker);
        }
    }

    impl Workers for Set {}

    impl Workers for List {}

    impl Workers for Tree {
        fn __empty(machine: &Topology) -> Self {
            let mut groups = machine.clone();
            machine.iter().for_each(|worker| _ = groups.remove(worker));
            groups
        }

        fn __add(&mut self, worker: WorkerId, machine: &Topology) {
            _ = machine.group_of(worker).map(|group| self.insert_into(group, worker));
        }
    }
}
