//! The side of a datum that workers see: where it lies.
//!
//! 1. A record has a fixed address, and is freed only after every task that names it or any of its relatives.
//! 2. Its region is written once, under `placed`, before any view is made. After that it is reached only through
//!    views, under the same rules as the elements.
//! 3. The memory belongs to the root's record, and is made at the first use of the root or of any part.

use std::{
    cell::UnsafeCell,
    mem,
    ops::{Deref, Range},
    panic::Location,
    ptr::NonNull,
    sync::{Arc, Once, OnceLock},
};

use super::{
    datum::{Layout, Region},
    matrix::MatrixBuf,
};
use crate::{
    Error,
    error::{Line, contain},
    platform::Mutex,
    schedule::{bell::Bell, running::Absence},
    task::ready::Ready,
};

/// A part's place in its root.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rectangle {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

impl Rectangle {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        meet(&self.rows, &other.rows) && meet(&self.columns, &other.columns)
    }
}

/// Elements, and whatever keeps them alive.
pub(crate) struct Memory {
    region: Region,
    element_size: usize,
    _owner: Option<Box<dyn Send + Sync>>,
}

impl Memory {
    /// # Safety
    ///
    /// The region is valid for `T`s while `owner` lives, and this will be dropped before `'s` ends.
    pub(crate) unsafe fn new<'s, T>(region: Region, owner: Option<Box<dyn Send + Sync + 's>>) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let _owner =
            unsafe { mem::transmute::<Option<Box<dyn Send + Sync + 's>>, Option<Box<dyn Send + Sync>>>(owner) };
        Self { region, element_size: size_of::<T>(), _owner }
    }

    /// # Safety
    ///
    /// This will be dropped before anything that `T` borrows.
    pub(crate) unsafe fn owning<T: Send + Sync>(buffer: MatrixBuf<T>) -> Self {
        // SAFETY: the buffer keeps its elements in place when it moves.
        unsafe { Self::new::<T>(buffer.region(), Some(Box::new(buffer))) }
    }
}

pub(crate) type Initialiser<'s> = Box<dyn FnOnce() -> Result<Memory, Error> + Send + 's>;

/// A root's memory.
struct Source {
    memory: OnceLock<Result<Memory, Error>>,
    making: Mutex<Making>,
    location: &'static Location<'static>,
}

#[derive(Default)]
struct Making {
    /// Whoever takes it makes the memory, and then wakes those who have queued meanwhile.
    initialiser: Option<Initialiser<'static>>,
    /// Tasks that have yet to start, and so need no thread.
    tasks: Vec<Ready>,
    /// Threads that were past that point.
    threads: Vec<Arc<Bell<()>>>,
}

impl Source {
    fn memory(&self) -> Result<&Memory, Error> {
        loop {
            match self.memory.get() {
                Some(memory) => return memory.as_ref().map_err(Error::clone),
                None => self.make_or_wait(),
            }
        }
    }

    fn make_or_wait(&self) {
        let mut making = self.making.lock();
        if let Some(initialiser) = making.initialiser.take() {
            drop(making);
            _ = self.memory.set(contain(initialiser).map_err(|error| {
                error.prefixed(format_args!("needed the datum declared at {}, whose initialiser", Line(self.location)))
            }));
            let Making { tasks, threads, .. } = mem::take(&mut *self.making.lock());
            tasks.into_iter().for_each(|task| task.share_flow().scheduler.repost(task));
            threads.iter().for_each(|thread| thread.ring());
        } else if self.memory.get().is_none() {
            let bell = Arc::new(Bell::new());
            making.threads.push(bell.clone());
            drop(making);
            // The initialiser may need this worker to finish.
            let _absence = Absence::begin();
            bell.sleep(None);
        }
    }
}

#[repr(C, align(64))]
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Record {
    placed: Once,
    region: UnsafeCell<Region>,
    /// None for a root.
    root: Option<RecordRef>,
    source: Option<Box<Source>>,
    pub(crate) rectangle: Rectangle,
    /// The same for the parts of one split, which never overlap, and for no other relative.
    pub(crate) brood: u32,
}

// SAFETY: the region is shared as rule 2 says, and the rest is immutable or synchronised.
unsafe impl Sync for Record {}

impl Record {
    pub(crate) fn root(&self) -> &Self {
        self.root.as_deref().unwrap_or(self)
    }

