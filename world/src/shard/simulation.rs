//! The shard's simulation, with its journal.

use std::fs::File;
use std::io;
use std::ops::Deref;

use crate::sim::journal::Journal;
use crate::sim::{Change, Simulation, Terrain};

/// A simulation that anybody can read, and that changes only by [`apply`](Self::apply), so its journal misses nothing.
pub struct RecordedSimulation {
    state: Simulation,
    /// The journal's file waits here until [`start`](Self::start), because a journal begins with the world's seed.
    file: Option<File>,
    journal: Option<Journal>,
    /// Why the journal was given up, if it was.
    journal_error: Option<io::Error>,
}

impl RecordedSimulation {
    pub fn new(journal: Option<File>) -> Self {
        Self { state: Simulation::new(Terrain { seed: 0 }, 0), file: journal, journal: None, journal_error: None }
    }

    /// Starts simulating, once the store has told the shard the world's seed.
    pub fn start(&mut self, seed: u64, seats: usize) {
        let terrain = Terrain { seed };
        self.state = Simulation::new(terrain, seats);
        if let Some(file) = self.file.take() {
            self.journal = Some(Journal::start(file, terrain));
        }
    }

    #[inline]
    pub fn apply(&mut self, change: Change) {
        if let Some(journal) = &mut self.journal {
            journal.record(change);
        }
        self.state.apply(change);
    }

    /// Records the state's hash in the journal, if there is one. A journal that cannot be written is given up, because
    /// ending the shard for it could lose play.
    pub fn checkpoint_journal(&mut self) {
        if let Some(failed) = self.journal.take_if(|journal| !journal.checkpoint(&self.state)) {
            self.journal_error = failed.finish().err();
        }
    }

    pub fn journal_error(&self) -> Option<&io::Error> {
        self.journal_error.as_ref()
    }

    /// Ends the journal, if there is one, with the hash of the final state.
    pub fn finish_journal(self) -> io::Result<()> {
        let Some(mut journal) = self.journal else { return self.journal_error.map_or(Ok(()), Err) };
        journal.checkpoint(&self.state);
        journal.finish()
    }
}

impl Deref for RecordedSimulation {
    type Target = Simulation;

    fn deref(&self) -> &Simulation {
        &self.state
    }
}
