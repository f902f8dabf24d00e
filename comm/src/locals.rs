//! Statics with one value for each rank, whether ranks are processes or threads.

use core::{any::Any, cell::RefCell, fmt, ptr};
use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    thread_local,
    vec::Vec,
};

/// Declares statics that have one value for each rank, as any static has under MPI. A rank's tasks see its value.
///
/// ```
/// use std::sync::Mutex;
/// use tasklane_comm::{Local, Rank, rank_local};
///
/// rank_local! {
///     static HALO: Mutex<[f64; 2]> = Mutex::new([0.0; 2]);
/// }
///
/// let halos = Local::new(2).run(|comm| {
///     comm.send(Rank(1 - comm.rank().0), 0, &[comm.rank().0 as f64; 2])?;
///     HALO.with(|halo| comm.receive(Rank(1 - comm.rank().0), 0, &mut *halo.lock().unwrap()))?;
///     Ok(HALO.with(|halo| *halo.lock().unwrap()))
/// })?;
/// assert_eq!(halos, [[1.0; 2], [0.0; 2]]);
/// # Ok::<(), tasklane_comm::Error>(())
/// ```
#[macro_export]
macro_rules! rank_local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $value:expr);* $(;)?) => {$(
        $(#[$attribute])*
        $visibility static $name: $crate::RankLocal<$type> = $crate::RankLocal::new(|| $value);
    )*};
}

/// A static of [`rank_local!`]. Each rank makes its value when it first uses it.
pub struct RankLocal<T> {
    make: fn() -> T,
    /// For threads of no in-process rank.
    of_process: OnceLock<T>,
}

impl<T: Send + Sync + 'static> RankLocal<T> {
    /// What the macro writes.
    pub const fn new(make: fn() -> T) -> Self {
        Self { make, of_process: OnceLock::new() }
    }

    /// Calls `visit` with the value of the calling thread's rank. A thread that you start yourself is of the rank whose
    /// [`Locals`] it has entered, and otherwise sees a value that the process has for itself.
    pub fn with<R>(&'static self, visit: impl FnOnce(&T) -> R) -> R {
        let Locals(Some(rank)) = Locals::current() else { return visit(self.of_process.get_or_init(self.make)) };
        let cell =
            rank.values().entry(ptr::from_ref(self).addr()).or_insert_with(|| Arc::new(OnceLock::<T>::new())).clone();
        visit(cell.downcast_ref::<OnceLock<T>>().expect("a static has one type").get_or_init(self.make))
    }
}

impl<T> fmt::Debug for RankLocal<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RankLocal").finish_non_exhaustive()
    }
}

/// One rank's [`rank_local!`] values and [`args`], for a thread that the rank starts itself.
///
/// ```
/// let locals = tasklane_comm::Locals::current();
/// std::thread::spawn(move || locals.enter(|| println!("{:?}", tasklane_comm::args())));
/// ```
#[derive(Clone)]
pub struct Locals(Option<Arc<OfRank>>);

type Values = BTreeMap<usize, Arc<dyn Any + Send + Sync>>;

struct OfRank {
    args: Option<Vec<OsString>>,
    /// By the address of the static.
    values: Mutex<Values>,
}

impl OfRank {
    fn values(&self) -> MutexGuard<'_, Values> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

thread_local!(static CURRENT: RefCell<Locals> = const { RefCell::new(Locals(None)) });

impl Locals {
    pub(crate) fn of_new_rank(args: Option<Vec<OsString>>) -> Self {
        Self(Some(Arc::new(OfRank { args, values: Mutex::default() })))
    }

    /// Those of the calling thread.
    pub fn current() -> Self {
        CURRENT.try_with(|current| current.borrow().clone()).unwrap_or(Self(None))
    }

    /// Calls `work` as a thread of this rank.
    pub fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Restore(Locals);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(CURRENT.replace(self.0.clone()));
            }
        }
        let _restore = CURRENT.try_with(|current| Restore(current.replace(self.clone())));
        work()
    }

    /// Drops the values, which may own threads that keep this alive. A destructor's panic has been printed, and ends there.
    pub(crate) fn clear(&self) {
        let values = self.0.as_ref().map(|rank| core::mem::take(&mut *rank.values()));
        _ = std::panic::catch_unwind(core::panic::AssertUnwindSafe(|| self.enter(|| drop(values))));
    }
}

impl PartialEq for Locals {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Eq for Locals {}

impl fmt::Debug for Locals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locals").field("of_process", &self.0.is_none()).finish()
    }
}

/// The calling rank's command line, with the program's name first. It is the process's, unless a simulated job has its own.
pub fn args() -> Vec<OsString> {
    Locals::current().0.and_then(|rank| rank.args.clone()).unwrap_or_else(|| env::args_os().collect())
}
