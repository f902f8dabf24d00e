//! Refusing work that wouldn't fit. Linux grants allocations that it can't back, and kills the process later.

use sysinfo::System;
use tasklane::BoxError;

const GIB: f64 = (1 << 30) as f64;

pub fn check(bytes: f64, what: &str) -> Result<(), BoxError> {
    let mut system = System::new();
    system.refresh_memory();
    // A control group's page cache can be reclaimed, so only its resident memory counts against its limit.
    let group = system.cgroup_limits().map_or(u64::MAX, |group| group.total_memory.saturating_sub(group.rss));
    let available = system.available_memory().min(group) as f64;
    if bytes > available {
        let (needs, available) = (bytes / GIB, available / GIB);
        Err(format!("{what} is too big for memory: it needs {needs:.1} GiB, and {available:.1} GiB is available"))?;
    }
    Ok(())
}
