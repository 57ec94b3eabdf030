//! Other hosts' sessions whose nodes are here.
//!
//! A session's home makes every decision about it, in its [`relay`](super::relay). So this side keeps no state, and only translates
//! between the node protocol and the link's frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use net64_abi::command::Command;
use net64_abi::gateway::REPLY;
use net64_abi::packet::{Ip, MAX_PAYLOAD};
use net64_abi::record::{EventRecord, IpOptions};
use net64_node::gateway::Gateway as Router;
use net64_node::{NodeId, Session};

use super::node_queue::NodeQueue;
use super::notice::Notice;
use super::remote_hosts::RemoteHosts;
use crate::link::{PacketInfo, SendOptions, SessionFrame, ToHome, ToNode};

/// What a session's home has sent for a node of this host.
pub(super) struct HomeEvent<'a> {
    pub(super) session: Session,
    /// The address of the session's client.
    pub(super) peer: SocketAddr,
    pub(super) what: ToNode,
    pub(super) payload: &'a [u8],
}

/// Passes an event from a session's home to the node that has this queue.
pub(super) fn forward_to_node(
    router: &mut Router,
    hosts: &mut RemoteHosts,
    queue: &mut NodeQueue,
    event: HomeEvent<'_>,
) {
    let HomeEvent { session, peer, what, payload } = event;
    if payload.len() > MAX_PAYLOAD.into() {
        return;
    }

    let notice = notice_for(what).with_session(session, peer);
    match what {
        ToNode::PacketWith(info) | ToNode::RoamedWith(info) => queue.send_packet(router, notice, info, payload),
        ToNode::Packet | ToNode::Roamed => queue.send_packet(router, notice, unknown_info(peer), payload),
        ToNode::Offered { offer, .. } if queue.is_full() => {
            send_to_home(hosts, queue.node(), session, ToHome::Refuse { offer }, &[]);
        }
        _ => queue.push(notice, payload),
    }
}

/// The info of a packet whose home is of a release that does not pass it on.
fn unknown_info(peer: SocketAddr) -> PacketInfo {
    let local_ip: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    PacketInfo { local_ip, tos: 0 }
}

fn notice_for(what: ToNode) -> Notice {
    match what {
        ToNode::Packet | ToNode::PacketWith(_) => Notice::new(EventRecord::PACKET, 0),
        ToNode::Roamed | ToNode::RoamedWith(_) => Notice::new(EventRecord::ROAMED, 0),
        ToNode::Offered { from, offer } => Notice::about_node(EventRecord::OFFERED, NodeId::from_bits(from), offer),
        ToNode::Fenced { to } => Notice::about_node(EventRecord::FENCED, NodeId::from_bits(to), 0),
        ToNode::HandedOff { to } => Notice::about_node(EventRecord::HANDED_OFF, NodeId::from_bits(to), 0),
        ToNode::Stayed { reason } => Notice::new(EventRecord::STAYED, reason),
        ToNode::Closed { reason } => Notice::new(EventRecord::CLOSED, reason),
    }
}

/// Passes a node's request about a session to that session's home. A request of an unknown kind is dropped.
pub(super) fn forward_to_home(hosts: &mut RemoteHosts, node: NodeId, request: &Command, payload: &[u8]) {
    let peer = SocketAddr::new(Ip(request.peer_ip).into(), request.peer_port);
    let IpOptions { tos, dont_fragment } = IpOptions::from_bits(request.options);
    let options = SendOptions { tos, dont_fragment };
    let what = match request.kind {
        REPLY => ToHome::ReplyWith(options),
        Command::CHALLENGE => ToHome::ChallengeWith(peer, options),
        Command::CONFIRM => ToHome::Confirm(peer),
        Command::TAKE => ToHome::Take { offer: request.number },
        Command::REFUSE => ToHome::Refuse { offer: request.number },
        Command::FENCE => ToHome::Fence { to: request.node },
        Command::OFFER => ToHome::Offer,
        Command::CLOSE => ToHome::Close,
        _ => return,
    };
    send_to_home(hosts, node, Session::from_bits(request.session), what, payload);
}

fn send_to_home(hosts: &mut RemoteHosts, node: NodeId, session: Session, what: ToHome, payload: &[u8]) {
    if let Some(link) = hosts.link_to(session.host()) {
        let frame = SessionFrame::ToHome { node: node.to_bits(), session: session.to_bits(), what };
        link.send_session_frame(&frame, payload);
    }
}
