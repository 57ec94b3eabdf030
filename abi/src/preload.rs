//! What the preload library adds to the [handshake](crate::control).
//!
//! A *preloaded* node is a program that has bound its ports itself, and keeps those sockets. The router binds its own
//! beside them, on the addresses that both have. It can do that only while the program's sockets have `SO_REUSEADDR`.
//!
//! The [`Hello`] of such a node has one of the claims below, and is followed by up to
//! [`MAX_BINDINGS`] of [`Binding`]. Each hello has a connection of its own.

use bytemuck::{Pod, Zeroable};

use crate::control::{Header, Hello, MAX_MESSAGE_BYTES};

/// A claim: attach a preloaded node. The answer is a welcome.
pub const ATTACH: u16 = 2;

/// A claim: the node with this ticket now has these bindings, and no others. The answer is [`SERVED`].
pub const REBIND: u16 = 3;

/// A claim: change nothing, but say whether the caller could have these bindings. The answer is [`SERVED`], and waits for
/// a port whose node is leaving.
pub const ASK: u16 = 4;

/// A kind of [`Header`]. The rest of the message is a [`Served`] for each address that the router has bound on the ports
/// of the hello, as far as they fit.
pub const SERVED: u16 = 4;

/// The most bindings that one node can have.
pub const MAX_BINDINGS: usize = 32;

/// The environment variable that holds a preloaded node's name.
pub const NAME_VARIABLE: &str = "NET64_NODE_NAME";

/// The name of the thread that the library starts in a program whose ports it has seen.
pub const THREAD_NAME: &str = "net64-preload";

/// An address to which a program has bound a socket. A dual-stack socket has one for each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Binding {
    /// The address or the wildcard, IPv4-mapped if it is IPv4.
    pub ip: [u8; 16],
    /// The low half of the socket's inode number, which is the same in each process that has the socket.
    pub socket: u32,
    /// The port.
    pub port: u16,
    /// One if the router is to take the packets, and zero if they are still to go to the program's socket.
    pub is_active: u8,
    /// The socket's TTL, or IPv6's hop limit. The router gives it to the sockets that it binds for this one.
    pub hop_limit: u8,
}

/// An address and port whose packets the router takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Served {
    /// The address or the wildcard, IPv4-mapped if it is IPv4.
    pub ip: [u8; 16],
    /// The index of the interface that the router serves, or zero.
    pub interface: u32,
    /// The port.
    pub port: u16,
    /// The TTL or hop limit of the router's socket. A datagram that needs another must leave by the program's own.
    pub hop_limit: u8,
    /// Reserved, and zero.
    pub unused: u8,
}

const _: () =
    assert!(size_of::<Header>() + size_of::<Hello>() + MAX_BINDINGS * size_of::<Binding>() <= MAX_MESSAGE_BYTES);
