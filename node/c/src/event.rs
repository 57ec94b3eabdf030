//! An event as C sees it.

use std::ffi::c_void;
use std::net::SocketAddr;

use net64_node::{CloseReason, Event, NodeId, Session, StayReason, UnreachableReason};

use crate::boundary::write_address;
use crate::system::{sockaddr_storage, socklen_t};

/// A new client has sent its first packet, which is the next event. The session is pending.
pub const NET64_OPENED: u32 = 1;
/// A client has sent the datagram in `data`, which arrived at `arrived_ns`. net64_event_info() says more of it.
pub const NET64_PACKET: u32 = 2;
/// The router has closed the session, for `reason`.
pub const NET64_CLOSED: u32 = 3;
/// An accepted session of a node that has left is now this node's.
pub const NET64_INHERITED: u32 = 4;
/// net64_send_first() has opened or accepted this session.
pub const NET64_CONNECTED: u32 = 5;
/// net64_send_first() could not send to `peer`, for `reason`.
pub const NET64_UNREACHABLE: u32 = 6;
/// A packet with the session's token has come from another address, `peer`. That packet is the next event.
pub const NET64_NEW_ADDRESS: u32 = 7;
/// `node` has sent the message in `data`.
pub const NET64_MESSAGE: u32 = 8;
/// `node` has ended, and had not finished reading the last `unread` of this node's messages.
pub const NET64_NODE_LEFT: u32 = 9;
/// You called net64_begin_hand_off(), and have now had the session's last packet. Give its state to net64_hand_off().
pub const NET64_FENCED: u32 = 10;
/// `node` offers the session, with its state in `data`. Accept it or refuse it.
pub const NET64_OFFERED: u32 = 11;
/// The hand-off has succeeded, and the session now belongs to `node`.
pub const NET64_HANDED_OFF: u32 = 12;
/// The hand-off has failed, for `reason`, and the session is still this node's.
pub const NET64_STAYED: u32 = 13;
/// `node` owns the key in `data`, under `fence`. Both are zero if the key has no owner. The key has no NUL after it.
pub const NET64_OWNER: u32 = 14;
/// This node gets no new sessions from now on. `node` is the listed node that has taken its port over, or zero.
pub const NET64_DRAINING: u32 = 15;
/// This node was draining, and gets new sessions again.
pub const NET64_SERVING: u32 = 16;
/// `node` has come, or was there when this node attached. Only a node that has the option `watch_nodes` gets this.
pub const NET64_NODE_JOINED: u32 = 17;

/// A newer router gave a reason that this library does not know.
pub const NET64_REASON_OTHER: u32 = 0;
/// The client fell silent.
pub const NET64_REASON_IDLE: u32 = 1;
/// The node did not accept the session in time.
pub const NET64_REASON_NOT_ACCEPTED: u32 = 2;
/// The offer of the session has been taken back.
pub const NET64_REASON_RECALLED: u32 = 3;
/// The router has been replaced.
pub const NET64_REASON_ROUTER_GONE: u32 = 4;
/// None of the addresses that the router serves has a route to the peer.
pub const NET64_REASON_NO_ROUTE: u32 = 5;
/// The peer is a client of another user's node in the pool.
pub const NET64_REASON_TAKEN: u32 = 6;
/// The router has no room for another session.
pub const NET64_REASON_NO_ROOM: u32 = 7;
/// The other node refused the session.
pub const NET64_REASON_REFUSED: u32 = 8;
/// The other node has ended.
pub const NET64_REASON_NODE_LEFT: u32 = 9;
/// One of the two nodes took too long.
pub const NET64_REASON_TIMED_OUT: u32 = 10;
/// An operator has closed the session.
pub const NET64_REASON_KICKED: u32 = 11;
/// The client talks to another host, which can no longer relay it.
pub const NET64_REASON_HOST_LOST: u32 = 12;
/// The router's table was full, and the session made way for a new one.
pub const NET64_REASON_EVICTED: u32 = 13;

/// Something that happened. Fields that its kind does not have are zero. Skip the kinds that you do not know.
#[repr(C)]
pub struct net64_event {
    /// What happened: NET64_OPENED, NET64_PACKET and so on.
    pub kind: u32,
    /// Why it happened: one of the NET64_REASON_ constants.
    pub reason: u32,
    /// The session's address. It is safe to keep: once the session has closed, it names nobody.
    pub session: u64,
    /// Another node's address. It is safe to keep: once that node has left, it names nobody.
    pub node: u64,
    /// The event's bytes, which are read-only. They are valid until net64_next() returns false or net64_recv() is called
    /// again.
    pub data: *const c_void,
    /// The length of `data`.
    pub len: usize,
    /// When the router took the packet in, on CLOCK_MONOTONIC.
    pub arrived_ns: u64,
    /// How many of this node's messages the node that left had not read.
    pub unread: u64,
    /// A number that is higher for each new owner of a key.
    pub fence: u64,
    /// What net64_set_context() has set for the session.
    pub context: *mut c_void,
    pub reserved: [u64; 1],
    /// How many bytes of `peer` have been written.
    pub peer_len: socklen_t,
    /// The client's address. A link-local IPv6 client's has the index of its interface in `sin6_scope_id`.
    pub peer: sockaddr_storage,
}

