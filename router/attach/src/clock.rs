//! The router's clocks, in nanoseconds. A node is told both when it attaches.

use rustix::time::{ClockId, clock_gettime};

/// Returns the time that the engine runs on: `CLOCK_MONOTONIC`.
pub fn clock() -> u64 {
    read(ClockId::Monotonic)
}

/// Returns the time of day: `CLOCK_REALTIME`.
pub fn real_time() -> u64 {
    read(ClockId::Realtime)
}

/// Returns the real time at which [`clock`] was zero.
pub fn clock_origin() -> u64 {
    real_time().wrapping_sub(clock())
}

fn read(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
