//! Which node of a pool gets a new session.

use net64_abi::packet::Flow;

use super::{InboxWriter, Ingress};
use crate::tokens::{Found, Token};
use crate::wire::Packet;
use crate::{DropReason, NodeSlot, Placement};

/// What a pool makes of a packet whose flow it does not know.
pub(super) enum Claim {
    /// It does not route by token.
    Free,
    /// The token is in the table. The packet is what is left without it.
    Token(Found, Packet),
    Bad,
}

impl Ingress<'_> {
    #[inline]
    pub(super) fn read_claim(&self, packet: &Packet) -> Claim {
        let (tokens, port) = (&self.engine.tokens, packet.key.flow().local_port);
        if tokens.is_unused() {
            return Claim::Free;
        }
        let member = self.inboxes.iter().flatten().find(|inbox| inbox.port == port);
        let Some(place) = member.and_then(|inbox| inbox.pool.placement.token()) else { return Claim::Free };
        let Some((token, payload)) = Token::split(self.memory, packet.payload, port, place) else { return Claim::Bad };
        tokens.find(token).map_or(Claim::Bad, |found| Claim::Token(found, Packet { payload, ..*packet }))
    }

    /// One of the port's nodes that are reading and not draining. By load, it is also one that has room. By hash, a client
    /// does better to try again than to go elsewhere.
    pub(super) fn choose_node(&self, flow: &Flow, large: bool) -> Result<NodeSlot, DropReason> {
        let mut refusal = DropReason::NoNode;
        let check = |inbox: &InboxWriter| match inbox.pool.placement {
            _ if self.engine.is_stalled(inbox.node) => Err(DropReason::NodeStalled),
            Placement::LeastLoad => inbox.check_room_for_stranger(large),
            _ => Ok(()),
        };
        let serving = self.inboxes.iter().flatten().filter(|inbox| inbox.serves(flow.local_port) && !inbox.draining);
        serving
            .filter(|inbox| check(inbox).map_err(|reason| refusal = reason).is_ok())
            .min_by_key(|inbox| self.rank(inbox, flow))
            .map(|inbox| inbox.node)
            .ok_or(refusal)
    }

    /// The lowest wins. The hash is a rendezvous: each client draws a lot for each node, so one that comes or goes moves only
    /// its own share. It has no secret, so that every router agrees.
    pub(super) fn rank(&self, inbox: &InboxWriter, flow: &Flow) -> u64 {
        let ip = flow.peer_ip.to_bits();
        let lot = |port: u16| [(ip >> 64) as u64, ip as u64, port.into()].into_iter().fold(inbox.seed, mix);
        match inbox.pool.placement {
            Placement::Hash => lot(flow.peer_port),
            Placement::HashIp => lot(0),
            Placement::LeastLoad | Placement::Token(_) => self.sessions.load_of(inbox.node).into(),
        }
    }
}

/// A node's place in a consistent hash, given how many others of its name came before it. One that restarts thus gets its
/// clients back.
pub fn seed_of(name: &str, namesakes: u32) -> u64 {
    name.bytes().map(u64::from).fold(mix(0, namesakes.into()), mix)
}

/// A step of SplitMix64.
fn mix(state: u64, word: u64) -> u64 {
    let z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
