//! This host's sessions whose nodes are on other hosts.
//!
//! To the router, these are the gateway's own sessions. Every hand-off of one goes through here, wherever its two nodes are, so a
//! packet never takes more than one hop. The router fences the session and holds its packets as in any hand-off, under the same
//! quotas and time-outs.
//!
//! | the giver is | the taker is | the gateway |
//! |---|---|---|
//! | here | on another host | is offered the session, and answers as the taker does |
//! | on another host | here | hands the session off in the giver's name |
//! | on another host | on another host | has the router hold the packets, and resumes them when the taker has answered |

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use net64_abi::record::EventRecord;
use net64_node::gateway::Gateway as Router;
use net64_node::{CloseReason, Event, NodeId, Outbox, SendError, Session, StayReason};

use super::remote_hosts::RemoteHosts;
use crate::link::{PacketInfo, SendOptions, SessionFrame, ToHome, ToNode};

/// The table of relayed sessions. It is changed only through a [`Relay`].
pub(super) struct RelayedSessions {
    /// This host's number.
    host: u16,
    /// The port of the pool whose sessions can be relayed.
    port: u16,
    sessions: HashMap<Session, Relayed>,
    /// The sessions whose hand-off has been [requested](HandOff::Requested), oldest first.
    requested: VecDeque<Session>,
    /// The number of the last offer that was made to a node of another host.
    last_offer: u64,
    /// Whether the router's last event was `NewAddress`, so that its next packet is from that address.
    next_packet_has_roamed: bool,
}

impl RelayedSessions {
    pub(super) fn new(host: u16, port: u16) -> Self {
        Self {
            host,
            port,
            sessions: HashMap::new(),
            requested: VecDeque::new(),
            last_offer: 0,
            next_packet_has_roamed: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.sessions.len()
    }
}

/// One relayed session. The methods of [`Relay`] work on a copy, and [store](Relay::store) it when they have changed it.
#[derive(Clone, Copy)]
struct Relayed {
    session: Session,
    /// The address of the session's client.
    peer: SocketAddr,
    holder: Holder,
    hand_off: HandOff,
    /// Whether the router has been told to resume the packets after the last hand-off, and has not yet confirmed that.
    is_resuming: bool,
}

/// The node that has a session.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    /// A node of this host, which has offered the session to the gateway.
    Local,
    Remote(NodeId),
    /// The node has left after giving the session's state, and that offer stands.
    Gone,
}

/// How far a session's hand-off has got.
#[derive(Clone, Copy, PartialEq)]
enum HandOff {
    None,
    /// The holder has asked for it, and the router has yet to be told.
    Requested {
        taker: NodeId,
    },
    /// The router has been asked to fence the session.
    Fencing {
        taker: NodeId,
    },
    /// The router holds the packets, and the holder has been asked for the session's state.
    Fenced {
        taker: NodeId,
    },
    /// The router has the state, and offers the session to a node of this host.
    OfferedLocally,
    /// The gateway has sent the state to a node of another host, and waits for its answer.
    OfferedRemotely {
        taker: NodeId,
        offer: u64,
    },
}

/// The operations on [`RelayedSessions`], with the router and the links that they send to.
pub(super) struct Relay<'a> {
    table: &'a mut RelayedSessions,
    router: &'a mut Router,
    hosts: &'a mut RemoteHosts,
}

impl<'a> Relay<'a> {
    pub(super) fn new(table: &'a mut RelayedSessions, router: &'a mut Router, hosts: &'a mut RemoteHosts) -> Self {
        Self { table, router, hosts }
    }

    /// Handles an event from the router about one of the gateway's sessions.
    pub(super) fn on_router_event(&mut self, event: Event<'_>) {
        match event {
            Event::NewAddress { .. } => self.table.next_packet_has_roamed = true,
            Event::Offered { session, peer, from, state, .. } => self.on_local_offer(session, peer, from, state),
            Event::Opened { session, .. }
            | Event::Inherited { session, .. }
            | Event::Packet { session, .. }
            | Event::Fenced { session, .. }
            | Event::HandedOff { session, .. }
            | Event::Stayed { session, .. }
            | Event::Closed { session, .. } => self.on_session_event(session, event),
            _ => {}
        }
    }

