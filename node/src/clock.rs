//! The router's times, on this process's clock.

use std::time::Duration;

pub(crate) use net64_local::clock::now;
#[cfg(target_os = "linux")]
use rustix::time::{ClockId, clock_gettime};

/// When the router took a packet in.
///
/// This is within microseconds of when the packet reached the host. For a node that reads once a tick, it can be later
/// by up to the router's `--coalesce`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arrival(pub(crate) u64);

impl Arrival {
    /// The time in nanoseconds on this process's `CLOCK_MONOTONIC`. On Windows the clock starts with the process's first
    /// node. This does not read the clock.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// How long ago the packet arrived.
    pub fn elapsed(self) -> Duration {
        Duration::from_nanos(now().saturating_sub(self.0))
    }
}

/// What to add to the router's times, wrapping, to get this process's. It is zero unless the two processes are in
/// different time namespaces.
#[cfg(target_os = "linux")]
pub(crate) fn shift_from(router: &net64_abi::control::Welcome) -> u64 {
    /// Two processes have the same monotonic clock if their readings of its origin differ by less than this. A reading is
    /// that far out only if its thread was held up between reading the real time and the monotonic time.
    const SAME_CLOCK_NS: u64 = 50_000_000;

    let own_origin = read(ClockId::Realtime).wrapping_sub(read(ClockId::Monotonic));
    let shift = router.clock_origin.wrapping_sub(own_origin);
    if (shift as i64).unsigned_abs() < SAME_CLOCK_NS { 0 } else { shift }
}

/// Reads a clock, in nanoseconds.
#[cfg(target_os = "linux")]
#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The monotonic time as of the kernel's last tick, in nanoseconds. It is a few times cheaper to read than the exact time.
#[inline]
pub(crate) fn coarse_now() -> u64 {
    cfg_select! {
        target_os = "linux" => read(ClockId::MonotonicCoarse),
        _ => now(),
    }
}
