//! The router's end of an inbox, with the ledger of the frames that its node holds.

use std::collections::VecDeque;

use net64_abi::address::Address;
use shm_ring::Producer;

use super::pressure::Pressure;
use super::stock::{Stock, place_of};
use super::{Commands, Mail};
use crate::lanes::SharedCount;
use crate::policy::{is_over, nanos};
use crate::{DropReason, LaneConfig, Layout, Nanos, NodeSlot, PoolPolicy, Waker};

/// How far a node is on its way out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Serving,
    /// Its lane was found corrupt, and the daemon has yet to be told.
    Corrupt,
    /// It gets no new sessions and no more packets. Its frames are still its own.
    Withdrawn,
}

/// One loop's lane to a node.
pub struct InboxWriter {
    pub(super) node: NodeSlot,
    pub(super) address: Address,
    pub(super) seed: u64,
    pub(super) port: u16,
    pub(super) pool: PoolPolicy,
    pub(super) draining: bool,
    pub(super) awaited: bool,
    /// Its last commands are being run.
    pub(super) is_leaving: bool,
    standing: Standing,
    pub(super) waker: Waker,
    /// These two are boxed, because every turn passes over all inboxes and seldom needs them.
    pub(super) commands: Box<Commands>,
    pub(super) mail: Box<Mail>,
    /// How many it has begun that have not ended.
    pub(super) hand_offs: u32,
    patience: SharedCount,
    ring: Producer,
    released_by_node: SharedCount,
    stale_by_node: SharedCount,
    /// As much of that as has been counted.
    stale: u64,
    pub(super) pressure: Pressure,

    /// The ledger, which the node cannot touch: every entry lent and not yet released, by its number modulo the
    /// length. The three counts below index it, and `released <= published <= lent`.
    ledger: Box<[u32]>,
    ledger_mask: u64,
    released: u64,
    published: u64,
    lent: u64,
    notices_lent: u64,

    /// A packet may be lent while `lent` is below this.
    packet_limit: u64,
    /// Below this one, no share applies.
    open_limit: u64,
    /// The same, or zero if each packet's token has to be looked at.
    steady_limit: u64,
    max_packets: u32,
    /// Frames and large buffers that use its quota though they are not lent to it, and how many of them are large.
    withheld: u32,
    large_withheld: u32,
    /// How many of those that are lent are large.
    large_lent: u32,
    max_large: u32,
    /// Notices of closed sessions among the lent entries: each one's number, and the index to free after it.
    notices: VecDeque<(u64, u32)>,
    max_notices: usize,
    /// Since when the node has held frames and released none, as far as we have seen.
    holding_since: Option<Nanos>,
}

/// The node wrote something to its lane that no correct node writes.
pub(super) struct Corrupt;

impl InboxWriter {
    pub(crate) fn new(
        layout: &Layout,
        lane_config: &LaneConfig,
        ring: Producer,
        [released_by_node, stale_by_node]: [SharedCount; 2],
        (waker, patience): (Waker, SharedCount),
        (commands, mail): (Commands, Mail),
    ) -> Self {
        let mut inbox = Self {
            node: lane_config.slot(),
            address: lane_config.address,
            seed: lane_config.seed,
            port: lane_config.port,
            pool: lane_config.pool,
            draining: false,
            awaited: false,
            is_leaving: false,
            standing: Standing::Serving,
            waker,
            commands: commands.into(),
            mail: mail.into(),
            hand_offs: 0,
            patience,
            ring,
            released_by_node,
            stale_by_node,
            stale: 0,
            pressure: Pressure::default(),
            ledger: vec![0; layout.inbox_entries() as usize].into(),
            ledger_mask: u64::from(layout.inbox_entries()) - 1,
            released: 0,
            published: 0,
            lent: 0,
            notices_lent: 0,
            packet_limit: 0,
            open_limit: 0,
            steady_limit: 0,
            max_packets: layout.lane_packets,
            withheld: 0,
            large_withheld: 0,
            large_lent: 0,
            max_large: layout.lane_large_buffers,
            notices: VecDeque::with_capacity(layout.lane_notices as usize),
            max_notices: layout.lane_notices as usize,
            holding_since: None,
        };
        inbox.move_limit();
        inbox
    }

    /// Whether the node is one of this port's, and is not leaving.
    pub(super) fn serves(&self, port: u16) -> bool {
        self.port == port && self.standing == Standing::Serving
    }

