//! Which nodes get a packet from a peer to which nodes have sent first. [`crate::outbound`] explains the terms.

use net64_abi::address::Address;
use net64_abi::packet::Flow;

use super::flows::LocalSession;
use super::tables::Tables;
use crate::flow_key::FlowKey;
use crate::layout::{MAX_NODES, NodeSlot};
use crate::outbound::{Part, Questions};
use crate::sessions::Session;
use crate::time::Nanos;
use crate::wire::Packet;

/// Notes that a session's node has sent first to its peer.
pub(super) fn mark_outbound(tables: &Tables<'_>, session: Address) {
    tables.outbound.set_outbound(session, true);
    tables.sessions.save_outbound(session);
}

/// The open sessions of a packet's flow.
fn sessions_of<'t, 'a>(tables: &'t Tables<'a>, packet: &'t Packet) -> impl Iterator<Item = LocalSession<'a>> {
    tables.flows.find_all(packet.hash, &packet.key).filter(|local| local.session.state().is_open())
}

/// Counts a packet of a shared flow as an answer, and returns the nodes that get it:
///
/// - If the peer is an established player, the player's node alone.
/// - Otherwise the node that the peer wrote to first, and those that asked in this round or else in the last.
/// - If that is nobody, as after a takeover, every node of the flow.
#[cold]
pub(super) fn choose_hearers(tables: &Tables<'_>, packet: &Packet) -> Hearers {
    let address = |local: &LocalSession<'_>| tables.flows.address(local.session);
    let is_inbound = |local: &LocalSession<'_>| !tables.outbound.is_outbound(address(local));
    let is_player =
        |local: &LocalSession<'_>| is_inbound(local) && tables.sessions.standing(local.session).is_established();
    if let Some(player) = sessions_of(tables, packet).find(is_player) {
        return Hearers::of([player]);
    }

    count_answer(tables, packet);
    let has_part = |local: &LocalSession<'_>| tables.outbound.questions_of(address(local)).part != Part::None;
    let hears = |local: &LocalSession<'_>| is_inbound(local) || has_part(local);
    if sessions_of(tables, packet).any(|local| hears(&local)) {
        Hearers::of(sessions_of(tables, packet).filter(hears))
    } else {
        Hearers::of(sessions_of(tables, packet))
    }
}

/// Closes one open question of a flow, if it has any, and gives each session its part in the round.
fn count_answer(tables: &Tables<'_>, packet: &Packet) {
    let outbound = tables.outbound;
    let sessions = || sessions_of(tables, packet).map(|local| tables.flows.address(local.session));
    let Some(answered) = sessions().find(|&session| outbound.questions_of(session).open > 0) else { return };
    outbound.close_questions(answered, 1);

    let is_round_over = sessions().all(|session| outbound.questions_of(session).open == 0);
    for session in sessions() {
        let Questions { open, part, .. } = outbound.questions_of(session);
        let part = match (session == answered || open > 0 || part == Part::Asking, is_round_over) {
            (false, _) => Part::None,
            (true, false) => Part::Asking,
            (true, true) => Part::Answered,
        };
        outbound.set_part(session, part);
    }
}

/// The nodes that have yet to get a packet of a shared flow. Each has one session of that flow.
pub(super) struct Hearers([bool; MAX_NODES as usize]);

impl Hearers {
    fn of<'a>(sessions: impl IntoIterator<Item = LocalSession<'a>>) -> Self {
        let mut hears = [false; _];
        for local in sessions {
            hears[usize::from(local.session.node())] = true;
        }
        Self(hears)
    }

    /// Takes out one of the nodes, and returns its session.
    pub(super) fn pop<'a>(&mut self, tables: &Tables<'a>, packet: &Packet) -> Option<LocalSession<'a>> {
        sessions_of(tables, packet).find(|local| std::mem::take(&mut self.0[usize::from(local.session.node())]))
    }
}

/// Marks every session of a flow as shared, which has the router see each of their packets and replies.
pub(super) fn share_flow(tables: &Tables<'_>, session: Session<'_>) {
    let key = session.key();
    for local in tables.flows.find_all(tables.flows.hasher().hash(&key), &key) {
        if local.session.word().is_shared() {
            continue;
        }
        // While the session had its flow to itself, neither its peer's answers nor its own replies were counted.
        let address = tables.flows.address(local.session);
        let Questions { last, open, .. } = tables.outbound.questions_of(address);
        let is_answered = last < tables.flows.silent_since(local);
        if is_answered {
            tables.outbound.close_questions(address, open);
        }
        if tables.sessions.standing(local.session).has_ever_replied() || (is_answered && open > 1) {
            tables.outbound.set_part(address, Part::Asking);
        }
        tables.sessions.share(local.session);
    }
}

/// Remembers the node of an outbound session that the router is ending, so that a late answer finds it.
pub(super) fn remember_asker(tables: &Tables<'_>, session: Session<'_>, now: Nanos) {
    let address = tables.flows.address(session);
    let Some(node) = tables.nodes.get(session.node()).filter(|_| tables.outbound.is_outbound(address)) else { return };
    let key = session.key();
    tables.outbound.remember_ended(&key, node.address(), now);

    // A session of the flow that asked earlier and ends later must not take this one's place.
    let time_of = |session| tables.outbound.questions_of(session).last;
    for other in tables.flows.find_all(tables.flows.hasher().hash(&key), &key) {
        let other = tables.flows.address(other.session);
        if time_of(other) < time_of(address) {
            tables.outbound.set_outbound(other, false);
        }
    }
}

/// The node for which a packet without a session is a late answer, if it still takes new sessions.
#[inline]
pub(super) fn late_asker(tables: &Tables<'_>, packet: &Packet, now: Nanos) -> Option<NodeSlot> {
    let address_of = |slot| tables.nodes.serving(slot).filter(|node| !node.is_draining()).map(|node| node.address());
    tables.outbound.last_node_of(&packet.key, packet.hash, now, address_of)
}

/// The key under which beacons from a flow's local address and port are remembered. No real peer has port zero.
fn beacon_key(flow: Flow) -> FlowKey {
    FlowKey::of(&Flow { peer_ip: flow.local_ip, peer_port: 0, ..flow })
}

/// Remembers that a node has sent to a broadcast or multicast address, so that any host may answer.
pub(super) fn remember_beacon(tables: &Tables<'_>, flow: Flow, node: Address, now: Nanos) {
    tables.outbound.remember_ended(&beacon_key(flow), node, now);
}

/// Whether a node that is still served has lately sent a beacon from the address and port that a packet is for.
pub(super) fn may_answer_beacon(tables: &Tables<'_>, packet: &Packet, now: Nanos) -> bool {
    let key = beacon_key(packet.key.flow());
    let address_of = |slot| tables.nodes.serving(slot).map(|node| node.address());
    tables.outbound.last_node_of(&key, tables.flows.hasher().hash(&key), now, address_of).is_some()
}
