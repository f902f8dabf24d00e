//! Safe forms of the system calls on files and clocks, which `std` would otherwise give.

use alloc::{ffi::CString, string::String, vec::Vec};
use core::{
    ffi::{CStr, c_int},
    fmt,
    mem::MaybeUninit,
    time::Duration,
};

use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub c_int);

impl Errno {
    pub(crate) fn last() -> Self {
        // SAFETY: the location is this thread's, and lives as long as it does.
        Self(unsafe { *libc::__errno_location() })
    }

    /// The error of having failed to do `action`.
    pub(crate) fn during(self, action: fmt::Arguments<'_>) -> Error {
        let (kind, cure) = match self.0 {
            libc::ENOENT | libc::ENOTDIR => (ErrorKind::NotFound, ""),
            libc::EACCES | libc::EPERM | libc::EROFS | libc::ELOOP => (ErrorKind::PermissionDenied, ""),
            libc::EMFILE => (ErrorKind::NoSpace, "; raise `ulimit -n`"),
            libc::ENOMEM => (ErrorKind::NoSpace, "; check free memory, `ulimit -v` and vm.max_map_count"),
            _ => (ErrorKind::System, ""),
        };
        Error::new(kind, format_args!("can't {action}: {self}{cure}"))
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0u8; 128];
        // SAFETY: the call writes within the length given.
        unsafe { libc::strerror_r(self.0, text.as_mut_ptr().cast(), text.len() - 1) };
        f.write_str(&CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy())
    }
}

/// Makes a call that returns -1 on failure, again if a signal interrupts it.
pub(crate) fn call<T: PartialEq + From<i8>>(mut function: impl FnMut() -> T) -> Result<T, Errno> {
    loop {
        match (function(), Errno::last()) {
            (result, _) if result != T::from(-1) => return Ok(result),
            (_, Errno(libc::EINTR)) => {}
            (_, errno) => return Err(errno),
        }
    }
}

/// Makes a call that fills in a structure.
///
/// # Safety
/// Zeroes are a valid `T`.
pub(crate) unsafe fn query<T>(mut function: impl FnMut(*mut T) -> c_int) -> Result<T, Errno> {
    let mut answer = MaybeUninit::zeroed();
    call(|| function(answer.as_mut_ptr()))?;
    // SAFETY: by the contract.
    Ok(unsafe { answer.assume_init() })
}

fn terminated(path: &str) -> Result<CString, Errno> {
    CString::new(path).map_err(|_| Errno(libc::EINVAL))
}

/// An open file, closed on drop and on `exec`.
#[derive(Debug)]
pub(crate) struct File(c_int);

/// The file system that a file lies on.
pub(crate) struct Volume {
    /// The size of its pages, if it is a hugetlbfs.
    pub huge_page: Option<usize>,
    /// Its free bytes, if it has a limit.
    pub free: Option<u64>,
}

impl File {
    /// A file that this creates is for its owner only.
    pub(crate) fn open(path: &str, flags: c_int) -> Result<Self, Errno> {
        let path = terminated(path)?;
        // SAFETY: the path is terminated.
        call(|| unsafe { libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o600) }).map(Self)
    }

    pub(crate) fn in_memory(flags: u32) -> Result<Self, Errno> {
        let flags = flags | libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is terminated.
        let file = Self(call(|| unsafe { libc::memfd_create(c"tasklane".as_ptr(), flags) })?);
        // SAFETY: the call takes no pointer.
        call(|| unsafe { libc::fchmod(file.0, 0o600) })?;
        Ok(file)
    }

    pub(crate) fn raw(&self) -> c_int {
        self.0
    }

    pub(crate) fn status(&self) -> Result<libc::stat64, Errno> {
        // SAFETY: the structure is plain integers, and is what the call fills in.
        unsafe { query(|status| libc::fstat64(self.0, status)) }
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between targets")]
    pub(crate) fn volume(&self) -> Result<Volume, Errno> {
        // SAFETY: the structure is plain integers, and is what the call fills in.
        let volume = unsafe { query(|volume| libc::fstatfs64(self.0, volume)) }?;
        Ok(Volume {
            huge_page: (volume.f_type as u32 == libc::HUGETLBFS_MAGIC as u32).then_some(volume.f_bsize as usize),
            free: (volume.f_blocks > 0).then(|| volume.f_bavail.saturating_mul(volume.f_bsize as u64)),
        })
    }

    pub(crate) fn set_len(&self, len: usize) -> Result<(), Errno> {
        // SAFETY: the call takes no pointer.
        call(|| unsafe { libc::ftruncate64(self.0, len as i64) }).map(drop)
    }

    /// Gives the file its pages now.
    pub(crate) fn reserve(&self, len: usize) -> Result<(), Errno> {
        // A signal makes tmpfs undo the whole call, so under a profiler's timer one long call would never end.
        const STEP: usize = 1 << 20;
        (0..len).step_by(STEP).try_for_each(|start| {
            // SAFETY: the call takes no pointer.
            call(|| unsafe { libc::fallocate64(self.0, 0, start as i64, STEP.min(len - start) as i64) }).map(drop)
        })
    }

    /// Stops every holder of a memfd from cutting it short under a mapping.
    pub(crate) fn seal(&self) -> Result<(), Errno> {
        // SAFETY: the call takes no pointer.
        call(|| unsafe { libc::fcntl(self.0, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW) }).map(drop)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::close(self.0) };
    }
}

/// The contents of one of the kernel's files, if it has that one.
pub(crate) fn read(path: &str) -> Option<String> {
    let (file, mut text, mut block) = (File::open(path, libc::O_RDONLY).ok()?, Vec::new(), [0u8; 4096]);
    loop {
        // SAFETY: the call writes within the length given.
        match call(|| unsafe { libc::read(file.0, block.as_mut_ptr().cast(), block.len()) }).ok()? {
            0 => return Some(String::from_utf8_lossy(&text).into_owned()),
            count => text.extend_from_slice(&block[..count as usize]),
        }
    }
}

/// The number after `name` in a table such as /proc/meminfo.
pub(crate) fn field(table: &str, name: &str) -> Option<u64> {
    table
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()))??
        .parse()
        .ok()
}

pub(crate) fn link(old: &str, new: &str) -> Result<(), Errno> {
    let (old, new) = (terminated(old)?, terminated(new)?);
    // SAFETY: both paths are terminated.
    call(|| unsafe { libc::link(old.as_ptr(), new.as_ptr()) }).map(drop)
}

pub(crate) fn unlink(path: &str) -> Result<(), Errno> {
    let path = terminated(path)?;
    // SAFETY: the path is terminated.
    call(|| unsafe { libc::unlink(path.as_ptr()) }).map(drop)
}

pub(crate) fn process() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getpid() as u32 }
}

pub(crate) fn user() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() }
}

pub(crate) fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The time on a clock that never goes back.
pub(crate) fn now() -> Duration {
    // SAFETY: the structure is plain integers, and is what the call fills in.
    let time = unsafe { query(|time| libc::clock_gettime(libc::CLOCK_MONOTONIC, time)) };
    time.map_or(Duration::ZERO, |time| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Makes a spin lock offer the core to its holder, who may have lost it.
#[derive(Debug)]
pub(crate) struct GiveWay;

impl spin::RelaxStrategy for GiveWay {
    fn relax() {
        // SAFETY: the call has no preconditions.
        unsafe { libc::sched_yield() };
    }
}
