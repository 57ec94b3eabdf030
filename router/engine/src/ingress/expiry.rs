//! Closes sessions that have fallen silent, were never accepted, or have been kicked, and scores those that stay.
//!
//! A sweep goes round the flow table once a second, a small step at a time. A session stays in the table until its node
//! has room for the notice. So no notice is ever queued, and none is ever lost.

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use super::flows::{LocalSession, Scan};
use super::hand_offs::HandOffs;
use super::nodes::Node;
use super::tables::Tables;
use crate::layout::NodeSlot;
use crate::policy::Limit;
use crate::sessions::State;
use crate::time::{Nanos, SECOND, has_timed_out};

/// More steps make each one shorter, and wake an idle router more often.
const STEPS: usize = 32;
const STEP_INTERVAL: Nanos = SECOND / STEPS as Nanos;

/// A client counts as active if it was heard within this time. A flood can afford that for only a few of its flows.
const ACTIVE_TIME: Nanos = SECOND / 5;

pub(super) struct Expiry {
    /// The position in the flow table at which the next step starts.
    next_position: usize,
    next_step_due: Nanos,
    /// By node slot: how many established sessions this round has met so far.
    established: Box<[u32]>,
}

impl Expiry {
    pub(super) fn new(max_nodes: u16) -> Self {
        Self { next_position: 0, next_step_due: 0, established: bytemuck::zeroed_slice_box(max_nodes.into()) }
    }

    #[inline]
    pub(super) fn next_step_due(&self) -> Nanos {
        self.next_step_due
    }

    /// Looks at the next part of the flow table.
    pub(super) fn step(&mut self, tables: &mut Tables<'_>, now: Nanos) {
        let positions = tables.flows.positions();
        let start = self.next_position;
        let end = positions.min(start + positions.div_ceil(STEPS));
        self.next_position = end % positions;
        self.next_step_due = now + STEP_INTERVAL;

        let mut scan = Scan::new(start..end);
        while let Some(local) = scan.next(&tables.flows) {
            if local.session.state() == State::Accepted {
                self.review(tables, local, now);
            }
            expire_if_due(tables, local, now);
        }
        if self.next_position == 0 {
            self.end_round(tables);
        }
    }

    fn review(&mut self, tables: &mut Tables<'_>, local: LocalSession<'_>, now: Nanos) {
        let is_active = now.saturating_sub(tables.flows.last_heard(local)) <= ACTIVE_TIME;
        tables.sessions.review(local.session, is_active);

        let node = local.session.node();
        let standing = tables.sessions.standing(local.session);
        let Some(count) = self.established.get_mut(usize::from(node)).filter(|_| standing.is_established()) else {
            return;
        };
        *count += 1;
        // Its share of an overloaded node must come out of the others' at once, and not at the end of the round.
        if !standing.is_counted()
            && let Ok(inbox) = tables.nodes.inbox(node)
        {
            inbox.add_established_session();
            standing.note_counted();
        }
    }

    fn end_round(&mut self, tables: &mut Tables<'_>) {
        for (slot, count) in self.established.iter_mut().enumerate() {
            let count = std::mem::take(count);
            if let Ok(inbox) = tables.nodes.inbox(slot as NodeSlot) {
                inbox.set_established_sessions(count);
            }
        }
    }
}

/// A session whose node has no room for its notice is simply tried again in the next round, so errors are ignored here.
fn expire_if_due(tables: &mut Tables<'_>, local: LocalSession<'_>, now: Nanos) {
    let session = local.session;
    let Some(node) = tables.nodes.get(session.node()) else { return };
    session.lease().forget_asking();
    match session.state() {
        // Its time runs from its opening, or a flood could keep it pending by sending on. It stops counting as pending
        // whether or not its node can be told.
        State::Pending => {
            let timeout = node.policy().pending_timeout;
            let mut since = tables.sessions.opened(session);
            if matches!(timeout, Some(Limit::Soft(_))) {
                since = since.max(node.inbox.last_stalled());
            }
            if has_timed_out(timeout.map(Limit::value), since, now) {
                tables.sessions.advance(session, State::TimedOut);
                _ = tables.remove_ended(local, now);
            }
        }
        State::Accepted => {
            if is_idle(tables, node, local, now)
                && tables.can_notify(session)
                && tables.sessions.advance(session, State::Closed)
            {
                _ = tables.remove_with_notice(local, EventRecord::IDLE, now);
            }
        }
        State::Closed | State::TimedOut | State::Kicked => _ = tables.remove_ended(local, now),
        State::Inherited | State::Held | State::Moving => {}
    }
}

fn is_idle(tables: &Tables<'_>, node: &Node, local: LocalSession<'_>, now: Nanos) -> bool {
    let timeout = node.policy().idle_timeout;
    if !has_timed_out(timeout.map(Limit::value), tables.flows.silent_since(local), now) {
        return false;
    }
    match timeout {
        Some(Limit::Soft(timeout)) if node.keeps_while_sending() => {
            u64::from(tables.sessions.standing(local.session).seconds_since_reply()) >= timeout.as_secs()
        }
        _ => true,
    }
}

/// Closes a session for an operator. Returns false unless it was open on this loop.
pub(super) fn kick(tables: &mut Tables<'_>, hand_offs: &mut HandOffs, address: Address, now: Nanos) -> bool {
    // The session is looked up again after its hand-off has ended, or if its TX worker changes it meanwhile.
    while let Some(session) = tables.flows.find_open(address) {
        if session.state() == State::Held && hand_offs.time_out(tables, address, now) {
            continue;
        }
        if session.state() == State::Inherited {
            // No node knows of it, so none is told.
            tables.flows.close_silently(address);
            return true;
        }
        if tables.sessions.advance(session, State::Kicked) {
            if let Some(local) = tables.flows.locate(session) {
                _ = tables.remove_ended(local, now);
            }
            return true;
        }
    }
    false
}

/// Closes a node's sessions on the ports that it no longer has.
pub(super) fn kick_from_lost_ports(tables: &mut Tables<'_>, hand_offs: &mut HandOffs, slot: NodeSlot, now: Nanos) {
    let mut scan = Scan::new(0..tables.flows.positions());
    while let Some(LocalSession { session, .. }) = scan.next(&tables.flows) {
        let has_port = |node: &Node| node.ports().contains(&session.key().flow().local_port);
        if session.node() == slot && !tables.nodes.get(slot).is_some_and(has_port) {
            kick(tables, hand_offs, tables.flows.address(session), now);
        }
    }
}