    /// Returns whether the node has stalled. That clock starts if it holds frames, and releasing any stops it.
    pub(super) fn review(&mut self, now: Nanos) -> bool {
        if self.held() > 0 {
            self.holding_since.get_or_insert(now);
        }
        // A packet waits for the batch in hand and then for its own, so this leaves it half of its time to spare.
        let delay = nanos(self.pool.stale_after) / 4;
        self.pressure.review(now, (self.released, self.stale, self.held()), delay, self.max_packets * 3 / 4);
        self.move_limit();
        self.holding_since.is_some_and(|since| is_over(self.pool.stall_timeout, since, now))
    }

    /// How long its packets can wait for the loop. A node that is behind would not read them sooner, and may share a core
    /// with the loop.
    #[inline]
    pub(super) fn patience(&self) -> Nanos {
        if self.pressure.is_behind() { Nanos::MAX } else { self.patience.load() }
    }

    /// Whether the node has released anything since it was last seen to hold frames.
    pub(super) fn is_reading(&self) -> bool {
        self.holding_since.is_none()
    }

    /// How many packets the node has skipped since the last call. It cannot claim more than it has released.
    pub(super) fn count_stale(&mut self) -> u64 {
        let before = self.stale;
        self.stale = self.stale_by_node.load().min(self.released).max(before);
        self.stale - before
    }

    /// How many frames and large buffers the node holds.
    pub(super) fn held(&self) -> u32 {
        (self.lent - self.released) as u32
    }

    /// How many of those are packets.
    pub(super) fn packets_held(&self) -> u32 {
        self.held() - self.notices.len() as u32
    }

    /// Why the node cannot take a packet now, if it cannot.
    #[inline]
    pub(super) fn check_room(&self, large: bool) -> Result<(), DropReason> {
        match self.standing {
            Standing::Corrupt | Standing::Withdrawn => Err(DropReason::NodeLeft),
            _ if self.lent >= self.packet_limit => Err(DropReason::NodeFull),
            _ if large && self.large_lent + self.large_withheld >= self.max_large => Err(DropReason::NoLargeBuffer),
            _ => Ok(()),
        }
    }

    /// The same for a session that is not accepted. Those leave the last quarter of the quota to the players.
    pub(super) fn check_room_for_stranger(&self, large: bool) -> Result<(), DropReason> {
        self.check_room(large)?;
        if self.lent + u64::from(self.max_packets / 4) < self.packet_limit { Ok(()) } else { Err(DropReason::NodeFull) }
    }

    /// Whether its quota has room for so many more, of which one may be large, however the node stands.
    pub(super) fn has_room_for(&self, count: u32, large: bool) -> bool {
        self.packets_held() + self.withheld + count <= self.max_packets
            && !(large && self.large_lent + self.large_withheld >= self.max_large)
    }

    /// Letters that wait for others may take half of its quota.
    pub(super) fn can_withhold_letter(&self, large: bool) -> bool {
        self.withheld < self.max_packets / 2 && self.can_withhold_offer(large)
    }

    /// An offer may take more of the frames, because it frees the packets that are held for it.
    pub(super) fn can_withhold_offer(&self, large: bool) -> bool {
        self.has_room_for(1, large) && !(large && self.large_withheld >= self.max_large / 2)
    }

    /// Charges its quota for a frame that is kept elsewhere.
    pub(super) fn withhold(&mut self, large: bool) {
        self.withheld += 1;
        self.large_withheld += u32::from(large);
        self.move_limit();
    }

    pub(super) fn refund(&mut self, large: bool) {
        self.withheld -= 1;
        self.large_withheld -= u32::from(large);
        self.move_limit();
    }

    pub(super) fn withheld(&self) -> u32 {
        self.withheld
    }

