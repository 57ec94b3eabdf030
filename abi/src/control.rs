//! The attach handshake, over a `SOCK_SEQPACKET` Unix socket.
//!
//! A node connects and sends a [`Hello`]. The router answers with a [`Welcome`] or a refusal, and after a welcome the
//! connection stays open so that each side learns of the other's end. Every message starts with a [`Header`] and is
//! in the host's byte order. Messages grow only at their end, and a reader ignores bytes that it does not know.
//!
//! A node outlives its router in one of two ways. A router that takes over sends another [`Welcome`] on the same
//! connection. After a crash the node connects again, with its last [`Welcome::ticket`] in its [`Hello`]. Either way it
//! first reads its old inbox to the end.
//!
//! After its welcome a node may make *requests* on the connection, which get no direct answer: [`Header::DRAIN`],
//! [`Header::SERVE`], and [those about keys](crate::keys).

use bytemuck::{Pod, Zeroable};

/// The version of the node protocol that this build speaks.
pub const VERSION: u16 = 1;

/// How far this build has added to [`VERSION`]. A node that knows an earlier revision never notices the additions, so a
/// router serves it unchanged. A node refuses a router of an earlier revision than its own.
///
/// Revision 1 has [`PacketInfo`](crate::record::PacketInfo), [`IpOptions`](crate::record::IpOptions),
/// [`ADMIT`](crate::record::SendRecord::ADMIT), [`Hello::KEEP_WHILE_SENDING`], [preloaded nodes](crate::preload),
/// takeovers, further ports, [cookies](crate::cookie) and requests.
pub const REVISION: u32 = 1;

/// The length of the longest message on the socket.
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// The environment variable that holds the path of the router's socket.
pub const PATH_VARIABLE: &str = "NET64_CONTROL";

/// The environment variable that has a node serve on ordinary sockets, if it is 1.
pub const STANDALONE_VARIABLE: &str = "NET64_STANDALONE";

/// The environment variable that gives a node which owns its port [`Hello::TAKEOVER`], if it is 1.
pub const TAKEOVER_VARIABLE: &str = "NET64_TAKEOVER";

/// The path at which the router of the user with this id listens, when nobody names another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultPath(pub u32);

impl DefaultPath {
    /// The paths at which to look for a router, in order: the user's own, that of the user behind `sudo`, and root's.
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
    /// What follows the header: one of the constants of this type.
    pub kind: u16,
}

impl Header {
    /// The rest of the message is a [`Hello`].
    pub const HELLO: u16 = 1;
    /// The rest of the message is a [`Welcome`].
    pub const WELCOME: u16 = 2;
    /// The router will not serve this node, or no longer does. The rest of the message says why, in UTF-8.
    pub const REFUSAL: u16 = 3;
    /// A request: give this node no new sessions.
    pub const DRAIN: u16 = 5;
    /// A request: give this node new sessions again.
    pub const SERVE: u16 = 6;

    /// The header of a message that this build sends.
    pub const fn new(kind: u16) -> Self {
        Self { magic: MAGIC, version: VERSION, kind }
    }

    /// Splits a message into its header and its body. Returns `None` if the message is not of this protocol.
    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        let header: Self = read_prefix(message)?;
        (header.magic == MAGIC).then_some((header, message.get(size_of::<Self>()..)?))
    }
}

/// Reads the `T` at the start of `bytes`, if they are long enough.
pub fn read_prefix<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// A node's request to attach. Unless the node is preloaded, a `u16` follows for each of its further ports.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    /// How the node wants its port: [`Hello::POOL`], [`Hello::OWN`], or a claim of [a preloaded node](crate::preload).
    pub claim: u16,
    /// The port that the node wants. Zero means the router's first port for a pool, and any free one for an owner.
    pub port: u16,
    /// The node's name, in UTF-8 and padded with zeros.
    pub name: [u8; Hello::NAME_BYTES],
    /// Zeros, or the ticket of an earlier [`Welcome`]. If the router does not know it, the node starts afresh.
    pub ticket: [u8; 16],
    /// Any of the flags of this type, such as [`Hello::UNLISTED`].
    pub flags: u32,
}

