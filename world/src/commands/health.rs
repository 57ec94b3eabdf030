//! Telling the operator whether a shard's play is being saved.

use net64_node::Outbox;
use net64_world::shard::{SaveProblem, Shard};

use super::log;

/// What has last been said about a shard.
pub struct Health {
    shard_index: u8,
    problem: Option<SaveProblem>,
    is_paused: bool,
    has_lost_journal: bool,
}

impl Health {
    pub fn new(shard_index: u8) -> Self {
        Self { shard_index, problem: None, is_paused: false, has_lost_journal: false }
    }

    /// Tells the router whether the shard is ready, and logs what has changed.
    pub fn report(&mut self, shard: &Shard, out: &mut Outbox) {
        let index = self.shard_index;
        let problem = shard.save_problem();
        out.set_ready(problem.is_none());

        // A shard that is still waiting for its first store has nothing to save.
        if shard.is_open() && problem != self.problem {
            self.problem = problem;
            match problem {
                Some(problem) => log(format_args!("shard {index} cannot save, and is not ready: {problem}")),
                None => log(format_args!("shard {index} saves again, and is ready")),
            }
        }
        if shard.is_paused() && !self.is_paused {
            log(format_args!("shard {index} pauses play until it is saved, so as to keep to --save-interval"));
        }
        self.is_paused = shard.is_paused();

        if let Some(error) = shard.journal_error().filter(|_| !self.has_lost_journal) {
            self.has_lost_journal = true;
            log(format_args!("shard {index} cannot write its journal, and records no more: {error}"));
        }
    }
}
