//! The world's time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The length of a tick, in seconds.
pub const STEP: f64 = 1.0 / Tick::RATE as f64;

/// A time in sixtieths of a second. All shards read it from the same clock, so they agree without exchanging messages.
/// It wraps after two years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tick(pub u32);

impl Tick {
    pub const RATE: u32 = 60;
    pub const PERIOD: Duration = Duration::from_nanos(1_000_000_000 / Self::RATE as u64);

    pub fn since(self, earlier: Self) -> i32 {
        self.0.wrapping_sub(earlier.0) as i32
    }

    pub fn plus(self, ticks: i32) -> Self {
        Self(self.0.wrapping_add_signed(ticks))
    }
}
