//! What the router knows of the sessions that nodes open by sending first, so that an answer goes to the node that asked.
//!
//! Several nodes of a pool may write to one peer, such as a master server. The peer sees one flow, and each node has a
//! session of its own on it. The first session holds the flow's tag in the guard, and the later ones are its *guests*. The
//! router cannot read the peer's protocol, so it takes each datagram to such a peer for a *question*, and each datagram
//! from it for an answer to any of them. A *round* lasts until there have been as many answers as questions, and every node
//! that asks in it gets a copy of each answer. `ingress/answers.rs` has the rules.

use std::hash::Hasher;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

use bytemuck::Zeroable;
use net64_abi::address::Address;

use crate::flow_key::{FlowHasher, FlowKey};
use crate::layout::{Layout, MAX_NODES, NodeSlot};
use crate::policy::Policy;
use crate::time::{Nanos, SECOND};

/// How many ended sessions are remembered, at most. One is forgotten early if a later one's hash picks its place.
const ENDED_SESSIONS: usize = 1 << 16;

/// An ended session is remembered for the rest of the period in which it ended, and for the next.
const PERIOD: Nanos = 600 * SECOND;

/// The bits of an entry of `ended` that hold a node's slot.
const SLOT_MASK: u64 = 0xff;
const _: () = assert!(MAX_NODES as u64 <= SLOT_MASK + 1);

/// A session's part in the rounds of its flow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    None,
    /// It has asked in the round that is under way.
    Asking,
    /// It asked in the last round that ended.
    Answered,
}

/// What a session has asked its peer.
#[derive(Clone, Copy)]
pub(crate) struct Questions {
    /// When it last asked, or zero. No two questions have the same time.
    pub(crate) last: Nanos,
    /// How many of its questions no datagram of the peer's has been counted against.
    pub(crate) open: u32,
    pub(crate) part: Part,
}

#[derive(Zeroable)]
struct Entry {
    /// The address of the last session at this index whose node sent first.
    outbound: AtomicU64,
    /// The address of the session that the other fields belong to.
    asker: AtomicU64,
    last: AtomicU64,
    open: AtomicU32,
    part: AtomicU8,
}

/// A race between a loop and its TX worker can lose count of a session's first question, and does nothing worse.
pub(crate) struct Outbound {
    /// By session index.
    entries: Box<[Entry]>,
    last_question: AtomicU64,
    /// By a flow's hash: the slot of the node whose session it was, and above that a keyed hash of the flow, of that node's
    /// address and of the period. All loops share it, because a flow without a session has no home.
    ended: Box<[AtomicU64]>,
    hasher: FlowHasher,
}

impl Outbound {
    pub(crate) fn new(layout: &Layout, policy: &Policy) -> Self {
        Self {
            entries: bytemuck::zeroed_slice_box(layout.session_indices() as usize),
            last_question: AtomicU64::new(0),
            ended: bytemuck::zeroed_slice_box(ENDED_SESSIONS),
            hasher: FlowHasher::new(policy),
        }
    }

    fn entry(&self, session: Address) -> &Entry {
        &self.entries[session.index() as usize]
    }

    /// Whether a session's node has sent first to its peer.
    pub(crate) fn is_outbound(&self, session: Address) -> bool {
        self.entry(session).outbound.load(Relaxed) == session.to_bits()
    }

    pub(crate) fn set_outbound(&self, session: Address, is_outbound: bool) {
        self.entry(session).outbound.store(if is_outbound { session.to_bits() } else { 0 }, Relaxed);
    }

    /// The entry of a session, which has nothing left of the last at its index.
    fn claim(&self, session: Address) -> &Entry {
        let entry = self.entry(session);
        if entry.asker.swap(session.to_bits(), Relaxed) != session.to_bits() {
            entry.last.store(0, Relaxed);
            entry.open.store(0, Relaxed);
            entry.part.store(Part::None as u8, Relaxed);
        }
        entry
    }

    /// Notes that a session has sent a datagram. `now` may lag behind another thread's.
    #[cold]
    pub(crate) fn ask(&self, session: Address, now: Nanos) {
        let after = |last: u64| now.max(last + 1);
        let entry = self.claim(session);
        entry.last.store(after(self.last_question.update(Relaxed, Relaxed, after)), Relaxed);
        entry.open.update(Relaxed, Relaxed, |open| open.saturating_add(1));
    }

    pub(crate) fn questions_of(&self, session: Address) -> Questions {
        let entry = self.claim(session);
        let part = [Part::None, Part::Asking, Part::Answered][usize::from(entry.part.load(Relaxed))];
        Questions { last: entry.last.load(Relaxed), open: entry.open.load(Relaxed), part }
    }

    pub(crate) fn close_questions(&self, session: Address, count: u32) {
        self.claim(session).open.update(Relaxed, Relaxed, |open| open.saturating_sub(count));
    }

    pub(crate) fn set_part(&self, session: Address, part: Part) {
        self.claim(session).part.store(part as u8, Relaxed);
    }

    /// Remembers which node had a flow whose outbound session has ended.
    pub(crate) fn remember_ended(&self, key: &FlowKey, node: Address, now: Nanos) {
        self.ended_entry(self.hasher.hash(key)).store(self.ended_bits(key, node, now / PERIOD), Relaxed);
    }

    /// The node that is remembered for a flow with this hash. `address_of` gives the node that a slot has now.
    #[inline]
    pub(crate) fn last_node_of(
        &self,
        key: &FlowKey,
        hash: u32,
        now: Nanos,
        address_of: impl FnOnce(NodeSlot) -> Option<Address>,
    ) -> Option<NodeSlot> {
        let bits = Some(self.ended_entry(hash).load(Relaxed)).filter(|&bits| bits != 0)?;
        let slot = (bits & SLOT_MASK) as NodeSlot;
        let node = address_of(slot)?;
        let period = now / PERIOD;
        [period, period.saturating_sub(1)]
            .iter()
            .any(|&period| self.ended_bits(key, node, period) == bits)
            .then_some(slot)
    }

    pub(crate) fn forget_ended(&self, hash: u32) {
        self.ended_entry(hash).store(0, Relaxed);
    }

    fn ended_entry(&self, hash: u32) -> &AtomicU64 {
        &self.ended[hash as usize % ENDED_SESSIONS]
    }

    fn ended_bits(&self, key: &FlowKey, node: Address, period: u64) -> u64 {
        let mut hasher = self.hasher.after(key);
        hasher.write_u64(node.to_bits());
        hasher.write_u64(period);
        hasher.finish() & !SLOT_MASK | u64::from(node.index())
    }
}
