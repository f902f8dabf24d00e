//! The side of a datum that workers see: where it lies.
//!
//! 1. A record has a fixed address. It is freed only after every task that names it or any of its relatives, which are
//!    the whole datum (its *root*) and the root's other parts.
//! 2. Its region is written once, under `placed`, before any view is made. After that it is reached only through
//!    views, under the same rules as the elements.
//! 3. The memory belongs to the root's [`Source`], and is valid for elements of the datum's type until that is dropped.
//! 4. A datum may be on a device from the submission of its first task that may go to one. From then on it and all its
//!    parts ask the root's directory before the host touches them. Earlier tasks are ordered before any copy that concerns them.

use std::{
    alloc,
    cell::UnsafeCell,
    marker::PhantomData,
    mem,
    ops::Deref,
    panic::Location,
    ptr::{self, NonNull},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tasklane_core::AccessMode;

use super::{
    coherence::directory::Extent,
    datum::{Datum, Layout},
    handle::{Brand, Handle, ReadOnly, Writable},
    ledger::{Account, Ledger},
    making::Making,
    matrix::{MatrixBuf, Region},
    rectangle::Rectangle,
    source::{Initialiser, Memory, Ownership, Source},
    tree::DataTree,
};
use crate::base::{Deadline, Error, SourceLine, allocation::NoMemory};

#[repr(C, align(64))]
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Record {
    placed: Once,
    may_be_on_device: AtomicBool,
    region: UnsafeCell<Region>,
    /// A part has the first of these, and a root the second.
    root: Option<RecordRef>,
    source: Option<Box<Source>>,
    rectangle: Rectangle,
}

// SAFETY: the region is shared as rule 2 says, and the rest is immutable or synchronised.
unsafe impl Sync for Record {}

impl Record {
    fn new(root: Option<RecordRef>, source: Option<Box<Source>>, rectangle: Rectangle) -> Self {
        let region = UnsafeCell::new(Region::column(NonNull::<u8>::dangling(), 0));
        let may_be_on_device = AtomicBool::new(root.as_ref().is_some_and(|root| root.may_be_on_device()));
        Self { placed: Once::new(), may_be_on_device, region, root, source, rectangle }
    }

    pub(crate) fn root(&self) -> &Self {
        self.root.as_deref().unwrap_or(self)
    }

    pub(crate) fn is_root(&self) -> bool {
        self.root.is_none()
    }

    /// Tells it from every other live record.
    pub(crate) fn key(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Its place in its root.
    pub(crate) fn rectangle(&self) -> &Rectangle {
        &self.rectangle
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.key() == other.key()
            || self.root().key() == other.root().key() && self.rectangle.overlaps(&other.rectangle)
    }

    pub(crate) fn shape(&self) -> (usize, usize) {
        (self.rectangle.rows.len(), self.rectangle.columns.len())
    }

    pub(crate) fn element_size(&self) -> usize {
        self.source().element_size()
    }

    pub(crate) fn bytes(&self) -> usize {
        let (rows, columns) = self.shape();
        rows.saturating_mul(columns).saturating_mul(self.element_size())
    }

    fn source(&self) -> &Source {
        self.root().source.as_ref().expect("a root has a source")
    }

    /// Where the whole datum was registered.
    pub(super) fn location(&self) -> &'static Location<'static> {
        self.source().location()
    }

    /// Whether the memory exists, or has failed to.
    pub(crate) fn is_made(&self) -> bool {
        self.source().is_made()
    }

    /// Its root's account, if that has yet to be charged.
    pub(crate) fn uncharged(&self) -> Option<&Account> {
        self.source().account().get().filter(|account| !account.is_charged() && !self.is_made())
    }

    /// Whether the flow owns the elements, or will once they have been made.
    pub(crate) fn is_owned(&self) -> bool {
        self.source().is_owned()
    }

    /// The run of its initialiser, if that is under way.
    pub(crate) fn making(&self) -> Option<Arc<Making>> {
        self.source().making()
    }

    /// Makes sure that the memory exists. This may run the user's initialiser.
    #[inline]
    pub(crate) fn materialise(&self) -> Result<(), Error> {
        if self.placed.is_completed() { Ok(()) } else { self.place() }
    }

    #[cold]
    fn place(&self) -> Result<(), Error> {
        let (whole, (rows, columns), corner) = (self.source().region()?, self.shape(), &self.rectangle);
        // An empty part may begin beyond the memory.
        let offset =
            if rows == 0 || columns == 0 { 0 } else { corner.rows.start + corner.columns.start * whole.stride };
        // SAFETY: the rectangle is inside the root, and nobody looks at the region before `placed` is complete (rule 2).
        self.placed.call_once(|| unsafe {
            let start = whole.start.add(offset * self.element_size());
            *self.region.get() = Region { start, rows, columns, stride: whole.stride };
        });
        Ok(())
    }

    #[inline]
    pub(crate) fn may_be_on_device(&self) -> bool {
        self.may_be_on_device.load(Relaxed)
    }

    /// The submitter calls this on a root and on each of its parts (rule 4).
    pub(crate) fn allow_on_devices(&self) {
        self.source().open_directory();
        self.may_be_on_device.store(true, Relaxed);
    }
}

/// The right to access a record's elements in one mode, for `'a`. Its copies stay on one thread, so that they can't be used
/// at the same time.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Permit<'a> {
    record: &'a Record,
    mode: AccessMode,
    thread_bound: PhantomData<*const ()>,
}

impl<'a> Permit<'a> {
    /// # Safety
    ///
    /// For `'a`, no access that conflicts with this one is under way, through this record or any that overlaps it.
    #[inline]
    pub(crate) unsafe fn new(record: &'a Record, mode: AccessMode) -> Self {
        Self { record, mode, thread_bound: PhantomData }
    }

    #[inline]
    pub(crate) fn record(self) -> &'a Record {
        self.record
    }

    pub(crate) fn mode(self) -> AccessMode {
        self.mode
    }

    /// Makes the host's elements current. This may run the user's initialiser, or wait for copies from devices.
    #[inline]
    pub(crate) fn open(self) -> Result<(), Error> {
        if self.record.placed.is_completed() && !self.record.may_be_on_device() {
            Ok(())
        } else {
            self.open_by(Deadline::NEVER)
        }
    }

    /// [`open`](Self::open), with a time limit on the copies.
    #[cold]
    pub(crate) fn open_by(self, deadline: Deadline) -> Result<(), Error> {
        self.record.materialise()?;
        self.host_extent().map_or(Ok(()), |extent| extent.copy_to_host(self.mode, deadline))
    }

    /// [`open`](Self::open) for a task's body, which may fail or never start. A `write` keeps the value that only a device
    /// has, until [`confirm_write`](Self::confirm_write) or [`undo_write`](Self::undo_write).
    #[inline]
    pub(crate) fn open_for_body(self) -> Result<(), Error> {
        if self.record.placed.is_completed() && !self.record.may_be_on_device() {
            Ok(())
        } else {
            self.open_with_backups()
        }
    }

    #[cold]
    fn open_with_backups(self) -> Result<(), Error> {
        if self.mode != AccessMode::Write {
            return self.open_by(Deadline::NEVER);
        }
        self.record.materialise()?;
        self.host_extent().map_or(Ok(()), |extent| extent.back_up_for_overwriting())
    }

    /// Drops the value that [`open_for_body`](Self::open_for_body) has kept.
    #[inline]
    pub(crate) fn confirm_write(self) {
        if self.record.may_be_on_device() {
            self.end_write(Extent::drop_backups);
        }
    }

    /// Puts back the value that [`open_for_body`](Self::open_for_body) has kept, if any.
    pub(crate) fn undo_write(self) {
        self.end_write(Extent::restore_backups);
    }

    #[cold]
    fn end_write(self, end: fn(&Extent)) {
        if self.mode == AccessMode::Write
            && let Some(extent) = self.host_extent()
        {
            end(&extent);
        }
    }

    /// Starts the copies that [`open`](Self::open) would wait for.
    pub(crate) fn prefetch(self) {
        if let Some(extent) = self.host_extent() {
            extent.start_copy_to_host(self.mode);
        }
    }

    /// Starts the copies that [`let_go`](Self::let_go) would wait for.
    pub(crate) fn prefetch_if_borrowed(self) {
        if self.record.source().is_borrowed() {
            Self { mode: AccessMode::Read, ..self }.prefetch();
        }
    }

    /// Does with a root's copies what its [`Ownership`] says. A failure loses only its own area.
    pub(crate) fn let_go(self) -> Result<(), Error> {
        assert!(self.record.is_root() && self.mode.writes());
        let source = self.record.source();
        let extent = self.host_extent().filter(|_| source.is_borrowed());
        let outcome = extent.map_or(Ok(()), |extent| extent.copy_to_host(AccessMode::Read, Deadline::NEVER));
        source.abandon_copies();
        outcome.map_err(|error| {
            error.prefixed(format_args!("the datum from {} is out of date: it", SourceLine(source.location())))
        })
    }

    /// Takes the buffer of an owned root. Returns none for any other datum, and if the buffer has been taken before.
    ///
    /// # Safety
    ///
    /// It has been [opened](Self::open), and its elements are `T`s. They are never accessed through a record again.
    pub(crate) unsafe fn take_buffer<T>(self) -> Option<MatrixBuf<T>> {
        assert!(self.record.is_root() && self.mode.writes());
        let owner = self.record.source().take_owner()?;
        // SAFETY: `NewDatum::owned` and `NewDatum::declared` make every owned datum, and box a buffer of its elements.
        Some(*unsafe { Box::from_raw(Box::into_raw(owner).cast::<MatrixBuf<T>>()) })
    }

    fn host_extent(self) -> Option<Extent> {
        // SAFETY: the callers only bring elements to the host, for this access, before they return.
        unsafe { self.extent() }
    }

    /// Its place in the directory. It has none unless it may be on a device, has been made and has bytes.
    ///
    /// # Safety
    ///
    /// The extent is used only for this access, while that is allowed, and goes to a device only if the datum is plain.
    pub(crate) unsafe fn extent(self) -> Option<Extent> {
        let (directory, whole) = self.record.source().copies()?;
        // SAFETY: the rectangle is inside the root, whose source or kept datum abandons the directory's areas before the
        // memory goes. The caller answers for how the extent is used.
        unsafe { Extent::new(directory, whole, self.record.element_size(), &self.record.rectangle) }
    }

    /// A pointer to the datum, which may be followed as the mode allows.
    ///
    /// # Safety
    ///
    /// It has been [opened](Self::open), and its elements are a `D`'s. While it is changed through the result, no other view
    /// from this permit is in use.
    #[inline]
    pub(crate) unsafe fn view<D: Layout + ?Sized>(self) -> *mut D {
        let stored = self.record.region.get();
        // SAFETY: opening has placed it, and no conflicting access has a view of the region (rule 2).
        D::__at(unsafe { *stored }, stored)
    }
}

