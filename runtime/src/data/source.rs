//! The memory of a whole datum, which a declared one gets from its initialiser at its first use.

use std::{
    panic::Location,
    sync::{Arc, OnceLock},
};

use super::{coherence::directory::Directory, ledger::Account, making::Making, matrix::Region};
use crate::{
    base::{Error, Mutex},
    schedule::Initialisation,
};

/// Elements, and whatever keeps them alive.
pub(super) struct Memory {
    region: Region,
    owner: Mutex<Option<Box<dyn Send + Sync>>>,
}

impl Memory {
    pub(super) fn new(region: Region, owner: Option<Box<dyn Send + Sync>>) -> Self {
        Self { region, owner: Mutex::new(owner) }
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
    /// A datum that the user has declared has one. It is dropped after the memory.
    account: OnceLock<Account>,
    /// A declared datum has one.
    making: Option<Box<Making>>,
    location: &'static Location<'static>,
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
            account: OnceLock::new(),
            making: None,
            location,
        }
    }

    pub(super) fn declared(
        initialiser: Initialiser<'static>,
        element_size: usize,
        location: &'static Location<'static>,
    ) -> Self {
        let making = Some(Making::new(initialiser, location));
        Self {
            ownership: Ownership::Owned,
            directory: OnceLock::new(),
            element_size,
            memory: OnceLock::new(),
            account: OnceLock::new(),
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

    pub(super) fn is_owned(&self) -> bool {
        matches!(self.ownership, Ownership::Owned)
    }

    /// Takes whatever keeps an owned datum's elements alive.
    pub(super) fn take_owner(&self) -> Option<Box<dyn Send + Sync>> {
        let owner = self.memory.get()?.as_ref().ok().filter(|_| self.is_owned())?.owner.lock().take()?;
        if let Some(account) = self.account.get() {
            account.close();
        }
        Some(owner)
    }

    pub(super) fn account(&self) -> &OnceLock<Account> {
        &self.account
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
    pub(super) fn making(&self) -> Option<Arc<Initialisation>> {
        self.making.as_ref().filter(|_| !self.is_made())?.running()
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
        making.run_or_wait(|memory| {
            if let Some(account) = self.account.get().filter(|_| memory.is_ok()) {
                account.open();
            }
            _ = self.memory.set(memory);
        })
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.abandon_copies();
    }
}
