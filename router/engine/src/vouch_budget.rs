//! A port's budget for the replies that its nodes vouch for.

use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::allowance::HEADER_BYTES;

use crate::rate;
use crate::time::{Nanos, SECOND};

/// Limits the bytes a second that go to pending sessions beyond their allowance. All lanes of a port share one.
#[derive(Default)]
pub struct VouchBudget {
    next_allowed_ns: AtomicU64,
}

impl VouchBudget {
    /// Charges the budget for a reply, and returns whether it had enough left.
    pub(crate) fn charge(&self, payload_len: u32, bytes_per_second: u32, now: Nanos) -> bool {
        if bytes_per_second == 0 {
            return false;
        }
        let interval_ns = (u64::from(payload_len) + HEADER_BYTES) * SECOND / u64::from(bytes_per_second);
        let charge = |next_allowed_ns| rate::charge(next_allowed_ns, interval_ns, now);
        self.next_allowed_ns.fetch_update(Ordering::Relaxed, Ordering::Relaxed, charge).is_ok()
    }
}
