//! The side of a datum that workers see: where it lies.
//!
//! 1. A record has a fixed address, and is freed only after every task that names it or any of its relatives.
//! 2. Its region is written once, under `placed`, before any view is made. After that it is reached only through
//!    views, under the same rules as the elements.
//! 3. The memory belongs to the root's record, and is made at the first use of the root or of any part.
//! 4. A datum *roams* from the submission of its first task that may go to a device. From then on it and all its parts ask
//!    the root's directory before the host touches them. Earlier tasks are ordered before any copy that concerns them.

use std::{
    cell::UnsafeCell,
    mem,
    ops::{Deref, Range},
    panic::Location,
    ptr::NonNull,
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tasklane_core::AccessMode;

use super::{
    coherence::directory::{Directory, Site},
    datum::{Layout, Region},
    matrix::MatrixBuf,
};
use crate::{
    base::{Error, Instant, Line, Mutex, Parker, contain},
    schedule::SeatRelease,
    task::Ready,
};

/// A part's place in its root.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rectangle {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

impl Rectangle {
    pub(crate) fn whole(rows: usize, columns: usize) -> Self {
        Self { rows: 0..rows, columns: 0..columns }
    }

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

/// What becomes of a datum's copies on devices when its flow lets go of it.
pub(crate) enum Tenure {
    /// They come home.
    Borrowed,
    /// They are dropped.
    Owned,
    /// They stay, in the kept datum's own directory.
    Kept(Arc<Directory>),
}

/// A root's memory.
struct Source {
    tenure: Tenure,
    /// Once it roams.
    directory: OnceLock<Arc<Directory>>,
    element_size: usize,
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
    threads: Vec<Arc<Parker<()>>>,
}

impl Drop for Source {
    fn drop(&mut self) {
        self.abandon_copies();
    }
}

impl Source {
    fn new(tenure: Tenure, element_size: usize, location: &'static Location<'static>) -> Self {
        let (directory, memory, making) = Default::default();
        Self { tenure, directory, element_size, memory, making, location }
    }

    fn abandon_copies(&self) {
        self.directory
            .get()
            .filter(|_| !matches!(self.tenure, Tenure::Kept(_)))
            .inspect(|directory| directory.abandon());
    }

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
            tasks.into_iter().for_each(|task| task.share_flow().scheduler.queue_again(task));
            threads.iter().for_each(|thread| thread.unpark());
        } else if self.memory.get().is_none() {
            let parker = Arc::new(Parker::new());
            making.threads.push(parker.clone());
            drop(making);
            // The initialiser may need this worker to finish.
            let _released = SeatRelease::begin();
            parker.park(None);
        }
    }
}