/// A reference to a record, for a holder that can't name the record's lifetime.
pub(crate) struct RecordRef(NonNull<Record>);

impl RecordRef {
    /// # Safety
    ///
    /// The result is not dereferenced after the record has been freed. By rule 1 that holds for a task that names it.
    #[inline]
    pub(crate) unsafe fn new(record: &Record) -> Self {
        Self(record.into())
    }
}

// SAFETY: it stands for a `&Record`, and a record is `Sync`.
unsafe impl Send for RecordRef {}
// SAFETY: it stands for a `&Record`, and a record is `Sync`.
unsafe impl Sync for RecordRef {}

impl Deref for RecordRef {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        // SAFETY: whoever called `new` promised that the record is still there.
        unsafe { self.0.as_ref() }
    }
}

/// Owns a record. Unlike a box, it can move without disturbing those who point at the record.
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct RecordBox(RecordRef);

impl RecordBox {
    fn root((rows, columns): (usize, usize), source: Source) -> Self {
        let may_be_on_device = source.starts_on_devices();
        let record = Record::new(None, Some(Box::new(source)), Rectangle::whole(rows, columns));
        let record = Self(RecordRef(Box::leak(Box::new(record)).into()));
        if may_be_on_device {
            record.allow_on_devices();
        }
        record
    }

