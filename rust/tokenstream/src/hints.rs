//! Advice to the processor and the system. None of it changes a result, and it does nothing on
//! platforms that do not take it.
#![allow(unused_variables)]

use std::fs::File;
use std::time::{Duration, Instant};

/// Times the first few reads of a batch, to tell whether the rest are worth asking for at once.
pub(crate) struct ColdProbe {
    tries: u32,
}

impl ColdProbe {
    /// A short read that takes longer than this did not come from memory.
    const SLOW: Duration = Duration::from_micros(60);

    pub fn new() -> Self {
        Self { tries: 4 }
    }

    /// What `read` returns, and whether it is the first found to have waited on a disk.
    pub fn run<T>(&mut self, read: impl FnOnce() -> T) -> (T, bool) {
        let started = (self.tries > 0).then(Instant::now);
        let outcome = read();
        let is_cold = started.is_some_and(|started| started.elapsed() > Self::SLOW);
        self.tries = if is_cold { 0 } else { self.tries.saturating_sub(1) };
        (outcome, is_cold)
    }
}

/// Starts loading `value` into the processor's cache.
pub(crate) fn prefetch<T>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address changes nothing visible, and all x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(value.cast());
    }
}

/// For a large table that is about to be filled, and then read at random.
pub(crate) fn prefer_huge_pages<T>(table: &mut [T]) {
    #[cfg(target_os = "linux")]
    // SAFETY: the range lies within `table`, and this advice leaves its contents alone.
    unsafe {
        let start = table.as_mut_ptr().cast::<u8>();
        let unaligned = start.align_offset(2 << 20);
        if let Some(len) = size_of_val(table).checked_sub(unaligned) {
            libc::madvise(start.add(unaligned).cast(), len, libc::MADV_HUGEPAGE);
        }
    }
}

pub(crate) fn physical_memory() -> u64 {
    // SAFETY: these calls only report.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    pages.max(0) as u64 * size as u64
}

/// Starts reading part of `file` from its disk.
pub(crate) fn will_read(file: &File, offset: u64, len: u32) {
    #[cfg(target_os = "linux")]
    // SAFETY: the call only gives advice about a file that is open.
    unsafe {
        let file = std::os::fd::AsRawFd::as_raw_fd(file);
        libc::posix_fadvise(file, offset as _, len as _, libc::POSIX_FADV_WILLNEED);
    }
}
