//! What a node's inbox and outbox share.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use net64_abi::control::{AREA_DESCRIPTORS, Welcome};
use net64_abi::lane;
use rustix::net::RecvFlags;
use shm_ring::{Ring, Segment, Signal};

use crate::Error;
use crate::areas::{self, ReceiveArea, SendArea};
use crate::handshake::{self, Admission};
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
    /// Closing it tells the router that the node has left, so it is dropped after the mappings.
    connection: OwnedFd,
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

    /// Asks the connection whether the router still serves this node, at the cost of a system call.
    pub(crate) fn check_router(&self, flags: RecvFlags) -> Result<(), Error> {
        let outcome = handshake::receive(&self.connection, flags | RecvFlags::DONTWAIT);
        outcome.map(drop).inspect_err(|_| self.ended.store(true, Ordering::Relaxed))
    }

    /// Whether [`check_router`](Self::check_router) has failed.
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }
}
