//! Refusing a size before asking for it. The kernel would answer with a signal, or by killing a process.

use alloc::format;

use crate::{
    Error,
    error::error,
    system::{self, field, read},
};

/// Looking costs more than making a segment this small.
const TRIFLE: usize = 4 << 20;

/// Checks `len` against the machine's free memory and every control group above this process.
pub(super) fn in_memory(len: usize) -> Result<(), Error> {
    if len <= TRIFLE {
        return Ok(());
    }
    let machine =
        read("/proc/meminfo").and_then(|table| Some(field(&table, "MemAvailable:")? + field(&table, "SwapFree:")?));
    if let Some(free) = machine.map(|kib| kib << 10).filter(|&free| free < len as u64) {
        return Err(error!(
            NoSpace,
            "a segment of {len} bytes doesn't fit: the machine has {free} bytes of memory free"
        ));
    }
    for line in read("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, group, [limit, usage]) = match line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) {
            Some(("", group)) => ("/sys/fs/cgroup", group, ["memory.max", "memory.current"]),
            Some(("memory", group)) => {
                ("/sys/fs/cgroup/memory", group, ["memory.limit_in_bytes", "memory.usage_in_bytes"])
            }
            _ => continue,
        };
        for group in core::iter::successors(Some(group), |group| Some(group.rsplit_once('/')?.0)) {
            let number = |name: &str| read(&format!("{root}{group}/{name}"))?.trim().parse::<u64>().ok();
            let (Some(most), Some(used)) = (number(limit), number(usage)) else { continue };
            // Cached files count as used, but make way.
            let table = read(&format!("{root}{group}/memory.stat")).unwrap_or_default();
            let cached = |list: &str| {
                field(&table, &format!("total_{list}_file")).or_else(|| field(&table, &format!("{list}_file")))
            };
            let free =
                most.saturating_sub(used.saturating_sub(["active", "inactive"].into_iter().filter_map(cached).sum()));
            if free < len as u64 {
                return Err(error!(
                    NoSpace,
                    "a segment of {len} bytes doesn't fit: the job or container has {free} bytes of memory left; \
                     raise {root}{group}/{limit} (Slurm's --mem, Docker's --memory)"
                ));
            }
        }
    }
    Ok(())
}

/// Checks `len` against the limit on a file's size, past which comes SIGXFSZ.
pub(super) fn in_file(len: usize) -> Result<(), Error> {
    // SAFETY: the structure is plain integers, and is what the call fills in.
    match unsafe { system::query(|limit| libc::getrlimit64(libc::RLIMIT_FSIZE, limit)) } {
        Ok(libc::rlimit64 { rlim_cur: most, .. }) if most < len as u64 => {
            Err(error!(NoSpace, "a segment of {len} bytes is over the limit of {most} on a file; raise `ulimit -f`"))
        }
        _ => Ok(()),
    }
}