    /// How many entries it has released, and how many it has been lent.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.released, self.lent)
    }

    /// Whether the node is overloaded, and has its backlog.
    pub(super) fn is_sharing(&self) -> bool {
        self.lent >= self.open_limit
    }

    /// Lends the packet whose record is at `record`, after [`check_room`](Self::check_room).
    #[inline]
    pub(super) fn lend_packet(&mut self, record: u32, large: bool) {
        self.large_lent += u32::from(large);
        self.append(record);
    }

    /// Both at once, for a packet that is not in a large buffer, unless shares apply.
    #[inline(always)]
    pub(super) fn try_lend_frame(&mut self, record: u32) -> Option<()> {
        (self.lent < self.steady_limit).then(|| self.append(record))
    }

    pub(super) fn standing(&self) -> Standing {
        self.standing
    }

    /// Lends the node nothing more.
    pub(super) fn stop(&mut self, standing: Standing) {
        (self.standing, self.packet_limit, self.open_limit, self.steady_limit) = (standing, 0, 0, 0);
    }

    /// Packets lent so far.
    pub(super) fn packets(&self) -> u64 {
        self.lent - self.notices_lent
    }

    /// Notices do not count against the node's quota of packets.
    fn move_limit(&mut self) {
        if self.standing == Standing::Serving {
            let empty = self.released + self.notices.len() as u64;
            self.packet_limit = empty + u64::from(self.max_packets.saturating_sub(self.withheld));
            self.open_limit =
                self.pressure.backlog.map_or(self.packet_limit, |most| self.packet_limit.min(empty + u64::from(most)));
            self.steady_limit = if self.pool.placement.token().is_some() { 0 } else { self.open_limit };
        }
    }

    pub(super) fn has_room_for_notice(&self) -> bool {
        self.standing == Standing::Serving && self.notices.len() < self.max_notices
    }

    /// Lends the notice that the session with this index has closed.
    pub(super) fn lend_notice(&mut self, record: u32, session: u32) {
        self.notices.push_back((self.lent, session));
        self.notices_lent += 1;
        self.append(record);
        self.move_limit();
    }

    /// Lends any other event, after [`check_room`](Self::check_room). Thousands can come at once, so they use the quota of
    /// packets.
    pub(super) fn lend_other(&mut self, record: u32, large: bool) {
        self.notices_lent += 1;
        self.lend_packet(record, large);
    }

    #[inline]
    fn append(&mut self, record: u32) {
        self.ledger[(self.lent & self.ledger_mask) as usize] = record;
        self.lent += 1;
    }

    /// Shows the node what has been lent since the last call, and returns whether there was anything.
    #[inline]
    pub(super) fn publish(&mut self) -> Result<bool, Corrupt> {
        let before = self.published;
        while self.published < self.lent {
            let run = run_of(&self.ledger, self.published, self.lent);
            match self.ring.push_batch_quietly(run) {
                // The ring holds all that can be lent, and a node releases only what it has popped.
                Ok(0) | Err(_) => return Err(Corrupt),
                Ok(pushed) => self.published += pushed as u64,
            }
        }
        Ok(self.published != before)
    }

    /// Takes back what the node has released. `told` gets the index of each session that it now knows to be closed.
    #[inline]
    pub(super) fn reclaim(&mut self, stock: &mut Stock, told: impl FnMut(u32)) -> Result<(), Corrupt> {
        if self.released == self.published {
            return Ok(());
        }
        let count = self.released_by_node.load();
        if !(self.released..=self.published).contains(&count) {
            return Err(Corrupt);
        }
        self.pressure.note_release(count - self.released, self.lent - count);
        self.take_back(count, stock, told);
        Ok(())
    }

    /// Takes back everything, from a node that can no longer read it.
    pub(super) fn reclaim_all(&mut self, stock: &mut Stock, told: impl FnMut(u32)) {
        self.take_back(self.lent, stock, told);
    }

    #[inline]
    fn take_back(&mut self, count: u64, stock: &mut Stock, mut told: impl FnMut(u32)) {
        while self.released < count {
            let run = run_of(&self.ledger, self.released, count);
            self.released += run.len() as u64;
            self.holding_since = None;
            if self.large_lent == 0 {
                stock.frames.free.extend(run.iter().copied().map(place_of));
                continue;
            }
            for &record in run {
                self.large_lent -= u32::from(stock.is_large(record));
                stock.put(record);
            }
        }
        while let Some((_, session)) = self.notices.pop_front_if(|(number, _)| *number < count) {
            told(session);
        }
        self.move_limit();
    }
}

/// The entries from number `from` up to `to`, or as many of them as come before the ledger wraps.
#[inline]
fn run_of(ledger: &[u32], from: u64, to: u64) -> &[u32] {
    let rest = &ledger[from as usize & (ledger.len() - 1)..];
    &rest[..rest.len().min((to - from) as usize)]
}
