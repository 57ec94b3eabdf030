//! Dealing with other nodes: the list of them, messages, hand-offs and keys.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use net64_node::{NodeId, NodeInfo, NodeState, Session};

use crate::boundary::{Failure, bytes, non_null, text, utf8, value_or_code, value_or_errno};
use crate::outbox::{net64_outbox, on_outbox};

/// The node is on another host.
pub const NET64_STATE_UNKNOWN: u8 = 0;
/// The node gets new sessions.
pub const NET64_STATE_SERVING: u8 = 1;
/// The node has said that it is not ready.
pub const NET64_STATE_NOT_READY: u8 = 2;
/// The node has stopped reading its packets.
pub const NET64_STATE_STALLED: u8 = 3;
/// The node has been drained, or another has taken over from it.
pub const NET64_STATE_DRAINING: u8 = 4;

/// A node, as net64_nodes() lists it. Its state and its sessions are as of at most a second ago.
#[repr(C)]
pub struct net64_node_info {
    /// The node's address.
    pub id: u64,
    /// How many sessions the node has, or -1 if it is on another host.
    pub sessions: i64,
    /// The node's first port.
    pub port: u16,
    /// How the node is doing: one of the NET64_STATE_ constants.
    pub state: u8,
    /// The node's name, with a NUL after it.
    pub name: [c_char; 61],
    pub reserved: [u64; 4],
}

impl net64_node_info {
    fn new(node: &NodeInfo) -> Self {
        let mut name = [0; 61];
        for (place, byte) in name[..60].iter_mut().zip(node.name.bytes()) {
            *place = byte as c_char;
        }
        let state = match node.state {
            NodeState::Serving => NET64_STATE_SERVING,
            NodeState::NotReady => NET64_STATE_NOT_READY,
            NodeState::Stalled => NET64_STATE_STALLED,
            NodeState::Draining => NET64_STATE_DRAINING,
            _ => NET64_STATE_UNKNOWN,
        };
        let sessions = node.sessions.map_or(-1, i64::from);
        Self { id: node.id.to_bits(), sessions, port: node.port, state, name, reserved: [0; _] }
    }
}

/// Lists the nodes, this one among them. It writes the first `room` to `nodes`, and returns how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_nodes(
    outbox: Option<&mut net64_outbox>,
    nodes: *mut net64_node_info,
    room: usize,
) -> c_int {
    value_or_code(|| {
        let listed = non_null(outbox)?.0.nodes();
        if nodes.is_null() && room > 0 {
            return Err(Failure::Invalid("a pointer is null"));
        }
        for (index, node) in listed.iter().take(room).enumerate() {
            // SAFETY: `nodes` is not null, so it has room for `room` values, and `index` is less than that.
            unsafe { nodes.wrapping_add(index).write(net64_node_info::new(node)) };
        }
        Ok(listed.len() as c_int)
    })
}

/// Says whether the node can do its job. While it cannot, the router's readiness check fails, and a node that this one has
/// taken over from gets the new clients again.
#[unsafe(no_mangle)]
pub extern "C" fn net64_set_ready(outbox: Option<&mut net64_outbox>, is_ready: bool) -> c_int {
    on_outbox(outbox, |out| {
        out.set_ready(is_ready);
        Ok(())
    })
}

/// Has the router give this node no new sessions, or give it some again. NET64_DRAINING or NET64_SERVING follows.
#[unsafe(no_mangle)]
pub extern "C" fn net64_set_draining(outbox: Option<&mut net64_outbox>, is_draining: bool) -> c_int {
    on_outbox(outbox, |out| {
        out.set_draining(is_draining);
        Ok(())
    })
}

/// Returns this node's address.
#[unsafe(no_mangle)]
pub extern "C" fn net64_id(outbox: Option<&mut net64_outbox>) -> u64 {
    value_or_errno(0, || Ok(non_null(outbox)?.0.id().to_bits()))
}

