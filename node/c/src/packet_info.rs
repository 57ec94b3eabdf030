//! What a packet's IP header said, as C sees it.

use std::net::SocketAddr;

use net64_node::Arrival;

use crate::boundary::write_address;
use crate::system::{sockaddr_storage, socklen_t};

/// The address to which a packet came, and its TOS. A socket gives these with IP_PKTINFO and IP_RECVTOS.
#[repr(C)]
pub struct net64_packet_info {
    /// The packet's TOS, or for IPv6 its traffic class. The upper six bits are its DSCP, and the lower two its ECN.
    pub tos: u8,
    /// How many bytes of `local` have been written.
    pub local_len: socklen_t,
    /// The server's address that the client used. For a packet that was sent to a broadcast or multicast address, it is
    /// the address from which replies come, or an unspecified one if the kernel will choose it.
    pub local: sockaddr_storage,
    /// When the router took the packet in, on CLOCK_MONOTONIC. Only a socket sets this: an event has its own.
    pub arrived_ns: u64,
    pub reserved: [u64; 3],
}

impl net64_packet_info {
    pub(crate) fn new(local: SocketAddr, tos: u8, arrived: Option<Arrival>) -> Self {
        // SAFETY: the struct has only integers, for all of which zero is valid.
        let mut info: Self = unsafe { std::mem::zeroed() };
        info.tos = tos;
        info.arrived_ns = arrived.map_or(0, Arrival::as_nanos);
        let room = size_of::<sockaddr_storage>() as socklen_t;
        // SAFETY: the target is a `sockaddr_storage`, which has `room` bytes.
        info.local_len = unsafe { write_address(local, (&raw mut info.local).cast(), room) };
        info
    }
}