    /// The caller keeps the part with its root, and drops them together (rule 1).
    pub(super) fn part(&self, rectangle: Rectangle) -> Result<Self, NoMemory> {
        assert!(self.rectangle.covers(&rectangle));
        let record = Record::new(Some(RecordRef(Record::root(self).into())), None, rectangle);
        // A split can make millions of these, and `Box::new` would abort if one were refused.
        // SAFETY: a record's size isn't zero.
        let place = unsafe { alloc::alloc(alloc::Layout::new::<Record>()) };
        let place = NonNull::new(place.cast::<Record>()).ok_or(NoMemory::of::<Record>(1))?;
        // SAFETY: the block is new, and has a record's layout. So it is just what a box of a record would have.
        unsafe { place.write(record) };
        Ok(Self(RecordRef(place)))
    }
}

impl Deref for RecordBox {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        &self.0
    }
}

impl Drop for RecordBox {
    fn drop(&mut self) {
        // SAFETY: it was allocated as a box is, and its users are over (rule 1).
        drop(unsafe { Box::from_raw(self.0.0.as_ptr()) });
    }
}

/// The record of a `D` that is yet to be given to a flow. It keeps the lifetime that the record itself has forgotten.
pub(crate) struct NewDatum<'s, D: ?Sized, P = Writable> {
    record: RecordBox,
    brand: Brand<'s, D, P>,
}

