//! All that the SDK knows of a cluster: other hosts' nodes, the sessions that those hosts relay to this node, and keys.
//!
//! The node deals with other hosts only through its host's [gateway](net64_abi::gateway). The gateway's *notices* come
//! in as messages and keep the [`Relay`] up to date, in the inbox's order, so a node leaves only after its last message.
//! The node's *requests* go out as messages to the gateway. On a host that is in no cluster, those about keys go to the
//! [router](net64_abi::keys) instead.
//!
//! The rest of the SDK comes here at these points:
//!
//! | when | where |
//! |---|---|
//! | The inbox takes a message that holds a notice | [`Relay::take_notice`] |
//! | An event names a session of another host | [`Relay::phase_of`], and the calls that change a session |
//! | A node of this host has left, which may be the gateway | [`Relay::take_departure`] |
//! | An outbox call names a key, or a session or node of another host | [`Requests`] |
//! | A flush, or a wait that should end so that there is one | [`Relay::must_repeat_keys`] |

#![allow(clippy::disallowed_types, reason = "no packet of this host's own sessions comes this way")]

mod keys;
mod nodes;
mod notices;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use keys::Keys;
use net64_abi::address::Address;
use nodes::RemoteNodes;
pub(crate) use requests::Requests;

use crate::attachment::Attachment;
use crate::phase::{Phase, Step};
use crate::send::Taker;
use crate::{NodeId, NodeInfo};

/// The node's view of the cluster. The inbox and the outbox share it, and it outlasts the router.
pub(crate) struct Relay {
    state: Mutex<State>,
    /// Whether a new gateway or router has yet to be told of the node's keys. It changes only under the lock.
    must_repeat_keys: AtomicBool,
}

#[derive(Default)]
struct State {
    gateway: Option<Address>,
    has_had_gateway: bool,
    /// Whether the node's keys are with its router, as they are on a host that is in no cluster.
    has_asked_router: bool,
    /// Whether every node's coming and leaving is an event.
    watches_all: bool,
    /// The nodes that have sent a notice and have not left: the gateway, and any that it has replaced.
    notice_senders: BTreeSet<Address>,
    nodes: RemoteNodes,
    sessions: BTreeMap<Address, RelayedSession>,
    keys: Keys,
}

/// A session that this node serves, whose client talks to another host.
#[derive(Clone, Copy)]
struct RelayedSession {
    phase: Phase,
    peer: SocketAddr,
    /// The number of the offer in which it came.
    offer: u64,
}

impl Relay {
    pub(crate) fn new(watches_all: bool) -> Self {
        Self { state: Mutex::new(State { watches_all, ..State::default() }), must_repeat_keys: AtomicBool::new(false) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn gateway(&self) -> Option<Address> {
        self.lock().gateway
    }

    /// Whether a gateway serves this node, or can be expected to. One that has left is likely to be restarted, and only a
    /// cluster gives a reason to number a host.
    fn expects_gateway(&self, attachment: &Attachment) -> bool {
        let roster = attachment.roster();
        let is_numbered = attachment.address().host() != 0;
        is_numbered || self.lock().has_had_gateway || roster.find(net64_abi::gateway::NAME).is_some()
    }

    /// Whether the outbox should be flushed soon, so that it calls [`Requests::repeat_keys`].
    #[inline]
    pub(crate) fn must_repeat_keys(&self) -> bool {
        self.must_repeat_keys.load(Relaxed)
    }

    fn session(&self, session: Address) -> Option<RelayedSession> {
        self.lock().sessions.get(&session).copied()
    }

    /// The phase of a relayed session, if it is open.
    pub(crate) fn phase_of(&self, session: Address) -> Option<Phase> {
        self.session(session).map(|relayed| relayed.phase)
    }

    /// Opens a relayed session. Each begins with an offer.
    pub(crate) fn open_offered(&self, session: Address, peer: SocketAddr, offer: u64) {
        self.lock().sessions.insert(session, RelayedSession { phase: Phase::Offered, peer, offer });
    }

    /// Takes a step, if it applies in the relayed session's phase. Returns the phase from before, if the session is open.
    pub(crate) fn advance(&self, session: Address, step: Step) -> Option<Phase> {
        let mut state = self.lock();
        let relayed = state.sessions.get_mut(&session)?;
        let before = relayed.phase;
        relayed.phase = before.after(step).unwrap_or(before);
        Some(before)
    }

    /// Forgets a relayed session.
    pub(crate) fn close(&self, session: Address) {
        self.lock().sessions.remove(&session);
    }

    /// The other hosts' nodes that can be reached.
    pub(crate) fn nodes(&self) -> Vec<NodeInfo> {
        self.lock().nodes.list()
    }

    /// Whether a node of this host is a part of the cluster's machinery, which is not shown to other nodes.
    pub(crate) fn is_hidden(node: &NodeInfo) -> bool {
        node.name.starts_with(net64_abi::gateway::NAME)
    }

    /// The first node of another host that has this name.
    pub(crate) fn find(&self, name: &str) -> Option<NodeId> {
        self.lock().nodes.find(name)
    }

    /// How a session of this host can be handed to `node` on another: the gateway takes it, and relays it from then on.
    /// Returns `None` unless both the gateway and that node serve this node's port.
    pub(crate) fn remote_taker(&self, attachment: &Attachment, node: Address) -> Option<Taker> {
        let state = self.lock();
        let gateway = state.gateway?;
        let is_in_pool =
            attachment.shares_pool_with(gateway) && state.nodes.port_of(node) == Some(attachment.welcome().port);
        is_in_pool.then_some(Taker::ThroughStandIn { stand_in: gateway, taker: node })
    }
}
