//! What a node's inbox and outbox share, for as long as they have the same router.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use net64_abi::address::Address;
use net64_abi::control::{NODE_DESCRIPTORS, Welcome};
use net64_abi::lane::{self, RestoredSession};
use net64_abi::packet::Ip;
use net64_abi::record::{EventRecord, MessageHeader};
use net64_abi::roster::ENTRY_WORDS;
use rustix::net::RecvFlags;
use shm_ring::{Ring, Segment, Signal};

use crate::Error;
use crate::areas::{self, ReceiveArea, SendArea};
use crate::handshake::{self, Admission};
use crate::outbox::Rings;
use crate::remote::Remote;
use crate::roster::Roster;
use crate::sessions::Sessions;

/// How often an empty inbox or a full outbox asks whether the router is still there. Each time is a system call.
pub(crate) const ROUTER_CHECK: Duration = Duration::from_millis(100);

/// How soon an outbox that has a backlog should be flushed again.
pub(crate) const FLUSH_AGAIN: Duration = Duration::from_millis(1);

pub(crate) struct Attachment {
    pub(crate) welcome: Welcome,
    pub(crate) receive_area: ReceiveArea,
    pub(crate) sessions: Sessions,
    /// It outlasts the router.
    pub(crate) remote: Arc<Remote>,
    /// One eventfd for each outbox, and then one for each ring of commands.
    pub(crate) doorbells: Vec<OwnedFd>,
    /// The eventfd that the router writes to.
    pub(crate) bell: OwnedFd,
    /// For each lane, how many hand-offs the outbox has begun whose end the inbox has not seen.
    pub(crate) hand_offs: Box<[AtomicU32]>,
    /// The outbox has a backlog, so the inbox must not keep its caller waiting.
    pub(crate) wants_flush: AtomicBool,
    /// What to add to the router's times.
    pub(crate) clock_shift: u64,
    lanes: Segment,
    ended: AtomicBool,
    /// What the next router gave for sending, which the inbox leaves here for the outbox to find.
    successor: AtomicCell<Option<Box<Rings>>>,
    _presence: OwnedFd,
    /// Closing it tells the router that the node has left, so it is dropped after the mappings.
    connection: Arc<OwnedFd>,
}

impl Attachment {
    pub(crate) fn new(admission: Admission, remote: Arc<Remote>) -> Result<(Arc<Self>, SendArea), Error> {
        let Admission { connection, welcome, mut descriptors } = admission;
        if welcome.lanes == 0 || descriptors.len() < NODE_DESCRIPTORS + 2 * welcome.lanes as usize {
            return Err(Error::Protocol("welcome"));
        }
        let doorbells = descriptors.split_off(NODE_DESCRIPTORS);
        let (receive_area, send_area) =
            areas::map(&descriptors[0], &descriptors[1]).map_err(Error::system("map the router's frames"))?;
        let attachment = Self {
            welcome,
            receive_area,
            sessions: Sessions::new(
                Address::from_bits(welcome.address).host(),
                welcome.session_indices,
                remote.clone(),
            ),
            remote,
            doorbells,
            bell: descriptors.swap_remove(4),
            hand_offs: bytemuck::zeroed_slice_box(welcome.lanes as usize),
            wants_flush: AtomicBool::new(false),
            clock_shift: crate::clock::shift_from(&welcome),
            lanes: Segment::from_fd(&descriptors[2]).map_err(Error::ring)?,
            ended: AtomicBool::new(false),
            successor: AtomicCell::default(),
            _presence: descriptors.swap_remove(3),
            connection,
        };
        Ok((Arc::new(attachment), send_area))
    }

    /// Where each lane starts.
    pub(crate) fn lane_starts(&self) -> impl Iterator<Item = usize> {
        (0..self.welcome.lanes as usize).map(|n| lane::FIRST_LANE + n * self.welcome.lane_bytes as usize)
    }

