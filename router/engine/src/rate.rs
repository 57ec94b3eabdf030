//! Rate limits.
//!
//! Every rate limit in Net64 is the generic cell rate algorithm (GCRA), which acts as a token bucket but keeps only one
//! number: `next_allowed_ns`, the time at which the next packet would be due if all had come evenly. Each packet moves
//! that time on by `interval_ns`. A burst may run ahead of the clock by a set amount, and is refused beyond it.

use crate::time::{Nanos, SECOND};

/// The time between two packets at this rate.
pub(crate) fn interval_ns(per_second: u32) -> Nanos {
    (SECOND / Nanos::from(per_second.max(1))).max(1)
}

/// What `next_allowed_ns` becomes with one more packet, or `None` if that would be more than a second ahead.
#[inline(always)]
pub(crate) fn charge(next_allowed_ns: Nanos, interval_ns: Nanos, now: Nanos) -> Option<Nanos> {
    let after = next_allowed_ns.max(now) + interval_ns;
    (after <= now + SECOND).then_some(after)
}
