//! The programs that one device has built.

use std::{
    ffi::CString,
    format,
    string::String,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use rustc_hash::FxHashMap;

use crate::{Error, ErrorKind, Program};

/// No lock in a driver is held across code that can leave its contents broken.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Text for a driver's C interface.
pub(crate) fn c_string(text: &str, what: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|error| Error::invalid(format!("{what} has a NUL at byte {}", error.nul_position())))
}

/// A module `M`, and the kernels `K` that have been looked up in it.
pub(crate) struct Built<M, K> {
    kernels: Mutex<FxHashMap<String, K>>,
    module: M,
}

impl<M, K> Built<M, K> {
    /// Lends a kernel to one thread at a time.
    pub(crate) fn with_kernel<R>(
        &self,
        name: &str,
        find: impl FnOnce(&M, CString) -> Result<K, Error>,
        action: impl FnOnce(&K) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(name) {
            return action(kernel);
        }
        let kernel = find(&self.module, c_string(name, "the name")?)?;
        action(kernels.entry(name.into()).or_insert(kernel))
    }
}

type Slot<M, K> = Arc<OnceLock<Result<Arc<Built<M, K>>, Error>>>;

pub(crate) struct Cache<M, K>(Mutex<FxHashMap<Program, Slot<M, K>>>);

impl<M, K> Default for Cache<M, K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<M, K> Cache<M, K> {
    /// Threads that want one program wait for one build, and hold up no other program.
    pub(crate) fn get(
        &self,
        program: &Program,
        build: impl FnOnce() -> Result<M, Error>,
    ) -> Result<Arc<Built<M, K>>, Error> {
        let mut slots = lock(&self.0);
        if let Some(Ok(built)) = slots.get(program).and_then(|slot| slot.get()) {
            return Ok(built.clone());
        }
        let slot = slots.entry(program.clone()).or_default().clone();
        drop(slots);
        let built = slot.get_or_init(|| build().map(|module| Arc::new(Built { kernels: Mutex::default(), module })));
        // Only the compiler's verdict is final. Memory, say, may be there next time.
        if built.as_ref().is_err_and(|error| error.kind() != ErrorKind::Build) {
            lock(&self.0).remove(program);
        }
        built.clone()
    }
}
