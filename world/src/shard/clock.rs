//! The time, as the shard was last told it.

use std::time::SystemTime;

use crate::sim::Tick;

#[derive(Clone, Copy, Default)]
pub struct Clock {
    now: Tick,
    unix_seconds: u64,
    ticks_run: u32,
}

impl Clock {
    pub fn advance(&mut self, now: Tick, date: SystemTime) {
        self.now = now;
        self.unix_seconds = date.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_secs());
        self.ticks_run = self.ticks_run.wrapping_add(1);
    }

    pub fn now(&self) -> Tick {
        self.now
    }

    /// The date, in seconds since 1970.
    pub fn unix_seconds(&self) -> u64 {
        self.unix_seconds
    }

    /// How many ticks the shard has run. An overloaded shard skips some, so this can grow more slowly than `now`.
    pub fn ticks_run(&self) -> u32 {
        self.ticks_run
    }

    /// Whether work that is done once in `period` ticks is due. Different `offset`s spread such work over the ticks.
    pub fn is_due(&self, period: u32, offset: u32) -> bool {
        self.ticks_run.wrapping_add(offset).is_multiple_of(period)
    }
}
