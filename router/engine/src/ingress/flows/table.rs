//! Finds, opens and removes a loop's sessions, and keeps the shared session table in step with the loop's own index.

use std::ops::Range;

use net64_abi::address::Address;

use super::index::{FlowIndex, Slot, SlotHasher};
use crate::counters::DropReason;
use crate::flow_key::{FlowHasher, FlowKey};
use crate::layout::NodeSlot;
use crate::loop_links::{Home, LoopLinks};
use crate::policy::Limit;
use crate::rate;
use crate::restore::UnplacedSession;
use crate::sessions::{Entries, FreeIndices, NewSession, Session, SessionTable, State};
use crate::shared_state::SharedState;
use crate::time::Nanos;
use crate::wire::Packet;

pub(crate) struct FlowTable<'a> {
    sessions: &'a SessionTable,
    /// The entries of `sessions`, one pointer nearer for the packet path.
    entries: Entries<'a>,
    loop_links: &'a LoopLinks,
    loop_index: u8,
    hasher: FlowHasher,
    index: FlowIndex,
    /// By served port: how many of the sessions in `index` are on it.
    len_by_port: Box<[u32]>,
    loops: u32,
    max_sessions: u32,
    free_indices: FreeIndices,
    /// The time between two packets of a session that sends at the highest rate allowed.
    interval_ns: Nanos,
    is_rate_hard: bool,
    /// By served port: what it has in place of `interval_ns`, or zero. No interval is over a second.
    interval_by_port: Box<[u32; 1 << u16::BITS]>,
}

/// A session of this loop, and its position in the flow table. The position holds until a session is removed.
#[derive(Clone, Copy)]
pub(crate) struct LocalSession<'a> {
    pub(crate) session: Session<'a>,
    position: usize,
}

impl<'a> FlowTable<'a> {
    pub(crate) fn new(shared: &'a SharedState, loop_index: u8) -> Result<Self, shm_ring::Error> {
        Ok(Self {
            sessions: &shared.sessions,
            entries: shared.sessions.entries(),
            loop_links: &shared.loop_links,
            loop_index,
            hasher: FlowHasher::new(&shared.policy),
            // A NIC or a bond may give one loop every flow.
            index: FlowIndex::new(shared.layout.max_sessions),
            len_by_port: bytemuck::zeroed_slice_box(1 << u16::BITS),
            loops: shared.layout.loops,
            max_sessions: shared.layout.max_sessions,
            free_indices: shared.sessions.free_indices()?,
            interval_ns: rate::interval_ns(shared.policy.session_rate.value()),
            is_rate_hard: shared.policy.session_rate.is_hard(),
            interval_by_port: bytemuck::zeroed_box(),
        })
    }

    pub(crate) fn set_session_rate(&mut self, packets_per_second: Limit<u32>) {
        self.interval_ns = rate::interval_ns(packets_per_second.value());
        self.is_rate_hard = packets_per_second.is_hard();
    }

    /// Gives a port's sessions a rate of their own, or else the one that all ports have.
    pub(crate) fn set_port_rate(&mut self, port: u16, packets_per_second: Option<u32>) {
        self.interval_by_port[usize::from(port)] = packets_per_second.map_or(0, rate::interval_ns) as u32;
    }

    /// Whether a session on this port may never exceed its rate.
    pub(crate) fn is_rate_hard(&self, port: u16) -> bool {
        self.is_rate_hard || self.interval_by_port[usize::from(port)] != 0
    }

    #[inline(always)]
    fn interval_on(&self, port: u16) -> Nanos {
        match self.interval_by_port[usize::from(port)] {
            0 => self.interval_ns,
            interval_ns => interval_ns.into(),
        }
    }