#[repr(C, align(64))]
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Record {
    placed: Once,
    roams: AtomicBool,
    region: UnsafeCell<Region>,
    /// None for a root.
    root: Option<RecordRef>,
    source: Option<Box<Source>>,
    pub(crate) rectangle: Rectangle,
    /// The same for the parts of one split, which never overlap, and for no other relative.
    pub(crate) split: u32,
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

    /// Readies the host's elements for an access whose turn it is. This may run the user's initialiser, or wait for copies.
    #[inline]
    pub(crate) fn open(&self, mode: AccessMode) -> Result<(), Error> {
        if self.placed.is_completed() && !self.roams() { Ok(()) } else { self.open_by(mode, None) }
    }

    #[cold]
    pub(crate) fn open_by(&self, mode: AccessMode, deadline: Option<Instant>) -> Result<(), Error> {
        self.materialise()?;
        // SAFETY: it is this access's turn.
        unsafe { self.site() }.map_or(Ok(()), |site| site.bring_home(mode, deadline))
    }

    #[inline]
    pub(crate) fn roams(&self) -> bool {
        self.roams.load(Relaxed)
    }

    /// Rule 4. The submitter calls it on a root and on each of its parts.
    pub(crate) fn let_roam(&self) {
        let source = self.source();
        source.directory.get_or_init(|| match &source.tenure {
            Tenure::Kept(directory) => directory.clone(),
            Tenure::Borrowed | Tenure::Owned => Arc::default(),
        });
        self.roams.store(true, Relaxed);
    }

    pub(crate) fn element_size(&self) -> usize {
        self.source().element_size
    }

    pub(crate) fn bytes(&self) -> usize {
        let (rows, columns) = self.shape();
        rows.saturating_mul(columns).saturating_mul(self.source().element_size)
    }

    /// None unless it roams, has been made and has bytes.
    ///
    /// # Safety
    ///
    /// As for [`Site::new`]: the result serves an access that is allowed, and goes to a device only if the datum is plain.
    pub(crate) unsafe fn site(&self) -> Option<Site> {
        let source = self.source();
        let (directory, memory) = (source.directory.get()?, source.memory.get()?.as_ref().ok()?);
        // SAFETY: the caller's promise. The source abandons the areas before its memory goes, or the kept datum does.
        unsafe { Site::new(directory, memory.region, source.element_size, &self.rectangle) }
    }

    /// For a root whose tasks are all over: starts what [`let_go`](Self::let_go) would wait for.
    pub(crate) fn call_home(&self) {
        // SAFETY: nothing else is using it.
        let site = matches!(self.source().tenure, Tenure::Borrowed).then(|| unsafe { self.site() });
        site.flatten().inspect(|site| site.call_home(AccessMode::Read));
    }

    /// For a root whose tasks are all over: does with its copies what its [`Tenure`] says. A failure loses only its own area.
    pub(crate) fn let_go(&self) -> Result<(), Error> {
        let source = self.source();
        // SAFETY: nothing else is using it.
        let site = matches!(source.tenure, Tenure::Borrowed).then(|| unsafe { self.site() }).flatten();
        let outcome = site.map_or(Ok(()), |site| site.bring_home(AccessMode::Read, None));
        source.abandon_copies();
        outcome.map_err(|error| {
            error.prefixed(format_args!("the datum from {} is out of date: it", Line(source.location)))
        })
    }

    #[cold]
    fn place(&self) -> Result<(), Error> {
        let (whole, element_size) = (self.source().memory()?.region, self.source().element_size);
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
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct RecordBox(RecordRef);

impl RecordBox {
    pub(crate) fn present(memory: Memory, tenure: Tenure, location: &'static Location<'static>) -> Self {
        let shape = (memory.region.rows, memory.region.columns);
        let roams = matches!(&tenure, Tenure::Kept(directory) if !directory.is_empty());
        let mut source = Source::new(tenure, memory.element_size, location);
        source.memory = OnceLock::from(Ok(memory));
        let record = Self::root(shape, source);
        if roams {
            record.let_roam();
        }
        record
    }

    /// # Safety
    ///
    /// The initialiser makes memory of this shape and element size, and the record will be dropped before `'s` ends.
    pub(crate) unsafe fn declared<'s>(
        shape: (usize, usize),
        element_size: usize,
        initialiser: Initialiser<'s>,
        location: &'static Location<'static>,
    ) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let initialiser = unsafe { mem::transmute::<Initialiser<'s>, Initialiser<'static>>(initialiser) };
        let source = Source::new(Tenure::Owned, element_size, location);
        source.making.lock().initialiser = Some(initialiser);
        Self::root(shape, source)
    }

    fn root((rows, columns): (usize, usize), source: Source) -> Self {
        Self::new(None, Some(Box::new(source)), Rectangle::whole(rows, columns), u32::MAX)
    }

    pub(crate) fn part(&self, rectangle: Rectangle, split: u32) -> Self {
        let Rectangle { rows, columns } = &self.rectangle;
        assert!(rectangle.rows.end <= rows.end && rectangle.columns.end <= columns.end);
        Self::new(Some(self.root.unwrap_or(self.0)), None, rectangle, split)
    }

    fn new(root: Option<RecordRef>, source: Option<Box<Source>>, rectangle: Rectangle, split: u32) -> Self {
        let region = UnsafeCell::new(Region::column(NonNull::<u8>::dangling(), 0));
        let roams = AtomicBool::new(root.is_some_and(|root| root.roams()));
        let record = Record { placed: Once::new(), roams, region, root, source, rectangle, split };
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
