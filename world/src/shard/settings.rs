//! How a shard is configured.

use crate::sim::Tick;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Which shard this is, from zero.
    pub index: u8,
    /// How many shards the world has.
    pub shards: u8,
    /// In a cluster, the fence of the shard's key. On one host it is `None`, and the store assigns one.
    pub fence: Option<u64>,
    /// The most players that the shard takes.
    pub seats: u32,
    /// The most play that a crash may lose, in ticks.
    pub save_interval: u32,
    /// Players within this many metres are in every snapshot, those within twice that in every second snapshot, and
    /// the rest in every third.
    pub near: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { index: 0, shards: 1, fence: None, seats: 16_384, save_interval: 5 * Tick::RATE, near: 50.0 }
    }
}