    fn interval_of(&self, session: Session<'_>) -> Nanos {
        self.interval_on(session.key().flow().local_port)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// How many sessions the table has, with those that have ended and are not yet removed.
    pub(crate) fn len(&self) -> u32 {
        self.index.len()
    }

    /// How many of the table's sessions are on this served port.
    pub(crate) fn len_on_port(&self, port: u16) -> u32 {
        self.len_by_port[usize::from(port)]
    }

    /// This loop's part of the room for more sessions: an even one, or as large as its part of the open sessions.
    pub(crate) fn room(&self) -> u32 {
        let room = self.sessions.room();
        let open = self.max_sessions.saturating_sub(room).max(self.len()).max(1);
        let by_use = (u64::from(room) * u64::from(self.len())).div_ceil(open.into()) as u32;
        self.index.room().min(by_use.max(room.div_ceil(self.loops)))
    }

    /// How many positions a [`Scan`] can cover. It is a power of two.
    pub(crate) fn positions(&self) -> usize {
        self.index.positions()
    }

    #[inline(always)]
    pub(crate) fn hasher(&self) -> SlotHasher<'_> {
        self.index.prefetching(&self.hasher)
    }

    #[inline(always)]
    pub(crate) fn address(&self, session: Session<'_>) -> Address {
        self.entries.address(session)
    }

    /// Notes in each packet where its session seems to be, by its hash alone, and starts fetching that session.
    #[inline(never)]
    pub(crate) fn guess_all(&self, packets: &mut [Packet]) {
        for packet in packets {
            let (position, index) = self.index.guess(packet.hash);
            packet.position = position as u32;
            self.entries.prefetch_index(index);
        }
    }

