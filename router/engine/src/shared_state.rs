//! The tables that all receive loops and TX workers share.

use std::sync::atomic::AtomicU64;

use crossbeam_utils::CachePadded;

use crate::guard::Guard;
use crate::layout::Layout;
use crate::loop_links::LoopLinks;
use crate::outbound::Outbound;
use crate::policy::Policy;
use crate::sessions::{SessionFile, SessionTable};
use crate::shared_words::Words;
use crate::stalls::Stalls;
use crate::tokens::TokenTable;

/// The memory that the engine shares with readers outside its process. Both parts start as zeros.
#[derive(Default)]
pub struct ExternalMemory {
    /// The XDP program's guard, which has [`guard_lines`](crate::guard_lines) cache lines.
    pub guard: Option<Words>,
    /// The session file that the next router will [restore](crate::Engine::restore), of [`session_file_words`] words.
    pub session_file: Option<Words>,
}

/// How many words a router's session file needs.
pub fn session_file_words(layout: &Layout, policy: &Policy) -> usize {
    SessionFile::words(TokenTable::words(policy), layout.session_indices())
}

/// Each part guards its own state, and none takes a lock.
pub(crate) struct SharedState {
    pub(crate) layout: Layout,
    /// The policy with which the router started.
    pub(crate) policy: Policy,
    pub(crate) sessions: SessionTable,
    pub(crate) tokens: TokenTable,
    pub(crate) loop_links: LoopLinks,
    pub(crate) outbound: Outbound,
    pub(crate) stalls: Stalls,
    /// The time of some loop's last step of expiry. The TX workers use it, because they are passed no time.
    pub(crate) coarse_time: CachePadded<AtomicU64>,
}

impl SharedState {
    pub(crate) fn new(layout: Layout, policy: Policy, external: ExternalMemory) -> Result<Self, shm_ring::Error> {
        let file = SessionFile::new(external.session_file, TokenTable::words(&policy));
        let guard = Guard::new(external.guard, &policy);
        Ok(Self {
            tokens: TokenTable::new(file.token_area(), &layout, &policy),
            sessions: SessionTable::new(&layout, &policy, guard, file)?,
            loop_links: LoopLinks::new(&layout)?,
            outbound: Outbound::new(&layout, &policy),
            stalls: Stalls::new(layout.max_nodes),
            coarse_time: CachePadded::default(),
            layout,
            policy,
        })
    }
}
