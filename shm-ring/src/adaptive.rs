//! Spinning before a sleep, but only while recent spins have found work.
//!
//! A spin succeeds if work arrives while the thread is really running. That cannot happen when the peer needs this very
//! core, and seldom does when traffic is sparse. Each spin that fails quadruples the number of waits that go straight
//! to sleep before the next try.

use std::hint;
use std::time::{Duration, Instant};

/// The longest spin. If it is shorter than a sleeping peer takes to wake and answer, two sleepers never find their way
/// back to spinning. If it is longer, a spin costs more than the wake-up that it saves.
const MAX_SPIN: Duration = Duration::from_micros(50);

/// A check for work counts as interrupted if it takes this much longer than twice the quickest check. The margin must
/// exceed a few cache misses, or no spin ever succeeds. It must stay below two context switches, or a peer on the same
/// core makes spins seem to succeed.
const INTERRUPTION: Duration = Duration::from_micros(1);

/// What a failed spin adds to the back-off. A successful spin subtracts 1, so spinning lasts while two in three succeed.
const BACKOFF_PER_FAILURE: u32 = 2;

/// The highest back-off: at most 2 to this power waits pass between tries. A lower value wastes more time where spins
/// never succeed; a higher one is slower to notice that they would succeed again.
const MAX_BACKOFF: u32 = 12;

/// Decides from the outcome of recent spins whether the next wait should spin.
#[derive(Clone, Debug, Default)]
pub(crate) struct AdaptiveSpin {
    /// The next failure makes `2^backoff - 1` waits skip their spin.
    backoff: u32,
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

        let end = deadline.min(now + MAX_SPIN);
        let mut quickest = MAX_SPIN;
        let mut slowest = Duration::ZERO;
        let mut found = false;
        loop {
            let before = std::mem::replace(&mut now, clock());
            let check_time = now.saturating_duration_since(before);
            quickest = quickest.min(check_time);
            slowest = slowest.max(check_time);
            if found || now >= end {
                self.record(found && slowest <= 2 * quickest + INTERRUPTION);
                return found;
            }
            hint::spin_loop();
            found = ready();
        }
    }

    fn record(&mut self, succeeded: bool) {
        if succeeded {
            self.backoff = self.backoff.saturating_sub(1);
        } else {
            // The first failure after a good run skips nothing: it is most likely a pause in the traffic.
            self.waits_to_skip = (1 << self.backoff) - 1;
            self.backoff = (self.backoff + BACKOFF_PER_FAILURE).min(MAX_BACKOFF);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How long one check for work takes, unless it is preempted.
    const CHECK_TIME: Duration = Duration::from_nanos(50);

    /// When work arrives, counted from the start of a wait.
    #[derive(Clone, Copy)]
    enum Peer {
        /// The peer runs on another core, and its work arrives after this long.
        Elsewhere(Duration),
        /// The peer shares this core. It preempts the check with this index, and runs for three microseconds.
        Preempting(u32),
    }

    const BUSY: Peer = Peer::Elsewhere(Duration::from_micros(5));
    const SPARSE: Peer = Peer::Elsewhere(Duration::from_millis(1));

    /// Simulates one wait, and returns how long it spun.
    fn wait(spin: &mut AdaptiveSpin, peer: Peer) -> Duration {
        let start = Instant::now();
        let elapsed = Cell::new(Duration::ZERO);
        let mut checks = 0;
        let ready = || {
            let preempted = matches!(peer, Peer::Preempting(index) if index == checks);
            checks += 1;
            elapsed.set(elapsed.get() + if preempted { Duration::from_micros(3) } else { CHECK_TIME });
            preempted || matches!(peer, Peer::Elsewhere(delay) if elapsed.get() >= delay)
        };
        spin.spin(start + Duration::from_secs(1), || start + elapsed.get(), ready);
        elapsed.get()
    }

    /// Simulates `waits` waits, with each of `peers` in turn, and returns how many of them spun.
    fn spins(spin: &mut AdaptiveSpin, waits: usize, peers: &[Peer]) -> usize {
        peers.iter().cycle().take(waits).filter(|&&peer| !wait(spin, peer).is_zero()).count()
    }

    #[test]
    fn a_spin_is_brief() {
        assert_eq!(wait(&mut AdaptiveSpin::default(), SPARSE), MAX_SPIN);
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
    fn spinning_resumes_once_it_finds_work_again() {
        let mut spin = AdaptiveSpin::default();
        spins(&mut spin, 100_000, &[SPARSE]);
        spins(&mut spin, 1 << MAX_BACKOFF, &[BUSY]);
        assert_eq!(spins(&mut spin, 1000, &[BUSY]), 1000);
    }
}
