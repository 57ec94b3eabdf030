//! Which node of a pool gets a session.

use net64_abi::packet::Flow;

use super::nodes::Node;
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::policy::Placement;
use crate::tokens::{Token, TokenEntry, TokenTable};
use crate::wire::Packet;

/// What the token in the first packet of a flow turns out to be.
pub(super) enum TokenCheck {
    /// The packet's pool does not place sessions by token.
    NotNeeded,
    /// The token is in the table, though it may have expired. `stripped` is the packet without it.
    Registered { entry: TokenEntry, stripped: Packet },
    /// The packet is too short for a token, or has one that is not in the table.
    Unknown,
}

#[inline]
pub(super) fn check_token(tables: &Tables<'_>, tokens: Option<&TokenTable>, packet: &Packet) -> TokenCheck {
    let Some(tokens) = tokens else { return TokenCheck::NotNeeded };
    let port = packet.key.flow().local_port;
    let any_node = tables.nodes.iter().find(|node| node.ports().contains(&port));
    let Some(place) = any_node.and_then(|node| node.token_on(port)) else { return TokenCheck::NotNeeded };
    if let Some((token, payload)) = Token::split(tables.frame_pool.memory(), packet.payload, port, place)
        && let Some(entry) = tokens.find(token)
    {
        return TokenCheck::Registered { entry, stripped: Packet { payload, ..*packet } };
    }
    TokenCheck::Unknown
}

/// Picks the node for a new session, among those of its port that are not draining. A node that has stalled is picked only
/// if there is no other: it may just be loading a level, and its inbox keeps the packet as a socket would.
///
/// Placement by load also passes over nodes that have no room. Placement by hash does not, because that client does
/// better to try again than to go elsewhere.
pub(super) fn choose_node(tables: &Tables<'_>, packet: &Packet) -> Result<NodeSlot, DropReason> {
    let flow = packet.key.flow();
    let size = tables.frame_pool.size_at(packet.payload.offset);
    let mut best: Option<(bool, u64, NodeSlot)> = None;
    let mut last_refusal = DropReason::NoNode;
    for node in tables.nodes.serving_port(flow.local_port).filter(|node| !node.is_draining()) {
        let is_stalled = tables.nodes.is_stalled(node.slot());
        let is_timeout_hard = node.policy().stall_timeout.is_some_and(|timeout| timeout.is_hard());
        if is_stalled && (is_timeout_hard || node.inbox.check_room_for_pending(size).is_err()) {
            last_refusal = DropReason::NodeStalled;
        } else if node.policy().placement == Placement::LeastLoad
            && let Err(reason) = node.inbox.check_room_for_pending(size)
        {
            last_refusal = reason;
        } else {
            let candidate = (is_stalled, rank(tables, node, &flow), node.slot());
            if best.is_none_or(|best| candidate < best) {
                best = Some(candidate);
            }
        }
    }
    best.map(|(.., slot)| slot).ok_or(last_refusal)
}

/// Picks the node that inherits a session: the one that would get a new session or, failing that, one that is draining
/// or has stalled.
pub(super) fn choose_new_owner(tables: &Tables<'_>, flow: &Flow) -> Option<NodeSlot> {
    let order = |node: &&Node| (tables.nodes.is_stalled(node.slot()), node.is_draining(), rank(tables, node, flow));
    tables.nodes.serving_port(flow.local_port).min_by_key(order).map(Node::slot)
}

/// How well a node suits a flow. The lowest wins.
///
/// The hashes are rendezvous hashes: each client gets a score for each node, so a node that comes or goes moves only its
/// own share of the clients. They have no secret, so that every router agrees.
fn rank(tables: &Tables<'_>, node: &Node, flow: &Flow) -> u64 {
    let ip = flow.peer_ip.to_bits();
    let score = |port: u16| [(ip >> 64) as u64, ip as u64, port.into()].into_iter().fold(node.seed(), mix);
    match node.policy().placement {
        Placement::Hash => score(flow.peer_port),
        Placement::HashIp => score(0),
        Placement::LeastLoad | Placement::Token(_) => tables.sessions.open_on(node.slot()).into(),
    }
}

/// A node's seed in a consistent hash, from its name and from how many others of that name came before it.
///
/// A node that restarts thus gets its clients back.
pub fn seed_of(name: &str, namesakes: u32) -> u64 {
    name.bytes().map(u64::from).fold(mix(0, namesakes.into()), mix)
}

/// One step of SplitMix64.
fn mix(state: u64, word: u64) -> u64 {
    let z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
