//! The memory of a whole datum, which a declared one gets from its initialiser at its first use.

use std::{
    mem,
    panic::Location,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{coherence::directory::Directory, matrix::Region};
use crate::{
    base::{Deadline, Error, Mutex, Parker, SourceLine, Wait, WaitStep, block_on, contain},
    schedule::SeatRelease,
};

/// Elements, and whatever keeps them alive.
pub(super) struct Memory {
    region: Region,
    _owner: Option<Box<dyn Send + Sync>>,
}

impl Memory {
    pub(super) fn new(region: Region, owner: Option<Box<dyn Send + Sync>>) -> Self {
        Self { region, _owner: owner }
    }
}

pub(super) type Initialiser<'s> = Box<dyn FnOnce() -> Result<Memory, Error> + Send + 's>;

/// What becomes of a datum's copies on devices when its flow lets go of it.
pub(super) enum Ownership {
    /// They are brought back to the host.
    Borrowed,
    /// They are dropped.
    Owned,
    /// They stay, in the kept datum's own directory.
    Kept(Arc<Directory>),
}

pub(super) struct Source {
    ownership: Ownership,
    /// It is set once a task that may go to a device has named the datum.
    directory: OnceLock<Arc<Directory>>,
    element_size: usize,
    memory: OnceLock<Result<Memory, Error>>,
    /// A declared datum has one.
    making: Option<Arc<Making>>,
    location: &'static Location<'static>,
}

/// The run of a declared datum's initialiser, which others may have to wait for.
pub(crate) struct Making(Mutex<MakingState>);

enum MakingState {
    NotBegun(Initialiser<'static>),
    /// It has the calls to make when the initialiser has returned.
    Running(Vec<Box<dyn FnOnce() + Send>>),
    Over,
}

impl Making {
    /// Returns the initialiser, unless another thread has taken it.
    fn begin(&self) -> Option<Initialiser<'static>> {
        let mut state = self.0.lock();
        match mem::replace(&mut *state, MakingState::Running(Vec::new())) {
            MakingState::NotBegun(initialiser) => Some(initialiser),
            later => {
                *state = later;
                None
            }
        }
    }

    fn end(&self) {
        let state = mem::replace(&mut *self.0.lock(), MakingState::Over);
        if let MakingState::Running(calls) = state {
            calls.into_iter().for_each(|call| call());
        }
    }

    /// Calls `then` when the initialiser is no longer running, which may be at once.
    pub(crate) fn when_over(&self, then: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        if let MakingState::Running(calls) = &mut *state {
            return calls.push(Box::new(then));
        }
        drop(state);
        then();
    }
}

impl Source {
    pub(super) fn present(
        memory: Memory,
        ownership: Ownership,
        element_size: usize,
        location: &'static Location<'static>,
    ) -> Self {
        Self {
            ownership,
            directory: OnceLock::new(),
            element_size,
            memory: OnceLock::from(Ok(memory)),
            making: None,
            location,
        }
    }

    pub(super) fn declared(
        initialiser: Initialiser<'static>,
        element_size: usize,
        location: &'static Location<'static>,
    ) -> Self {
        let making = Some(Arc::new(Making(Mutex::new(MakingState::NotBegun(initialiser)))));
        Self {
            ownership: Ownership::Owned,
            directory: OnceLock::new(),
            element_size,
            memory: OnceLock::new(),
            making,
            location,
        }
    }

    pub(super) fn element_size(&self) -> usize {
        self.element_size
    }

    /// Where the datum was registered.
    pub(super) fn location(&self) -> &'static Location<'static> {
        self.location
    }

    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self.ownership, Ownership::Borrowed)
    }

    /// Whether it is a kept datum that an earlier flow has left on a device.
    pub(super) fn starts_on_devices(&self) -> bool {
        matches!(&self.ownership, Ownership::Kept(directory) if !directory.is_empty())
    }

    pub(super) fn open_directory(&self) {
        self.directory.get_or_init(|| match &self.ownership {
            Ownership::Kept(directory) => directory.clone(),
            Ownership::Borrowed | Ownership::Owned => Arc::default(),
        });
    }

    /// Its directory and its elements, if it has both.
    pub(super) fn copies(&self) -> Option<(&Arc<Directory>, Region)> {
        Some((self.directory.get()?, self.memory.get()?.as_ref().ok()?.region))
    }

    /// Forgets its copies on devices, unless they are a kept datum's.
    pub(super) fn abandon_copies(&self) {
        if let Some(directory) = self.directory.get().filter(|_| !matches!(self.ownership, Ownership::Kept(_))) {
            directory.abandon();
        }
    }

    /// Whether the memory exists, or has failed to.
    pub(super) fn is_made(&self) -> bool {
        self.memory.get().is_some()
    }

    /// The run of its initialiser, if that is under way.
    pub(super) fn making(&self) -> Option<Arc<Making>> {
        self.making
            .as_ref()
            .filter(|making| !self.is_made() && matches!(*making.0.lock(), MakingState::Running(_)))
            .cloned()
    }

    /// Where its elements are. This runs the initialiser, or waits for the thread that is running it.
    pub(super) fn region(&self) -> Result<Region, Error> {
        loop {
            match self.memory.get() {
                Some(memory) => return memory.as_ref().map(|memory| memory.region).map_err(Error::clone),
                None => self.make_or_wait()?,
            }
        }
    }

    fn make_or_wait(&self) -> Result<(), Error> {
        let making = self.making.as_ref().expect("only a declared datum lacks its memory");
        let Some(initialiser) = making.begin() else {
            let parker = Arc::new(Parker::<()>::new());
            let ours = parker.clone();
            making.when_over(move || parker.unpark());
            // The initialiser may need this worker in order to finish.
            let _released = (!self.is_made()).then(SeatRelease::begin);
            return block_on(&mut MemoryWait(self), &*ours, Deadline::NEVER);
        };
        _ = self.memory.set(contain(initialiser).map_err(|error| {
            error
                .prefixed(format_args!("needed the datum declared at {}, whose initialiser", SourceLine(self.location)))
        }));
        making.end();
        Ok(())
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.abandon_copies();
    }
}

/// A wait for an initialiser that another thread is running.
struct MemoryWait<'a>(&'a Source);

impl Wait for MemoryWait<'_> {
    type Output = ();

    fn poll(&mut self) -> Result<WaitStep<()>, Error> {
        Ok(if self.0.is_made() { WaitStep::Done(()) } else { WaitStep::Pending(None) })
    }

    fn timed_out(&mut self, limit: Duration) -> String {
        format!("timed out after {limit:?} while the datum declared at {} was being made", SourceLine(self.0.location))
    }
}
