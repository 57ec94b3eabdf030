//! Closes sessions that have fallen silent or were never accepted.
//!
//! A hand goes round the flow table once a second, a little at a time. A session is closed only when its node has room
//! for the notice; otherwise it stays until a later round. So no notice is ever queued, and none is ever lost.

use net64_abi::record::EventRecord;

use super::{Ingress, SECOND, event};
use crate::Nanos;
use crate::sessions::{Entry, Identity, State};

/// More steps make each one shorter, and wake an idle router more often.
const STEPS: usize = 32;
const STEP_TIME: Nanos = SECOND / STEPS as Nanos;

#[derive(Default)]
pub(super) struct Sweep {
    hand: usize,
    due: Nanos,
}

impl Ingress<'_> {
    /// When [`expire`](Self::expire) next has work, if there are any sessions.
    pub fn expiry_due(&self) -> Option<Nanos> {
        (!self.flows.is_empty()).then_some(self.sweep.due)
    }

    /// Moves the hand on, if it is time.
    #[inline]
    pub fn expire(&mut self, now: Nanos) {
        if now >= self.sweep.due {
            self.sweep_step(now);
        }
    }

    fn sweep_step(&mut self, now: Nanos) {
        let start = self.sweep.hand;
        let end = self.flows.positions().min(start + self.flows.positions().div_ceil(STEPS));
        self.sweep = Sweep { hand: end % self.flows.positions(), due: now + STEP_TIME };
        self.visit(start..end, |this, position, index, entry| match entry.identity() {
            identity if identity.state() == State::Closed => this.forget_closed(position, index),
            identity => this.close_if_expired(position, index, entry, identity, now),
        });
    }

    /// Calls `look` for each session in a range of the flow table. It may remove that session.
    pub(super) fn visit(&mut self, range: std::ops::Range<usize>, look: impl Fn(&mut Self, usize, u32, &Entry)) {
        let (sessions, mut position) = (self.sessions, range.start);
        while position < range.end && !self.flows.is_empty() {
            let occupant = self.flows.slot(position).session();
            if let Some(index) = occupant
                && let Some(entry) = sessions.entry(index)
            {
                look(self, position, index, entry);
            }
            // A removal may move another session into this position.
            if self.flows.slot(position).session() == occupant {
                position += 1;
            }
        }
    }

    fn close_if_expired(&mut self, position: usize, index: u32, entry: &Entry, identity: Identity, now: Nanos) {
        let policy = &self.engine.policy;
        // A pending session's time runs from its opening, or a stranger could hold the budget by sending on.
        let (since, limit, reason) = match identity.state() {
            State::Pending => (entry.opened(), Some(policy.pending_timeout), EventRecord::NOT_ACCEPTED),
            _ => (self.flows.slot(position).paid_until, policy.idle_timeout, EventRecord::IDLE),
        };
        if limit.is_none_or(|limit| u128::from(now.saturating_sub(since)) < limit.as_nanos()) {
            return;
        }
        if let Some(Some(inbox)) = self.inboxes.get_mut(usize::from(identity.node()))
            && inbox.has_room_for_notice()
            && let Some(&frame) = self.stock.frames.free.last()
            && self.sessions.advance(entry, identity, State::Closed)
        {
            self.stock.frames.free.pop();
            let notice = event(self.sessions.address(index, identity), &entry.flow(), EventRecord::CLOSED, 0);
            self.memory.write(frame, EventRecord { detail: reason, ..notice });
            inbox.lend_notice(frame, index);
            self.unlist(position);
        }
    }

    /// Removes a session whose node knows that it is closed, so that its index can be freed at once.
    #[cold]
    pub(super) fn forget_closed(&mut self, position: usize, index: u32) {
        self.unlist(position);
        self.sessions.free(&mut self.free_indices, index);
    }

    fn unlist(&mut self, position: usize) {
        self.engine.crossings.leave(self.flows.slot(position).hash);
        self.flows.remove(position);
    }
}