impl<'s, D: Datum + ?Sized, P> NewDatum<'s, D, P> {
    /// # Safety
    ///
    /// The region holds a `D`, which this datum may use as `P` allows for `'s`, or until the `owner` is dropped.
    pub(super) unsafe fn present(
        region: Region,
        owner: Option<Box<dyn Send + Sync + 's>>,
        ownership: Ownership,
        location: &'static Location<'static>,
    ) -> Self {
        // SAFETY: only the lifetime changes, and the brand keeps it.
        let owner = owner.map(|owner| unsafe { forget_lifetime(owner) });
        let source = Source::present(Memory::new(region, owner), ownership, size_of::<D::Element>(), location);
        Self { record: RecordBox::root((region.rows, region.columns), source), brand: PhantomData }
    }

    pub(crate) fn shape(&self) -> (usize, usize) {
        self.record.shape()
    }

    /// Has a ledger count it. `heap_bytes` is what its elements own besides themselves.
    pub(crate) fn enter_in(&self, ledger: &Arc<Ledger>, heap_bytes: usize) {
        let bytes = self.record.bytes().saturating_add(heap_bytes);
        if bytes > 0 {
            self.record.source().account().get_or_init(|| Account::new(ledger.clone(), bytes));
        }
    }

    /// Adds it to a tree, and returns its handle.
    ///
    /// # Safety
    ///
    /// The tree, or what is taken out of it, is dropped within `'s`.
    pub(crate) unsafe fn add_to<H: Default + for<'a> From<&'a Record>>(
        self,
        tree: &mut DataTree<H>,
    ) -> Handle<'s, D, P> {
        Handle::new(tree.add(self.record))
    }

    /// # Safety
    ///
    /// The record is dropped within `'s`, and is used only as a `D` that `P` allows.
    pub(crate) unsafe fn into_record(self) -> RecordBox {
        self.record
    }
}

impl<'s, D: Datum + ?Sized> NewDatum<'s, D, ReadOnly> {
    pub(crate) fn shared(datum: &'s D, location: &'static Location<'static>) -> Self {
        // SAFETY: it is borrowed for `'s`, and is only read.
        unsafe { Self::present(D::__region(datum), None, Ownership::Borrowed, location) }
    }
}

impl<'s, D: Datum + ?Sized> NewDatum<'s, D> {
    pub(crate) fn borrowed(datum: &'s mut D, location: &'static Location<'static>) -> Self {
        // SAFETY: it is borrowed exclusively for `'s`.
        unsafe { Self::present(D::__region_mut(datum), None, Ownership::Borrowed, location) }
    }

    /// The buffer must have a shape that a `D` can have.
    pub(crate) fn owned(buffer: MatrixBuf<D::Element>, location: &'static Location<'static>) -> Self {
        assert!(D::__admits((buffer.rows(), buffer.columns())));
        // SAFETY: the buffer holds a `D`, and keeps its elements in place when it moves.
        unsafe { Self::present(buffer.region(), Some(Box::new(buffer)), Ownership::Owned, location) }
    }

    /// A datum whose memory `make` gives at its first use. A `D` must be able to have the shape, and `make` must keep to it.
    pub(crate) fn declared(
        shape: (usize, usize),
        location: &'static Location<'static>,
        make: impl FnOnce() -> Result<MatrixBuf<D::Element>, Error> + Send + 's,
    ) -> Self {
        assert!(D::__admits(shape));
        let initialiser: Initialiser<'s> = Box::new(move || {
            let buffer = make()?;
            assert_eq!((buffer.rows(), buffer.columns()), shape);
            // SAFETY: the memory stays in the record, whose brand keeps the elements' lifetime.
            Ok(Memory::new(buffer.region(), Some(unsafe { forget_lifetime(Box::new(buffer)) })))
        });
        // SAFETY: only the lifetime changes, and the brand keeps it.
        let initialiser = unsafe { mem::transmute::<Initialiser<'s>, Initialiser<'static>>(initialiser) };
        let source = Source::declared(initialiser, size_of::<D::Element>(), location);
        Self { record: RecordBox::root(shape, source), brand: PhantomData }
    }
}

/// # Safety
///
/// The result is dropped within `'s`.
unsafe fn forget_lifetime<'s>(owner: Box<dyn Send + Sync + 's>) -> Box<dyn Send + Sync> {
    // SAFETY: the two types differ only in the lifetime, for which the caller answers.
    unsafe { mem::transmute::<Box<dyn Send + Sync + 's>, Box<dyn Send + Sync>>(owner) }
}
