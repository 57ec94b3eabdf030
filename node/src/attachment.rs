//! What a node's inbox and outbox share, for as long as they have the same router.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use net64_abi::address::Address;
use net64_abi::control::Welcome;
use net64_abi::lane::{self, RestoredSession};
use net64_abi::packet::Ip;
use net64_abi::record::{EventRecord, MessageHeader};
use net64_abi::roster::ENTRY_WORDS;
use net64_engine::Bell;
use shm_ring::{Ring, Segment, Signal};

use crate::areas::{ReceiveArea, SendArea};
use crate::link::{Grant, Link};
use crate::packet_info::InfoBytes;
use crate::roster::Roster;
use crate::sessions::SessionTable;
use crate::{Error, PacketInfo, addresses, clock};

/// How often an empty inbox or a full outbox asks whether the router is still there. Each time is a system call.
///
/// It is no round number, because a thread misses a signal while it checks, and programs' timers are round.
pub(crate) const ROUTER_CHECK_INTERVAL: Duration = Duration::from_micros(97_131);

/// How soon an outbox that has a backlog should be flushed again.
pub(crate) const FLUSH_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// From the record of a message that holds a [notice](net64_abi::gateway) to the notice's own record.
pub(crate) const NOTICE_OFFSET: u32 = (size_of::<EventRecord>() + size_of::<MessageHeader>()) as u32;

/// The memory and the link that one router has given this node, and the node's sessions on that router.
pub(crate) struct Attachment {
    welcome: Welcome,
    receive_area: ReceiveArea,
    sessions: SessionTable,
    node_bell: Arc<Bell>,
    /// For each lane, how many hand-offs the outbox has begun whose end the inbox has not seen.
    hand_offs: Box<[AtomicU32]>,
    outbox_has_backlog: AtomicBool,
    /// What to add to the router's times, wrapping, to get this process's.
    clock_shift: u64,
    /// The [segment](net64_abi::lane) with the node's rings, its counters and its roster.
    segment: Segment,
    ended: AtomicBool,
    /// Dropping this tells the router that the node has left, so it comes after the mappings.
    link: Box<dyn Link>,
}

impl Attachment {
    /// The send area is returned apart, because only the outbox may use it.
    pub(crate) fn new(grant: Grant) -> (Arc<Self>, SendArea) {
        let Grant { welcome, receive_area, send_area, segment, node_bell, clock_shift, link } = grant;
        let attachment = Self {
            welcome,
            receive_area,
            sessions: SessionTable::new(welcome.session_indices),
            node_bell,
            hand_offs: bytemuck::zeroed_slice_box(welcome.lanes as usize),
            outbox_has_backlog: AtomicBool::new(false),
            clock_shift,
            segment,
            ended: AtomicBool::new(false),
            link,
        };
        (Arc::new(attachment), send_area)
    }

    #[inline]
    pub(crate) fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    #[inline]
    pub(crate) fn sessions(&self) -> &SessionTable {
        &self.sessions
    }

    /// This node's own address.
    #[inline]
    pub(crate) fn address(&self) -> Address {
        Address::from_bits(self.welcome.address)
    }

    /// Whether a session or a node belongs to another host.
    #[inline]
    pub(crate) fn is_remote(&self, address: Address) -> bool {
        address.host() != self.address().host()
    }

    /// Whether `node` is another node of this host that serves the same port.
    pub(crate) fn shares_pool_with(&self, node: Address) -> bool {
        node != self.address() && self.roster().port_of(node) == Some(self.welcome.port)
    }

    /// The node's [standing](lane::STANDING).
    pub(crate) fn standing(&self) -> u64 {
        self.word(lane::STANDING).map_or(0, |word| word.load(Relaxed))
    }

    /// Converts a time on the router's monotonic clock to this process's.
    #[inline]
    pub(crate) fn local_time(&self, router_time: u64) -> u64 {
        router_time.wrapping_add(self.clock_shift)
    }

    /// The time now, as the router would put it in a record.
    pub(crate) fn router_time(&self) -> u64 {
        clock::now().wrapping_sub(self.clock_shift)
    }

    /// Where each lane starts in the segment.
    pub(crate) fn lane_starts(&self) -> impl Iterator<Item = usize> {
        (0..self.welcome.lanes as usize).map(|number| lane::FIRST_LANE + number * self.welcome.lane_bytes as usize)
    }

    pub(crate) fn ring(&self, offset: usize) -> Result<Ring, Error> {
        Ring::open_in(&self.segment, offset).map_err(Error::ring)
    }

    pub(crate) fn signal(&self, offset: usize) -> Result<Signal, Error> {
        Signal::at(&self.segment, offset).map_err(Error::ring)
    }

