//! What all loops share.

use std::time::Duration;

use net64_abi::memory::Memory;
use shm_ring::{Options, Ring, Segment};

use crate::ingress::Crossings;
use crate::sessions::Sessions;
use crate::{Egress, Ethernet, Ingress, Layout, NodeSlot, SessionCounts};

/// The limits that the engine enforces.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// This host's number in Net64 addresses.
    pub host: u16,
    /// How many sessions may wait to be accepted.
    pub max_pending: u32,
    /// How long a node has to accept a session.
    pub pending_timeout: Duration,
    /// How long an accepted session may be silent, if there is a limit.
    pub idle_timeout: Option<Duration>,
    /// Packets a second from one session. A second's worth may come at once.
    pub session_rate: u32,
    /// Whether to accept a UDP checksum that covers only the pseudo-header, as senders behind virtual devices leave it.
    pub accept_partial_checksums: bool,
    /// The key of the flow hash. It must be secret, or clients could pick flows that collide.
    pub hash_key: [u64; 2],
}

/// The state that every loop shares, and the maker of the loops' own.
pub struct Engine {
    pub(crate) layout: Layout,
    pub(crate) policy: Policy,
    pub(crate) sessions: Sessions,
    pub(crate) crossings: Crossings,
}

impl Engine {
    /// Allocates all shared tables.
    pub fn new(layout: Layout, policy: Policy) -> Result<Self, shm_ring::Error> {
        Ok(Self { sessions: Sessions::new(&layout, &policy)?, crossings: Crossings::new(&layout)?, layout, policy })
    }

    /// The receiving side of loop `index`, which starts with that loop's frames. Call it once for each loop.
    pub fn ingress<'a>(&'a self, index: u8, memory: Memory<'a>) -> Result<Ingress<'a>, shm_ring::Error> {
        Ingress::new(self, index, memory)
    }

    /// The sending side of loop `index`. Without `ethernet`, everything leaves through kernel sockets.
    pub fn egress<'a>(&'a self, index: u8, memory: Memory<'a>, ethernet: Option<Ethernet>) -> Egress<'a> {
        Egress::new(self, index, memory, ethernet)
    }

    /// The sizes that the engine was made with.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// How many sessions are open.
    pub fn session_counts(&self) -> SessionCounts {
        self.sessions.counts()
    }

    /// How many of them a node has.
    pub fn sessions_of(&self, node: NodeSlot) -> u32 {
        self.sessions.load_of(node)
    }
}

/// A ring between this process's threads, with room for at least `entries`.
pub(crate) fn private_ring(entries: u32) -> Result<Ring, shm_ring::Error> {
    let options = Options::new(entries.max(2).next_power_of_two() as usize);
    let (segment, _descriptor) = Segment::anonymous("net64-router", options.segment_len())?;
    Ring::create_in(&segment, 0, options)
}