    /// Passes on the offer of a node of this host, which has put the real taker's address before the state.
    fn on_local_offer(&mut self, session: Session, peer: SocketAddr, giver: NodeId, state: &[u8]) {
        let relayed = Relayed { session, peer, holder: Holder::Local, hand_off: HandOff::None, is_resuming: false };
        match state.split_first_chunk() {
            Some((&taker, state)) => {
                self.offer_remotely(relayed, giver, NodeId::from_bits(u64::from_ne_bytes(taker)), state);
            }
            None => self.call_off(relayed, EventRecord::TARGET_LEFT),
        }
    }

    fn on_session_event(&mut self, session: Session, event: Event<'_>) {
        let has_roamed = std::mem::take(&mut self.table.next_packet_has_roamed);
        let Some(relayed) = self.find(session) else {
            // `Closed` here is the recall of an offer that was refused, and needs no answer. Any other event is of a session that
            // the router has placed on the gateway itself, as after `net64 drain --undo`. No node would serve that.
            if !matches!(event, Event::Closed { .. }) {
                self.router.out.close(session);
            }
            return;
        };

        match event {
            Event::Packet { peer, payload, info, .. } => {
                let info = PacketInfo { local_ip: info.local_addr().ip(), tos: info.tos() };
                let what = if has_roamed { ToNode::RoamedWith(info) } else { ToNode::PacketWith(info) };
                self.send_to_holder(Relayed { peer, ..relayed }, what, payload);
            }
            Event::Fenced { .. } => {
                if let HandOff::Fencing { taker } = relayed.hand_off {
                    self.store(Relayed { hand_off: HandOff::Fenced { taker }, ..relayed });
                    self.send_to_holder(relayed, ToNode::Fenced { to: taker.to_bits() }, &[]);
                }
            }
            Event::HandedOff { to, .. } => {
                self.forget(session);
                self.send_to_holder(relayed, ToNode::HandedOff { to: to.to_bits() }, &[]);
            }
            Event::Stayed { .. } if relayed.is_resuming => self.store(Relayed { is_resuming: false, ..relayed }),
            Event::Stayed { reason, .. } => {
                self.recall_offer(relayed);
                self.stay_with_holder(relayed, stay_detail(reason));
            }
            Event::Closed { reason, .. } => {
                self.forget(session);
                self.recall_offer(relayed);
                self.send_to_holder(relayed, ToNode::Closed { reason: close_detail(reason) }, &[]);
            }
            _ => {}
        }
    }

    /// Handles a request from a node of another host.
    ///
    /// A request is ignored unless that node has the session, or is answering the current offer. Any other node has lost the
    /// session or the offer since it sent the request, and has been told so.
    pub(super) fn on_node_request(&mut self, node: NodeId, session: Session, what: ToHome, payload: &[u8]) {
        let Some(relayed) = self.find(session) else { return };
        let is_current_offer = |offer| relayed.hand_off == HandOff::OfferedRemotely { taker: node, offer };

        match what {
            ToHome::Take { offer } if is_current_offer(offer) => self.complete_hand_off(relayed, node),
            ToHome::Refuse { offer } if is_current_offer(offer) => self.call_off(relayed, EventRecord::REFUSED),
            _ if relayed.holder == Holder::Remote(node) => self.on_holder_request(relayed, node, what, payload),
            _ => {}
        }
    }

    /// Handles a request from the node that has the session. A packet that the router will not take is lost, as UDP allows.
    fn on_holder_request(&mut self, relayed: Relayed, holder: NodeId, what: ToHome, payload: &[u8]) {
        let session = relayed.session;
        match (what, relayed.hand_off) {
            (ToHome::Reply, _) => {
                _ = self.outbox_with(SendOptions::default()).send(session, payload);
            }
            (ToHome::ReplyWith(options), _) => {
                _ = self.outbox_with(options).send(session, payload);
            }
            (ToHome::Challenge(peer), _) => {
                _ = self.outbox_with(SendOptions::default()).challenge_address(session, peer, payload);
            }
            (ToHome::ChallengeWith(peer, options), _) => {
                _ = self.outbox_with(options).challenge_address(session, peer, payload);
            }
            (ToHome::Confirm(peer), _) => {
                let is_confirmed = self.router.out.confirm_address(session, peer).is_ok();
                if is_confirmed {
                    self.store(Relayed { peer, ..relayed });
                }
            }
            (ToHome::Fence { to }, HandOff::None) => {
                self.store(Relayed { hand_off: HandOff::Requested { taker: NodeId::from_bits(to) }, ..relayed });
                self.table.requested.push_back(session);
            }
            (ToHome::Offer, HandOff::Fenced { taker }) if taker.host() == self.table.host => {
                // If this fails, the router ends the hand-off with `Stayed` or `Closed`.
                _ = self.router.hand_off(session, holder, payload);
                self.store(Relayed { hand_off: HandOff::OfferedLocally, ..relayed });
            }
            (ToHome::Offer, HandOff::Fenced { taker }) => self.offer_remotely(relayed, holder, taker, payload),
            (ToHome::Close, _) => self.close(relayed),
            _ => {}
        }
    }

