//! Mapped memory with one owner in this process.
//!
//! A new segment is reached only through its `Segment`, so Rust's borrows keep its contents free of races. Every other
//! way in takes `unsafe`: `open`, `fork`, or a raw pointer.

pub(crate) mod address;
pub(crate) mod builder;
mod mapping;
mod room;

use alloc::string::String;
use core::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use bytemuck::Pod;

use self::mapping::Mapping;
use crate::{
    Address, Backing, Error, Offset, SegmentBuilder,
    system::{self, Errno, File},
};

/// Zeroed memory that starts on a page, and that only its owner's processes can map. It dereferences to its bytes.
///
/// Dropping it unmaps it, and removes any name that it created. Other processes keep the mappings that they have.
pub struct Segment {
    mapping: Mapping,
    len: usize,
    backing: Backing,
    address: Option<Address>,
    /// What a memfd's address refers to.
    _file: Option<File>,
    _name: Option<Name>,
}

impl Segment {
    /// A memfd segment of `len` bytes, on normal pages.
    pub fn new(len: usize) -> Result<Self, Error> {
        Self::builder(len).create()
    }

    /// Starts on a segment of `len` bytes.
    pub fn builder(len: usize) -> SegmentBuilder {
        SegmentBuilder::new(len)
    }

    /// Maps a segment that a process of this user has made. On reserved huge pages its length is a whole number of them.
    ///
    /// # Safety
    /// The mappings are one memory, and Rust's rule holds across them: while a plain reference to some bytes is in use
    /// through one, nothing writes them through another, nor reads them if it is `&mut`. [`Atomics`](crate::Atomics) and
    /// [`Barrier`](crate::Barrier) at every end keep that rule, and can order other accesses. Nobody shortens the file.
    pub unsafe fn open(address: &Address) -> Result<Self, Error> {
        let failed = |errno: Errno| errno.during(format_args!("map the segment {address}"));
        let file = address.open()?;
        let (len, huge_page) =
            (file.status().map_err(failed)?.st_size as usize, file.volume().map_err(failed)?.huge_page);
        let page = huge_page.unwrap_or_else(system::page_size);
        let mapping = Mapping::new(len, page, libc::MAP_SHARED, Some(&file)).map_err(failed)?;
        let backing = huge_page.map_or(Backing::Normal, |page| Backing::Explicit { page });
        Ok(Self { mapping, len, backing, address: Some(address.clone()), _file: None, _name: None })
    }

    /// How other processes find it while its creator keeps it. Private and anonymous segments have no address.
    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    /// The pages that it got.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// How many of its bytes are on huge pages now. For transparent ones this asks the kernel, which can take milliseconds.
    pub fn huge_bytes(&self) -> usize {
        match self.backing {
            Backing::Explicit { .. } => self.len,
            _ => self.mapping.transparent_bytes().min(self.len),
        }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its bytes, without borrowing them.
    #[inline]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.mapping.start(), self.len)
    }

    /// Where the elements at `offset` lie in this process, without borrowing them.
    pub fn locate<T>(&self, offset: Offset<T>) -> Result<NonNull<[T]>, Error> {
        offset.within(self.as_ptr())
    }

    /// The elements at `offset`, borrowing no other bytes.
    pub fn get<T: Pod>(&self, offset: Offset<T>) -> Result<&[T], Error> {
        // SAFETY: they are in bounds and aligned, any bits are a `T`, and `self` is borrowed.
        Ok(unsafe { self.locate(offset)?.as_ref() })
    }

    /// The elements at `offset`, to write.
    pub fn get_mut<T: Pod>(&mut self, offset: Offset<T>) -> Result<&mut [T], Error> {
        // SAFETY: as in `get`, and the borrow is exclusive.
        Ok(unsafe { self.locate(offset)?.as_mut() })
    }
}

impl Deref for Segment {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and `self` is borrowed.
        unsafe { self.as_ptr().as_ref() }
    }
}

impl DerefMut for Segment {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { self.as_ptr().as_mut() }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, backing, address, .. } = self;
        f.debug_struct("Segment").field("len", len).field("backing", backing).field("address", address).finish()
    }
}

/// A path that is removed on drop, but not by a forked child, and not once it names another file.
struct Name {
    path: String,
    inode: u64,
    creator: u32,
}

impl Name {
    fn new(path: String, inode: u64) -> Self {
        Self { path, inode, creator: system::process() }
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let found = File::open(&self.path, libc::O_PATH | libc::O_NOFOLLOW).and_then(|file| file.status());
        if self.creator == system::process() && !found.is_ok_and(|status| status.st_ino != self.inode) {
            _ = system::unlink(&self.path);
        }
    }
}
