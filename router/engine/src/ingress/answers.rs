//! Which node gets a packet from a peer to which nodes have sent first. [`crate::outbound`] explains the terms.

use net64_abi::address::Address;

use super::flows::LocalSession;
use super::tables::Tables;
use crate::layout::NodeSlot;
use crate::outbound::Question;
use crate::sessions::Session;
use crate::time::{Nanos, SECOND};
use crate::wire::Packet;

/// A question lapses when another node asks this much later. Many datagrams are never answered, and each of those would
/// otherwise take the answer to the next.
const QUESTION_LIFETIME: Nanos = SECOND;

/// A peer that has opened a session is taken for a player until it has been silent there for this long.
const JOINING_TIME: Nanos = 5 * SECOND;

/// Notes that a session's node has sent first to its peer.
pub(super) fn mark_outbound(tables: &Tables<'_>, session: Address) {
    tables.outbound.set_outbound(session, true);
    tables.sessions.save_outbound(session);
}

/// Picks the session for a packet of a shared flow, unless none is open. It is the first there is of:
///
/// 1. A player's, which no other node's datagram may rob of a packet.
/// 2. The one with the oldest open question.
/// 3. One that the peer opened.
/// 4. The one that asked last.
#[cold]
pub(super) fn choose_session<'a>(tables: &Tables<'a>, packet: &Packet, now: Nanos) -> Option<LocalSession<'a>> {
    let open = || tables.flows.find_all(packet.hash, &packet.key).filter(|local| local.session.state().is_open());
    let question_of = |local: &LocalSession<'_>| tables.outbound.question_of(tables.flows.address(local.session));
    let time_of = |local: &LocalSession<'_>| question_of(local).map_or(0, |question| question.time);

    let last_to_ask = open().max_by_key(time_of)?;
    let inbound = open().find(|local| !tables.outbound.is_outbound(tables.flows.address(local.session)));
    let player = inbound.filter(|&local| {
        tables.sessions.standing(local.session).is_established() || now < tables.flows.last_heard(local) + JOINING_TIME
    });
    let is_waiting = |question: Question| question.is_open && question.time + QUESTION_LIFETIME > time_of(&last_to_ask);
    let longest_waiting = open().filter(|local| question_of(local).is_some_and(is_waiting)).min_by_key(time_of);

    let chosen = player.or(longest_waiting).or(inbound).unwrap_or(last_to_ask);
    tables.outbound.close_question(tables.flows.address(chosen.session));
    Some(chosen)
}

/// Marks every session of a flow as shared, which has the router see each of their packets and replies.
pub(super) fn share_flow(tables: &Tables<'_>, session: Session<'_>) {
    let key = session.key();
    for local in tables.flows.find_all(tables.flows.hasher().hash(&key), &key) {
        if local.session.word().is_shared() {
            continue;
        }
        // The answers that came while the session had its flow to itself closed no question.
        let address = tables.flows.address(local.session);
        if tables.outbound.question_of(address).is_some_and(|asked| asked.time < tables.flows.silent_since(local)) {
            tables.outbound.close_question(address);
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
    let time_of = |session| tables.outbound.question_of(session).map_or(0, |question| question.time);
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