    /// One of the segment's `u64` words. They all lie before a ring, so they exist if the rings have opened.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> Option<&AtomicU64> {
        self.segment.atomic_u64(offset).ok()
    }

    #[inline]
    pub(crate) fn link(&self) -> &dyn Link {
        &*self.link
    }

    #[inline]
    pub(crate) fn node_bell(&self) -> &Bell {
        &self.node_bell
    }

    /// Asks the cache for the record that an inbox entry points at.
    #[inline]
    pub(crate) fn prefetch(&self, entry: u32) {
        self.receive_area.prefetch(entry);
    }

    pub(crate) fn receive_area(&self) -> &ReceiveArea {
        &self.receive_area
    }

    /// The record that an inbox entry points at.
    #[inline]
    pub(crate) fn record_at(&self, entry: u32) -> Option<EventRecord> {
        self.receive_area.lent(entry as usize, size_of::<EventRecord>()).map(bytemuck::pod_read_unaligned)
    }

    /// The payload that follows an inbox entry's record.
    #[inline]
    pub(crate) fn payload_at(&self, entry: u32, record: &EventRecord) -> Option<&[u8]> {
        self.receive_area.lent(entry as usize + size_of::<EventRecord>(), record.len.into())
    }

    /// Whether a record is a notice about a session that another host relays.
    #[inline(always)]
    fn is_relayed(&self, record: &EventRecord) -> bool {
        let session = Address::from_bits(record.session);
        session.is_session() && self.is_remote(session)
    }

    /// The info of the packet that an inbox entry points at.
    ///
    /// This neither fails nor reads the info, so the compiler drops the call if its result is not used.
    #[inline(always)]
    pub(crate) fn info_at(&self, entry: u32, record: &EventRecord) -> PacketInfo<'_> {
        const LEN: usize = size_of::<InfoBytes>();
        // A relayed packet's info lies before the message that brought it.
        let end = if self.is_relayed(record) { entry.wrapping_sub(NOTICE_OFFSET) } else { entry };
        let bytes = self.receive_area.lent((end as usize).wrapping_sub(LEN), LEN).and_then(<[u8]>::first_chunk);
        PacketInfo::new(bytes.unwrap_or(&[0; LEN]), self.welcome.port)
    }

    /// The client's address in an inbox entry's record. The interfaces of another host mean nothing here, so the client
    /// of a relayed session has no scope.
    #[inline(always)]
    pub(crate) fn peer_at(&self, entry: u32, record: &EventRecord) -> SocketAddr {
        let scope = || if self.is_relayed(record) { 0 } else { self.info_at(entry, record).scope() };
        addresses::join(Ip(record.peer_ip).into(), record.peer_port, scope)
    }

    /// The header and the rest of the payload, for an inbox entry whose payload starts with a message header.
    pub(crate) fn message_at(&self, entry: u32, record: &EventRecord) -> Option<(MessageHeader, &[u8])> {
        split_front(self.payload_at(entry, record)?)
    }

    pub(crate) fn roster(&self) -> Roster<'_> {
        let words = self.segment.atomic_u64_slice(self.welcome.roster_offset as usize, self.roster_words());
        Roster::new(words.unwrap_or_default())
    }

    fn roster_words(&self) -> usize {
        self.welcome.roster_entries as usize * ENTRY_WORDS
    }

    /// The sessions that this router has restored for the node, from the last router.
    pub(crate) fn restored_sessions(&self) -> impl Iterator<Item = RestoredSession> {
        let start = self.welcome.roster_offset as usize + self.roster_words() * size_of::<u64>();
        let words = self.segment.atomic_u64_slice(start, (self.welcome.restored_sessions as usize).saturating_mul(2));
        let (pairs, _) = words.unwrap_or_default().as_chunks();
        pairs
            .iter()
            .map(|[first, second]| bytemuck::cast([first.load(Relaxed), second.load(Relaxed)]))
            .filter(|restored: &RestoredSession| restored.lane < self.welcome.lanes)
    }

    /// Counts a hand-off that begins on a lane, and returns whether the lane had room for it. Only the outbox may call
    /// this.
    pub(crate) fn try_begin_hand_off(&self, lane: usize) -> bool {
        let has_room = self.hand_offs[lane].load(Relaxed) < self.welcome.hand_offs;
        if has_room {
            self.hand_offs[lane].fetch_add(1, Relaxed);
        }
        has_room
    }

    pub(crate) fn end_hand_off(&self, lane: usize) {
        self.hand_offs[lane].fetch_sub(1, Relaxed);
    }

    /// Whether the last flush left something waiting for room. The inbox must then not keep its caller waiting.
    #[inline]
    pub(crate) fn outbox_has_backlog(&self) -> bool {
        self.outbox_has_backlog.load(Relaxed)
    }

    /// Only the outbox may call this.
    #[inline]
    pub(crate) fn set_outbox_has_backlog(&self, has_backlog: bool) {
        // A store that changed nothing would still take the cache line away from the inbox's thread.
        if self.outbox_has_backlog() != has_backlog {
            self.outbox_has_backlog.store(has_backlog, Relaxed);
        }
    }

    /// Whether the router wants the node to call [`check_router`](Self::check_router) now.
    #[inline]
    pub(crate) fn is_check_requested(&self) -> bool {
        self.word(lane::CHECK_CONNECTION).is_some_and(|word| word.load(Relaxed) != 0)
    }

    /// Asks whether the router still serves this node, at the cost of a system call. Returns the grant of a router that has
    /// taken over, if there is one.
    pub(crate) fn check_router(&self) -> Result<Option<Grant>, Error> {
        self.link.check().inspect_err(|_| self.end())
    }

    /// Marks this router as gone or replaced. A thread that sees the mark also sees all that the caller did before,
    /// such as passing on the next router's lanes.
    pub(crate) fn end(&self) {
        self.ended.store(true, Release);
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }
}

/// Splits `bytes` into the value at their start, which need not be aligned, and the rest.
pub(crate) fn split_front<T: bytemuck::Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}