/// Returns the address of a node that has this name, or zero if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_find(outbox: Option<&mut net64_outbox>, name: *const c_char) -> u64 {
    value_or_errno(0, || {
        let out = &mut non_null(outbox)?.0;
        // SAFETY: the caller passes null, or a C string.
        let name = non_null(unsafe { text(name) })?;
        Ok(out.find(&name.to_string_lossy()).map_or(0, NodeId::to_bits))
    })
}

/// Asks for NET64_NODE_LEFT when `node` ends. Sending that node a message has the same effect.
#[unsafe(no_mangle)]
pub extern "C" fn net64_watch_node(outbox: Option<&mut net64_outbox>, node: u64) -> c_int {
    on_outbox(outbox, |out| Ok(out.watch_node(NodeId::from_bits(node))?))
}

/// Queues a message for another node. The recipient gets this node's messages once each and in order. If it ends first,
/// NET64_NODE_LEFT says how many it had not read. While it has too many unread, this fails with NET64_E_FULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_message(
    outbox: Option<&mut net64_outbox>,
    node: u64,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let payload = unsafe { bytes(payload, len) }?;
        Ok(out.send_message(NodeId::from_bits(node), payload)?)
    })
}

/// Queues a message for the node that net64_find() gives for `name`. Unless `to` is null, it writes that node's address there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_send_message_to(
    outbox: Option<&mut net64_outbox>,
    name: *const c_char,
    payload: *const c_void,
    len: usize,
    to: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let name = non_null(unsafe { text(name) })?;
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        let node = out.send_message_to(&name.to_string_lossy(), unsafe { bytes(payload, len) }?)?;
        if let Some(to) = to {
            to.write(node.to_bits());
        }
        Ok(())
    })
}

/// Begins to pass an accepted session to another node of the pool. NET64_FENCED follows, and in the end NET64_HANDED_OFF
/// or NET64_STAYED. Keep the session's state until one of those two.
#[unsafe(no_mangle)]
pub extern "C" fn net64_begin_hand_off(outbox: Option<&mut net64_outbox>, session: u64, node: u64) -> c_int {
    on_outbox(outbox, |out| Ok(out.begin_hand_off(Session::from_bits(session), NodeId::from_bits(node))?))
}

/// Gives a session's state to the node that is to take it. Call this once, after NET64_FENCED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_hand_off(
    outbox: Option<&mut net64_outbox>,
    session: u64,
    state: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `state`.
        let state = unsafe { bytes(state, len) }?;
        Ok(out.hand_off(Session::from_bits(session), state)?)
    })
}

/// Turns down a session that another node has offered, which then stays with that node.
#[unsafe(no_mangle)]
pub extern "C" fn net64_refuse(outbox: Option<&mut net64_outbox>, session: u64) -> c_int {
    on_outbox(outbox, |out| {
        out.refuse(Session::from_bits(session));
        Ok(())
    })
}

/// Asks to own a key among the nodes of this host or cluster, now or whenever it becomes free. NET64_OWNER reports each owner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_claim_key(outbox: Option<&mut net64_outbox>, key: *const c_char) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let key = unsafe { utf8(key) }?;
        Ok(out.claim_key(key)?)
    })
}

/// Gives up a key that this node owns, or stops competing for one that it has claimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_release_key(outbox: Option<&mut net64_outbox>, key: *const c_char) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let key = unsafe { utf8(key) }?;
        out.release_key(key);
        Ok(())
    })
}

/// Asks for NET64_OWNER for each key that starts with the prefix and has an owner, and then for each change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_watch_keys(outbox: Option<&mut net64_outbox>, prefix: *const c_char) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let prefix = unsafe { utf8(prefix) }?;
        Ok(out.watch_keys(prefix)?)
    })
}

/// Undoes a call of net64_watch_keys() with the same prefix.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_unwatch_keys(outbox: Option<&mut net64_outbox>, prefix: *const c_char) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let prefix = unsafe { utf8(prefix) }?;
        out.unwatch_keys(prefix);
        Ok(())
    })
}
