//! The attach handshake, over a `SOCK_SEQPACKET` Unix socket.
//!
//! A node connects and sends a [`Hello`]. The router answers with a [`Welcome`] or a refusal, and after a welcome the
//! connection stays open so that each side learns of the other's end. Every message starts with a [`Header`] and is
//! in the host's byte order. Messages grow only at their end, and a reader ignores bytes that it does not know.
//!
//! A node outlives its router in one of two ways. A router that takes over sends another [`Welcome`] on the same
//! connection. After a crash the node connects again, with its last [`Welcome::ticket`] in its [`Hello`]. Either way it
//! first reads its old inbox to the end.

use bytemuck::{Pod, Zeroable};

/// The version of the node protocol that this build speaks.
pub const VERSION: u16 = 1;

/// No message is longer.
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// The environment variable that holds the path of the router's socket.
pub const PATH_VARIABLE: &str = "NET64_CONTROL";

/// Where a router listens when nobody names a path: that of the user with this id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultPath(pub u32);

impl DefaultPath {
    /// Where to look, in order: the user's own router, that of the user behind `sudo`, and root's.
    pub fn candidates(user: u32, sudo_user: Option<u32>) -> impl Iterator<Item = Self> {
        let sudo_user = sudo_user.filter(|&id| id != user && id != 0);
        [Some(user), sudo_user, (user != 0).then_some(0)].into_iter().flatten().map(Self)
    }

    /// Whether the path can be trusted if its folder belongs to this user. Anybody can make a folder in `/tmp`, but
    /// only root can make one in `/run` and give it to a service's user.
    pub fn trusts(self, folder_owner: u32) -> bool {
        self.0 == 0 || self.0 == folder_owner
    }
}

impl core::fmt::Display for DefaultPath {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self.0 {
            0 => f.write_str("/run/net64/control"),
            user => write!(f, "/tmp/net64-{user}/control"),
        }
    }
}

const MAGIC: [u8; 4] = *b"Nt64";

/// The start of every message.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    /// The sender's [`VERSION`].
    pub version: u16,
    /// One of the constants of this type.
    pub kind: u16,
}

impl Header {
    /// A [`Hello`].
    pub const HELLO: u16 = 1;
    /// A [`Welcome`].
    pub const WELCOME: u16 = 2;
    /// The router will not serve this node, or no longer does. The rest of the message says why, in UTF-8.
    pub const REFUSAL: u16 = 3;

    /// The header of a message that this build sends.
    pub const fn new(kind: u16) -> Self {
        Self { magic: MAGIC, version: VERSION, kind }
    }

    /// Splits a message into header and body. `None` if it is not of this protocol.
    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        let header: Self = read_prefix(message)?;
        (header.magic == MAGIC).then_some((header, message.get(size_of::<Self>()..)?))
    }
}

/// Reads the `T` at the start of `bytes`, if they are long enough.
pub fn read_prefix<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// A node's request to attach.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    /// [`Hello::POOL`] or [`Hello::OWN`].
    pub claim: u16,
    /// The port. Zero means the router's first port for a pool, and any free one for an owner.
    pub port: u16,
    /// A label for people, in UTF-8 and padded with zeros.
    pub name: [u8; Hello::NAME_BYTES],
    /// Zeros, or the ticket of an earlier [`Welcome`]. If the router does not know it, the node starts afresh.
    pub ticket: [u8; 16],
    /// Any of [`Hello::UNLISTED`] and [`Hello::DRAINING`].
    pub flags: u32,
}

impl Hello {
    /// Keep this node out of the [roster](crate::roster), and give it an empty one.
    pub const UNLISTED: u32 = 1;
    /// Give it no new sessions.
    pub const DRAINING: u32 = 2;
    /// Share the port with other nodes.
    pub const POOL: u16 = 0;
    /// Have the port alone.
    pub const OWN: u16 = 1;
    /// The longest name.
    pub const NAME_BYTES: usize = 60;
}

/// The router's consent, with the shape of the memory that comes with it.
///
/// It carries these descriptors, in order: the receive area, the node's send area, its [lanes](crate::lane), its
/// presence, the eventfd of its [bell](crate::lane::NODE_BELL), an eventfd for each outbox, and one for each ring of
/// commands. The node only keeps its presence open: that holds a lock by which the next router can tell whether to wait
/// for it. The send area's descriptor holds a `flock` that lasts as long as any mapping made from it,
/// which is how the router knows when the node can no longer touch its frames. A node must therefore unmap the send
/// area no sooner than it stops reading the receive area.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Welcome {
    /// The node's own [address](crate::address::Address).
    pub address: u64,
    /// The secret by which the next router knows this node.
    pub ticket: [u8; 16],
    /// The router's `CLOCK_MONOTONIC` as it sent this, in nanoseconds. It is not the node's across time namespaces.
    pub clock: u64,
    /// Its `CLOCK_REALTIME` less that, wrapping. All time namespaces share the real time.
    pub clock_origin: u64,
    /// How many [`RestoredSession`](crate::lane::RestoredSession) sessions follow the roster.
    pub restored_sessions: u64,
    /// Every session's index is below this.
    pub session_indices: u32,
    /// How many lanes there are.
    pub lanes: u32,
    /// The distance from one lane to the next.
    pub lane_bytes: u32,
    /// Where the outbox ring starts within a lane.
    pub outbox_offset: u32,
    /// Where the ring of commands starts within a lane.
    pub commands_offset: u32,
    /// Where the [roster](crate::roster) starts within the segment.
    pub roster_offset: u32,
    /// How many entries it has. Every node's index is below this.
    pub roster_entries: u32,
    /// How many messages the node may have unread at each peer.
    pub message_window: u32,
    /// How many of those may be too long for a frame.
    pub large_message_window: u32,
    /// How many hand-offs it may have under way on each lane.
    pub hand_offs: u32,
    /// The length of the tokens by which its pool places sessions, or zero.
    pub token_bytes: u32,
    /// Zero.
    pub unused: u32,
    /// The send area starts with this many frames.
    pub send_frames: u32,
    /// The size of a frame. A payload and its headroom lie within one frame or one large buffer.
    pub frame_bytes: u32,
    /// This many large buffers follow the frames.
    pub send_large_buffers: u32,
    /// The size of a large buffer.
    pub large_bytes: u32,
    /// The bytes before each outgoing payload that the router may overwrite with headers.
    pub send_headroom: u32,
    /// The largest payload, in either direction.
    pub max_payload: u16,
    /// The port that the node serves.
    pub port: u16,
}

/// The most lanes that a node is given.
pub const MAX_LANES: usize = 64;

/// The descriptors in a [`Welcome`] that come before the lanes' eventfds.
pub const NODE_DESCRIPTORS: usize = 5;

/// No [`Welcome`] has more.
pub const MAX_DESCRIPTORS: usize = NODE_DESCRIPTORS + 2 * MAX_LANES;

const _: () = assert!(size_of::<Header>() == 8 && size_of::<Hello>() == 84 && size_of::<Welcome>() == 120);
