//! Which leases end when.
//!
//! No lease has a time of its own. A sweep goes round the session table a few indices at a time and ends the leases that
//! it meets, which spreads their renewals evenly however many sessions began together.

use super::affected::Affected;
use crate::sessions::{Forget, Session};
use crate::time::{Nanos, SECOND};

/// A round of the sweep has this many slices. A slice is the indices that leave the same remainder.
const SLICES: u32 = 320;

/// How long a round takes, and so the longest that a lease lasts. With the loop's delay it stays under 10 s.
const ROUND: Nanos = SECOND * 96 / 10;

/// How long a round takes after the firewall has changed. However often that happens, no lease ends sooner than this
/// after the last.
const HURRIED_ROUND: Nanos = SECOND * 7 / 4;

/// A search ends at most this many leases at a time, and then pauses so that the kernel can renew them.
const SEARCH_BATCH: u32 = 2048;
const SEARCH_PAUSE: Nanos = SECOND / 40;

/// In a large table a search takes bigger batches, so that it needs no more than this many.
const MAX_SEARCH_BATCHES: u32 = 40;

/// How many indices a search looks at in one step, during which packets wait.
const SEARCH_STEP: u32 = 16_384;

#[derive(Default)]
pub(super) struct Schedule {
    next_slice: u32,
    /// When the last slice was due.
    swept_until: Nanos,
    /// How many of the next slices follow each other at the hurried pace.
    hurried_slices: u32,
    search: Option<Search>,
    /// What has changed since `search` began.
    next_search: Option<Affected>,
}

/// One pass over the table for the sessions that a change concerns.
struct Search {
    affected: Affected,
    next_index: u32,
    /// How many leases have been ended since the last pause.
    ended: u32,
    paused_until: Nanos,
}

impl Schedule {
    pub(super) fn hurry(&mut self) {
        self.hurried_slices = SLICES;
    }

    pub(super) fn add(&mut self, affected: &Affected) {
        self.next_search.get_or_insert_default().extend(affected);
    }

    /// Passes the sessions whose leases are due to `end`, and returns whether it has more to do at once.
    ///
    /// `session_at` gives the session at an index below `index_end`, if it is this loop's.
    pub(super) fn run<'a>(
        &mut self,
        index_end: u32,
        now: Nanos,
        session_at: impl Fn(u32) -> Option<Session<'a>>,
        end: &mut impl FnMut(Session<'a>, Forget),
    ) -> bool {
        for _ in 0..SLICES {
            let Some(slice) = self.take_due_slice(now) else { break };
            for session in (slice..index_end).step_by(SLICES as usize).filter_map(&session_at) {
                if session.lease().terms().is_in_use() {
                    end(session, Forget::Verdicts);
                }
            }
        }

        if self.search.is_none() {
            let start = |affected| Search { affected, next_index: 0, ended: 0, paused_until: 0 };
            self.search = self.next_search.take().map(start);
        }
        let Some(search) = &mut self.search else { return false };
        if now < search.paused_until {
            return false;
        }
        search.step(index_end, now, session_at, end);
        if search.next_index < index_end {
            return now >= search.paused_until;
        }
        self.search = None;
        self.next_search.is_some()
    }

    fn take_due_slice(&mut self, now: Nanos) -> Option<u32> {
        let round = if self.hurried_slices > 0 { HURRIED_ROUND } else { ROUND };
        // A loop that has slept for longer than a round has only one to make up for.
        let due = self.swept_until.max(now.saturating_sub(round)) + round / Nanos::from(SLICES);
        if due > now {
            return None;
        }
        self.swept_until = due;
        self.hurried_slices = self.hurried_slices.saturating_sub(1);
        let slice = self.next_slice;
        self.next_slice = (slice + 1) % SLICES;
        Some(slice)
    }
}

impl Search {
    fn step<'a>(
        &mut self,
        index_end: u32,
        now: Nanos,
        session_at: impl Fn(u32) -> Option<Session<'a>>,
        end: &mut impl FnMut(Session<'a>, Forget),
    ) {
        let batch = SEARCH_BATCH.max(index_end / MAX_SEARCH_BATCHES);
        for index in self.next_index..index_end.min(self.next_index + SEARCH_STEP) {
            self.next_index = index + 1;
            let Some(session) = session_at(index) else { continue };
            let terms = session.lease().terms();
            if !self.affected.includes(&session.key().flow(), terms.headers().next_hop()) {
                continue;
            }

            end(session, Forget::Path);
            self.ended += u32::from(terms.is_in_use());
            if self.ended == batch {
                self.ended = 0;
                self.paused_until = now + SEARCH_PAUSE;
                return;
            }
        }
    }
}