    pub(crate) fn ring(&self, offset: usize) -> Result<Ring, Error> {
        Ring::open_in(&self.lanes, offset).map_err(Error::ring)
    }

    pub(crate) fn signal(&self, offset: usize) -> Result<Signal, Error> {
        Signal::at(&self.lanes, offset).map_err(Error::ring)
    }

    /// One of a lane's running counts. They lie before its rings, so they are there if those opened.
    #[inline]
    pub(crate) fn count(&self, offset: usize) -> Option<&AtomicU64> {
        self.lanes.atomic_u64(offset).ok()
    }

    /// The record that an inbox entry points at.
    #[inline]
    pub(crate) fn record_at(&self, entry: u32) -> Option<EventRecord> {
        self.receive_area.lent(entry as usize, size_of::<EventRecord>()).map(bytemuck::pod_read_unaligned)
    }

    /// The payload behind that record.
    #[inline]
    pub(crate) fn payload_at(&self, entry: u32, record: &EventRecord) -> Option<&[u8]> {
        self.receive_area.lent(entry as usize + size_of::<EventRecord>(), record.len.into())
    }

    /// The same for a record whose payload starts with a note.
    pub(crate) fn letter_at(&self, entry: u32, record: &EventRecord) -> Option<(MessageHeader, &[u8])> {
        let (note, rest) = self.payload_at(entry, record)?.split_at_checked(size_of::<MessageHeader>())?;
        Some((bytemuck::pod_read_unaligned(note), rest))
    }

    /// Whether an address is of another host.
    pub(crate) fn is_remote(&self, address: Address) -> bool {
        address.host() != Address::from_bits(self.welcome.address).host()
    }

    pub(crate) fn roster(&self) -> Roster<'_> {
        let Welcome { roster_offset, roster_entries, .. } = self.welcome;
        let words = self.lanes.atomic_u64_slice(roster_offset as usize, roster_entries as usize * ENTRY_WORDS);
        Roster(words.unwrap_or_default().as_chunks().0)
    }

    /// The sessions that the node keeps from its last router.
    pub(crate) fn kept(&self) -> impl Iterator<Item = RestoredSession> {
        let start = self.welcome.roster_offset as usize + size_of_val(self.roster().0);
        let words = self.lanes.atomic_u64_slice(start, (self.welcome.restored_sessions as usize).saturating_mul(2));
        let read = |pair: &[AtomicU64; 2]| bytemuck::cast(pair.each_ref().map(|word| word.load(Ordering::Relaxed)));
        let kept = words.unwrap_or_default().as_chunks().0.iter().map(read);
        kept.filter(|kept: &RestoredSession| kept.lane < self.welcome.lanes)
    }

    /// Whether the router wants the node to [check](Self::check_router) now.
    #[inline]
    pub(crate) fn is_summoned(&self) -> bool {
        self.count(lane::CHECK_CONNECTION).is_some_and(|word| word.load(Ordering::Relaxed) != 0)
    }

    /// Asks the connection whether the router still serves this node, at the cost of a system call. Returns the welcome
    /// of one that has taken over.
    pub(crate) fn check_router(&self, flags: RecvFlags) -> Result<Option<Admission>, Error> {
        let outcome = handshake::receive(&self.connection, flags | RecvFlags::DONTWAIT);
        outcome.inspect_err(|_| self.ended.store(true, Ordering::Relaxed))
    }

    /// Whether [`check_router`](Self::check_router) has failed, or there is a successor.
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    pub(crate) fn end_with(&self, successor: Rings) {
        self.successor.store(Some(Box::new(successor)));
        self.ended.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_successor(&self) -> Option<Box<Rings>> {
        self.successor.take()
    }
}

#[inline]
pub(crate) fn peer_of(record: &EventRecord) -> SocketAddr {
    SocketAddr::new(Ip(record.peer_ip).into(), record.peer_port)
}