    /// Tells it from every other live record.
    pub(crate) fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.key() == other.key()
            || self.root().key() == other.root().key() && self.rectangle.overlaps(&other.rectangle)
    }

    pub(crate) fn shape(&self) -> (usize, usize) {
        (self.rectangle.rows.len(), self.rectangle.columns.len())
    }

    fn source(&self) -> &Source {
        self.root().source.as_ref().expect("a root has a source")
    }

    /// Whether the memory exists, or has failed to.
    pub(crate) fn is_made(&self) -> bool {
        self.source().memory.get().is_some()
    }

    /// The root, if its initialiser is running.
    pub(crate) fn being_made(&self) -> Option<RecordRef> {
        (!self.is_made() && self.source().making.lock().initialiser.is_none()).then(|| RecordRef(self.root().into()))
    }

    /// Keeps a task until the initialiser has returned, or gives it back if it has.
    pub(crate) fn queue_behind_maker(&self, task: Ready) -> Option<Ready> {
        let mut making = self.source().making.lock();
        if self.is_made() {
            return Some(task);
        }
        making.tasks.push(task);
        None
    }

    /// Makes sure that the memory exists. This may run the user's initialiser.
    #[inline]
    pub(crate) fn materialise(&self) -> Result<(), Error> {
        if self.placed.is_completed() { Ok(()) } else { self.place() }
    }

    #[cold]
    fn place(&self) -> Result<(), Error> {
        let &Memory { region: whole, element_size, .. } = self.source().memory()?;
        let ((rows, columns), corner) = (self.shape(), &self.rectangle);
        // An empty part may begin beyond the memory.
        let offset =
            if rows == 0 || columns == 0 { 0 } else { corner.rows.start + corner.columns.start * whole.stride };
        // SAFETY: the rectangle is inside the root, and nobody looks at the region before `placed` is complete.
        self.placed.call_once(|| unsafe {
            let start = whole.start.add(offset * element_size);
            *self.region.get() = Region { start, rows, columns, stride: whole.stride };
        });
        Ok(())
    }

    /// # Safety
    ///
    /// It has been materialised, and holds a `D`.
    #[inline]
    pub(crate) unsafe fn view<D: Layout + ?Sized>(&self) -> *mut D {
        // SAFETY: the region lives as long as the record.
        unsafe { D::__at(self.region.get()) }
    }
}

/// A record, named by a task or a relative, which by rule 1 it outlives.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct RecordRef(NonNull<Record>);

// SAFETY: it is a shared reference in all but its lifetime.
unsafe impl Send for RecordRef {}
// SAFETY: as above.
unsafe impl Sync for RecordRef {}

impl Deref for RecordRef {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        // SAFETY: rule 1.
        unsafe { self.0.as_ref() }
    }
}

/// Owns a record. Unlike a box, it can move without disturbing those who point at the record.
pub(crate) struct RecordBox(RecordRef);

impl RecordBox {
    pub(crate) fn present(memory: Memory, location: &'static Location<'static>) -> Self {
        let shape = (memory.region.rows, memory.region.columns);
        Self::root(shape, Source { memory: OnceLock::from(Ok(memory)), making: Mutex::default(), location })
    }

    /// # Safety
    ///
    /// The initialiser makes memory of this shape, and the record will be dropped before `'s` ends.
    pub(crate) unsafe fn declared<'s>(
        shape: (usize, usize),
        initialiser: Initialiser<'s>,
        location: &'static Location<'static>,
    ) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let initialiser = unsafe { mem::transmute::<Initialiser<'s>, Initialiser<'static>>(initialiser) };
        Self::root(
            shape,
            Source {
                memory: OnceLock::new(),
                making: Mutex::new(Making { initialiser: Some(initialiser), ..Making::default() }),
                location,
            },
        )
    }

    fn root((rows, columns): (usize, usize), source: Source) -> Self {
        Self::new(None, Some(Box::new(source)), Rectangle { rows: 0..rows, columns: 0..columns }, u32::MAX)
    }

    pub(crate) fn part(&self, rectangle: Rectangle, brood: u32) -> Self {
        let Rectangle { rows, columns } = &self.rectangle;
        assert!(rectangle.rows.end <= rows.end && rectangle.columns.end <= columns.end);
        Self::new(Some(self.root.unwrap_or(self.0)), None, rectangle, brood)
    }

    fn new(root: Option<RecordRef>, source: Option<Box<Source>>, rectangle: Rectangle, brood: u32) -> Self {
        let region = UnsafeCell::new(Region::column(NonNull::<u8>::dangling(), 0));
        let record = Record { placed: Once::new(), region, root, source, rectangle, brood };
        Self(RecordRef(Box::leak(Box::new(record)).into()))
    }

    #[inline]
    pub(crate) fn share(&self) -> RecordRef {
        self.0
    }
}

impl Deref for RecordBox {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.0
    }
}

impl Drop for RecordBox {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its users are over (rule 1).
        drop(unsafe { Box::from_raw(self.0.0.as_ptr()) });
    }
}
