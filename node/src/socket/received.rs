//! What a socket says of a datagram that it has received.

use std::net::SocketAddr;

use crate::{Arrival, PacketInfo};

/// All that is known of a datagram. [`Socket::recv_with_info`](crate::Socket::recv_with_info) returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// How many bytes were copied to the buffer.
    pub len: usize,
    /// The sender's address.
    pub peer: SocketAddr,
    /// The server's address that the sender used, as [`PacketInfo::local_addr`] gives it.
    pub local_addr: SocketAddr,
    /// The datagram's TOS, or for IPv6 its traffic class. The upper six bits are its DSCP, and the lower two its ECN.
    pub tos: u8,
    /// When the router took the datagram in.
    pub arrived: Arrival,
}

/// A datagram that has been copied to the caller's buffer, and whose frame has yet to be given back. Each receive call
/// takes only what it returns from this.
pub(super) struct Copied<'a> {
    pub(super) len: usize,
    pub(super) peer: SocketAddr,
    pub(super) arrived: Arrival,
    pub(super) info: PacketInfo<'a>,
}

impl Received {
    pub(super) fn new(Copied { len, peer, arrived, info }: Copied<'_>) -> Self {
        Self { len, peer, local_addr: info.local_addr(), tos: info.tos(), arrived }
    }
}
