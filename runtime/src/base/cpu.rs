//! The processor: prefetching, its cycle counter, and the CPUs that a thread may run on.

/// Asks for a cache line that will soon be written.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(_address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch reads nothing and never faults, whatever the address. Processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}

/// Asks for a cache line that will soon be read.
#[inline(always)]
pub(crate) fn prefetch_to_read<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}

/// Reads the cycle counter.
#[inline(always)]
pub(crate) fn cycles() -> u64 {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: every processor of this kind has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    unreachable!("only x86-64 counts cycles")
}

/// Empty where the system doesn't say.
#[cfg(target_os = "linux")]
pub(crate) fn allowed_cpus() -> Vec<usize> {
    // SAFETY: a set of zeros is valid, the call is given its true size, and every index is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// The CPUs come from [`allowed_cpus`]. If the process has lost them since, the call fails and the mask stays as it is.
#[cfg(target_os = "linux")]
pub(crate) fn set_allowed_cpus(cpus: impl IntoIterator<Item = usize>) {
    // SAFETY: a set of zeros is valid, `CPU_SET` checks its index, and the call is given the set's true size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cpus.into_iter().for_each(|cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn allowed_cpus() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn set_allowed_cpus(_cpus: impl IntoIterator<Item = usize>) {}
