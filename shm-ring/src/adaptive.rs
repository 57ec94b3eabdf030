//! Spinning only where it has been paying.
//!
//! A spin pays if work arrives while the thread is really running. It cannot when the peer needs this very core, and
//! seldom does when traffic is sparse. Each spin that fails quadruples the number of waits that go straight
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const LOOK: Duration = Duration::from_nanos(50);

    /// When work arrives, counted from the start of a wait.
    #[derive(Clone, Copy)]
    enum Peer {
        /// On another core, after this long.
        Elsewhere(Duration),
        /// On this core: it preempts this look, counted from zero, and runs for three microseconds.
        Preempting(u32),
    }

    const BUSY: Peer = Peer::Elsewhere(Duration::from_micros(5));
    const SPARSE: Peer = Peer::Elsewhere(Duration::from_millis(1));

    /// Simulates one wait, and returns how long it spun.
    fn wait(spin: &mut AdaptiveSpin, peer: Peer) -> Duration {
        let (start, elapsed, mut looks) = (Instant::now(), Cell::new(Duration::ZERO), 0);
        let ready = || {
            let preempted = matches!(peer, Peer::Preempting(look) if look == looks);
            looks += 1;
            elapsed.set(elapsed.get() + if preempted { Duration::from_micros(3) } else { LOOK });
            preempted || matches!(peer, Peer::Elsewhere(delay) if elapsed.get() >= delay)
        };
        spin.spin(start + Duration::from_secs(1), || start + elapsed.get(), ready);
        elapsed.get()
    }

    fn spins(spin: &mut AdaptiveSpin, waits: usize, peers: &[Peer]) -> usize {
        peers.iter().cycle().take(waits).filter(|&&peer| !wait(spin, peer).is_zero()).count()
    }

    #[test]
    fn a_spin_is_brief() {
        assert_eq!(wait(&mut AdaptiveSpin::default(), SPARSE), SPIN);
    }

    #[test]
    fn spinning_outlasts_pauses_in_busy_traffic() {
        assert_eq!(spins(&mut AdaptiveSpin::default(), 1000, &[BUSY, BUSY, BUSY, SPARSE]), 1000);
    }

    #[test]
    fn spinning_all_but_stops_under_sparse_traffic_or_on_a_shared_core() {
        for peer in [SPARSE, Peer::Preempting(1), Peer::Preempting(100)] {
            let mut spin = AdaptiveSpin::default();
            assert!(spins(&mut spin, 100, &[peer]) <= 5);
            assert!(spins(&mut spin, 100_000, &[peer]) <= 30);
        }
    }

    #[test]
    fn an_occasional_success_does_not_keep_spinning_alive() {
        assert!(spins(&mut AdaptiveSpin::default(), 100_000, &[BUSY, SPARSE, SPARSE]) <= 200);
    }

    #[test]
    fn spinning_resumes_once_it_pays_again() {
        let mut spin = AdaptiveSpin::default();
        spins(&mut spin, 100_000, &[SPARSE]);
        spins(&mut spin, 1 << MAX_DOUBT, &[BUSY]);
        assert_eq!(spins(&mut spin, 1000, &[BUSY]), 1000);
    }
}