impl Hello {
    /// Keep this node out of the [roster](crate::roster), and give it an empty one.
    pub const UNLISTED: u32 = 1;
    /// Give this node no new sessions.
    pub const DRAINING: u32 = 2;
    /// Do not let the default idle time-out end a session that this node is sending to.
    pub const KEEP_WHILE_SENDING: u32 = 4;
    /// Take the new sessions over from any node that owns the port or, in a pool, that has the same name.
    pub const TAKEOVER: u32 = 8;
    /// Open a session on the first port only for a client that has returned a [cookie](crate::cookie).
    pub const COOKIES: u32 = 16;
    /// This node is only for trying Net64 out, and serves no game.
    pub const TRIAL: u32 = 1 << 8;
    /// Refuse this node if its pool gives new sessions to a node that is not a [trial](Hello::TRIAL).
    pub const ONLY_WITH_TRIALS: u32 = 1 << 9;
    /// Share the port with other nodes.
    pub const POOL: u16 = 0;
    /// Have the port alone.
    pub const OWN: u16 = 1;
    /// The length of the longest name.
    pub const NAME_BYTES: usize = 60;
    /// The most ports that a node can ask for, with its first.
    pub const MAX_PORTS: usize = 8;
}

/// The router's answer to a node that it lets in, with the layout of the memory that comes with it.
///
/// The message carries these descriptors, in order:
///
/// 1. The receive area.
/// 2. The node's send area. This descriptor holds a `flock` that lasts as long as any mapping made from it, which is how
///    the router knows when the node can no longer touch its frames. A node must therefore not unmap the send area
///    before it has stopped reading the receive area.
/// 3. The segment with the node's [lanes](crate::lane).
/// 4. The node's *presence*, which the node only keeps open. It holds a lock by which the next router can tell whether
///    to wait for this node.
/// 5. The eventfd of the node's [bell](crate::lane::NODE_BELL).
/// 6. An eventfd for each outbox, and then one for each ring of commands.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Welcome {
    /// The node's own [address](crate::address::Address).
    pub address: u64,
    /// The secret by which the next router knows this node.
    pub ticket: [u8; 16],
    /// The router's `CLOCK_MONOTONIC` as it sent this, in nanoseconds. It is not the node's across time namespaces.
    pub clock: u64,
    /// The router's `CLOCK_REALTIME` minus its `CLOCK_MONOTONIC`, wrapping. All time namespaces share the real time, so
    /// a node can convert the router's times with this.
    pub clock_origin: u64,
    /// How many [`RestoredSession`](crate::lane::RestoredSession) entries follow the roster.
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
    /// How many entries the roster has. Every node's index is below this.
    pub roster_entries: u32,
    /// How many messages the node may have unread at each peer.
    pub message_window: u32,
    /// How many of a peer's unread messages may be too long for a frame.
    pub large_message_window: u32,
    /// How many hand-offs the node may have under way on each lane.
    pub hand_offs: u32,
    /// The length of the tokens by which the node's pool places sessions, or zero.
    pub token_bytes: u32,
    /// The router's [`REVISION`].
    pub revision: u32,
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
    /// The node's first port.
    pub port: u16,
}

/// The most lanes that a node is given.
pub const MAX_LANES: usize = 64;

/// How many of the descriptors in a [`Welcome`] come before the lanes' eventfds.
pub const NODE_DESCRIPTORS: usize = 5;

/// The most descriptors that a [`Welcome`] carries.
pub const MAX_DESCRIPTORS: usize = NODE_DESCRIPTORS + 2 * MAX_LANES;

const _: () = assert!(size_of::<Header>() == 8 && size_of::<Hello>() == 84 && size_of::<Welcome>() == 120);
