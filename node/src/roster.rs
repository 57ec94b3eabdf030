//! This node's copy of the [roster](net64_abi::roster), the list of the nodes on its host.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use net64_abi::address::Address;
use net64_abi::roster::{ADDRESS, ENTRY_WORDS, NAME, PORT, RECEIPT, Receipt, SESSIONS, STALLED, STATE, State};

use crate::NodeId;

/// A node that is attached to a router, as [`Outbox::nodes`](crate::Outbox::nodes) lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// The node's address.
    pub id: NodeId,
    /// The node's [name](crate::Builder::name), which need not be unique.
    pub name: String,
    /// The node's first port.
    pub port: u16,
    /// How the node is doing, as of at most a second ago. Draining shows at once.
    pub state: NodeState,
    /// How many sessions the node had at most a second ago, unless it is on another host.
    pub sessions: Option<u32>,
}

/// How a node is doing. If several apply, it is the last of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// The node is on another host.
    Unknown,
    /// It gets new sessions.
    Serving,
    /// It has said that it is not [ready](crate::Outbox::set_ready).
    NotReady,
    /// It has stopped reading its packets.
    Stalled,
    /// It has been drained, or another node has taken over from it.
    Draining,
}

type SharedEntry = [AtomicU64; ENTRY_WORDS];

#[derive(Clone, Copy)]
pub(crate) struct Roster<'a>(&'a [SharedEntry]);

impl<'a> Roster<'a> {
    pub(crate) fn new(words: &'a [AtomicU64]) -> Self {
        Self(words.as_chunks().0)
    }

    #[inline]
    fn entry_at_index_of(self, node: Address) -> Option<&'a SharedEntry> {
        self.0.get(node.index() as usize)
    }

    #[inline]
    pub(crate) fn has(self, node: Address) -> bool {
        let entry = self.entry_at_index_of(node);
        node.to_bits() != 0 && entry.is_some_and(|entry| entry[ADDRESS].load(Ordering::Acquire) == node.to_bits())
    }

    pub(crate) fn port_of(self, node: Address) -> Option<u16> {
        let entry = Entry::read(self.entry_at_index_of(node)?)?;
        (entry.node == node).then_some(entry.port)
    }

    pub(crate) fn receipt_of(self, node: Address) -> Receipt {
        Receipt(self.entry_at_index_of(node).map_or(0, |entry| entry[RECEIPT].load(Ordering::Acquire)))
    }

    /// Whether a node of this one's pool has stopped reading.
    pub(crate) fn is_stalled(self, node: Address) -> bool {
        self.entry_at_index_of(node).is_some_and(|entry| entry[STALLED].load(Ordering::Relaxed) != 0)
    }

    /// The first node that has this name, and is not draining unless all such are.
    pub(crate) fn find(self, name: &str) -> Option<NodeId> {
        let named = self.0.iter().filter_map(Entry::read).filter(|entry| entry.name() == name.as_bytes());
        named.min_by_key(|entry| entry.state == Some(State::Draining)).map(|entry| NodeId(entry.node))
    }

    pub(crate) fn all(self) -> Vec<NodeInfo> {
        self.0.iter().filter_map(Entry::read).map(Entry::into_info).collect()
    }
}

/// A consistent copy of one node's entry.
struct Entry {
    node: Address,
    port: u16,
    state: Option<State>,
    sessions: u32,
    padded_name: [u64; NAME.end - NAME.start],
}

impl Entry {
    /// Returns `None` if the entry is empty, or if the router changed it while it was being read.
    fn read(shared: &SharedEntry) -> Option<Self> {
        let address = shared[ADDRESS].load(Ordering::Acquire);
        if address == 0 {
            return None;
        }
        let entry = Self {
            node: Address::from_bits(address),
            port: shared[PORT].load(Ordering::Relaxed) as u16,
            state: State::from_bits(shared[STATE].load(Ordering::Relaxed)),
            sessions: shared[SESSIONS].load(Ordering::Relaxed) as u32,
            padded_name: std::array::from_fn(|word| shared[NAME][word].load(Ordering::Relaxed)),
        };
        fence(Ordering::Acquire);
        (shared[ADDRESS].load(Ordering::Relaxed) == address).then_some(entry)
    }

    fn name(&self) -> &[u8] {
        bytemuck::bytes_of(&self.padded_name).split(|&byte| byte == 0).next().unwrap_or_default()
    }

    fn into_info(self) -> NodeInfo {
        let state = match self.state {
            None => NodeState::Unknown,
            Some(State::Serving) => NodeState::Serving,
            Some(State::NotReady) => NodeState::NotReady,
            Some(State::Stalled) => NodeState::Stalled,
            Some(State::Draining) => NodeState::Draining,
        };
        let name = String::from_utf8_lossy(self.name()).into_owned();
        NodeInfo { id: NodeId(self.node), name, port: self.port, state, sessions: Some(self.sessions) }
    }
}
