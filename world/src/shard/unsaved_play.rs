//! Keeping to the save interval: how much play a crash would lose, and pausing before that is too much.
//!
//! Play is counted in ticks since the shard started, and the count stands still during a pause.

pub struct UnsavedPlay {
    /// The most ticks of play that may be unsaved.
    limit: u64,
    played: u64,
    /// All play up to here has been queued for the store.
    queued: u64,
    /// All play up to here is on disk.
    saved: u64,
    is_paused: bool,
}

impl UnsavedPlay {
    pub fn new(limit: u32) -> Self {
        Self { limit: limit.into(), played: 0, queued: 0, saved: 0, is_paused: false }
    }

    /// Counts `ticks` more of play, or pauses if that would pass the limit. A pause lasts until everything is on disk.
    pub fn play_or_pause(&mut self, ticks: u32) {
        let unsaved = self.played - self.saved;
        self.is_paused = unsaved > 0 && (self.is_paused || unsaved + u64::from(ticks) > self.limit);
        if !self.is_paused {
            self.played += u64::from(ticks);
        }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Notes that all play has been queued for the store, apart from at most the last `ticks`.
    pub fn note_queued_but_for(&mut self, ticks: u32) {
        self.queued = self.queued.max(self.played.saturating_sub(ticks.into()));
    }

    /// How far play has been queued, which is how far a mark that is sent now vouches for it.
    pub fn queued(&self) -> u64 {
        self.queued
    }

    /// Notes that the store has confirmed a mark, which was sent when [`queued`](Self::queued) had this value.
    pub fn note_saved(&mut self, queued: u64) {
        self.saved = queued;
    }
}
