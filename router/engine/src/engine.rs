//! The engine as the control thread sees it.

use net64_abi::address::Address;
use net64_abi::memory::Memory;

use crate::egress::Egress;
use crate::ingress::Ingress;
use crate::layout::{Layout, NodeSlot};
use crate::policy::{Policy, TokenPlace};
use crate::restore::{Restored, restore};
use crate::sessions::{SessionCounts, SessionView};
use crate::shared_state::{ExternalMemory, SharedState};
use crate::time::Nanos;
use crate::tokens::{Grant, GrantError, Token};

/// Owns the state that all loops share, and makes each loop's [`Ingress`] and [`Egress`].
pub struct Engine {
    shared: SharedState,
}

impl Engine {
    /// Allocates all shared tables.
    pub fn new(layout: Layout, policy: Policy, external: ExternalMemory) -> Result<Self, shm_ring::Error> {
        Ok(Self { shared: SharedState::new(layout, policy, external)? })
    }

    /// Makes the receiving side of a loop, which starts with that loop's frames. Call it once for each loop.
    ///
    /// # Panics
    ///
    /// If `memory` is smaller than [`Layout::frame_memory_bytes`].
    pub fn ingress<'a>(&'a self, loop_index: u8, memory: Memory<'a>) -> Result<Ingress<'a>, shm_ring::Error> {
        Ingress::new(&self.shared, loop_index, memory)
    }

    /// Makes the sending side of a loop. Everything leaves through kernel sockets until it is [given a device](Egress::set_ethernet).
    ///
    /// # Panics
    ///
    /// If `memory` is smaller than [`Layout::frame_memory_bytes`].
    pub fn egress<'a>(&'a self, loop_index: u8, memory: Memory<'a>) -> Egress<'a> {
        Egress::new(&self.shared, loop_index, memory)
    }

    /// The sizes that the engine was made with.
    pub fn layout(&self) -> &Layout {
        &self.shared.layout
    }

    /// Tells the XDP program whether the deny and allow lists have any entry to look up.
    pub fn set_has_rules(&self, has_rules: bool) {
        self.shared.sessions.guard().set_has_rules(has_rules);
    }

    /// Changes the guard's rates and payload lengths. Each loop must be [told too](Ingress::set_limits).
    pub fn set_limits(&self, policy: &Policy) {
        self.shared.sessions.guard().set_limits(policy);
    }

    /// The open sessions from an index on, in order of index. Any thread may read them, and the loops do not notice.
    pub fn sessions_from(&self, index: u32) -> impl Iterator<Item = SessionView> {
        let views = self.shared.sessions.views_from(index);
        views.map(|view| SessionView { is_outbound: self.shared.outbound.is_outbound(view.address), ..view })
    }

    /// How many sessions are open.
    pub fn session_counts(&self) -> SessionCounts {
        self.shared.sessions.counts()
    }

    /// How many sessions a node has.
    pub fn sessions_of(&self, node: NodeSlot) -> u32 {
        self.shared.sessions.open_on(node)
    }

    /// Whether a node has stopped reading the packets of any loop.
    pub fn is_stalled(&self, node: NodeSlot) -> bool {
        self.shared.stalls.is_stalled(node)
    }

    /// Registers a token for a port. Only one thread may register and revoke tokens.
    ///
    /// The new token may take the place of an unused one whose node `has_left`.
    pub fn grant(
        &self,
        port: u16,
        place: TokenPlace,
        token: &[u8],
        grant: Grant,
        has_left: impl Fn(Address) -> bool,
        now: Nanos,
    ) -> Result<(), GrantError> {
        let token = Token::from_bytes(port, place, token)?;
        self.shared.tokens.grant(token, grant, &self.shared.sessions, has_left, now)
    }

    /// Makes a token expire now. Returns false if it could have opened no session anyway.
    pub fn revoke(&self, port: u16, place: TokenPlace, token: &[u8], now: Nanos) -> bool {
        Token::from_bytes(port, place, token).is_ok_and(|token| self.shared.tokens.revoke(token, now))
    }

    /// Reads an earlier router's session file, and goes on with its sessions and tokens. Call it before any packet comes.
    ///
    /// A session is kept only if `has_port` says that its node has its port. Returns `None` if the bytes are not a
    /// session file that this version can read.
    pub fn restore(&self, file: &[u8], has_port: impl Fn(NodeSlot, u16) -> bool, now: Nanos) -> Option<Restored> {
        restore(&self.shared, file, has_port, now)
    }
}
