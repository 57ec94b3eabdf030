//! Opens pending sessions, and makes room for new ones when too many are pending.

use std::collections::VecDeque;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use super::cookies::Cookies;
use super::eviction::{TIME_TO_ANSWER, make_room};
use super::frame_pool::Claimed;
use super::tables::{Tables, lend_packet};
use crate::counters::DropReason;
use crate::layout::{Layout, NodeSlot};
use crate::policy::Policy;
use crate::sessions::State;
use crate::time::Nanos;
use crate::wire::Packet;

pub(super) struct Opener {
    /// The sessions that this loop opened lately, oldest first. Some are no longer pending. It never grows.
    recent_pending: VecDeque<Address>,
    cookies: Cookies,
}

impl Opener {
    pub(super) fn new(layout: &Layout, policy: &Policy) -> Self {
        let max_pending = policy.max_pending.clamp(1, layout.max_sessions);
        Self { recent_pending: VecDeque::with_capacity(2 * max_pending as usize), cookies: Cookies::new(policy) }
    }

    #[inline]
    pub(super) fn cookies(&self) -> &Cookies {
        &self.cookies
    }

    pub(super) fn cookies_mut(&mut self) -> &mut Cookies {
        &mut self.cookies
    }

    /// Opens a session as [`open`](Self::open) does, if the packet returns a cookie. Otherwise its source is challenged.
    pub(super) fn open_by_cookie(
        &mut self,
        tables: &mut Tables<'_>,
        packet: &Packet,
        node: NodeSlot,
        now: Nanos,
    ) -> Result<Claimed, DropReason> {
        self.cookies.check(tables, packet, node, now)?;
        let (session, claimed) = self.open_with_detail(tables, packet, node, EventRecord::BY_COOKIE, now)?;
        if let Some(session) = tables.sessions.find(session) {
            tables.sessions.standing(session).note_proof();
        }
        Ok(claimed)
    }

    /// Opens a pending session on `node`, and lends it the session's first packet.
    ///
    /// A session is opened only if its node has room for that packet, so the node hears of every one.
    pub(super) fn open(
        &mut self,
        tables: &mut Tables<'_>,
        packet: &Packet,
        node: NodeSlot,
        now: Nanos,
    ) -> Result<(Address, Claimed), DropReason> {
        self.open_with_detail(tables, packet, node, 0, now)
    }

    fn open_with_detail(
        &mut self,
        tables: &mut Tables<'_>,
        packet: &Packet,
        node: NodeSlot,
        detail: u16,
        now: Nanos,
    ) -> Result<(Address, Claimed), DropReason> {
        // Nobody is evicted for a packet that its node would refuse anyway.
        let size = tables.frame_pool.size_at(packet.payload.offset);
        tables.nodes.inbox(node)?.check_room_for_pending(size)?;
        if tables.sessions.pending_is_full() && !self.evict_oldest(tables, now) {
            return Err(DropReason::PendingFull);
        }
        make_room(tables, node, packet.hash, now)?;

        let room = tables.nodes.inbox(node)?.room_for_pending(size, now)?;
        let session = tables.flows.open_pending(packet, node, now)?;
        let address = tables.flows.address(session);
        tables.counters.sessions_opened += 1;
        if self.recent_pending.len() == self.recent_pending.capacity() {
            self.recent_pending.pop_front();
        }
        self.recent_pending.push_back(address);

        let event = packet.key.event(address, EventRecord::OPENED, packet.payload.len as u16, now);
        let record = EventRecord { detail, ..event };
        tables.sessions.credit_allowance(session.index(), record.len);
        let info = packet.info(packet.origin.scope());
        Ok((address, lend_packet(&mut tables.frame_pool, &mut tables.received, room, packet.payload, info, record)))
    }

    /// Ends this loop's oldest pending session, if it has had its chance, and returns whether it did. A flood thus cannot
    /// use up `max_pending` for the whole of the time-out.
    fn evict_oldest(&mut self, tables: &mut Tables<'_>, now: Nanos) -> bool {
        while let Some(oldest) = self.recent_pending.pop_front() {
            let Some(session) = tables.flows.find_open(oldest) else { continue };
            if session.state() != State::Pending {
                continue;
            }
            if now.saturating_sub(tables.sessions.opened(session)) < TIME_TO_ANSWER {
                self.recent_pending.push_front(oldest);
                return false;
            }
            // It ends even if its node has no room for the notice yet, or a stalled node could keep all pending sessions.
            let Some(local) = tables.flows.locate(session) else { return false };
            tables.sessions.advance(session, State::TimedOut);
            _ = tables.remove_ended(local, now);
            return true;
        }
        false
    }
}