impl net64_event {
    /// Translates an event, or returns `None` for a kind that C does not have.
    #[inline]
    pub(crate) fn translate(event: Event<'_>) -> Option<Self> {
        // SAFETY: the struct has only integers and raw pointers, for all of which zero is valid.
        let mut out: Self = unsafe { std::mem::zeroed() };
        out.reason = reason_of(&event);
        match event {
            Event::Packet { session, peer, payload, arrived, .. } => {
                out.set_kind(NET64_PACKET).set_session(session).set_peer(peer).set_data(payload);
                out.arrived_ns = arrived.as_nanos();
            }
            Event::Opened { session, peer, .. } => {
                out.set_kind(NET64_OPENED).set_session(session).set_peer(peer);
            }
            Event::Closed { session, peer, .. } => {
                out.set_kind(NET64_CLOSED).set_session(session).set_peer(peer);
            }
            Event::Inherited { session, peer, .. } => {
                out.set_kind(NET64_INHERITED).set_session(session).set_peer(peer);
            }
            Event::Connected { session, peer, .. } => {
                out.set_kind(NET64_CONNECTED).set_session(session).set_peer(peer);
            }
            Event::Unreachable { peer, .. } => {
                out.set_kind(NET64_UNREACHABLE).set_peer(peer);
            }
            Event::NewAddress { session, peer, .. } => {
                out.set_kind(NET64_NEW_ADDRESS).set_session(session).set_peer(peer);
            }
            Event::Message { from, payload, .. } => {
                out.set_kind(NET64_MESSAGE).set_node(from).set_data(payload);
            }
            Event::NodeJoined { node, .. } => {
                out.set_kind(NET64_NODE_JOINED).set_node(node);
            }
            Event::NodeLeft { node, unread, .. } => {
                out.set_kind(NET64_NODE_LEFT).set_node(node);
                out.unread = unread;
            }
            Event::Fenced { session, to, .. } => {
                out.set_kind(NET64_FENCED).set_session(session).set_node(to);
            }
            Event::Offered { session, peer, from, state, .. } => {
                out.set_kind(NET64_OFFERED).set_session(session).set_peer(peer).set_node(from).set_data(state);
            }
            Event::HandedOff { session, to, .. } => {
                out.set_kind(NET64_HANDED_OFF).set_session(session).set_node(to);
            }
            Event::Stayed { session, .. } => {
                out.set_kind(NET64_STAYED).set_session(session);
            }
            Event::Owner { key, owner, fence, .. } => {
                out.set_kind(NET64_OWNER).set_data(key.as_bytes());
                out.node = owner.map_or(0, NodeId::to_bits);
                out.fence = fence;
            }
            Event::Draining { successor, .. } => {
                out.set_kind(NET64_DRAINING).node = successor.map_or(0, NodeId::to_bits);
            }
            Event::Serving { .. } => {
                out.set_kind(NET64_SERVING);
            }
            _ => return None,
        }
        Some(out)
    }

    #[inline]
    fn set_kind(&mut self, kind: u32) -> &mut Self {
        self.kind = kind;
        self
    }

    #[inline]
    fn set_session(&mut self, session: Session) -> &mut Self {
        self.session = session.to_bits();
        self
    }

    #[inline]
    fn set_node(&mut self, node: NodeId) -> &mut Self {
        self.node = node.to_bits();
        self
    }

    #[inline]
    fn set_data(&mut self, data: &[u8]) -> &mut Self {
        self.data = data.as_ptr().cast();
        self.len = data.len();
        self
    }

    #[inline]
    fn set_peer(&mut self, peer: SocketAddr) -> &mut Self {
        let room = size_of::<sockaddr_storage>() as socklen_t;
        // SAFETY: the target is a `sockaddr_storage`, which has `room` bytes.
        self.peer_len = unsafe { write_address(peer, (&raw mut self.peer).cast(), room) };
        self
    }
}

#[inline]
fn reason_of(event: &Event<'_>) -> u32 {
    match event {
        Event::Closed { reason: CloseReason::Idle, .. } => NET64_REASON_IDLE,
        Event::Closed { reason: CloseReason::NotAccepted, .. } => NET64_REASON_NOT_ACCEPTED,
        Event::Closed { reason: CloseReason::Recalled, .. } => NET64_REASON_RECALLED,
        Event::Closed { reason: CloseReason::RouterGone, .. } => NET64_REASON_ROUTER_GONE,
        Event::Closed { reason: CloseReason::Kicked, .. } => NET64_REASON_KICKED,
        Event::Closed { reason: CloseReason::HostLost, .. } => NET64_REASON_HOST_LOST,
        Event::Closed { reason: CloseReason::Evicted, .. } => NET64_REASON_EVICTED,
        Event::Unreachable { reason: UnreachableReason::NoRoute, .. } => NET64_REASON_NO_ROUTE,
        Event::Unreachable { reason: UnreachableReason::Taken, .. } => NET64_REASON_TAKEN,
        Event::Unreachable { reason: UnreachableReason::NoRoom, .. } => NET64_REASON_NO_ROOM,
        Event::Stayed { reason: StayReason::Refused, .. } => NET64_REASON_REFUSED,
        Event::Stayed { reason: StayReason::NodeLeft, .. } => NET64_REASON_NODE_LEFT,
        Event::Stayed { reason: StayReason::TimedOut, .. } => NET64_REASON_TIMED_OUT,
        Event::Stayed { reason: StayReason::RouterGone, .. } => NET64_REASON_ROUTER_GONE,
        _ => NET64_REASON_OTHER,
    }
}