    /// Returns the outbox, set up for a datagram that has these options.
    fn outbox_with(&mut self, options: SendOptions) -> &mut Outbox {
        let out = &mut self.router.out;
        out.set_tos(options.tos);
        out.set_dont_fragment(options.dont_fragment);
        out
    }

    /// Begins as many of the requested hand-offs as the router has room for.
    pub(super) fn begin_hand_offs(&mut self) {
        for _ in 0..self.table.requested.len() {
            let Some(session) = self.table.requested.pop_front() else { break };
            let Some(relayed) = self.find(session) else { continue };
            let HandOff::Requested { taker } = relayed.hand_off else { continue };

            match self.fence(relayed, taker) {
                Ok(()) => self.store(Relayed { hand_off: HandOff::Fencing { taker }, ..relayed }),
                Err(SendError::NoSuchNode) => self.stay_with_holder(relayed, EventRecord::TARGET_LEFT),
                Err(SendError::Stalled) => self.stay_with_holder(relayed, EventRecord::TIMED_OUT),
                Err(SendError::Full | SendError::Detached) => {
                    self.table.requested.push_front(session);
                    break;
                }
                // Only this session must wait, so the others go first.
                Err(_) => self.table.requested.push_back(session),
            }
        }
    }

    /// Asks the router to hold a session's packets for a hand-off to `taker`.
    fn fence(&mut self, relayed: Relayed, taker: NodeId) -> Result<(), SendError> {
        if relayed.is_resuming {
            Err(SendError::InHandOff)
        } else if taker.host() == self.table.host {
            self.router.out.begin_hand_off(relayed.session, taker)
        } else if self.is_remote_pool_member(taker) {
            self.router.hold(relayed.session, taker)
        } else {
            Err(SendError::NoSuchNode)
        }
    }

    fn offer_remotely(&mut self, relayed: Relayed, giver: NodeId, taker: NodeId, state: &[u8]) {
        if !self.is_remote_pool_member(taker) {
            self.call_off(relayed, EventRecord::TARGET_LEFT);
            return;
        }

        self.table.last_offer += 1;
        let offer = self.table.last_offer;
        self.store(Relayed { hand_off: HandOff::OfferedRemotely { taker, offer }, ..relayed });
        self.send_to_node(taker, relayed, ToNode::Offered { from: giver.to_bits(), offer }, state);
    }

    /// Gives a session to the node of another host that has taken it.
    fn complete_hand_off(&mut self, relayed: Relayed, taker: NodeId) {
        self.send_to_holder(relayed, ToNode::HandedOff { to: taker.to_bits() }, &[]);

        // From a local giver, the gateway takes the session. Otherwise it has the session already, and only the packets are held.
        let is_resuming = relayed.holder != Holder::Local;
        if is_resuming {
            self.router.resume(relayed.session);
        } else {
            // If this fails, the offer has been recalled, and `Closed` follows.
            _ = self.router.out.accept(relayed.session);
        }
        self.store(Relayed { holder: Holder::Remote(taker), hand_off: HandOff::None, is_resuming, ..relayed });
    }

    /// Ends a hand-off that the router still has under way. `reason` is the detail of the giver's `STAYED`.
    fn call_off(&mut self, relayed: Relayed, reason: u16) {
        match relayed.holder {
            Holder::Local => {
                self.forget(relayed.session);
                self.router.refuse(relayed.session, reason);
            }
            Holder::Remote(_) => {
                self.router.resume(relayed.session);
                self.stay_with_holder(Relayed { is_resuming: true, ..relayed }, reason);
            }
            Holder::Gone => self.stay_with_holder(relayed, reason),
        }
    }

