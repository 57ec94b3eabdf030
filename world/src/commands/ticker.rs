//! Keeping to sixty ticks a second.

use std::time::Duration;

use net64_world::sim::Tick;
use rustix::time::{ClockId, clock_gettime};

const PERIOD_NS: u64 = Tick::PERIOD.as_nanos() as u64;

/// A timer whose ticks begin at the same moments in every process that uses the same clock.
pub struct Ticker {
    clock: ClockId,
    last_tick: u64,
}

/// What [`Ticker::wait`] woke up to.
pub struct Wake {
    pub now: Tick,
    /// How many ticks have begun since the last wait. It is more than one if the caller is behind.
    pub elapsed: u32,
}

impl Ticker {
    /// Makes a ticker that agrees with the others on this host.
    pub fn new() -> Self {
        Self::on(ClockId::Monotonic)
    }

    /// Makes a ticker that agrees with those of every host whose date is right.
    pub fn for_cluster() -> Self {
        Self::on(ClockId::Realtime)
    }

    fn on(clock: ClockId) -> Self {
        Self { clock, last_tick: read_ns(clock) / PERIOD_NS }
    }

    /// Sleeps until the next tick begins.
    pub fn wait(&mut self) -> Wake {
        // If the date is set back, ticks come at half their rate until it has caught up.
        let next_tick = self.last_tick + 1;
        let pause_ns = (next_tick * PERIOD_NS).saturating_sub(read_ns(self.clock)).min(2 * PERIOD_NS);
        std::thread::sleep(Duration::from_nanos(pause_ns));

        let now = (read_ns(self.clock) / PERIOD_NS).max(next_tick);
        let elapsed = now - self.last_tick;
        self.last_tick = now;
        Wake { now: Tick(now as u32), elapsed: elapsed as u32 }
    }
}

fn read_ns(clock: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_nanos() as u64
}
