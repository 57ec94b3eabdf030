//! What a node's inbox and outbox share, for as long as they have the same router.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use net64_abi::control::{AREA_DESCRIPTORS, Welcome};
use net64_abi::lane::{self, Kept};
use net64_abi::record::EventRecord;
use rustix::net::RecvFlags;
use shm_ring::{Ring, Segment, Signal};

use crate::Error;
use crate::areas::{self, ReceiveArea, SendArea};
use crate::handshake::{self, Admission};
use crate::outbox::Outbox;
use crate::sessions::Sessions;

/// How often an empty inbox or a full outbox asks whether the router is still there. Each time is a system call.
pub(crate) const ROUTER_CHECK: Duration = Duration::from_millis(100);

pub(crate) struct Attachment {
    pub(crate) welcome: Welcome,
    pub(crate) receive_area: ReceiveArea,
    pub(crate) sessions: Sessions,
    /// One eventfd for each lane.
    pub(crate) doorbells: Vec<OwnedFd>,
    lanes: Segment,
    ended: AtomicBool,
    /// The outbox that the next router gave, which the inbox leaves here for this one's to find.
    successor: AtomicCell<Option<Box<Outbox>>>,
    _presence: OwnedFd,
    /// Closing it tells the router that the node has left, so it is dropped after the mappings.
    connection: Arc<OwnedFd>,
}

impl Attachment {
    pub(crate) fn new(admission: Admission) -> Result<(Arc<Self>, SendArea), Error> {
        let Admission { connection, welcome, mut descriptors } = admission;
        if welcome.lanes == 0 || descriptors.len() < AREA_DESCRIPTORS + welcome.lanes as usize {
            return Err(Error::Protocol("welcome"));
        }
        let doorbells = descriptors.split_off(AREA_DESCRIPTORS);
        let (receive_area, send_area) =
            areas::map(&descriptors[0], &descriptors[1]).map_err(Error::system("map the router's frames"))?;
        let attachment = Self {
            welcome,
            receive_area,
            sessions: Sessions::new(welcome.session_indices),
            doorbells,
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

    /// The sessions that the node keeps from its last router.
    pub(crate) fn kept(&self) -> impl Iterator<Item = Kept> {
        let start = lane::FIRST_LANE + self.welcome.lanes as usize * self.welcome.lane_bytes as usize;
        let words = self.lanes.atomic_u64_slice(start, (self.welcome.kept as usize).saturating_mul(2));
        let read = |pair: &[AtomicU64; 2]| bytemuck::cast(pair.each_ref().map(|word| word.load(Ordering::Relaxed)));
        let kept = words.unwrap_or_default().as_chunks().0.iter().map(read);
        kept.filter(|kept: &Kept| kept.lane < self.welcome.lanes)
    }

    /// Whether the router wants the node to [check](Self::check_router) now.
    #[inline]
    pub(crate) fn is_summoned(&self) -> bool {
        self.count(lane::SUMMONS).is_some_and(|word| word.load(Ordering::Relaxed) != 0)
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

    pub(crate) fn end_with(&self, successor: Outbox) {
        self.successor.store(Some(Box::new(successor)));
        self.ended.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_successor(&self) -> Option<Box<Outbox>> {
        self.successor.take()
    }
}