    /// Leaves a session with its holder after a hand-off has failed, or closes it if the holder has gone.
    fn stay_with_holder(&mut self, relayed: Relayed, reason: u16) {
        let relayed = Relayed { hand_off: HandOff::None, ..relayed };
        if relayed.holder == Holder::Gone {
            self.close(relayed);
        } else {
            self.store(relayed);
            self.send_to_holder(relayed, ToNode::Stayed { reason }, &[]);
        }
    }

    fn close(&mut self, relayed: Relayed) {
        self.forget(relayed.session);
        self.recall_offer(relayed);
        self.router.out.close(relayed.session);
    }

    /// Deals with the sessions whose holder or taker has left, or can no longer be reached. `is_gone` says which nodes those are.
    pub(super) fn abandon(&mut self, is_gone: impl Fn(NodeId) -> bool) {
        let has_lost_holder = |relayed: &Relayed| matches!(relayed.holder, Holder::Remote(node) if is_gone(node));
        let has_lost_taker =
            |relayed: &Relayed| matches!(relayed.hand_off, HandOff::OfferedRemotely { taker, .. } if is_gone(taker));
        let is_affected = |relayed: &Relayed| has_lost_holder(relayed) || has_lost_taker(relayed);
        let affected: Vec<Relayed> = self.table.sessions.values().copied().filter(is_affected).collect();

        for mut relayed in affected {
            if has_lost_holder(&relayed) {
                relayed.holder = Holder::Gone;
            }

            if has_lost_taker(&relayed) {
                self.call_off(relayed, EventRecord::TARGET_LEFT);
            } else if matches!(relayed.hand_off, HandOff::OfferedLocally | HandOff::OfferedRemotely { .. }) {
                // The holder gave the session's state before it left, so the taker can still have the session.
                self.store(relayed);
            } else {
                self.close(relayed);
            }
        }
    }

    /// If the session is on offer to a node of another host, tells that node that the offer is withdrawn.
    fn recall_offer(&mut self, relayed: Relayed) {
        if let HandOff::OfferedRemotely { taker, .. } = relayed.hand_off {
            self.send_to_node(taker, relayed, ToNode::Closed { reason: EventRecord::RECALLED }, &[]);
        }
    }

    /// Sends an event to the session's holder, if that is a node of another host.
    fn send_to_holder(&mut self, relayed: Relayed, what: ToNode, payload: &[u8]) {
        if let Holder::Remote(node) = relayed.holder {
            self.send_to_node(node, relayed, what, payload);
        }
    }

    fn send_to_node(&mut self, node: NodeId, relayed: Relayed, what: ToNode, payload: &[u8]) {
        if let Some(link) = self.hosts.link_to(node.host()) {
            let Relayed { session, peer, .. } = relayed;
            let frame = SessionFrame::ToNode { node: node.to_bits(), session: session.to_bits(), peer, what };
            link.send_session_frame(&frame, payload);
        }
    }

    /// Whether this is a node of another host that can be reached, and that serves the relayed pool's port.
    fn is_remote_pool_member(&self, node: NodeId) -> bool {
        self.hosts.node(node).is_some_and(|node| node.port == self.table.port)
    }

    fn find(&self, session: Session) -> Option<Relayed> {
        self.table.sessions.get(&session).copied()
    }

    fn store(&mut self, relayed: Relayed) {
        self.table.sessions.insert(relayed.session, relayed);
    }

    fn forget(&mut self, session: Session) {
        self.table.sessions.remove(&session);
    }
}

/// Returns the detail that a `STAYED` record has for this reason.
fn stay_detail(reason: StayReason) -> u16 {
    match reason {
        StayReason::Refused => EventRecord::REFUSED,
        StayReason::NodeLeft => EventRecord::TARGET_LEFT,
        StayReason::TimedOut => EventRecord::TIMED_OUT,
        _ => EventRecord::INTERRUPTED,
    }
}

/// Returns the detail that a `CLOSED` record has for this reason.
fn close_detail(reason: CloseReason) -> u16 {
    match reason {
        CloseReason::Idle => EventRecord::IDLE,
        CloseReason::Recalled => EventRecord::RECALLED,
        CloseReason::Kicked => EventRecord::KICKED,
        CloseReason::Evicted => EventRecord::EVICTED,
        _ => EventRecord::HOST_LOST,
    }
}
