//! Spinning only where it has been paying.
//!
//! A spin pays if work arrives while the thread is really running. It cannot when the peer needs this very core, and
//! seldom does when traffic is sparse. Each spin that fails doubles, twice over, the number of waits that go straight
//! to sleep before the next try.

use std::hint;
use std::time::{Duration, Instant};

/// The longest spin. If it is shorter than a sleeping peer takes to wake and answer, two sleepers never find their way
/// back to spinning. If it is longer, a spin costs more than the wake-up that it saves.
const SPIN: Duration = Duration::from_micros(50);

/// A look that takes this much longer than twice the quickest was interrupted. It must exceed a few cache misses, or no
/// spin ever pays, and stay below two context switches, or a peer on the same core makes spins seem to pay.
const INTERRUPTION: Duration = Duration::from_micros(1);

/// The doubt that a failed spin adds, where one that pays removes 1. So spinning lasts while two in three pay.
const DOUBT_PER_FAILURE: u32 = 2;

/// At most 2 to this power waits pass between tries. Lower wastes more where spinning never pays; higher is slower to
/// notice that it pays again.
const MAX_DOUBT: u32 = 12;

#[derive(Clone, Debug, Default)]
pub(crate) struct AdaptiveSpin {
    doubt: u32,
    waits_to_skip: u32,
}

impl AdaptiveSpin {
    /// Spins, if it is time for a try, and says whether `ready` became true.
    #[inline]
    pub(crate) fn spin(
        &mut self,
        deadline: Instant,
        mut clock: impl FnMut() -> Instant,
        mut ready: impl FnMut() -> bool,
    ) -> bool {
        if self.waits_to_skip > 0 {
            self.waits_to_skip -= 1;
            return false;
        }
        let mut now = clock();
        if now >= deadline {
            return false;
        }
        // Work that is here already may have come before the clock was read, and says nothing about spinning.
        if ready() {
            return true;
        }
        let end = deadline.min(now + SPIN);
        let (mut quickest, mut slowest) = (SPIN, Duration::ZERO);
        let mut found = false;
        loop {
            let before = std::mem::replace(&mut now, clock());
            let look = now.saturating_duration_since(before);
            (quickest, slowest) = (quickest.min(look), slowest.max(look));
            if found || now >= end {
                self.record(found && slowest <= 2 * quickest + INTERRUPTION);
                return found;
            }
            hint::spin_loop();
            found = ready();
        }
    }

    fn record(&mut self, paid: bool) {
        if paid {
            self.doubt = self.doubt.saturating_sub(1);
        } else {
            // The first failure after a good run skips nothing: it is most likely a pause in the traffic.
            self.waits_to_skip = (1 << self.doubt) - 1;
            self.doubt = (self.doubt + DOUBT_PER_FAILURE).min(MAX_DOUBT);
        }
    }
}
