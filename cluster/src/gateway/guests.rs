//! Other hosts' sessions whose nodes are here. Their homes decide everything, so this only translates, and keeps no state.

use std::net::SocketAddr;

use net64_abi::command::Command;
use net64_abi::gateway::REPLY;
use net64_abi::packet::{Ip, MAX_PAYLOAD};
use net64_abi::record::EventRecord;
use net64_node::{NodeId, Session};

use super::Gateway;
use super::notice::Notice;
use crate::link::{Relay, ToHome, ToNode};

impl Gateway<'_> {
    pub(super) fn ask_home(&mut self, node: NodeId, request: &Command, payload: &[u8]) {
        let peer = SocketAddr::new(Ip(request.peer_ip).into(), request.peer_port);
        let what = match request.kind {
            REPLY => ToHome::Reply,
            Command::CHALLENGE => ToHome::Challenge(peer),
            Command::CONFIRM => ToHome::Confirm(peer),
            Command::TAKE => ToHome::Take { offer: request.number },
            Command::REFUSE => ToHome::Refuse { offer: request.number },
            Command::FENCE => ToHome::Fence { to: request.node },
            Command::OFFER => ToHome::Offer,
            Command::CLOSE => ToHome::Close,
            _ => return,
        };
        self.tell_home(node, Session::from_bits(request.session), what, payload);
    }

    fn tell_home(&mut self, node: NodeId, session: Session, what: ToHome, payload: &[u8]) {
        if let Some(link) = self.link_to(session.host()) {
            link.send_relay(&Relay::ToHome { node: node.to_bits(), session: session.to_bits(), what }, payload);
        }
    }

    /// If the node has left, the home is about to hear of that.
    pub(super) fn hear_home(&mut self, node: NodeId, session: Session, peer: SocketAddr, what: ToNode, payload: &[u8]) {
        let Some(desk) = self.desks.get_mut(&node).filter(|_| payload.len() <= MAX_PAYLOAD.into()) else { return };
        if let ToNode::Offered { offer, .. } = what
            && desk.is_crowded()
        {
            return self.tell_home(node, session, ToHome::Refuse { offer }, &[]);
        }
        let about = |kind, other, number| Notice::about(kind, NodeId::from_bits(other), number);
        let notice = match what {
            ToNode::Packet => Notice::new(EventRecord::PACKET, 0),
            ToNode::Roamed => Notice::new(EventRecord::ROAMED, 0),
            ToNode::Offered { from, offer } => about(EventRecord::OFFERED, from, offer),
            ToNode::Fenced { to } => about(EventRecord::FENCED, to, 0),
            ToNode::HandedOff { to } => about(EventRecord::HANDED_OFF, to, 0),
            ToNode::Stayed(reason) => Notice::new(EventRecord::STAYED, reason),
            ToNode::Closed(reason) => Notice::new(EventRecord::CLOSED, reason),
        };
        match what {
            ToNode::Packet | ToNode::Roamed => desk.tell_packet(&mut self.router, notice.of(session, peer), payload),
            _ => desk.tell(notice.of(session, peer), payload),
        }
    }
}
