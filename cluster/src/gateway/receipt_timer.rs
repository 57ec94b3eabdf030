//! When to look at how much the nodes have read.
//!
//! A node wakes nobody when it reads a notice, so the gateway polls: soon at first, and less often while nothing changes.

use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct ReceiptTimer {
    next: Option<Poll>,
}

#[derive(Clone, Copy)]
struct Poll {
    deadline: Instant,
    /// How long before its deadline this poll was scheduled.
    pause: Duration,
}

impl ReceiptTimer {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next.map(|poll| poll.deadline)
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    /// Schedules the next poll, and never puts off one that is yet to come. `has_progress` is whether any node has just read or
    /// been sent anything.
    pub(super) fn schedule(&mut self, now: Instant, has_progress: bool) {
        let pause = match self.next {
            Some(last) if !has_progress => (2 * last.pause).min(LONGEST_PAUSE),
            _ => SHORTEST_PAUSE,
        };
        let deadline = now + pause;

        let has_earlier_poll = self.deadline().is_some_and(|scheduled| now < scheduled && scheduled <= deadline);
        if !has_earlier_poll {
            self.next = Some(Poll { deadline, pause });
        }
    }

    pub(super) fn stop(&mut self) {
        self.next = None;
    }
}