    /// The session that was [guessed](Self::guess_all) for a packet, if it is the right one and is in the state
    /// [`State::Accepted`].
    #[inline(always)]
    pub(crate) fn find_accepted(&self, packet: &Packet) -> Option<LocalSession<'a>> {
        let position = packet.position as usize;
        let session = self.entries.at_index(self.index.session_at(position)?)?;
        let is_accepted = session.word().is_accepted_on(packet.key.is_v6()) && session.has_key(&packet.key);
        is_accepted.then_some(LocalSession { session, position })
    }

    /// The first session of a flow, in whatever state.
    pub(crate) fn find(&self, hash: u32, key: &FlowKey) -> Option<LocalSession<'a>> {
        self.find_all(hash, key).next()
    }

    /// Every session of a flow, in whatever state. There are several only if nodes [share](crate::outbound) the flow.
    #[inline]
    pub(crate) fn find_all(&self, hash: u32, key: &FlowKey) -> impl Iterator<Item = LocalSession<'a>> {
        self.index.matches(hash).filter_map(|(position, index)| {
            let session = self.entries.at_index(index)?;
            session.has_key(key).then_some(LocalSession { session, position })
        })
    }

    /// Finds a session's position. Returns `None` if it is not in this loop's table.
    pub(crate) fn locate(&self, session: Session<'a>) -> Option<LocalSession<'a>> {
        let hash = self.hasher.hash(&session.key());
        let (position, _) = self.index.matches(hash).find(|&(_, index)| index == session.index())?;
        Some(LocalSession { session, position })
    }

    /// The session with this address, if it is open and lives on this loop.
    pub(crate) fn find_open(&self, address: Address) -> Option<Session<'a>> {
        self.sessions.find(address).filter(|session| session.home() == self.loop_index)
    }

    /// The session with this address, if it is open, lives on this loop and belongs to `node`.
    pub(crate) fn find_owned(&self, address: Address, node: NodeSlot) -> Option<Session<'a>> {
        self.find_open(address).filter(|session| session.node() == node)
    }

    /// Whether a session was last heard no later than `time`. This does not read the session's entry.
    pub(crate) fn is_unheard_since(&self, local: LocalSession<'_>, time: Nanos) -> bool {
        self.index.slot(local.position).next_allowed_ns.saturating_sub(self.interval_ns) <= time
    }

    /// Counts one more packet against a session's rate limit. Returns false, and counts nothing, if it is over that.
    #[inline(always)]
    pub(crate) fn charge_rate(&mut self, local: LocalSession<'_>, port: u16, now: Nanos) -> bool {
        let interval_ns = self.interval_on(port);
        let next_allowed_ns = self.index.next_allowed_ns(local.position);
        let Some(after) = rate::charge(*next_allowed_ns, interval_ns, now) else { return false };
        *next_allowed_ns = after;
        true
    }

    /// What a session's `next_allowed_ns` was before the packet that has just been [charged](Self::charge_rate).
    #[inline(always)]
    pub(crate) fn next_allowed_before(&self, local: LocalSession<'_>) -> Nanos {
        self.index.slot(local.position).next_allowed_ns.saturating_sub(self.interval_of(local.session))
    }

    /// Applies a second rate limit to the packet that has just been charged. Both limits share `next_allowed_ns`, and
    /// `by_share` is what the second would make of it, or `None` if it refuses the packet.
    #[inline(always)]
    pub(crate) fn apply_share(&mut self, local: LocalSession<'_>, by_share: Option<Nanos>) -> Result<(), DropReason> {
        let before = self.next_allowed_before(local);
        let next_allowed_ns = self.index.next_allowed_ns(local.position);
        let Some(by_share) = by_share else {
            // A packet that is turned away is not charged at all, or a loud session would never get its share.
            *next_allowed_ns = before;
            return Err(DropReason::OverShare);
        };
        *next_allowed_ns = by_share.max(*next_allowed_ns);
        Ok(())
    }

    /// The time from which a session's silence is counted. It is at most a second after its last packet.
    pub(crate) fn silent_since(&self, local: LocalSession<'_>) -> Nanos {
        self.index.slot(local.position).next_allowed_ns
    }

    /// About when a session's last packet came.
    pub(crate) fn last_heard(&self, local: LocalSession<'_>) -> Nanos {
        self.next_allowed_before(local)
    }

    /// Finds out which loop a new flow belongs to. After [`Home::Here`], the caller must open its session or call
    /// [`abandon_home`](Self::abandon_home).
    pub(crate) fn claim_home(&self, hash: u32) -> Home {
        self.loop_links.enter(hash, self.loop_index)
    }

    pub(crate) fn abandon_home(&self, hash: u32) {
        self.loop_links.leave(hash);
    }

    /// Opens a session for a client's first packet, which counts against its rate limit.
    pub(crate) fn open_pending(
        &mut self,
        packet: &Packet,
        node: NodeSlot,
        now: Nanos,
    ) -> Result<Session<'a>, DropReason> {
        let new = self.new_session(packet, node, now)?;
        let session = self.sessions.open_pending(&mut self.free_indices, &new)?;
        let next_allowed_ns = now + self.interval_ns;
        self.insert(Slot { next_allowed_ns, hash: packet.hash, session: session.index() });
        Ok(session)
    }

    /// Opens a session for a node that sends first.
    pub(crate) fn open_accepted(
        &mut self,
        packet: &Packet,
        node: NodeSlot,
        now: Nanos,
    ) -> Result<Session<'a>, DropReason> {
        let is_guest = self.find(packet.hash, &packet.key).is_some();
        let new = NewSession { is_guest, ..self.new_session(packet, node, now)? };
        let session = self.sessions.open_accepted(&mut self.free_indices, &new)?;
        self.insert(Slot { next_allowed_ns: now, hash: packet.hash, session: session.index() });
        Ok(session)
    }

    /// Lists a session that an earlier router opened. Its silence is counted from `now`.
    pub(crate) fn adopt(&mut self, restored: &UnplacedSession, now: Nanos) {
        self.insert(Slot { next_allowed_ns: now, hash: restored.hash, session: restored.index });
    }

    /// Moves an accepted session to the flow of `packet`, unless that flow has a session or this one has just changed.
    pub(crate) fn relocate(&mut self, session: Session<'a>, packet: &Packet, now: Nanos) {
        if let Some(local) = self.locate(session)
            && self.find(packet.hash, &packet.key).is_none()
            && self.sessions.relocate(session, packet.key, packet.origin.scope())
        {
            let next_allowed_ns = self.silent_since(local).max(now);
            self.remove(local);
            // The new flow's home may be another loop, so it is not claimed. Its token leads its packets here instead.
            self.insert(Slot { next_allowed_ns, hash: packet.hash, session: session.index() });
        }
    }

    /// Takes a session out of this table. Its index stays taken until [`free_index`](Self::free_index).
    pub(crate) fn remove(&mut self, local: LocalSession<'_>) {
        if !local.session.word().has_moved() {
            self.loop_links.leave(self.index.slot(local.position).hash);
        }
        self.len_by_port[usize::from(local.session.key().flow().local_port)] -= 1;
        self.index.remove(local.position);
        if local.session.word().is_shared() {
            self.pass_tag_on(&local.session.key());
        }
    }

    /// Gives a flow's tag in the guard to a guest, if only guests are left. XDP would otherwise take the peer for a stranger.
    #[cold]
    fn pass_tag_on(&self, key: &FlowKey) {
        let sessions = || self.find_all(self.hasher.hash(key), key).map(|local| local.session);
        let open = || sessions().filter(|session| session.state().is_open());
        if let Some(guest) = open().next()
            && open().all(|session| session.word().is_guest())
        {
            self.sessions.give_tag(guest);
        }
    }

    /// Frees the index of a session whose node has read that it has closed.
    pub(crate) fn free_index(&mut self, index: u32) {
        self.sessions.free_closing(&mut self.free_indices, index);
    }

    /// Removes a closed session that its node need not be told of, and frees its index at once.
    #[cold]
    pub(crate) fn forget(&mut self, local: LocalSession<'_>) {
        self.remove(local);
        self.sessions.free(&mut self.free_indices, local.session.index());
    }

    /// Closes and [forgets](Self::forget) one of this loop's sessions, if it is still open.
    pub(crate) fn close_silently(&mut self, address: Address) {
        if let Some(session) = self.sessions.find(address)
            && self.sessions.advance(session, State::Closed)
            && let Some(local) = self.locate(session)
        {
            self.forget(local);
        }
    }

    fn insert(&mut self, slot: Slot) {
        if let Some(session) = self.entries.at_index(slot.session) {
            self.len_by_port[usize::from(session.key().flow().local_port)] += 1;
        }
        self.index.insert(slot);
    }

    fn new_session(&self, packet: &Packet, node: NodeSlot, now: Nanos) -> Result<NewSession, DropReason> {
        if self.index.is_full() {
            return Err(DropReason::SessionsFull);
        }
        Ok(NewSession {
            key: packet.key,
            scope: packet.origin.scope(),
            node,
            home: self.loop_index,
            is_guest: false,
            now,
        })
    }
}

/// Visits the sessions in a range of a flow table's positions. The visitor may remove the session that it was given.
pub(crate) struct Scan {
    positions: Range<usize>,
    /// The index of the session that was visited last.
    visited: Option<u32>,
}

impl Scan {
    pub(crate) fn new(positions: Range<usize>) -> Self {
        Self { positions, visited: None }
    }

    pub(crate) fn next<'a>(&mut self, flows: &FlowTable<'a>) -> Option<LocalSession<'a>> {
        // A removal may have moved another session into the last position, so that is looked at again.
        while let Some(position) = flows.index.first_used(self.positions.clone()) {
            self.positions.start = position;
            let index = flows.index.session_at(position)?;
            if self.visited != Some(index)
                && let Some(session) = flows.entries.at_index(index)
            {
                self.visited = Some(index);
                return Some(LocalSession { session, position });
            }
            self.positions.start += 1;
        }
        None
    }
}
