//! What all loops share.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use net64_abi::memory::Memory;
use shm_ring::{Options, Ring, Segment};

use crate::ingress::Crossings;
use crate::sessions::Sessions;
use crate::sessions::register::Register;
use crate::tokens::Tokens;
use crate::{Egress, Ethernet, Ingress, Layout, NodeSlot, Policy, SessionCounts, SessionView};

/// Memory that somebody else has mapped.
pub type Words = Box<dyn AsRef<[AtomicU64]> + Send + Sync>;

/// What the engine shares with those outside its process. Both start as zeros.
#[derive(Default)]
pub struct Shared {
    /// The XDP program's guard, of [`guard_lines`](crate::guard_lines).
    pub guard: Option<Words>,
    /// What the next router will [restore](Engine::restore), of [`session_file_words`](crate::session_file_words).
    pub register: Option<Words>,
}

/// The state that every loop shares, and the maker of the loops' own.
pub struct Engine {
    pub(crate) layout: Layout,
    pub(crate) policy: Policy,
    pub(crate) sessions: Sessions,
    pub(crate) tokens: Tokens,
    pub(crate) crossings: Crossings,
    /// By node slot: a bit for each loop whose packets it has stopped reading.
    pub(crate) stalls: Box<[AtomicU64]>,
    /// The time as of some loop's last step of expiry, for the TX workers, which are given none.
    pub(crate) rough_time: CachePadded<AtomicU64>,
}

impl Engine {
    /// Allocates all shared tables.
    pub fn new(layout: Layout, policy: Policy, shared: Shared) -> Result<Self, shm_ring::Error> {
        let (register, tokens) = Register::new(shared.register, &layout, &policy);
        let (sessions, crossings) =
            (Sessions::new(&layout, &policy, shared.guard, register)?, Crossings::new(&layout)?);
        let stalls = bytemuck::zeroed_slice_box(layout.max_nodes.into());
        Ok(Self { layout, policy, sessions, tokens, crossings, stalls, rough_time: CachePadded::default() })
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

    /// Says whether the XDP program has any rule to look up.
    pub fn set_has_rules(&self, has_rules: bool) {
        self.sessions.guard.set_has_rules(has_rules);
    }

    /// Changes the guard's rates and lengths. Each loop must be [told too](Ingress::set_terms).
    pub fn set_terms(&self, policy: &Policy) {
        self.sessions.guard.set_terms(policy);
    }

    /// The open sessions from an index on, in its order. Any thread may read them, and the loops do not notice.
    pub fn sessions_from(&self, index: u32) -> impl Iterator<Item = SessionView> {
        self.sessions.view_from(index)
    }

    /// How many sessions are open.
    pub fn session_counts(&self) -> SessionCounts {
        self.sessions.counts()
    }

    /// Whether a node has stopped reading any loop's packets.
    pub fn is_stalled(&self, node: NodeSlot) -> bool {
        self.stalls[usize::from(node)].load(Ordering::Relaxed) != 0
    }

    /// How many sessions a node has.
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
