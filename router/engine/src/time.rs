//! The engine's time, which its caller passes in.

use std::time::Duration;

/// Nanoseconds on a clock that never goes back. In a router it is `CLOCK_MONOTONIC`, which the XDP program reads too.
pub type Nanos = u64;

pub(crate) const SECOND: Nanos = 1_000_000_000;

/// The length of a time-out. One that is turned off is too long ever to be reached.
pub(crate) fn timeout_ns(timeout: Option<Duration>) -> Nanos {
    timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(Nanos::MAX)
}

/// Whether a time-out that started at `since` has run out.
pub(crate) fn has_timed_out(timeout: Option<Duration>, since: Nanos, now: Nanos) -> bool {
    now.saturating_sub(since) >= timeout_ns(timeout)
}
