//! What a shard counts.

/// A shard's counters, since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// The snapshots that were sent.
    pub snapshots: u64,
    /// The UDP payload bytes of those snapshots.
    pub bytes: u64,
    /// The entities in view, summed over the snapshots.
    pub in_view: u64,
    /// The samples of other entities in the snapshots.
    pub updates: u64,
    /// The snapshots' bytes that are about other entities: samples, ids, masks, arrivals and departures.
    pub update_bytes: u64,
    /// The players that were taken over from other shards.
    pub hand_offs: u64,
    /// The inputs that were skipped, because they never came or came too many at once.
    pub lost_inputs: u64,
    /// The shots that hit a player.
    pub hits: u64,
}

impl Stats {
    /// Returns how much each counter has grown since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            snapshots: self.snapshots - earlier.snapshots,
            bytes: self.bytes - earlier.bytes,
            in_view: self.in_view - earlier.in_view,
            updates: self.updates - earlier.updates,
            update_bytes: self.update_bytes - earlier.update_bytes,
            hand_offs: self.hand_offs - earlier.hand_offs,
            lost_inputs: self.lost_inputs - earlier.lost_inputs,
            hits: self.hits - earlier.hits,
        }
    }
}
